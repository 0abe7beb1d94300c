"""GRPO, as a mean over all tokens."""

import torch

from isoloss.objectives.answers import answer_mask, grpo_token_losses
from isoloss.objectives.predictions import Batch, Forward


def counts(batch: Batch) -> Batch:
    return {"loss": answer_mask(batch).sum()}


def loss_sums(forward: Forward, batch: Batch, dtype: torch.dtype) -> Batch:
    return {"loss": grpo_token_losses(forward, batch, dtype).sum()}
