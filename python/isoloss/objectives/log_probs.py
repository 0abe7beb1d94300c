"""The plain policy gradient."""

import torch

from isoloss.objectives.predictions import Batch, Forward, log_probs_of, response_of


def loss_sums(forward: Forward, batch: Batch, dtype: torch.dtype) -> Batch:
    losses = -batch["advantages"].to(dtype) * log_probs_of(forward(batch["input_ids"]), batch, dtype)
    return {"loss": losses[response_of(batch)].sum()}
