"""The steps of scripts/gpu-check, on the CPU ops."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

QUICK_STEPS = ("float64", "sharded", "benchmarks", "engine-step")


@pytest.fixture
def script(root, monkeypatch, tmp_path):
    """With the tests' own torch. The caller's PYTHON may name the bare interpreter that made .venv."""
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.chdir(tmp_path)
    return root / "scripts/gpu-check"


@pytest.fixture
def read(validate):
    """A report, and the verdict on each step."""

    def read(file="gpu-check.json"):
        report = json.loads(Path(file).read_text())
        validate(report)
        return report, {each["property"].removeprefix("gpu-check/"): each["verdict"] for each in report["results"]}

    return read


@pytest.fixture
def spoiled(root, script, tmp_path):
    """The command for a build whose named programs are these shell scripts."""

    def command(**scripts):
        (tmp_path / "bin").mkdir()
        for file in (root / "build/bin").iterdir():
            if file.stem in scripts:
                (tmp_path / "bin" / file.name).write_text(f"#!/bin/sh\n{scripts[file.stem]}\n")
                (tmp_path / "bin" / file.name).chmod(0o755)
            else:
                (tmp_path / "bin" / file.name).symlink_to(file)
        return [script, "--device", "cpu", "--build-dir", tmp_path]

    return command


def has_ended(pid):
    for _ in range(100):
        try:
            if Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.05)
    return False


def test_all_steps_run_and_a_missing_peer_is_named(isoloss, script, read, tmp_path, monkeypatch, long):
    (tmp_path / "quack.py").touch()
    command = [script, "--device", "cpu", "--minutes", "60", *(() if long else (*QUICK_STEPS, "--only", "unscale"))]
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report, verdicts = read()
    needs_gpu = ["graph", "memcheck", "racecheck"] if long else []
    assert [step for step, verdict in verdicts.items() if verdict != "pass"] == needs_gpu
    assert {"float64", "sharded", "engine-step"} < verdicts.keys()
    assert "partial" not in report
    if long:
        assert {"check-engine", "watch"} < verdicts.keys()
        assert re.search(r"151936 float32 +softcap +[\d.]+ +[\d.]+ +the default", done.stderr)
    ours = [row for row in report["benchmarks"] if row["role"] == "ours"]
    assert len(ours) == (12 if long else 1)
    assert all(row["correct"] and row["seconds"] > 0 for row in ours)
    shown = isoloss("render", "gpu-check.json").out
    assert ("torch.compile" if long else "unscale_check_norm") in shown
    for text in (done.stderr, shown):
        assert "the peer Liger is not installed; `pip install liger-kernel` adds it" in text
        assert "QuACK" not in text


def test_neither_a_failed_step_nor_a_broken_workload_costs_a_benchmark(spoiled, read):
    command = spoiled(multi_gpu="echo NCCL is unwell; exit 1", kernels_bench="exit 1")
    # Only the names of the last two workloads hold a "k".
    done = subprocess.run([*command, "engine-step", "benchmarks", "--only", "k", "--json", "new/folder/r.json"])
    report, verdicts = read("new/folder/r.json")
    assert done.returncode == 1
    assert list(verdicts.values()) == ["fail", "pass", "error"]
    assert report["results"][0]["message"] == "NCCL is unwell"
    assert report["benchmarks"][0]["contender"] == "unscale_check_norm"
    assert report["benchmarks"][0]["seconds"] > 0


def test_ops_that_fail_float64_are_not_timed_but_the_other_steps_run(spoiled, read):
    done = subprocess.run([*spoiled(libisoloss_ops=""), "float64", "benchmarks", "engine-step"])
    report, verdicts = read()
    assert done.returncode == 1
    assert verdicts == {"float64": "fail", "benchmarks": "error", "engine-step": "pass"}
    assert "differ from float64" in report["results"][1]["message"]


def test_a_step_that_hangs_is_ended_with_its_children(spoiled, read):
    command = spoiled(multi_gpu="sleep 600 & echo $!; wait")
    assert subprocess.run([*command, "--timeout", "1", "engine-step", "graph"]).returncode == 3
    report, verdicts = read()
    assert verdicts == {"engine-step": "error", "graph": "unsupported"}
    assert has_ended(int(report["results"][0]["details"]))


def test_the_report_is_written_after_each_step(spoiled, read):
    # The second step keeps what a kill would leave, and then asks the script to stop.
    command = spoiled(multi_gpu=f"cp gpu-check.json so-far.json; kill -{signal.SIGTERM:d} $PPID; sleep 600")
    assert subprocess.run([*command, "graph", "engine-step", "memcheck"]).returncode == 3
    for file, reason in (("so-far.json", "no further than graph"), ("gpu-check.json", "interrupted")):
        report, verdicts = read(file)
        assert verdicts == {"graph": "unsupported"}
        assert report["partial"]
        assert reason in report["partial_reason"]

    before = Path("gpu-check.json").read_text()
    assert subprocess.run([*command, "engine-step"]).returncode == 3
    assert Path("gpu-check.json").read_text() == before


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["memchek"], 2, "unknown step 'memchek'; give some of float64"),
        (["--json", "."], 2, "--json: cannot write a file"),
        (["--timeout", "nan"], 2, "--timeout between"),
        (["memcheck"], 3, "this needs a GPU"),
    ],
)
def test_what_cannot_be_done_is_said(script, arguments, status, words):
    done = subprocess.run([script, "--device", "cpu", *arguments], capture_output=True, text=True)
    assert done.returncode == status
    assert words in done.stderr


@pytest.mark.long
def test_it_builds_with_ninja_and_without_other_libraries(root, script, read):
    has_cuda = (root / "build/kernels/libisoloss_cuda_kernels.a").exists()
    done = subprocess.run([script, "--minutes", "60"], capture_output=True, text=True)
    assert done.returncode == (0 if has_cuda and torch.cuda.is_available() else 3)
    _, verdicts = read()
    assert verdicts["build"] == ("pass" if has_cuda else "error")
    if has_cuda:
        assert verdicts["build-engine"] == "pass"
        assert (root / "build-gpu/build.ninja").exists()
        assert not re.search("hwy|fmt|nlohmann|Boost|GTest", (root / "build-gpu/CMakeCache.txt").read_text())
        assert ("this machine has no GPU" in done.stderr) != torch.cuda.is_available()
