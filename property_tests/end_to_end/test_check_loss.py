import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "planted"
sys.path.insert(0, str(FOLDER))

import losses  # noqa: E402

OURS = ("cross_entropy", "cross_entropy_and_grad", "vocab_parallel_cross_entropy")


def test_our_ops_pass(isoloss):
    run = isoloss("check-loss", *OURS, "--cases", 3)
    assert run.status == 0
    assert run.results("pass").keys() == run.results().keys()


def test_right_formulations_pass(isoloss, long):
    names = [f"{FOLDER}/losses.py:{name}" for name in losses.RIGHT]
    run = isoloss("check-loss", "torch", *names, "--cases", 200 if long else 3)
    assert run.status == 0
    assert run.results().keys() - run.results("pass").keys() == {"kernel/no-target", "kernel/unread-rows"}


@pytest.mark.parametrize("name", losses.WRONG)
def test_a_planted_fault_is_caught_and_named(isoloss, name):
    fault, properties = losses.WRONG[name]
    flags = [f"--property=kernel/{each}" for each in properties.split()]
    run = isoloss("check-loss", f"{FOLDER}/losses.py:{name}", *flags)
    assert run.verdicts() == {"fail"}
    assert {result["diagnosis"]["fault"] for result in run.report["results"]} == {fault}


@pytest.mark.cold
def test_every_property_has_a_planted_fault(isoloss, tmp_path):
    """The two that bind only our ops are shown on an op that has been replaced."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif 'ISOLOSS_FD' in os.environ:\n    import torch\n"
        "    torch.ops.isoloss.cross_entropy = lambda z, y, **_: torch.nn.functional.cross_entropy(z.float(), y)\n"
    )
    own = ["kernel/no-target", "kernel/unread-rows"]
    run = isoloss("check-loss", *(f"--property={each}" for each in own), PYTHONPATH=tmp_path)
    assert run.verdicts() == {"fail"}
    planted = {f"kernel/{each}" for _, properties in losses.WRONG.values() for each in properties.split()}
    assert planted | set(own) == set(isoloss("check-loss", "--dry-run").out.split())


def test_the_script_and_replay_tell_broken_from_mended(isoloss, tmp_path):
    shutil.copy(FOLDER / "losses.py", tmp_path / "mine.py")
    run = isoloss("check-loss", "mine.py:over_all_rows", "--property", "kernel/ignored-rows")
    (result,) = run.report["results"]
    assert result["counterexample"]["summary"].startswith("2 x 64 ")
    assert "isoloss" not in (tmp_path / result["repro"]).read_text().partition("\nimport")[2]
    shutil.copy(tmp_path / "report.json", tmp_path / "saved.json")

    def statuses():
        script = subprocess.run([sys.executable, result["repro"]], cwd=tmp_path, capture_output=True, text=True)
        assert "loss: expected" in script.stdout
        return script.returncode, isoloss("replay", "saved.json").status

    assert statuses() == (1, 1)
    with (tmp_path / "mine.py").open("a") as file:
        file.write("over_all_rows = in_chunks\n")
    assert statuses() == (0, 0)


def test_check_runs_the_suite_on_the_engines_op(isoloss):
    assert isoloss("check", "--suite", "kernel", "--property", "*/fp32-*").verdicts() == {"pass"}


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (("check-loss", "crossentropy"), 2, "unknown loss 'crossentropy'"),
        (("check-loss", "absent.py:f"), 2, "there is no file"),
        (("check", "ddp", "--suite", "kernel"), 2, "isoloss check-loss"),
    ],
)
def test_mistakes_are_named(isoloss, arguments, status, words):
    run = isoloss(*arguments)
    assert run.status == status
    assert words in run.err
