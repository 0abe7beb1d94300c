import os
import pty
import subprocess
import venv

import pytest


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", "hf-traner"], ["unknown subject 'hf-traner'", "hf-trainer"]),
        (["check", "--suite", "wrold"], ["unknown suite 'wrold'", "world"]),
        (["check", "--sead", "1"], ["--sead", "--help"]),
        (["check", "--seed", "-1"], ["--seed", "'-1'"]),
        (["check", "--cases", "0"], ["--cases", "from 1"]),
        (["check", "--timeout", "nan"], ["--timeout", "'nan'"]),
        (["check", "--reduction", "sum"], ["token-mean or batch-mean"]),
        (["check", "--variant", "mpi"], ["no variant 'mpi'", "in-process and distributed"]),
        (["check", "absent.py:train"], ["no file 'absent.py'"]),
        (["check", "loop.py"], ["FILE.py:FUNCTION"]),
        (["check", "engine", "loop.py:trian"], ["no function 'trian'", "train"]),
        (["check", "loop.py:helper"], ["def helper(case)"]),
        (["check", "broken.py:train"], ["not valid Python", "line 1"]),
        (["check", "ddp", "--python", "nowhere"], ["no Python at 'nowhere'"]),
        (["check", "--json", "absent/report.json"], ["cannot write 'absent/report.json'", "does not exist"]),
        (["check", "--json", "."], ["is a folder"]),
        (["check", "--out", "loop.py/logs"], ["--out", "not a folder"]),
        (["chekc"], ["chekc", "--help"]),
        ([], ["isoloss check"]),
    ],
)
def test_wrong_usage_gets_one_line_before_any_work(isoloss, tmp_path, arguments, words):
    (tmp_path / "loop.py").write_text("def train(case): pass\ndef helper(): pass\n")
    (tmp_path / "broken.py").write_text("def train(case:\n")
    run = isoloss(*arguments)
    assert (run.status, run.out, run.report) == (2, "", None)
    (line,) = run.err.splitlines()
    assert all(word in line for word in words)


def test_a_missing_framework_is_an_error_and_the_other_subjects_run(isoloss, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    run = isoloss("check", "hf-trainer", "--python", "bare")
    assert (run.status, run.out, run.verdicts()) == (3, "", {"error"})
    (line,) = run.err.splitlines()
    assert "pip install torch transformers accelerate" in line

    listed = isoloss("list", "--python", "bare").out.splitlines()
    assert any(line.split()[:2] == ["hf-trainer", "missing"] for line in listed)

    (tmp_path / "loop.py").write_text("import no_such_framework\ndef train(case): pass\n")
    run = isoloss("check", "loop.py:train", "engine", "--variant", "in-process", "--suite", "world", "--cases", 1)
    assert (run.status, run.verdicts()) == (3, {"error", "pass"})
    assert "no_such_framework" in run.err.splitlines()[0]


def test_nothing_exercised_is_status_3(isoloss):
    run = isoloss("check", "--suite", "world", "--max-world", 1)
    assert (run.status, run.verdicts()) == (3, {"unsupported"})


def test_list_names_subjects_and_suites(isoloss):
    run = isoloss("list", "--verbose")
    firsts = {tuple(line.split()[:2]) for line in run.out.splitlines()}
    assert {("engine", "found"), ("ddp", "found"), ("hf-trainer", "found"), ("world/replicas-agree", "all")} <= firsts


def test_a_terminal_gets_live_progress(root, tmp_path):
    ours, theirs = pty.openpty()
    variables = {name: value for name, value in os.environ.items() if name != "CI"} | {"TERM": "xterm"}
    command = [root / ".venv/bin/isoloss", "check", "--suite", "world", "--cases", "1", "--variant", "in-process"]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, env=variables, cwd=tmp_path, check=True)
    screen = os.read(ours, 65536).decode()
    assert "case 1 of 1\r\x1b[K" in screen
    assert "\n" not in screen


def test_an_empty_value_does_not_take_the_next_word(isoloss, root):
    run = isoloss("check", "--variant=", f"{root}/examples/right_loop.py:train", "--property", "world/replicas-agree")
    assert [(each["variant"], each["verdict"]) for each in run.report["results"]] == [(None, "pass")]
