"""The experts' load-balancing loss. The first four logits, with their bias, stand for a router's."""

import torch
from torch import Tensor

from isoloss.objectives.predictions import Batch, Forward, response_of


def router_logits(forward: Forward, batch: Batch) -> Tensor:
    logits: Tensor = forward(batch["input_ids"])
    return logits[:, :-1, :4][response_of(batch)].float() + batch["router_bias"][0]


def expert_counts(logits: Tensor) -> Tensor:
    return logits.topk(2).indices.flatten().bincount(minlength=4)


def loss_sums(forward: Forward, batch: Batch, dtype: torch.dtype) -> Batch:
    """A micro-batch that is not the whole step needs the step's `expert_counts`."""
    logits = router_logits(forward, batch)
    counts = batch.get("expert_counts", expert_counts(logits))
    fractions = 2 * counts / counts.sum().clamp(min=1)
    return {"loss": 4 * (fractions.to(dtype) * logits.to(dtype).softmax(1)).sum()}
