"""`isoloss vary`: its verdicts, what it says of a command that it cannot use, and that it harms nothing."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from varied_scripts import RIGHT, WRONG
from vary_scorecard import problem_with, results_of

HERE = Path(__file__).parent
QUICK = (
    "masked-language-model",
    "class-weights-mean",
    "batch-norm",
    "undivided-penalty",
    "schedule-in-window",
    "log-last",
)

SCRIPT = """
import os, shutil, subprocess, sys, time, torch
batch, accum = map(int, sys.argv[1:3])
model, data = torch.nn.Linear(8, 4), torch.randn(64, 8)
{before}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for index, rows in enumerate(data.split(batch), start=1):
    ({loss} / accum).backward()
    if index % accum == 0:
        {step}
"""


@pytest.fixture
def script(tmp_path):
    def write(before="", loss="model(rows).square().mean()", step="optimizer.step(), optimizer.zero_grad()"):
        (tmp_path / "train.py").write_text(SCRIPT.format(before=before, loss=loss, step=step))
        return "train.py", "{batch}", "{accum}"

    return write


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.long) for name in (*RIGHT, *WRONG)]
)
def test_a_right_script_passes_and_a_fault_is_named(warm_python, name):
    results = results_of(warm_python, name, seed=1)
    assert problem_with(name, results) is None, results


def test_every_property_has_a_planted_fault(isoloss):
    lines = map(str.split, isoloss("list", "-v").out.splitlines())
    properties = {words[0] for words in lines if words and words[0].startswith("vary/")}
    assert properties - {script.caught_by for script in WRONG.values()} == {"vary/run"}


def test_a_finding_is_plotted_and_can_be_known(isoloss, script, warm_python, tmp_path):
    command = ("--", warm_python, *script(loss="accum * model(rows).square().mean()"))
    run = isoloss("vary", "--html", "r.html", "--known-failures", "known", "--update-known-failures", *command)
    assert (run.status, run.faults()) == (0, {"not-divided"})
    assert "run 4 of 4: batch 2 x accum 4" in run.err
    assert {each["split"] for each in run.results()["vary/gradient"]["layers"]} == {
        "batch 1 x accum 8",
        "batch 2 x accum 4",
    }
    assert (tmp_path / "r.html").read_text().count("<svg") == 2
    assert (tmp_path / "known").read_text().endswith("train.py vary/gradient not-divided kind=gradient\n")


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"before": "batch = 8"}, "ignores {batch}"),
        ({"before": "accum = 1"}, "ignores {accum}"),
        ({"before": "batch, accum = 4, 2"}, "ignores {batch} and {accum}"),
        ({"step": "pass"}, "never stepped"),
        ({"before": "assert batch > 1, 'too small'"}, "batch 1 x accum 8, the command exited with status 1"),
        ({"before": "model.weight.data += os.getpid()"}, "starts from other weights"),
        ({"before": "data += batch"}, "lacks 8 of the reference's 8 samples"),
        ({"loss": "(model(rows) * torch.randperm(4)).square().mean()"}, "draws random numbers"),
    ],
)
def test_runs_that_cannot_be_compared_are_an_error_with_its_cause(isoloss, script, warm_python, parts, words):
    run = isoloss("vary", "--", warm_python, *script(**parts))
    assert run.status == 3
    assert words in " ".join(each["message"] for each in run.results("error").values())


def test_a_command_without_a_placeholder_is_refused(isoloss):
    run = isoloss("vary", "--", "python", "train.py", "{out}")
    assert (run.status, run.report) == (2, None)
    assert "none of the placeholders" in run.err


def test_a_command_that_hangs_is_ended_with_all_its_processes(isoloss):
    run = isoloss("vary", "--timeout", 1, "--", "sh", "-c", "setsid sleep 600 & echo $!; wait", "{batch};")
    result = run.results("error")["vary/run"]
    assert "the command hung" in result["message"]
    assert not Path("/proc", str(int(result["details"]))).exists()


def test_ctrl_c_ends_the_run_and_removes_what_it_made(root, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    command = [
        root / ".venv/bin/isoloss",
        "vary",
        "--",
        "sh",
        "-c",
        "touch made; echo $$ > pipe; exec sleep 600",
        "{batch}",
    ]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as process:
        pid = (tmp_path / "pipe").read_text().strip()
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 3
    assert not Path("/proc", pid).exists()
    assert os.listdir(tmp_path) == ["pipe"]


HARM = """
import safetensors.torch
assert open("run/log.txt").read() == "mine", "an earlier trial's file is still there"
open("run/log.txt", "a").write(" and more")
assert open("run/log.txt").read() == "mine and more"
torch.save(model.state_dict(), "run/last.pt")
torch.load("run/last.pt")
safetensors.torch.save_file(model.state_dict(), "run/model.safetensors")
os.mkdir("run/new"), torch.save(1, "run/new/part"), os.replace("run/new", "run/step-1")
torch.save(1, "temporary"), os.replace("temporary", "link"), os.rename("run/last.pt", "run/older.pt")
shutil.rmtree("run"), os.makedirs("run")
assert os.environ["WANDB_MODE"] == "disabled"
open(sys.argv[3] + "/result", "x")
"""


@pytest.mark.cold
def test_a_trial_run_leaves_the_users_files_as_they_were(isoloss, script, tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("run/log.txt", "run/last.pt", "run/model.safetensors", "shell.log", "old"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "link").symlink_to("run/last.pt")
    script(before=HARM)
    (tmp_path / "job.sh").write_text(
        f'rm -r old; cp train.py link; LD_PRELOAD= "{sys.executable}" train.py "$@" > shell.log'
    )

    def files():
        found = (each for each in tmp_path.rglob("*") if each.name != "report.json")
        return {each: (each.is_symlink(), each.is_file() and each.read_bytes()) for each in found}

    before = files()
    assert isoloss("vary", "--total", 2, "--", "sh", "job.sh", "{batch}", "{accum}", "{out}").status == 0
    assert files() == before


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "faults"), [("LlamaForCausalLM", set()), ("BertForSequenceClassification", {"not-divided"})]
)
def test_trainer_under_torchrun(isoloss, root, model, faults):
    launcher = (root / ".venv/bin/torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "{world}")
    split = ("per_device_train_batch_size={batch}", "gradient_accumulation_steps={accum}")
    run = isoloss(
        "vary", "--", *launcher, HERE.parent / "watched/with_trainer.py", model, *split, GLOO_SOCKET_IFNAME="lo"
    )
    assert (run.status, run.faults()) == (bool(faults), faults)
    assert run.results()["vary/logged-loss"]["verdict"] == ("fail" if faults else "pass")
