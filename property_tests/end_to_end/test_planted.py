"""Every property catches a planted fault, and passes the loop in which the faults are planted."""

import fnmatch
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "planted"
sys.path.insert(0, str(FOLDER))

import faults  # noqa: E402
import pipeline_faults  # noqa: E402

SUITES = ("accumulation", "world", "outputs", "objectives", "scaling", "precision", "state")


@pytest.mark.parametrize("suite", [*SUITES, "pipeline"])
def test_every_property_catches_a_planted_fault(isoloss, suite):
    module = pipeline_faults if suite == "pipeline" else faults
    patterns = {
        name: [each for each in fault.caught_by if each.startswith(suite)] for name, fault in module.PLANTED.items()
    }
    variants = [f"--variant={name}" for name in patterns if patterns[name]]
    limits = ("--max-world", 3, "--cases", 2) if suite == "pipeline" else ("--max-world", 2)
    run = isoloss("check", f"{module.__file__}:train", "--suite", suite, "--shrink-time", 0, *limits, *variants)
    caught = set()
    for name in patterns:
        for pattern in patterns[name]:
            due = set(fnmatch.filter(run.results(), pattern))
            assert due, pattern
            assert due <= run.results("fail", name).keys(), name
            caught |= due
    assert caught == run.results().keys()


def test_the_loop_without_a_fault_passes(isoloss):
    suites = [f"--suite={suite}" for suite in SUITES]
    run = isoloss("check", f"{FOLDER}/right_loops.py:train", "--variant", "manual-all-reduce", *suites)
    assert run.verdicts() == {"pass"}


def test_the_pipeline_without_a_fault_passes(isoloss):
    run = isoloss(
        "check", f"{FOLDER}/right_loops.py:train", "--variant", "pipeline", "--suite", "pipeline", "--cases", 3
    )
    assert run.verdicts() == {"pass"}
