"""Two LightningModules, which know nothing of isoloss.    isoloss check examples/lightning_module.py:Textbook

isoloss passes its model as the argument `model`, reads the logged `train_loss`, and trains with plain SGD in the place
of `configure_optimizers`.
"""

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Textbook(lightning.LightningModule):  # type: ignore[misc]
    """Under accumulation it logs only a window's last micro-batch, and an epoch's short last window counts for less."""

    def __init__(self, model: nn.Module, lr: float = 3e-4) -> None:
        super().__init__()
        self.model = model
        self.lr = lr

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        logits = self.model(batch["input_ids"], batch["attention_mask"])
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), batch["labels"][:, 1:].flatten())

    def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
        loss = self.loss(batch)
        self.log("train_loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class WholeWindow(Textbook):
    """Logs and trains on the mean over the micro-batches that a window really has."""

    so_far: Tensor

    def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
        full = self.trainer.accumulate_grad_batches
        first = index - index % full
        share: Tensor = self.loss(batch) / min(full, int(self.trainer.num_training_batches) - first)
        self.so_far = share.detach() if index == first else self.so_far + share.detach()
        self.log("train_loss", self.so_far, sync_dist=True)
        return share * int(full)  # Lightning divides by the full count.
