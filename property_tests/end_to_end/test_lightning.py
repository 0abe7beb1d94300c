import pytest

QUICK = ("--max-world", 2, "--shrink-time", 0)
SPLITS = ("accumulation", "world")
SHORT_WINDOW = {f"{suite}/short-window-update" for suite in SPLITS}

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
    own, windowed = run.causes("self-log"), run.causes("window-log")
    assert own.keys() == {"loss-last-micro-batch", "mean-of-means", "short-window-divisor"}
    assert windowed.keys() - {"eval-tail"} == {"mean-of-means", "short-window-divisor", "schedule-on-skip"}
    assert own["short-window-divisor"] == windowed["short-window-divisor"] == SHORT_WINDOW & run.results().keys()
    assert "accumulation/equal-tokens-loss" in own["loss-last-micro-batch"] & run.results("pass", "window-log").keys()


def test_the_textbook_module_fails_and_the_mended_one_passes(isoloss, root, long):
    file = root / "examples/lightning_module.py"
    textbook = isoloss("check", f"{file}:Textbook", "--property", "accumulation/*-tokens-*", "--cases", 1, *QUICK)
    assert textbook.causes() == {
        "loss-last-micro-batch": {"accumulation/equal-tokens-loss", "accumulation/uneven-tokens-loss"},
        "mean-of-means": {"accumulation/uneven-tokens-update"},
    }
    assert any("replaced by plain SGD" in note for note in textbook.report["subjects"][0]["notes"])

    options = (f"module={file}:WholeWindow", 'init={"lr": 5}', "gradient_clip_val=0.001", "inference_mode=false")
    quick = ("--property=world/any-split-*", "--property=scaling/overflow-skips", "--cases", 1, *QUICK)
    mended = isoloss("check", "lightning", *(() if long else quick), *(f"--option={o}" for o in options))
    assert mended.status == 0
    assert {"world/any-split-loss", "world/any-split-update", "scaling/overflow-skips"} <= mended.results("pass").keys()
    assert "gradient_clip_val is overridden" in " ".join(mended.report["subjects"][0]["notes"])


def test_a_module_of_the_older_package_that_builds_its_own_model(isoloss, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_MODEL)
    options = ("model_name=net", "loss_name=nll", 'init={"width": 2}', "precision=32-true")
    chosen = ("--property=accumulation/equal-tokens-*", "--property=state/evaluation", "--cases", 1, *QUICK)
    command = ("check", "mine.py:Mine", *chosen, *(f"--option={o}" for o in options))
    run = isoloss(*command)
    assert (run.status, run.verdicts()) == (3, {"error"})
    assert "add --option model_kind=hf" in " ".join(run.out.split())
    assert "Traceback" not in run.out + run.err

    run = isoloss(*command, "--option=model_kind=hf")
    assert run.results("pass").keys() == {"accumulation/equal-tokens-update", "state/evaluation"}
    assert run.causes() == {"loss-last-micro-batch": {"accumulation/equal-tokens-loss"}}


def test_a_loss_that_is_not_logged_is_an_error(isoloss, root):
    subject = f"{root}/examples/lightning_module.py:Textbook"
    run = isoloss("check", subject, "--property", "accumulation/equal-tokens-loss", "--option", "loss_name=nll")
    assert run.status == 3
    assert "which has train_loss" in run.results("error")["accumulation/equal-tokens-loss"]["message"]
