"""PPO's clipped policy loss."""

import torch

from isoloss.objectives.predictions import Batch, Forward, log_probs_of, response_of


def loss_sums(forward: Forward, batch: Batch, dtype: torch.dtype) -> Batch:
    ratio = (log_probs_of(forward(batch["input_ids"]), batch, dtype) - batch["old_log_probs"].to(dtype)).exp()
    advantages = batch["advantages"].to(dtype)
    losses = -torch.min(advantages * ratio, advantages * ratio.clamp(0.8, 1.2))
    return {"loss": losses[response_of(batch)].sum()}
