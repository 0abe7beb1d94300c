"""Draws the inputs of one case, and calls a loss function on them. It needs only torch: repro scripts copy it."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DEFAULTS = {"label_smoothing": 0, "z_loss": 0, "softcap": 0, "reduction": "mean", "ignore_index": -100, "shift": False}


def draw(case: SimpleNamespace) -> SimpleNamespace:
    random = torch.Generator().manual_seed(case.seed)
    logits = torch.randn(case.rows, case.vocab, generator=random) * case.spread + case.centre
    labels = torch.randint(int(case.ignore_index == 0), case.vocab, (case.rows,), generator=random)
    labels[-1] = case.vocab - 1
    masked = torch.rand(logits.shape, generator=random) < case.masked
    logits[masked.scatter(1, labels.roll(-case.shift)[:, None], False)] = -torch.inf
    order = torch.randperm(case.rows - case.shift, generator=random)
    if case.rows > 64:  # Later rows are ignored more often, so that chunks of rows have uneven counts.
        order = (order * torch.linspace(1, 0.2, len(order))).argsort()
    ignored = order[: case.ignored]
    labels[ignored + case.shift] = case.ignore_index
    varied = torch.rand(case.rows - case.shift, generator=random) if case.reduction == "none" else torch.ones(1)
    return SimpleNamespace(
        logits=logits.to(DTYPES[case.dtype]),
        labels=labels,
        ignored=ignored,
        upstream=varied * case.upstream,
        weight=torch.rand(case.vocab, generator=random) * 0.9 + 0.1,
    )


def laid_out(values: Tensor, strides: str) -> Tensor:
    """A copy with these strides. The gaps hold NaN, except between far rows, where no memory is touched."""
    rows, width = values.shape
    if strides == "far":
        return values.new_empty(2**31 + 128 + width).as_strided((rows, width), (2**30 + 64, 1)).copy_(values)
    steps = {"dense": (width, 1), "padded": (width + 3, 1), "every-other": (2 * width, 2), "transposed": (1, rows)}
    memory = values.new_full((2 * rows * (width + 3),), torch.nan)
    return memory.as_strided((rows, width), steps[strides], int(strides == "padded")).copy_(values)


def keywords(function: Callable[..., Any], case: SimpleNamespace, weight: Tensor) -> dict[str, Any]:
    given = {name: getattr(case, name) for name, default in DEFAULTS.items() if getattr(case, name) != default}
    if case.weight:
        given["weight"] = weight
    if case.normalizer:
        given["normalizer"] = case.normalizer
    if "group" in inspect.signature(function).parameters:
        given["group"] = dist.group.WORLD
    return given


def call(function: Callable[..., Any], case: SimpleNamespace, rank: int, device: str) -> SimpleNamespace:
    """The inputs, this rank's loss and gradient, and which input the function changed, if any."""
    inputs = draw(case)
    cuts = [case.vocab * i**2 // case.shards**2 for i in range(1, case.shards)]
    values = inputs.logits.tensor_split(cuts if case.uneven_shards else case.shards, 1)[rank].clone()
    if case.poisoned:
        values[inputs.ignored] = torch.nan
    memory, labels = laid_out(values.to(device), case.strides), inputs.labels.to(device, copy=True)
    result = SimpleNamespace(inputs=inputs, gradient=torch.zeros_like(values), changed="")

    class Model(torch.autograd.Function):
        """The logits are no leaf, as in training, and keep their strides."""

        @staticmethod
        def forward(context: Any, weights: Tensor) -> Tensor:
            return (memory[None] if case.shift else memory).detach()

        @staticmethod
        def backward(context: Any, *gradients: Tensor) -> None:
            result.gradient = gradients[0].reshape(values.shape).to("cpu", copy=True)

    def note_changes(when: str) -> None:
        for name, now, before in (("logits", memory, values), ("labels", labels, inputs.labels)):
            if not result.changed and not torch.allclose(now.cpu(), before, rtol=0, atol=0, equal_nan=True):
                result.changed = f"the {when} pass changed the {name}"

    logits = Model.apply(torch.zeros((), device=device, requires_grad=True))
    loss = function(
        logits, labels[None] if case.shift else labels, **keywords(function, case, inputs.weight.to(device))
    )
    if not isinstance(loss, Tensor):
        raise TypeError(f"a loss function must return one tensor, but this one returned a {type(loss).__name__}")
    result.loss = loss.detach().flatten().to("cpu", torch.float64, copy=True)
    note_changes("forward")
    if loss.numel() == len(inputs.upstream):
        # The loss may be fp16, where a factor of 65536 is not finite.
        (loss.flatten().double() * inputs.upstream.to(device)).sum().backward()
    note_changes("backward")
    return result


def exact(case: SimpleNamespace, inputs: SimpleNamespace) -> tuple[Tensor, Tensor]:
    """The loss and the gradient in float64."""
    logits = inputs.logits.double().requires_grad_()
    z, labels = logits[: case.rows - case.shift], inputs.labels[int(case.shift) :]
    z = case.softcap * torch.tanh(z / case.softcap) if case.softcap else z
    weight = inputs.weight.double() if case.weight else torch.ones(case.vocab, dtype=torch.float64)
    counts = labels != case.ignore_index
    loss = counts * case.z_loss * z.logsumexp(1) ** 2 + torch.nn.functional.cross_entropy(
        z, labels, weight, ignore_index=case.ignore_index, reduction="none", label_smoothing=case.label_smoothing
    )
    if case.reduction != "none":
        divisor = 1 if case.reduction == "sum" else case.normalizer or float(weight[labels[counts]].sum()) or 1
        loss = loss.sum(0, keepdim=True) / divisor
    loss.backward(inputs.upstream.double())
    return loss.detach(), logits.grad
