import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.cold

BROKEN = f"{Path(__file__).parents[1]}/planted/broken.py:train"
ONE = ("--property", "accumulation/equal-tokens-loss", "--shrink-time", "0")


@pytest.mark.parametrize(
    ("suite", "ways"),
    [
        (
            "accumulation",
            {
                "exits": ("fail", "rank 0 exited with status 0", ""),
                "segfaults": ("fail", "signal 11", ""),
                "reports_nothing": ("fail", "0 steps reported, expected 1", ""),
                "reports_too_much": ("fail", "2 steps reported, expected 1", ""),
                "reports_nonsense": ("error", "a float or a 0-d tensor", ""),
                "reports_another_model": ("error", "must be the one from case.model()", ""),
                "reads_input": ("fail", "EOFError", "in reads_input"),
                "is_erratic": ("fail", "the subject is not deterministic", ""),
                "floods": ("pass", "", ""),
            },
        ),
        (
            "world",
            {
                "raises": ("fail", "rank 1 raised ValueError", "in raises"),
                "dies_on_one_rank": ("fail", "rank 1 was killed by signal 9", ""),
                "deadlocks": ("hang", "deadlock", "in deadlocks"),
                "deadlocks_on_a_busy_machine": ("hang", "deadlock", "in deadlocks"),
                "waits_for_a_core": ("pass", "", ""),
                "waits_for_a_slow_rank": ("pass", "", ""),
                "looks_at_its_sockets": ("pass", "", ""),
            },
        ),
    ],
)
def test_a_broken_subject_gets_the_right_verdict(isoloss, tmp_path, suite, ways):
    flags = [f"--variant={name}" for name in ways]
    run = isoloss("check", BROKEN, "--property", f"{suite}/equal-tokens-loss", "--cases", 1, "--shrink-time", 0, *flags)
    assert run.status == 1
    assert "\x1b" not in run.out
    for name, (verdict, message, details) in ways.items():
        (result,) = run.results(variant=name).values()
        assert result["verdict"] == verdict, name
        assert message in result["message"] if message else result["message"] is None
        if details:
            assert details in result["details"]
    assert all(log.stat().st_size < 2.1 * 2**20 for log in tmp_path.glob("isoloss-out/*.log"))


def processes_in(folder):
    """Those of a run, which all have its folder as their own."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [(process / "cmdline").read_text()] if (process / "cwd").resolve(strict=True) == folder else []
    return found


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_one_that_always_hangs_costs_a_few_time_outs_and_the_next_still_runs(isoloss, root, tmp_path):
    (tmp_path / "hangs.py").write_text(f"import isoloss\ntrain = isoloss.load('{BROKEN[:-5]}sleeps')\n")
    right = f"{root}/examples/right_loop.py:train"
    run = isoloss(
        "check", "hangs.py:train", right, "--suite", "accumulation", "--timeout", 2, "--shrink-time", 0, "--cases", 2
    )
    hung = [each for each in run.report["results"] if each["subject"] == "hangs.py:train"]
    assert hung[0]["message"] == "no result within 2 s"
    assert "in sleeps" in hung[0]["details"]
    assert len(hung) > 10
    assert len((tmp_path / "asleep").read_text().splitlines()) <= 5
    assert {each["verdict"] for each in run.report["results"] if each not in hung} <= {"pass", "unsupported"}
    assert processes_in(tmp_path) == []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_a_partial_report_and_nothing_else(root, tmp_path, validate, ending):
    (tmp_path / "tmp").mkdir()
    variants = ("--variant=sleeps", "--variant=reports_nothing")
    command = [root / ".venv/bin/isoloss", "check", BROKEN, *variants, *ONE, "--json", "report.json"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path / "tmp")}) as runner:
        wait_until((tmp_path / "asleep").exists)
        runner.send_signal(ending)
    if ending == signal.SIGKILL:
        wait_until(lambda: processes_in(tmp_path) == [])
    else:
        report = json.loads((tmp_path / "report.json").read_text())
        validate(report)
        assert (runner.returncode, report["partial"]) == (1, True)
        assert [each["variant"] for each in report["results"]] == ["reports_nothing"]
    assert processes_in(tmp_path) == []
    assert list((tmp_path / "tmp").iterdir()) == []


def test_a_worker_that_is_still_importing_dies_with_its_runner(root, tmp_path):
    (tmp_path / "slow.py").write_text("open('asleep', 'w')\nimport time\ntime.sleep(1000)\ndef train(case): pass\n")
    with subprocess.Popen([root / ".venv/bin/isoloss", "check", "slow.py:train"], cwd=tmp_path) as runner:
        wait_until((tmp_path / "asleep").exists)
        runner.kill()
    wait_until(lambda: processes_in(tmp_path) == [])


def test_a_full_disk_keeps_the_previous_report(root, tmp_path):
    """A limit on the size of files makes write(2) fail as a full disk does, and needs no privilege."""
    (tmp_path / "report.json").write_text("the previous one")
    script = 'trap "" XFSZ; ulimit -f 1; exec "$0" check --suite world --cases 1 --json report.json'
    done = subprocess.run(
        ["bash", "-c", script, root / ".venv/bin/isoloss"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 3
    assert "cannot write report.json" in done.stderr
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"report.json": "the previous one"}


def test_runs_in_one_folder_do_not_collide(root, tmp_path):
    command = [root / ".venv/bin/isoloss", "check", BROKEN, "--variant=is_erratic", *ONE]
    runs = [subprocess.Popen([*command, f"--seed={seed}", f"--json={seed}.json"], cwd=tmp_path) for seed in (1, 2)]
    assert [run.wait() for run in runs] == [1, 1]
    results = [json.loads((tmp_path / f"{seed}.json").read_text())["results"][0] for seed in (1, 2)]
    assert [(tmp_path / each["repro"]).read_text() for each in results] == [each["script"] for each in results]
