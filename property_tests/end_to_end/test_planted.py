"""Every property catches a planted fault, and passes the loop in which the faults are planted."""

import fnmatch
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "planted"
sys.path.insert(0, str(FOLDER))

import faults  # noqa: E402
import mesh_faults  # noqa: E402
import pipeline_faults  # noqa: E402

SUITES = ("accumulation", "world", "outputs", "objectives", "scaling", "precision", "state")


@pytest.mark.parametrize(
    "suites", [SUITES[:1], SUITES[1:2], SUITES[2:], ("pipeline",), ("mesh",)], ids=lambda each: each[0]
)
def test_every_property_catches_a_planted_fault_and_none_gets_a_wrong_name(isoloss, suites):
    """Each fault runs only on the properties that it says must catch it."""
    module = {"pipeline": pipeline_faults, "mesh": mesh_faults}.get(suites[0], faults)
    chosen = [f"--suite={suite}" for suite in suites]
    run = isoloss("check", f"{module.__file__}:train", *chosen, "--shrink-time", 0, "--max-world", 3, "--cases", 3)
    names = isoloss("check", *chosen, "--dry-run").out.split()
    assert run.results("fail").keys() == set(names)
    for name, planted in module.PLANTED.items():
        due = {each for pattern in planted.caught_by for each in fnmatch.filter(names, pattern)}
        assert run.results("fail", name).keys() == due, name
        named = {cause["id"] for each in run.results("fail", name).values() for cause in each["diagnosis"]["causes"]}
        ids = set((planted.fault or "").split())
        assert named == ids if due & set(fnmatch.filter(names, planted.caught_by[0])) else named <= ids, name


def test_a_small_error_of_weighting_in_bf16_is_not_taken_for_rounding(isoloss, tmp_path):
    """The subject has no fp32 run, which would tell the two apart."""
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    (tmp_path / "mine.py").write_text(
        "import isoloss, faults\n"
        "(known,) = (each for each in faults.train.__isoloss__ if each.variant == 'mean-of-means')\n"
        "@isoloss.subject(**vars(known) | dict(dtypes=('bf16',), features=(), focus='*'))\n"
        "def train(case): faults.train(case)\n"
    )
    chosen = ("--property", "accumulation/many-targets-loss", "--shrink-time", 0)
    run = isoloss("check", "mine.py:train", *chosen)
    assert run.causes() == {"mean-of-means": {"accumulation/many-targets-loss"}}


@pytest.mark.parametrize(
    ("variant", "suites"), [("manual-all-reduce", SUITES), ("pipeline", ("pipeline",)), ("mesh", ("mesh",))]
)
def test_the_loop_without_a_fault_passes(isoloss, variant, suites):
    chosen = [f"--suite={suite}" for suite in suites]
    run = isoloss("check", f"{FOLDER}/right_loops.py:train", "--variant", variant, *chosen, "--cases", 2)
    assert run.verdicts() == {"pass"}


@pytest.mark.long
def test_the_scorecard_has_no_miss_and_no_false_alarm(root):
    subprocess.run([root / "build/bin/scorecard", "--seeds", "1", "--cases", "1"], check=True)
