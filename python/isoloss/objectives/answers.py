"""What DPO and GRPO share. Each tensor is [2, B, T - 1]: the prompts' own answers, and then the other ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from isoloss.objectives.predictions import Batch, Forward, response_of


def answer_mask(batch: Batch) -> Tensor:
    return torch.stack([response_of(batch), batch["other_mask"].bool()])


def of_answers(batch: Batch, name: str, dtype: torch.dtype) -> Tensor:
    return torch.stack([batch[name], batch[f"other_{name}"]]).to(dtype)


def answer_log_probs(forward: Forward, batch: Batch, dtype: torch.dtype) -> Tensor:
    ids = torch.stack([batch["input_ids"], batch["other_ids"]])
    logits = torch.stack([forward(each)[:, :-1].to(dtype) for each in ids])
    return -F.cross_entropy(logits.movedim(3, 1), ids[:, :, 1:], reduction="none")


def grpo_token_losses(forward: Forward, batch: Batch, dtype: torch.dtype) -> Tensor:
    log_probs, rewards = answer_log_probs(forward, batch, dtype), batch["rewards"].T[..., None]
    advantages = ((rewards - rewards.mean(0)) / (rewards.std(0) + 1e-4)).to(dtype)
    old = of_answers(batch, "old_log_probs", dtype) if "old_log_probs" in batch else log_probs.detach()
    ratio = ((log_probs - old) * answer_mask(batch)).exp()
    apart = (of_answers(batch, "reference_log_probs", dtype) - log_probs) * answer_mask(batch)
    gains = torch.min(advantages * ratio, advantages * ratio.clamp(0.8, 1.2))
    return (0.04 * (apart.exp() - apart - 1) - gains) * answer_mask(batch)
