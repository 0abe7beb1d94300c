"""Each objective as a user would write it: every term's summed losses, and what its mean divides by."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Batch = dict[str, Tensor]


def counts(case: Any, batch: Batch) -> dict[str, int]:
    if case.objective == "reward":
        return {"loss": len(batch["chosen_ids"])}
    return {name: int(count) for name, count in case.counts(batch).items()}


def pairwise_reward(chosen_ids: Tensor, rejected_ids: Tensor, chosen: Tensor, rejected: Tensor) -> Tensor:
    differs = chosen_ids != rejected_ids
    span = (differs.cumsum(1) > 0) & ((chosen_ids != 0) | (rejected_ids != 0))
    span[~differs.any(1), -1] = True
    return (-F.logsigmoid(chosen - rejected) * span).sum(1) / span.sum(1)


def returns_of(log_probs: Tensor, values: Tensor, batch: Batch, response: Tensor) -> Tensor:
    last = response & (response.flip(1).cumsum(1).flip(1) == 1)
    rewards = -0.1 * (log_probs - batch["reference_log_probs"]) + last * batch["score"].clamp(-5, 5)
    rewards, values = rewards * response, values * response
    deltas = rewards + F.pad(values[:, 1:], (0, 1)) - values
    advantages = [deltas[:, -1]]
    for delta in deltas.unbind(1)[-2::-1]:
        advantages.append(delta + 0.95 * advantages[-1])
    return torch.stack(advantages[::-1], 1) + values


def loss_sums(case: Any, forward: Callable[[Tensor], Any], batch: Batch, dtype: torch.dtype = torch.float32) -> Batch:
    """`forward(input_ids)` runs the model. The losses are computed in `dtype`."""
    batch = {name: each.to(dtype) if each.is_floating_point() else each for name, each in batch.items()}
    if case.objective == "reward":
        chosen, rejected = (forward(batch[name])[1].to(dtype) for name in ("chosen_ids", "rejected_ids"))
        return {"loss": pairwise_reward(batch["chosen_ids"], batch["rejected_ids"], chosen, rejected).sum()}

    output = forward(batch["input_ids"])
    labels = batch["labels"][:, 1:]
    response = labels != -100
    first = output["loss"] if isinstance(output, dict) else output[0] if isinstance(output, tuple) else output
    if first.dim() == 0:
        return {"loss": first * response.sum()}
    log_probs = -F.cross_entropy(first[:, :-1].to(dtype).transpose(1, 2), labels, reduction="none")
    if case.objective == "causal-lm":
        return {"loss": -log_probs.sum()}

    values: Any = output[1][:, :-1].to(dtype) if isinstance(output, tuple) else None
    if case.objective == "two-heads":
        return {"lm": -log_probs.sum(), "value": (values - batch["returns"])[batch["value_mask"]].square().sum()}
    if case.objective == "log-probs":
        losses = -batch["advantages"] * log_probs
    elif case.objective == "ppo-actor":
        ratio = (log_probs - batch["old_log_probs"]).exp()
        losses = -torch.min(batch["advantages"] * ratio, batch["advantages"] * ratio.clamp(0.8, 1.2))
    elif case.objective == "ppo-critic":
        clipped = batch["old_values"] + (values - batch["old_values"]).clamp(-0.2, 0.2)
        losses = 0.5 * torch.max((values - batch["returns"]) ** 2, (clipped - batch["returns"]) ** 2)
    else:
        losses = 0.5 * (values - returns_of(log_probs, values, batch, response).detach()) ** 2
    return {"loss": losses[response].sum()}
