import pytest

QUICK = ("--max-world", 2, "--shrink-time", 0)
SPLITS = ("accumulation", "world")
SHORT_WINDOW = {f"{suite}/{edge}-update" for suite in SPLITS for edge in ("short-window", "any-split")}
EDGES = ("equal-tokens", "uneven-tokens", "short-window", "several-steps", "any-split")
LAST_MICRO_BATCH = {f"{suite}/{edge}-loss" for suite in SPLITS for edge in EDGES}

OWN_MODEL = """
import pytorch_lightning, torch

class Mine(pytorch_lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(width, width)

    def loss(self, batch):
        return self.net(**batch).loss

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("nll", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, 1e-3, "norm")
"""


@pytest.mark.findings
def test_2_6_fails_exactly_where_it_is_known_to(isoloss, long):
    few = ("accumulation/equal-tokens-*", "accumulation/short-window-update", "world/uneven-tokens-*", "scaling/o*")
    run = isoloss("check", "lightning", *(() if long else (*(f"--property={p}" for p in few), "--cases", 1, *QUICK)))
    assert run.report["subjects"][0]["versions"]["lightning"].startswith("2.6.")
    assert run.verdicts() == {"pass", "fail", "unsupported"}
    judged = run.results().keys()
    assert run.results("fail", "self-log").keys() == (LAST_MICRO_BATCH | SHORT_WINDOW) & judged
    failed = run.results("fail", "window-log")
    assert failed.keys() == (SHORT_WINDOW | {"scaling/overflow-skips", "state/evaluation-ragged-tail"}) & judged
    found = failed["accumulation/short-window-update"]["counterexample"]
    share = len(found["case"]["steps"][-1][0]) / found["case"]["accumulation_steps"]
    assert found["observed"] / found["expected"] == pytest.approx(share, rel=1e-3)


def test_the_textbook_module_fails_and_the_mended_one_passes(isoloss, root):
    file = root / "examples/lightning_module.py"
    textbook = isoloss("check", f"{file}:Textbook", "--suite", "accumulation", "--cases", 1, *QUICK)
    assert {"accumulation/equal-tokens-loss", "accumulation/short-window-update"} <= textbook.results("fail").keys()
    assert "accumulation/uneven-tokens-update" in textbook.results("pass")
    assert any("replaced by plain SGD" in note for note in textbook.report["subjects"][0]["notes"])

    options = (f"module={file}:WholeWindow", 'init={"lr": 5}', "gradient_clip_val=0.001", "inference_mode=false")
    options += ("detect_anomaly=true",)
    mended = isoloss(
        "check", "lightning", "--suite", "world", "--cases", 1, *QUICK, *(f"--option={o}" for o in options)
    )
    assert mended.status == 0
    assert {"world/short-window-loss", "world/short-window-update"} <= mended.results("pass").keys()
    notes = " ".join(mended.report["subjects"][0]["notes"])
    assert all(f"{name} is overridden" in notes for name in ("gradient_clip_val", "detect_anomaly"))


def test_a_module_of_the_older_package_that_builds_its_own_model(isoloss, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_MODEL)
    options = ("model_name=net", "model_kind=hf", "loss_name=nll", 'init={"width": 2}', "precision=32-true")
    run = isoloss(
        "check", "mine.py:Mine", "--suite", "state", "--cases", 1, *QUICK, *(f"--option={o}" for o in options)
    )
    assert {"state/resume-update", "state/evaluation"} <= run.results("pass").keys()
    assert "state/resume-loss" in run.results("fail")


def test_a_loss_that_is_not_logged_is_an_error(isoloss, root):
    subject = f"{root}/examples/lightning_module.py:Textbook"
    run = isoloss("check", subject, "--property", "accumulation/equal-tokens-loss", "--option", "loss_name=nll")
    assert run.status == 3
    assert "which has train_loss" in run.results("error")["accumulation/equal-tokens-loss"]["message"]


def test_a_wrong_option_is_refused(isoloss, root, long):
    module = f"module={root}/examples/lightning_module.py:Textbook"
    refusals = [
        ((module, 'init={"rate": 1}'), "cannot build Textbook"),
        (("precison=bf16-mixed",), "has no 'precison'"),
        (("precision=64-true",), "precision must be one of"),
        (("loss_name=nll",), "add --option module="),
        (("profiler=nonsense",), "the Trainer refuses"),
        ((f"module={root}/examples/right_loop.py:train",), "must be a LightningModule"),
    ]
    for options, message in refusals if long else refusals[:1]:
        run = isoloss("check", "lightning", *(f"--option={option}" for option in options))
        assert run.status == 2
        assert message in run.err
