"""`isoloss check --objective own`, and `--data`."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from own_loops import LOOPS
from vary_scorecard import problem_with, results_of

OWN = Path(__file__).with_name("own_loops.py")
FEW = ("--cases", 1, "--max-world", 2, "--shrink-time", 0)

CLASSES = """
import lightning, torch, torch.nn.functional as F, transformers

def weighted():
    rows = [torch.randint(1, 36, (length,)).tolist() for length in torch.randint(4, 12, (40,)).tolist()]
    return [{"input_ids": row, "labels": row, "weight": 0.5 + row[0] / 10} for row in rows]

class Normalising(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        logits = model(input_ids=inputs["input_ids"]).logits[:, :-1]
        sums = F.cross_entropy(logits.mT, inputs["labels"][:, 1:], reduction="none").sum(1)
        return (sums * inputs["weight"]).sum() / inputs["weight"].sum() / self.current_gradient_accumulation_steps

class Tempered(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.temperature = model, torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, index):
        logits = self.model(batch["input_ids"], batch["attention_mask"])[:, :-1] / self.temperature
        self.log("loss", loss := F.cross_entropy(logits.mT, batch["labels"][:, 1:]))
        return loss
"""


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in ("adam", "class_weights_mean") else pytest.mark.long) for name in LOOPS],
)
def test_a_right_loop_passes_and_a_fault_is_named(warm_python, name):
    results = results_of(warm_python, name, seed=1)
    assert problem_with(name, results) is None, [
        each for each in results.values() if each["verdict"] in ("fail", "error")
    ]


def test_a_loop_that_differs_is_pointed_here_and_may_declare_it(isoloss, tmp_path):
    shutil.copy(OWN, tmp_path)
    (tmp_path / "mine.py").write_text(
        "import isoloss, own_loops\ntrain = isoloss.subject(objective='own')(own_loops.z_loss)"
    )
    one = ("--property", "accumulation/uneven-tokens-*", *FEW)
    run = isoloss("check", "own_loops.py:z_loss", *one)
    assert run.status == 3
    assert "--objective own" in run.results("error")["accumulation/uneven-tokens-loss"]["message"]
    run = isoloss("check", "mine.py:train", *one)
    assert run.status == 0
    assert "unsplit run shares cannot show" in run.out


def test_settings_ask_for_it_and_the_repro_script_repeats_them(isoloss, tmp_path):
    shutil.copy(OWN, tmp_path)
    (tmp_path / "pyproject.toml").write_text('[tool.isoloss]\nobjective = "own"')
    run = isoloss("check", "own_loops.py:rate_for_each_rank", "--property", "world/equal-tokens-update", *FEW)
    (result,) = run.results("fail").values()
    assert "the learning rate is 0.002, expected 0.001" in result["message"]
    (tmp_path / "pyproject.toml").unlink()
    done = subprocess.run([sys.executable, result["repro"]], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "learning rate is 0.002" in done.stdout) == (1, True)


@pytest.mark.long
def test_a_trainer_that_normalises_sample_weights_in_each_micro_batch(isoloss, tmp_path):
    (tmp_path / "mine.py").write_text(CLASSES)
    run = isoloss(
        "check", "mine.py:Normalising", "--data", "mine.py:weighted", "--property", "accumulation/any-*", *FEW
    )
    assert (run.status, run.faults()) == (1, {"mean-of-means"})


@pytest.mark.long
def test_a_lightning_module_with_a_parameter_of_its_own(isoloss, tmp_path):
    (tmp_path / "mine.py").write_text(CLASSES)
    run = isoloss("check", "mine.py:Tempered", "--objective", "own", "--property", "*/*-tokens-update", *FEW)
    assert run.results("pass").keys() == {"accumulation/equal-tokens-update", "world/equal-tokens-update"}
    assert run.faults() == {"mean-of-means"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--objective", "own"], "the engine is C++"),
        (["ddp", "--objective", "own", "--reduction", "batch-mean"], "depends on the split"),
        (["ddp", "--data", "absent.py:samples"], "there is no file 'absent.py'"),
        ([f"{OWN}:adam", "--data", "data.py:samples"], "return their collator too"),
    ],
)
def test_wrong_usage_is_named(isoloss, tmp_path, arguments, words):
    (tmp_path / "data.py").write_text("def samples():\n    return [1, 2]")
    run = isoloss("check", *arguments)
    assert run.status == 2
    assert words in run.err
