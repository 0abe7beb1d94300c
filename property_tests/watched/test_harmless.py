"""A watched command trains, starts, reads, writes and ends as it would without isoloss."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.cold

HERE = Path(__file__).parent

# A classifier, with one place at which a test makes something happen.
SCRIPT = """
import os, sys, time, torch
def main(rank=0):
    model = torch.nn.Linear(4, 5)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, {steps} + 1):
        for _ in range(2):
            (torch.nn.functional.cross_entropy(model(torch.randn(8, 4)), torch.randint(5, (8,))) / 2).backward()
        optimizer.step(), optimizer.zero_grad()
        print("finished", step)
        {after_step}
if __name__ == "__main__":
    {start}
"""


@pytest.fixture
def script(tmp_path):
    def write(after_step="pass", steps=8, start="main()"):
        (tmp_path / "train.py").write_text(SCRIPT.format(after_step=after_step, steps=steps, start=start))
        return "train.py"

    return write


@pytest.fixture
def start(root, tmp_path):
    """Starts isoloss in a process group of its own, as a shell would, and waits for the script to say `ready`."""

    def run(script):
        command = [root / ".venv/bin/isoloss", "watch", "--json", "r.json", "--", sys.executable, "-u", script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, cwd=tmp_path, text=True, start_new_session=True, **pipes)
        assert "ready\n" in iter(process.stdout.readline, "")
        return process

    return run


def test_weights_and_random_state_after_100_steps_are_the_same_bits(watch, long):
    some = "ddp,grad-scaler,checkpoint,reentrant-checkpoint,closure,fused-function,compiled"
    command = [sys.executable, HERE / "run_scripts.py", "1", "*" if long else some, "100"]

    def digests(output):
        # One may stand in the middle of another rank's line.
        return sorted(re.findall(r"weights of \S+ \d+ [0-9a-f]{64}", output))

    alone = digests(subprocess.check_output(command, text=True))
    assert len(alone) >= 8
    assert digests(watch(*command).out) == alone


def test_steps_ends_the_command_at_a_boundary_with_all_its_processes(watch, script, tmp_path):
    (tmp_path / "job.sh").write_text(f"setsid sleep 600 & echo $! > idle\npython {script(steps=10**9)}\ntouch after\n")
    run = watch("sh", "job.sh", flags=["--steps", 3])
    assert run.status == 0
    assert [line for line in run.out.splitlines() if line.startswith("finished")] == [
        f"finished {n}" for n in (1, 2, 3)
    ]
    assert run.report["subjects"][0]["name"] == "train.py"
    assert not Path("/proc", (tmp_path / "idle").read_text().strip()).exists()
    assert not (tmp_path / "after").exists()


def test_a_trace_does_not_grow_with_the_run(watch, script, tmp_path):
    assert watch("python", script(steps=4000), flags=["--out", "out"]).status == 0
    (trace,) = tmp_path.glob("out/traces/*/*.trace")
    assert trace.read_bytes().count(b'"kind": "update"') == 21 + 2 * 6


def test_ctrl_c_reaches_the_script_once_and_it_may_finish_its_checkpoint(start, script, tmp_path):
    handled = "try: main()\n    except KeyboardInterrupt: time.sleep(1); print('saved')"
    process = start(script("if step == 5: print('ready'); input()", start=handled))
    os.killpg(process.pid, signal.SIGINT)
    assert "saved" in process.stdout.read()
    process.communicate()
    report = json.loads((tmp_path / "r.json").read_text())
    assert (process.returncode, report["partial"]) == (3, True)
    assert report["results"][2]["verdict"] == "pass"


def test_a_signal_to_isoloss_alone_is_passed_on(start, script):
    process = start(script("if step == 5: print('ready'); time.sleep(600)"))
    process.terminate()
    assert "killed by signal 15" in process.communicate()[0]


def test_the_training_outlives_isoloss(start, script):
    process = start(script("if step == 2: print('ready'); print('read', input())"))
    process.kill()
    process.wait()
    time.sleep(0.1)
    output = process.communicate("a line\n")[0]
    assert "read a line" in output
    assert "finished 8" in output
    assert output.count("the probe has switched itself off") == 1


@pytest.mark.parametrize(
    ("mishap", "words"),
    [
        ("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, -1))", "could not be written"),
        ("torch.Tensor.take = None", "TypeError"),
    ],
)
def test_a_full_disk_or_a_fault_in_the_probe_is_an_error_and_training_goes_on(watch, script, mishap, words):
    run = watch("python", script(f"if step == 5: {mishap}"))
    assert "finished 8" in run.out
    assert run.status == 3
    assert words in run.results("error")["watch/run"]["message"]


def test_the_users_own_sitecustomize_runs_and_other_children_are_left_alone(watch, script, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 1")
    child = "import sys, sitecustomize; assert sitecustomize.MINE and 'torch' not in sys.modules"
    others = (
        f"import subprocess; subprocess.run([sys.executable, '-c', {child!r}], check=True); "
        "assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4; main()"
    )
    run = watch("python", script(start=others), flags=["--out", "out"], PYTHONPATH=tmp_path / "site")
    assert run.status == 0
    assert len(list(tmp_path.glob("out/traces/*/*.trace"))) == 1


def test_a_spawned_process_is_watched(watch, script):
    assert watch("python", script(start="torch.multiprocessing.spawn(main)")).status == 0


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (["no-such-program"], 2, "cannot start 'no-such-program'"),
        (["python", "-c", "pass"], 3, "none of its Python processes imported torch"),
        (
            ["python", "-c", "import torch; exit(4)"],
            3,
            "exited with status 4, and none of its processes called backward",
        ),
        ([], 2, "give either a command"),
    ],
)
def test_a_command_that_trains_nothing_is_no_pass(watch, command, status, words):
    run = watch(*command)
    assert run.status == status
    assert words in run.out + run.err
