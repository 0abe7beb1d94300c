"""The loss and gradient that the user's model should give, worked out from its logits."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isoloss.errors import Unsupported
from isoloss.models.inputs import NO_TARGET, Sample, collate


def forward(model: nn.Module, style: str, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
    """The logits, and the model's own loss if it has one."""
    batch = {key: value.clone() for key, value in batch.items()}  # Some models write to their labels.
    output: Any
    if style == "hf":
        output = model(**batch)
        if not isinstance(output, Mapping) or output.get("loss") is None:
            raise Unsupported("this subject needs a model that returns its own loss and its logits, by name")
        logits, loss = output.get("logits"), output["loss"]
    else:
        logits, loss = model(batch["input_ids"], batch["attention_mask"], batch["labels"]), None
    if not isinstance(logits, Tensor) or logits.shape[:-1] != batch["labels"].shape:
        raise Unsupported("it does not return one row of logits for each token")
    return logits, loss


def row_sums(logits: Tensor, labels: Tensor, shifts: bool, label_smoothing: float = 0) -> Tensor:
    """Each sample's summed token losses."""
    if shifts:
        logits, labels = logits[:, :-1], labels[:, 1:]
    is_target = labels != NO_TARGET
    losses = F.cross_entropy(logits[is_target], labels[is_target], reduction="none", label_smoothing=label_smoothing)
    return logits.new_zeros(labels.shape).masked_scatter(is_target, losses).sum(1)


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
    shifts: bool
    label_smoothing: float = 0

    def unsplit(self, batches: Sequence[list[Sample]], shares: Sequence[float], further_padding: int = 0) -> Tensor:
        """Each micro-batch's summed token losses, from one pass. Adds their weighted sum's gradient to the model's."""
        batch = collate([sample for samples in batches for sample in samples], further_padding)
        with torch.set_grad_enabled(any(shares)):
            logits, _ = forward(self.model, self.style, batch)
            # Some models cast their logits to fp32.
            logits = logits.to(next(self.model.parameters()).dtype)
            rows = row_sums(logits, batch["labels"], self.shifts, self.label_smoothing)
            sums = torch.stack([part.sum() for part in rows.split([len(samples) for samples in batches])])
            if any(shares):
                (sums * sums.new_tensor(shares)).sum().backward()
        return sums.detach()

    def split(self, batches: Sequence[list[Sample]], shares: Sequence[float]) -> Tensor:
        """The same, from a pass for each micro-batch."""
        return torch.cat([self.unsplit([samples], [share]) for samples, share in zip(batches, shares, strict=True)])
