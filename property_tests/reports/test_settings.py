import json
import shutil
import subprocess

import pytest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_apply_where_the_command_line_is_silent(isoloss, tmp_path, encoding):
    lines = ["[tool.isoloss]", 'suites = ["world"]  ', "", "seed = 7", "max_world = 2", "cases = 1", 'html = "r.html"']
    (tmp_path / "pyproject.toml").write_bytes("\r\n".join(lines).encode(encoding))
    run = isoloss("check", "--seed", 3)
    assert (run.status, run.report["seed"]) == (0, 3)
    assert {name.partition("/")[0] for name in run.results()} == {"world"}
    assert (tmp_path / "r.html").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sede = 1", "line 2: [tool.isoloss] has no setting 'sede'"),
        ("trust-remote-code = true", "has no setting 'trust-remote-code'"),
        ("seed = -1", "line 2: [tool.isoloss] --seed: give a whole number"),
        ("seed = [1, 2]", "line 2: [tool.isoloss] --seed"),
        ("seed = {a = 1}", "line 2: seed must be text, a number"),
        ('seed = "7', "line 2, column"),
        ("seed = " + "[" * 1000, "nested value depth"),
        pytest.param("a." * 2**20 + "a = 1", "line 2: a key has more parts than the limit of 64", id="long key"),
        pytest.param('b = """""""\n[' + "'a'." * 2**19 + "a]", "line 3: a key has more parts", id="long header"),
    ],
)
def test_a_mistake_names_its_place(isoloss, tmp_path, line, words):
    (tmp_path / "pyproject.toml").write_text(f"[tool.isoloss]\n{line}")
    run = isoloss("check")
    assert run.status == 2
    assert run.err.startswith("isoloss: pyproject.toml: ")
    assert words in run.err


@pytest.fixture
def within(root):
    def run(folder, *arguments):
        done = subprocess.run([root / ".venv/bin/isoloss", *arguments], cwd=folder, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        return done

    return run


def test_dots_in_text_and_numbers_are_no_key(isoloss, tmp_path):
    dots = "." * 100
    other = f"a = '{dots}' # {dots}\nb = \"\\\"{dots}\"\nc = '''\n{dots}'''\nd = [{'0.5, ' * 100}]"
    (tmp_path / "pyproject.toml").write_text(f"{other}\n[tool.isoloss]\nproperties = ['world/replicas-agree']")
    assert isoloss("check", "--dry-run").out == "world/replicas-agree\n"


# It says where it runs and ends the run, which spares importing torch.
WHEREABOUTS = "import os\nraise RuntimeError(os.getcwd())\ndef train(case): pass\n"


def test_paths_start_where_they_were_written(within, tmp_path):
    inner = tmp_path / "src/inner"
    inner.mkdir(parents=True)
    for file in (tmp_path / "ours.py", inner / "mine.py"):
        file.write_text(WHEREABOUTS)
    for file in (tmp_path / "ours.json", inner / "mine.json"):
        file.write_text("{}")
    (tmp_path / "src/pyproject.toml").write_text("[project]\nname = 'no settings of isoloss'")
    (tmp_path / "pyproject.toml").write_text(
        "[tool.isoloss]\nsubjects = ['ours.py:train']\nhtml = 'r.html'\n"
        "options = {config = 'ours.json', mode = 'src', more = {files = ['ours.json']}}"
    )

    def checked(*arguments):
        assert within(inner, "check", *arguments, "--json", "r.json").returncode == 3
        report = json.loads((inner / "r.json").read_text())
        return report["results"][0]["subject"], report["results"][0]["message"].split()[-1], report["invocation"]

    subject, folder, invocation = checked("--option", "config=mine.json")
    assert (subject, folder, invocation["options"]) == ("ours.py:train", str(tmp_path), ["config=src/inner/mine.json"])
    assert (tmp_path / "r.html").exists()

    subject, folder, invocation = checked("mine.py:train")
    assert (subject, folder) == ("mine.py:train", str(inner))
    assert invocation["options"] == ["config=../../ours.json", "mode=src", 'more={"files":["../../ours.json"]}']


def test_a_subfolder_gets_the_projects_verdict_and_known_failures(within, root, tmp_path):
    (inner := tmp_path / "inner").mkdir()
    shutil.copy(root / "examples/wrong_loop.py", tmp_path / "loop.py")
    (tmp_path / "known.txt").write_text("loop.py:train accumulation/uneven-tokens-loss mean-of-means\n")
    (tmp_path / "pyproject.toml").write_text(
        "[tool.isoloss]\nsubjects = ['loop.py:train']\nproperties = ['accumulation/uneven-tokens-loss']\n"
        "known-failures = 'known.txt'\ncases = 1\nshrink-time = 0"
    )
    assert "1 known to fail" in within(inner, "check", "../loop.py:train").stdout
    (tmp_path / "known.txt").write_text("")
    assert within(inner, "check", "--json", "r.json").returncode == 1
    assert within(inner, "replay", "r.json").returncode == 1
