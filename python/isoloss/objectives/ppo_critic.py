"""PPO's clipped value loss."""

import torch

from isoloss.objectives.predictions import Batch, Forward, response_of, values_of


def loss_sums(forward: Forward, batch: Batch, dtype: torch.dtype) -> Batch:
    values = values_of(forward(batch["input_ids"]), dtype)
    old, returns = batch["old_values"].to(dtype), batch["returns"].to(dtype)
    clipped = old + (values - old).clamp(-0.2, 0.2)
    losses = 0.5 * torch.max((values - returns) ** 2, (clipped - returns) ** 2)
    return {"loss": losses[response_of(batch)].sum()}
