"""No command costs the user a file."""

import json
import os
import signal
import subprocess
import time

import pytest

CHECK = ("check", "loop.py:train")


@pytest.fixture
def project(tmp_path, released):
    (tmp_path / "model").mkdir()
    texts = {
        "loop.py": "def train(case): pass\n",
        "script": "def train(case): pass\n",
        "imported.py": "STEPS = 2\n",
        "known.txt": "# Ours.\n",
        "pyproject.toml": "[tool.isoloss]\nseed = 2\n",
        "config.json": "{}",
        "blob": "weights",
        "model/config.json": "{}",
        "saved.json": released.read_text(),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    for link, target in {"soft": "loop.py", "here": ".", "model/weights": "../blob", "ahead": "new.json"}.items():
        (tmp_path / link).symlink_to(target)
    for link, target in {"hard": "loop.py", "settings": "pyproject.toml"}.items():
        (tmp_path / link).hardlink_to(tmp_path / target)
    yield
    assert {name: (tmp_path / name).read_text() for name in texts} == texts


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((*CHECK, "--json", "loop.py"), "it is the file of loop.py:train"),
        ((*CHECK, "--html", "soft"), "it is the file of loop.py:train"),
        ((*CHECK, "--junit", "hard"), "it is the file of loop.py:train"),
        ((*CHECK, "--markdown", "here/model/../loop.py"), "it is the file of loop.py:train"),
        ((*CHECK, "--json", "imported.py"), "it names a source file"),
        ((*CHECK, "--json", "settings"), "it is the project's settings"),
        ((*CHECK, "--known-failures", "known.txt", "--json", "known.txt"), "it is the file of --known-failures"),
        (
            (*CHECK, "--known-failures=new.json", "--update-known-failures", "--json", "ahead"),
            "file of --known-failures",
        ),
        ((*CHECK, "--known-failures", "hard", "--update-known-failures"), "it is the file of loop.py:train"),
        ((*CHECK, "--json", "new.json", "--html", "here/ahead"), "it is the file of --json"),
        ((*CHECK, "--model", "model", "--json", "model/config.json"), "it is part of the model"),
        ((*CHECK, "--model", "model", "--json", "blob"), "it is part of the model"),
        ((*CHECK, "--model", "script:train", "--json", "script"), "it is the model"),
        ((*CHECK, "--option", "config=config.json", "--json", "config.json"), "an input that an option names"),
        ((*CHECK, '--option=init={"a": ["script:train"]}', "--json", "script"), "an input that an option names"),
        (("check-loss", "script:train", "--json", "script"), "it is the file of script:train"),
        (("bench", "--json", "pyproject.toml"), "it is the project's settings"),
        (("render", "saved.json", "--html", "here/saved.json"), "it is a report to read"),
        (("diff", "saved.json", "saved.json", "--markdown", "soft"), "it names a source file"),
        (("check", "--json", "loop.py:train"), "'loop.py:train' is a subject"),
        (("check", "--out", "script:train"), "'script:train' is a subject"),
        (("check", "--html", "hf-trainer"), "'hf-trainer' is a subject"),
        ((*CHECK, "--json", "accelerate"), "'accelerate' is a subject"),
        (("check-loss", "--json", "torch"), "'torch' is a subject"),
    ],
)
def test_no_input_is_written_over(isoloss, project, arguments, words):
    run = isoloss(*arguments)
    assert (run.status, run.out) == (2, "")
    assert words in run.err


def test_replay_keeps_its_report_and_its_subject(isoloss, project, released, tmp_path):
    report = json.loads(released.read_text())
    report["results"] = [each | {"subject": "script:train"} for each in report["results"]]
    (tmp_path / "r.json").write_text(json.dumps(report))
    assert "it is the report to replay" in isoloss("replay", "r.json", "--json", "r.json").err
    assert "it is the file of script:train" in isoloss("replay", "r.json", "--json", "script").err
    assert json.loads((tmp_path / "r.json").read_text()) == report


def test_a_rewritten_file_keeps_its_mode_and_its_link(isoloss, tmp_path, released):
    for name, mode in (("private.html", 0o600), ("shared.xml", 0o666)):
        (tmp_path / name).write_text("old")
        (tmp_path / name).chmod(mode)
    (tmp_path / "link.xml").symlink_to("shared.xml")
    (tmp_path / "ahead.md").symlink_to("new.md")
    assert isoloss("render", released, "--html=private.html", "--junit=link.xml", "--markdown=ahead.md").status == 0
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("private.html", "shared.xml")] == [0o600, 0o666]
    assert all("isoloss" in (tmp_path / name).read_text() for name in ("private.html", "shared.xml", "new.md"))


def test_a_log_replaces_only_an_earlier_log(isoloss, tmp_path):
    source = "print('Hello.')\nraise RuntimeError\ndef train(case): pass\n"
    (tmp_path / "loop.py").write_text(source)
    (tmp_path / "loop-train.log").write_text("My own notes.")
    (tmp_path / "loop-train-2.log").symlink_to("loop.py")
    for _ in range(2):
        # The option names the folder of the report, which may be written again all the same.
        run = isoloss(*CHECK, "--out", ".", "--html", "loop-train-3.log", "--option", "folder=.")
        assert run.report["subjects"][0]["log"] == "./loop-train-4.log"
    assert [(tmp_path / name).read_text() for name in ("loop.py", "loop-train.log")] == [source, "My own notes."]


def test_ctrl_c_before_the_first_verdict_keeps_the_earlier_report(root, tmp_path, released):
    (tmp_path / "loop.py").write_text("open('asleep', 'w')\nimport time\ntime.sleep(100)\ndef train(case): pass\n")
    (tmp_path / "r.json").write_text(released.read_text())
    command = [root / ".venv/bin/isoloss", *CHECK, "--json", "r.json", "--markdown", "new.md"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as runner:
        while "asleep" not in os.listdir(tmp_path):
            assert runner.poll() is None
            time.sleep(0.02)
        runner.send_signal(signal.SIGINT)
        assert "the files of the earlier report are kept" in runner.communicate()[0]
    assert (runner.returncode, (tmp_path / "r.json").read_text()) == (3, released.read_text())
    assert "Partial" in (tmp_path / "new.md").read_text()
