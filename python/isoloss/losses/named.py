"""The loss functions that `isoloss check-loss` knows by name, and the pair that stands for a fused op."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

OURS = ("cross_entropy", "cross_entropy_and_grad", "vocab_parallel_cross_entropy")
NAMES = (*OURS, "torch")


def _upcast(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    return F.cross_entropy(logits.float(), labels, weight, **options)


class _InOnePass(torch.autograd.Function):
    """The op must be told the upstream gradient, so the backward pass calls it again."""

    @staticmethod
    def forward(context: Any, logits: Tensor, call: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
        context.call = call
        return call()[0]

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor, None]:
        return context.call(grad_scale=upstream[0])[1], None


def _one_pass(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    shift: bool = False,
    normalizer: float | None = None,
) -> Tensor:
    arguments = dict(locals())
    op = importlib.import_module("isoloss.ops").cross_entropy_and_grad
    loss: Tensor = _InOnePass.apply(logits, lambda **scale: op(**arguments, **scale))
    return loss


def function_named(name: str) -> Callable[..., Tensor]:
    if name == "torch":
        return _upcast
    op: Callable[..., Tensor] = getattr(importlib.import_module("isoloss.ops"), name)
    return _one_pass if name == "cross_entropy_and_grad" else op
