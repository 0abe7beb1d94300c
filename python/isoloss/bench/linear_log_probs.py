"""Each token's log-probability and entropy under a bf16 head, with both gradients, as GRPO takes them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isoloss import ops
from isoloss.bench.linear_cross_entropy import head_problem, too_slow
from isoloss.bench.measure import Contender

_TEMPERATURE = 0.7


def _eager(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = F.linear(hidden, weight)
    log_probs = (logits.to(torch.promote_types(logits.dtype, torch.float32)) / _TEMPERATURE).log_softmax(-1)
    is_target = labels != -100
    chosen = log_probs.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return chosen * is_target, -(log_probs.exp() * log_probs).sum(1) * is_target


def contenders(rows: int, width: int, vocab: int, device: str) -> list[Contender]:
    hidden, weight, labels = head_problem(rows, width, vocab, device, is_half_ignored=True)

    def gradients(function: Callable[..., Any], dtype: torch.dtype, some: slice = slice(None)) -> tuple[Tensor, ...]:
        chosen, entropy = function(hidden[some].to(dtype), weight.to(dtype), labels[some])
        return torch.autograd.grad(chosen.sum() + 0.1 * entropy.sum(), (hidden, weight))

    right = gradients(_eager, torch.float64, slice(256))[0][:256].double()

    def check(result: tuple[Tensor, ...]) -> tuple[float, bool]:
        error = float((result[0][:256] - right).norm() / right.norm())
        return error, error < 3e-2

    def contender(name: str, role: Any, function: Callable[..., Any], dtype: torch.dtype, **more: Any) -> Contender:
        return Contender(name, role, lambda: gradients(function, dtype), check, warms_up=True, **more)

    torch.compiler.reset()
    ours = functools.partial(ops.linear_token_log_probs, temperature=_TEMPERATURE, entropy=True)
    all_, slow = [contender("linear_token_log_probs", "ours", ours, torch.bfloat16)], too_slow(hidden, weight)
    for name, peer in {"eager": _eager, "torch.compile": torch.compile(_eager, dynamic=False)}.items():
        all_.append(contender(name, "peer", peer, torch.bfloat16, declined=slow))
        if device == "cpu":
            all_.append(contender(f"{name} in fp32", "peer", peer, torch.float32))
    return all_
