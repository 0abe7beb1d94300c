"""A repro script exits with 1 while its fault is there and with 0 once it is fixed, without isoloss."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

PLANTED = Path(__file__).parents[1] / "planted"

# Runs scripts in forks of one process, which spares each the seconds that importing torch takes. A script that calls
# `isoloss replay` hands it the flag, so its workers are warm too.
IN_TURN = """
import os, runpy, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch, torch._dynamo
python, *scripts = sys.argv[1:]
for script in scripts:
    if (child := os.fork()) == 0:
        os.dup2(2, 1)
        sys.argv = [script, "--python", python]
        runpy.run_path(script, run_name="__main__")
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""

MENDED = """
import {module}
from {source} import {right}
for name, planted in {module}.PLANTED.items():
    object.__setattr__(planted, "loop", {right})
train = {module}.train
"""


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """It borrows torch and the frameworks, but does not see isoloss, which is installed by a path file."""
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert subprocess.run([folder / "bin/python", "-c", "import isoloss"], capture_output=True).returncode == 1
    return folder / "bin/python"


def code_lines(script):
    return sum(bool(line.strip()) and not line.startswith("#") for line in script.read_text().splitlines())


def run_script(python, script, folder):
    done = subprocess.run([python, script], cwd=folder, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert "expected" in done.stdout
    assert "observed" in done.stdout
    return done


def test_a_mean_of_means_is_shrunk_named_shown_and_replayed(isoloss, root, tmp_path, bare_python):
    shutil.copy(root / "examples/wrong_loop.py", tmp_path / "loop.py")
    run = isoloss("check", "loop.py:train", "--property", "accumulation/uneven-*", "--shrink-time", 60)
    result = run.results("fail")["accumulation/uneven-tokens-update"]
    ((window,),) = result["counterexample"]["case"]["steps"]
    counts = [sum(label != -100 for sample in batch for label in sample["labels"][1:]) for batch in window]
    assert len(counts) == 2
    assert sum(counts) <= 4
    assert result["diagnosis"]["fault"] == "mean-of-means"
    assert result["diagnosis"]["divisors"]["observed"] == pytest.approx([2 * count for count in counts], rel=1e-4)
    assert result["diagnosis"]["divisors"]["expected"] == pytest.approx([sum(counts)] * 2)
    assert run.out.count("Cause:") == run.out.count("Repro:") == 1
    assert code_lines(tmp_path / result["repro"]) <= 80

    shutil.copy(tmp_path / "report.json", tmp_path / "saved.json")
    assert run_script(bare_python, result["repro"], tmp_path).returncode == 1
    again = isoloss("replay", "saved.json", "--json", tmp_path / "report.json")
    assert again.status == 1
    assert again.results()[result["property"]]["counterexample"] == result["counterexample"]

    shutil.copy(root / "examples/right_loop.py", tmp_path / "loop.py")
    assert isoloss("replay", "saved.json").status == 0
    # Now and then a thread of Gloo aborts while the interpreter ends. Here that end always aborts.
    with (tmp_path / "loop.py").open("a") as loop:
        loop.write("import atexit, os\natexit.register(os.abort)\n")
    assert run_script(bare_python, result["repro"], tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("module", "source", "right", "sample"),
    [
        (
            "faults",
            "loop",
            "Loop",
            {
                "loss-low-precision": "precision/reward-loss",
                "loss-divided-twice": "outputs/two-heads-terms",
                "replicas-diverge": "world/replicas-agree",
                "output-altered": "outputs/unchanged",
                "momentum-not-restored": "state/resume-update",
                "empty-step-nan": "accumulation/empty-step-finite",
                "short-window-dropped": "accumulation/short-window-loss",
            },
        ),
        (
            "pipeline_faults",
            "pipe",
            "Pipe",
            {"nothing-recomputed": "pipeline/checkpointing", "shape-cached": "pipeline/changing-shapes"},
        ),
    ],
)
def test_each_kind_of_failure_has_a_script_that_tells_broken_from_mended(
    isoloss, warm_python, tmp_path, long, module, source, right, sample
):
    shutil.copytree(PLANTED, tmp_path, dirs_exist_ok=True)
    # One variant for each sample, with just its property.
    few = "".join(
        f"isoloss.subject(**vars(known[{name!r}]) | dict(focus={focus!r}))(few)\n" for name, focus in sample.items()
    )
    few = (
        "import isoloss\nknown = {each.variant: each for each in train.__isoloss__}\ndef few(case): train(case)\n" + few
    )
    (tmp_path / "mine.py").write_text(f"from {module} import train\n{few}")
    run = isoloss("check", f"mine.py:{'train' if long else 'few'}", "--max-world", 3, "--shrink-time", 0, "--cases", 2)
    scripts = [each["repro"] for each in run.report["results"] if each["verdict"] in ("fail", "hang")]
    assert len(scripts) >= len(sample)
    scripts = sorted(set(scripts))  # failures with one cause share a script

    def statuses():
        command = [sys.executable, "-c", IN_TURN, warm_python, *scripts]
        output = subprocess.check_output(command, cwd=tmp_path, text=True)
        return dict(zip(scripts, map(int, output.split()), strict=True))

    assert statuses() == dict.fromkeys(scripts, 1)
    (tmp_path / "mine.py").write_text(MENDED.format(module=module, source=source, right=right) + few)
    assert statuses() == dict.fromkeys(scripts, 0)


def test_a_frameworks_script_needs_only_that_framework(isoloss, tmp_path, bare_python):
    run = isoloss("check", "accelerate", "--property", "world/short-window-update", "--variant", "", "--cases", 1)
    (result,) = run.report["results"]
    assert result["diagnosis"]["fault"] == "short-window-divisor"
    assert run_script(bare_python, result["repro"], tmp_path).returncode == 1


def test_names_stay_text_in_a_script(isoloss, root, tmp_path, bare_python):
    name = 'a \'"""\\\n\rexit(7) é.py'
    shutil.copy(root / "examples/wrong_loop.py", tmp_path / name)
    (result,) = isoloss("check", f"{name}:train", "--property", "accumulation/uneven-tokens-loss").report["results"]
    assert run_script(bare_python, result["repro"], tmp_path).returncode == 1


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda result: result.update(property="world/nothing"), ".results[0].property: this release has no"),
        (lambda result: result.update(property="pipeline/ends"), "no case of this property"),
        (lambda result: result["counterexample"]["case"].update(steps=[]), "its steps are empty"),
        (lambda result: result["counterexample"]["case"]["model"].update(layers=-1), "its model"),
        (lambda result: result["counterexample"]["case"]["steps"][0][0][0][0].update(labels=[1, 99]), "a sample"),
        (lambda result: result["counterexample"].update(case=None), ".results[0].counterexample.case"),
        (lambda result: result.update(verdict="bad"), ".results[0].verdict must be pass, fail"),
    ],
)
def test_a_damaged_report_is_refused(isoloss, root, tmp_path, damage, words):
    report = json.loads((root / "property_tests/reports/released/report-1.json").read_text())
    report["results"] = [next(each for each in report["results"] if each["verdict"] == "fail")]
    damage(report["results"][0])
    (tmp_path / "damaged.json").write_text(json.dumps(report))
    run = isoloss("replay", "damaged.json")
    assert (run.status, run.out) == (2, "")
    assert words in run.err


