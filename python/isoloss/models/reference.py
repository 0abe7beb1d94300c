"""The loss and gradient that the user's model should give, worked out from its logits."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isoloss.errors import Unsupported
from isoloss.models.inputs import NO_TARGET, Inputs, Sample, collate

Batch = dict[str, Tensor]


def take_gradient(model: nn.Module) -> dict[str, Tensor]:
    gradient = {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        for name, parameter in model.named_parameters()
    }
    model.zero_grad()
    return gradient


@dataclasses.dataclass(frozen=True)
class Reference:
    model: nn.Module
    style: str
    inputs: Inputs
    label_smoothing: float = 0
    has_router_loss: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The logits, and the model's own loss if it has one. A span's logits are [B, T, 2]."""
        # Some models write to their labels.
        batch = {
            key: each.to(self.dtype if each.is_floating_point() else each.dtype, copy=True)
            for key, each in batch.items()
        }
        output: Any
        if self.style == "hf":
            output = self.model(**batch)
            if not isinstance(output, Mapping) or output.get("loss") is None:
                raise Unsupported("this subject needs a model that returns its own loss and its logits, by name")
            logits, loss = output.get("logits"), output["loss"]
            if "start_logits" in output:
                logits = torch.stack([output["start_logits"], output["end_logits"]], 2)
        else:
            logits, loss = self.model(batch["input_ids"], batch["attention_mask"], batch["labels"]), None
        if not isinstance(logits, Tensor) or (self.inputs.is_per_token and logits.shape[:-1] != batch["labels"].shape):
            raise Unsupported(
                f"it does not return one row of logits for each {'token' if self.inputs.is_per_token else 'sample'}"
            )
        return logits, loss

    def row_sums(self, logits: Tensor, batch: Batch) -> Tensor:
        """Each sample's summed losses."""
        if self.inputs.task == "span":
            positions = torch.stack([batch["start_positions"], batch["end_positions"]], 1)
            return F.cross_entropy(logits, positions, reduction="none").mean(1)
        labels = batch["labels"]
        if self.inputs.task in ("scores", "tags"):
            loss = F.mse_loss if self.inputs.task == "scores" else F.binary_cross_entropy_with_logits
            return loss(logits, labels.to(logits.dtype).view_as(logits), reduction="none").mean(1)
        if self.inputs.task == "class":
            logits, labels = logits[:, None], labels[:, None]
        if self.inputs.shifts:
            logits, labels = logits[:, :-1], labels[:, 1:]
        is_target = labels != NO_TARGET
        losses = F.cross_entropy(
            logits[is_target], labels[is_target], reduction="none", label_smoothing=self.label_smoothing
        )
        return logits.new_zeros(labels.shape).masked_scatter(is_target, losses).sum(1)

    def mean(self, logits: Tensor, batch: Batch) -> Tensor:
        is_target = batch["labels"][:, int(self.inputs.shifts) :] != NO_TARGET if self.inputs.is_per_token else None
        return self.row_sums(logits, batch).sum() / (len(logits) if is_target is None else is_target.sum())

    def rows(self, batch: Batch) -> list[Tensor]:
        """Each term's sum for each sample. Some models cast their logits to fp32."""
        if not self.has_router_loss:
            return [self.row_sums(self.forward(batch)[0].to(self.dtype), batch)]
        # The router's loss is what the model's own has beyond the cross-entropy, with labels that leave neither 0/0.
        labelled = batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, NO_TARGET)}
        logits, own = self.forward(labelled)
        assert own is not None
        router = own - dataclasses.replace(self, label_smoothing=0).mean(logits.to(own.dtype), labelled)
        return [self.row_sums(logits.to(self.dtype), batch), router.to(self.dtype) * batch["attention_mask"].sum(1)]

    def unsplit(self, batches: Sequence[list[Sample]], shares: Tensor, further_padding: int = 0) -> Tensor:
        """Each term's sum in each micro-batch, from one pass. Their sum by `shares` adds to the model's gradient."""
        batch = collate([sample for samples in batches for sample in samples], further_padding)
        with torch.set_grad_enabled(bool(shares.any())):
            parts = torch.stack(self.rows(batch)).split([len(samples) for samples in batches], 1)
            sums = torch.stack([part.sum(1) for part in parts], 1)
            if shares.any():
                (sums * shares.to(sums.dtype)).sum().backward()
        return sums.detach()

    def split(self, batches: Sequence[list[Sample]], shares: Tensor) -> Tensor:
        """The same, from a pass for each micro-batch."""
        return torch.cat([self.unsplit([samples], shares[:, [index]]) for index, samples in enumerate(batches)], 1)
