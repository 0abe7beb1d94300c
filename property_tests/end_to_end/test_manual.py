import re
import subprocess
import sys


def test_the_generated_tables_are_current(root):
    subprocess.run([sys.executable, root / "scripts/lib/doc_tables.py", "--check"], check=True)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_link_leads_to_one_place(root):
    for page in (*root.glob("*.md"), *root.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchors(target).count(anchor) == 1, (page.name, path, anchor)
