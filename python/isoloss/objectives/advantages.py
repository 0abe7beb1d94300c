"""The squared error of the values against returns that come from rewards and advantages, and get no gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from isoloss.objectives.predictions import Batch, Forward, log_probs_of, response_of, values_of


def returns_of(log_probs: Tensor, values: Tensor, batch: Batch) -> Tensor:
    response = response_of(batch)
    last = response & (response.flip(1).cumsum(1).flip(1) == 1)
    reference, score = batch["reference_log_probs"].to(values.dtype), batch["score"].to(values.dtype)
    rewards = -0.1 * (log_probs - reference) + last * score.clamp(-5, 5)
    rewards, values = rewards * response, values * response
    deltas = rewards + F.pad(values[:, 1:], (0, 1)) - values
    advantages = [deltas[:, -1]]
    for delta in deltas.unbind(1)[-2::-1]:
        advantages.append(delta + 0.95 * advantages[-1])
    return torch.stack(advantages[::-1], 1) + values


def loss_sums(forward: Forward, batch: Batch, dtype: torch.dtype) -> Batch:
    output = forward(batch["input_ids"])
    values = values_of(output, dtype)
    returns = returns_of(log_probs_of(output, batch, dtype), values, batch).detach()
    return {"loss": (0.5 * (values - returns) ** 2)[response_of(batch)].sum()}
