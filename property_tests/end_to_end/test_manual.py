import re
import subprocess
import sys


def test_the_generated_tables_are_current(root):
    subprocess.run([sys.executable, root / "scripts/lib/doc_tables.py", "--check"], check=True)


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall(r"^#+ (.*)", prose, re.M)]


def test_every_link_leads_to_one_place(root):
    for page in (*root.glob("*.md"), *root.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchors(target).count(anchor) == 1, (page.name, path, anchor)
