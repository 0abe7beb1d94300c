"""The right causal-LM and two-headed losses, for subjects that leave the loss to their user."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor


def causal_lm_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over targets in fp32, and 0 without any."""
    targets = labels[:, 1:].flatten()
    total = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets, reduction="sum")
    return total / (targets != -100).sum().clamp(min=1)


def counts(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    targets = (batch["labels"][:, 1:] != -100).sum()
    return {"lm": targets, "value": batch["value_mask"].sum()} if "value_mask" in batch else {"loss": targets}


def losses(output: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    if "value_mask" in batch:
        logits, values = output
        errors = (values[:, :-1].float() - batch["returns"])[batch["value_mask"]]
        return {"lm": causal_lm_loss(logits, batch["labels"]), "value": errors.square().mean()}
    first = output["loss"] if isinstance(output, dict) else output[0] if isinstance(output, tuple) else output
    return {"loss": first if first.dim() == 0 else causal_lm_loss(first, batch["labels"])}
