"""Each token's log-probability and entropy under a linear head, a chunk of rows at a time.

With p = softmax(z), the entropy is H = -sum(p log p). The gradient of log p[y] is onehot(y) - p, and that of H is
-p (log p + H). The backward pass computes each chunk's logits again, so none are kept.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from isoloss.ops.cross_entropies import linear_cross_entropy

_OP = "linear_token_log_probs"
_CHUNK_VALUES = {"cpu": 1 << 23, "cuda": 1 << 26}  # of logits, of which a chunk holds up to three fp32 copies
_IGNORED = -100


def _chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, temperature: float) -> Iterator[Any]:
    """The rows of each chunk, their hidden states, and their log-probabilities in fp32."""
    step = max(64, _CHUNK_VALUES.get(hidden.device.type, _CHUNK_VALUES["cuda"]) // len(weight))
    for start in range(0, len(labels), step):
        rows = slice(start, start + step)
        # NaN in an ignored row must not reach the head's gradient.
        states = hidden[rows].masked_fill((labels[rows] == _IGNORED)[:, None], 0).to(weight.dtype)
        yield rows, states, F.linear(states, weight, bias).float().div_(temperature).log_softmax(-1)


def _for_products(tensor: Any) -> Any:
    """Without the instructions, 16-bit products on a CPU are many times slower than fp32 ones."""
    return tensor.float() if tensor is not None and tensor.device.type == "cpu" else tensor


def _finite(log_probs: Tensor) -> Tensor:
    return log_probs.clamp_(min=torch.finfo(torch.float32).min)  # so that a probability of 0 adds 0


class _LogProbsAndEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        chosen, entropy = (hidden.new_empty(len(labels), dtype=torch.float32) for _ in range(2))
        is_ignored = labels == _IGNORED
        with torch.autocast(hidden.device.type, enabled=False):
            for rows, _, log_probs in _chunks(hidden, _for_products(weight), _for_products(bias), labels, temperature):
                chosen[rows] = log_probs.gather(1, labels[rows].masked_fill(is_ignored[rows], 0)[:, None])[:, 0]
                entropy[rows] = -log_probs.exp().mul_(_finite(log_probs)).sum(1)
        chosen, entropy = chosen.masked_fill(is_ignored, 0), entropy.masked_fill(is_ignored, 0)
        context.save_for_backward(hidden, weight, bias, labels, entropy)
        context.temperature = temperature
        return chosen, entropy

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_chosen: Tensor, of_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, entropy = context.saved_tensors
        of_chosen, of_entropy = (
            each.where(labels != _IGNORED, 0)[:, None] / context.temperature for each in (of_chosen, of_entropy)
        )
        inputs = zip((hidden, weight, bias), context.needs_input_grad, strict=False)
        of_hidden, of_weight, of_bias = (
            torch.zeros_like(each, dtype=torch.float32) if wanted else None for each, wanted in inputs
        )
        head = _for_products(weight)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows, states, log_probs in _chunks(hidden, head, _for_products(bias), labels, context.temperature):
                probabilities = log_probs.exp()
                slopes = _finite(log_probs).add_(entropy[rows, None]).mul_(probabilities).mul_(-of_entropy[rows])
                slopes.addcmul_(probabilities, of_chosen[rows], value=-1)
                slopes.scatter_add_(1, labels[rows].clamp(min=0)[:, None], of_chosen[rows])
                if of_bias is not None:
                    of_bias += slopes.sum(0)
                slopes = slopes.to(head.dtype)
                if of_hidden is not None:
                    of_hidden[rows] = slopes @ head
                if of_weight is not None and head.dtype == torch.float32:
                    of_weight.addmm_(slopes.T, states)
                elif of_weight is not None:
                    of_weight += slopes.T @ states
        gradients = zip((of_hidden, of_weight, of_bias), (hidden, weight, bias), strict=True)
        return *(None if each is None else each.to(like.dtype) for each, like in gradients), None, None


def _check(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise ValueError(f"{_OP}: temperature must be positive and finite, but is {temperature}")
    if labels.dtype != torch.int64 or hidden.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(
            f"{_OP}: hidden must be fp32, bf16 or fp16 and labels int64, but got {hidden.dtype} and {labels.dtype}"
        )
    if any(each is not None and each.dtype != hidden.dtype for each in (weight, bias)):
        raise TypeError(f"{_OP}: head_weight and bias must be {hidden.dtype} like hidden")
    fits = weight.dim() == 2 and hidden.shape == (*labels.shape, weight.shape[1]) and len(weight) > 0
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        shapes = [list(each.shape) for each in (hidden, weight, labels, bias) if each is not None]
        raise ValueError(
            f"{_OP}: hidden, head_weight, labels and bias must be [..., H], [V, H], [...] and [V], but got {shapes}"
        )
    if labels.is_cpu and not torch.compiler.is_compiling():
        outside = labels[((labels < 0) | (labels >= len(weight))) & (labels != _IGNORED)]
        if len(outside):
            raise ValueError(f"{_OP}: labels must be in [0, {len(weight)}) or equal -100, but one is {int(outside[0])}")


@overload
def linear_token_log_probs(
    hidden: Tensor,
    head_weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = ...,
    temperature: float = ...,
    entropy: Literal[False] = ...,
) -> Tensor: ...
@overload
def linear_token_log_probs(
    hidden: Tensor,
    head_weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = ...,
    temperature: float = ...,
    entropy: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def linear_token_log_probs(
    hidden: Tensor,
    head_weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`token_log_probs(F.linear(hidden, head_weight, bias) / temperature, labels)`, without ever holding all logits.

    `entropy` adds each position's entropy. Both are fp32, have a gradient, and are 0 where the label is -100.
    """
    if torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden, head_weight, bias = hidden.to(dtype), head_weight.to(dtype), None if bias is None else bias.to(dtype)
    _check(hidden, head_weight, bias, labels, temperature)
    if temperature == 1 and not entropy:
        return -linear_cross_entropy(hidden, head_weight, labels, bias=bias, reduction="none")
    rows = hidden.reshape(labels.numel(), hidden.shape[-1])
    chosen, entropies = _LogProbsAndEntropy.apply(rows, head_weight, bias, labels.flatten(), temperature)
    return (chosen.view_as(labels), entropies.view_as(labels)) if entropy else chosen.view_as(labels)
