"""Two LightningModules, which know nothing of isoloss.    isoloss check examples/lightning_module.py:Textbook

isoloss passes its model as the argument `model`, reads the logged `train_loss`, and trains with plain SGD in the place
of `configure_optimizers`.
"""

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Textbook(lightning.LightningModule):  # type: ignore[misc]
    """Under accumulation it takes a mean of means, and logs only a window's last micro-batch."""

    def __init__(self, model: nn.Module, lr: float = 3e-4) -> None:
        super().__init__()
        self.model = model
        self.lr = lr

    def loss(self, batch: dict[str, Tensor], reduction: str = "mean") -> Tensor:
        logits = self.model(batch["input_ids"], batch["attention_mask"])
        targets = batch["labels"][:, 1:].flatten()
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets, reduction=reduction)

    def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
        loss = self.loss(batch)
        self.log("train_loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class WholeWindow(Textbook):
    """Logs and trains on the mean over all targets of a step, on all ranks.

    A module sees one micro-batch at a time, so it keeps a running mean. When new targets arrive, the loss and the
    gradient so far shrink to their share of the new count.
    """

    count: Tensor
    so_far: Tensor
    factor = 0.0

    def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
        total = self.loss(batch, "sum")
        if index % self.trainer.accumulate_grad_batches == 0:
            self.count = self.so_far = torch.zeros_like(total)
        earlier = self.count
        self.count = earlier + self.trainer.strategy.reduce((batch["labels"][:, 1:] != -100).sum(), reduce_op="sum")
        divisor = self.count.clamp(min=1)
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad *= earlier / divisor
        share: Tensor = total / divisor
        self.so_far = self.so_far * earlier / divisor + share.detach()
        self.log("train_loss", self.so_far, sync_dist=True, reduce_fx="sum")
        # Lightning divides by the accumulation count, and DDP by the number of ranks.
        return share * int(self.trainer.accumulate_grad_batches * self.trainer.world_size)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.factor = self.fp16_factor()

    def lr_scheduler_step(self, scheduler: torch.optim.lr_scheduler.LRScheduler, metric: object) -> None:
        if self.fp16_factor() >= self.factor:  # The factor falls exactly when the step was skipped.
            scheduler.step()

    def fp16_factor(self) -> float:
        return float(self.trainer.scaler.get_scale()) if self.trainer.scaler else 1.0
