"""Lightning's Trainer under DDP, with a module as its manual writes one, or with the user's own."""

import importlib
import inspect
import os
from typing import Any

import lightning.pytorch
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

import isoloss
from isoloss.adapters.lightning_module import loss_among, package_of, users_module
from isoloss.adapters.lightning_options import FIXES, configure


class Module(lightning.pytorch.LightningModule):
    def __init__(self, case: isoloss.Case, model: nn.Module) -> None:
        super().__init__()
        self.case = case
        self.model = model
        self.window: list[dict[str, Tensor]] = []

    def losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        output = self.model(batch["input_ids"], batch["attention_mask"], batch["labels"])
        self.case.report_forward(output)
        return self.case.losses(output, batch)

    def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
        logged = means = self.losses(batch)
        if self.case.variant == "window-log":
            earlier = self.window if index % self.case.accumulation_steps else []
            self.window = [*earlier, {name: mean.detach() for name, mean in means.items()}]
            logged = {name: torch.stack([each[name] for each in self.window]).mean() for name in means}
            self.log_dict({f"term/{name}": mean for name, mean in logged.items()}, sync_dist=True)
        self.log("loss", self.case.total(logged), sync_dist=True)
        return self.case.total(means)

    def validation_step(self, batch: dict[str, Tensor], index: int) -> None:
        self.log("val_loss", self.case.total(self.losses(batch)), batch_size=len(batch["input_ids"]), sync_dist=True)


class Report(lightning.pytorch.loggers.Logger):
    """Sees what TensorBoard or any other logger would."""

    name = "isoloss"
    version = 0

    def __init__(self, case: isoloss.Case, model: nn.Module, scaler: Any) -> None:
        super().__init__()
        self.case = case
        self.model = model
        self.scaler = scaler
        self.names: set[str] = set()
        self.has_reported = False

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        pass

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        self.names |= metrics.keys() - {"epoch"}
        loss = loss_among(self.case, metrics)
        if loss is not None:
            self.has_reported = True
            terms = {name: metrics[f"term/{name}"] for name in self.case.terms if f"term/{name}" in metrics}
            self.case.report(loss, self.model, terms=terms, scale=self.scaler.get_scale() if self.scaler else None)

    def require_loss(self) -> None:
        if not self.has_reported:
            logged = ", ".join(sorted(self.names)) or "nothing"
            remedy = "log it with self.log, and name it with --option loss_name=NAME or val_loss_name=NAME"
            raise isoloss.SetupError(f"found no loss of a step in the module's log, which has {logged}; {remedy}")


def plain_sgd(case: isoloss.Case, model: nn.Module) -> dict[str, Any]:
    optimizer = torch.optim.SGD(model.parameters(), lr=case.lr, momentum=case.momentum)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, case.lr_decay)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def ranks_on_each_node(case: isoloss.Case) -> int:
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    if here < case.world_size:
        counts = [0] * case.world_size
        dist.all_gather_object(counts, here)
        if len(set(counts)) > 1:
            raise isoloss.Unsupported("Lightning needs the same number of ranks on every node")
    return here


def build(case: isoloss.Case, epochs: int) -> tuple[Any, Any]:
    model = case.model()
    module = users_module(case, model) if "module" in case.options else Module(case, model)
    module.configure_optimizers = lambda: plain_sgd(case, module)
    pl = importlib.import_module(package_of(type(module)))

    # The ranks are already running, as under torchrun.
    plugins = [importlib.import_module(f"{pl.__name__}.plugins.environments").TorchElasticEnvironment()]
    scaler = None
    if case.dtype == torch.float16:
        # On a CPU, precision="16-mixed" would become bf16.
        scaler = torch.amp.GradScaler(
            case.device.type, case.loss_scale or 1, growth_interval=case.growth_interval or 2000
        )
        plugins.append(pl.plugins.MixedPrecision("16-mixed", case.device.type, scaler))
    devices = ranks_on_each_node(case)
    try:
        trainer = pl.Trainer(
            accelerator=case.device.type,
            devices=devices,
            num_nodes=case.world_size // devices,
            strategy=pl.strategies.DDPStrategy(find_unused_parameters=case.has_unused_parameters),
            precision="bf16-mixed" if case.dtype == torch.bfloat16 else None,
            plugins=plugins,
            accumulate_grad_batches=case.accumulation_steps if not case.evaluating else 1,
            gradient_clip_val=case.max_grad_norm,
            max_epochs=epochs,
            limit_val_batches=1.0 if case.evaluating else 0,
            use_distributed_sampler=case.evaluating,  # In training it would shuffle.
            logger=Report(case, module if case.is_own_reference else model, scaler),
            log_every_n_steps=1,
            default_root_dir=case.folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **case.options.get("trainer", {}),
        )
    except Exception as error:
        raise isoloss.SetupError(f"Lightning {pl.__version__} refused the Trainer's arguments: {error}") from error
    if trainer.world_size != case.world_size:
        raise isoloss.SetupError(f"Lightning sees {trainer.world_size} of the {case.world_size} ranks")
    return trainer, module


def loader(windows: list[list[dict[str, Tensor]]]) -> DataLoader[Any]:
    batches: Any = [batch for window in windows for batch in window]
    return DataLoader(batches, batch_size=None)


def evaluate(case: isoloss.Case) -> None:
    trainer, module = build(case, epochs=1)
    samples: Any = case.samples()
    trainer.validate(module, DataLoader(samples, case.micro_batch_size, collate_fn=case.collate), verbose=False)
    trainer.logger.require_loss()


@isoloss.subject(
    variant="self-log",
    averages_means=True,
    cases=3,
    fixes=FIXES,
    configure=lambda options: configure(options, "self-log"),
)
@isoloss.subject(
    variant="window-log",
    cases=3,
    uniform_rows=True,
    fixes=FIXES,
    configure=lambda options: configure(options, "window-log"),
)
def train(case: isoloss.Case) -> None:
    if case.evaluating:
        return evaluate(case)
    windows = case.windows()
    trainer, module = build(case, epochs=1)
    if "module" not in case.options and not case.resume_after:
        case.expect_inputs(module.model)
    trainer.fit(module, loader(windows[: case.resume_after]))
    trainer.logger.require_loss()
    if case.resume_after:
        # The manual advises resuming from the end of an epoch, so the remaining steps are a second one.
        trainer.save_checkpoint(case.folder / "last.ckpt")
        trainer, module = build(case, epochs=2)
        trusting = {"weights_only": False} if "weights_only" in inspect.signature(trainer.fit).parameters else {}
        trainer.fit(module, loader(windows[case.resume_after :]), ckpt_path=case.folder / "last.ckpt", **trusting)