UNSPLIT = """
import json, sys
from isoloss import repro
from isoloss.worker import loading
name, variant, report = sys.argv[1:]
case = next(each["counterexample"] for each in json.load(open(report))["results"] if each["counterexample"])["case"]
case |= {"steps": [[[case["steps"][0][0][0]]]], "accumulation_steps": 1, "world_size": 1}
failure = {"quantity": "update", "ending": "", "hung": False, "step": 0, "values": [], "applied": [0], "seconds": 60}
subject = loading.load({"subject": name, "device": "cpu"}, is_local=True)
open("script.py", "w").write(repro.script_for(subject, {"variant": variant, "case": case, "failure": failure}))
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("subject", "variant"),
    [
        ("accelerate", ""),
        ("hf-trainer", "training"),
        ("trl-sft", "training"),
        ("lightning", "self-log"),
        ("deepspeed", "zero2-fp32"),
    ],
)
def test_a_frameworks_script_is_short_and_passes_where_nothing_is_split(root, tmp_path, bare_python, subject, variant):
    report = root / "property_tests/reports/released/report-1.json"
    subprocess.run([sys.executable, "-c", UNSPLIT, subject, variant, report], cwd=tmp_path, check=True)
    assert 20 < code_lines(tmp_path / "script.py") <= 50
    assert run_script(bare_python, "script.py", tmp_path).returncode == 0
