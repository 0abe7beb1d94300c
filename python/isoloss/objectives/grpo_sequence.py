"""GRPO, as a mean over answers of each one's mean."""

import torch

from isoloss.objectives.answers import answer_mask, grpo_token_losses
from isoloss.objectives.predictions import Batch, Forward


def counts(batch: Batch) -> dict[str, int]:
    return {"loss": 2 * len(batch["input_ids"])}


def loss_sums(forward: Forward, batch: Batch, dtype: torch.dtype) -> Batch:
    return {"loss": (grpo_token_losses(forward, batch, dtype).sum(2) / answer_mask(batch).sum(2)).sum()}
