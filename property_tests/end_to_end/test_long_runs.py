import json
import os
import subprocess

import pytest

WATCHED = """
import json, os, re, pathlib, isoloss
right_loop = isoloss.load("{root}/examples/right_loop.py:train")

def status(pid, field):
    return int(re.search(field + r":\\s*(\\d+)", pathlib.Path(f"/proc/{{pid}}/status").read_text())[1])

def train(case):
    right_loop(case)
    pids = [os.getpid(), os.getppid(), status(os.getppid(), "PPid")]
    with open("usage", "a") as file:
        print(json.dumps([[status(pid, "VmRSS"), len(os.listdir(f"/proc/{{pid}}/fd"))] for pid in pids]), file=file)
"""


@pytest.mark.cold
def test_memory_and_descriptors_of_rank_worker_and_runner_stay_flat(isoloss, root, tmp_path):
    (tmp_path / "loop.py").write_text(WATCHED.format(root=root))
    assert (
        isoloss("check", "loop.py:train", "--property", "*/uneven-tokens-*", "--max-world", 1, "--cases", 120).status
        == 0
    )
    usage = [json.loads(line) for line in (tmp_path / "usage").read_text().splitlines()]
    assert len(usage) == 120
    for (memory, descriptors), (later_memory, later_descriptors) in zip(usage[len(usage) // 4], usage[-1], strict=True):
        assert later_memory < memory + 16_000  # KiB
        assert later_descriptors == descriptors


@pytest.mark.long
def test_the_in_process_engine_does_not_grow_the_runner(root, tmp_path):
    def peak(cases):
        command = [root / ".venv/bin/isoloss", "check", "--property=world/uneven-tokens-update", f"--cases={cases}"]
        with subprocess.Popen(command, cwd=tmp_path) as runner:
            _, status, usage = os.wait4(runner.pid, 0)
        assert status == 0
        return usage.ru_maxrss

    assert peak(600) < peak(200) + 20_000  # KiB


LATE_IMPORT = """
import sys, isoloss
right_loop = isoloss.load("{root}/examples/right_loop.py:train")
cases = []

def train(case):
    if cases or case.world_size > 1:
        with open("imported", "a") as file:
            print(case.world_size, "datasets" in sys.modules, file=file)
        import datasets  # as Accelerate does when it prepares a loader
    cases.append(case)
    right_loop(case)
"""


@pytest.mark.cold
def test_later_ranks_inherit_what_a_framework_imported_in_any_case(isoloss, root, tmp_path):
    (tmp_path / "loop.py").write_text(LATE_IMPORT.format(root=root))
    run = isoloss("check", "loop.py:train", "--property=*/uneven-tokens-update", "--cases", 2, "--max-world", 2)
    assert run.status == 0
    assert set((tmp_path / "imported").read_text().splitlines()) == {"1 False", "2 True"}
