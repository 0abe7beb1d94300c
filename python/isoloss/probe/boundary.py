"""Reads a loss that has no `log_softmax` node: a compiled graph, or a fused function.

All that shows is what goes in and what comes out. So the probe works out the token losses of each pairing of logits and
labels that it sees there, and keeps the one that gives the function's own result. If none does, the loss is unread.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import split_losses
from .token_losses import HALVES, Tokens

_CHUNK_VALUES = 1 << 20
_MOST_LABEL_TENSORS = 6


@dataclasses.dataclass
class _Pairing:
    labels: Tensor  # negative where they are ignored
    losses: Tensor
    classes: int
    is_rounded: bool


def _pairings(features: Tensor, head: tuple[Tensor, Tensor | None] | None, given: Sequence[Tensor]) -> list[_Pairing]:
    """`features` are logits, or what `head` makes logits of. Only a few rows of those exist at a time."""
    shape, classes = features.shape[:-1], len(head[0]) if head else features.shape[-1]
    choices = []
    for labels in given:
        if labels.numel() == shape.numel() and (labels.shape == shape or 1 in (labels.dim(), len(shape))):
            choices.append(labels)
        if labels.dim() == 2 and labels.shape[1] > 1 and labels.shape == shape:
            choices.append(torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100))
        elif labels.dim() == 2 and labels[:, 1:].shape == shape:
            choices.append(labels[:, 1:])
    if not choices or classes < 2:
        return []
    stacked = torch.stack([each.flatten() for each in choices], 1).to(features.device)
    rows, losses = max(1, _CHUNK_VALUES // classes), []
    blocks = [features.flatten(0, -2)] if features.is_contiguous() or features.dim() == 2 else features.flatten(0, -3)
    parts = [part for block in blocks for part in block.split(rows)]
    for part, labels in zip(parts, stacked.split([len(part) for part in parts]), strict=True):
        logits = (torch.nn.functional.linear(part.to(head[0].dtype), *head) if head else part).float()
        losses.append(logits.logsumexp(1, keepdim=True) - logits.gather(1, labels.clamp(0, classes - 1)))
    is_rounded = features.dtype in HALVES or (head is not None and torch.is_autocast_enabled(features.device.type))
    return [
        _Pairing(each.where(each < classes, -100), column.view(each.shape), classes, is_rounded)
        for each, column in zip(choices, torch.cat(losses).unbind(1), strict=True)
    ]


def _tensors(values: Any) -> list[Tensor]:
    items = values if isinstance(values, list | tuple) else [values]
    return [each for each in items if type(each) in (Tensor, torch.nn.Parameter) and each.layout == torch.strided]


class Boundary:
    """One call of an autograd function that takes whole numbers, which may be labels."""

    def __init__(self, arguments: Sequence[Any], is_compiled: bool) -> None:
        tensors = _tensors(arguments)
        self.is_compiled = is_compiled
        self.integers = [each for each in tensors if each.dtype == torch.int64 and each.dim() in (1, 2)]
        self.integers = [each.clone() for each in self.integers[:_MOST_LABEL_TENSORS]]
        self.scalars = [each.detach().clone() for each in tensors if each.numel() == 1]
        self.scalars += [each for each in arguments if type(each) in (int, float)]
        self.pairings: list[_Pairing] = []
        self.results: dict[int, Tensor] = {}  # by their number among the node's outputs
        self.gradients: dict[int, Tensor] = {}
        self.of_shard: tuple[Tokens, Tensor] | None = None
        floats = [each for each in tensors if each.is_floating_point()] if self.integers else []
        # The function may overwrite its logits, so they are read before it runs.
        activations = [each.detach() for each in floats if each.dim() > 1 and each.grad_fn is not None]
        self._try(activations, None)
        for head in [each.detach() for each in floats if each.dim() == 2] if len(floats) <= 4 else []:
            bias = next((each.detach() for each in floats if each.shape == head.shape[:1]), None)
            fitting = [
                each for each in activations if each.shape[-1] == head.shape[1] and each.data_ptr() != head.data_ptr()
            ]
            self._try(fitting, (head, bias))

    def _try(self, features: Sequence[Tensor], head: tuple[Tensor, Tensor | None] | None) -> None:
        for each in features[:3]:
            self.pairings += _pairings(each, head, self.integers)

    def note_outputs(self, outputs: Any) -> Any:
        """Gives the call's node, if any of its outputs could be a loss."""
        made = [each for each in _tensors(outputs) if each.grad_fn is not None] if self.integers else []
        sizes = {1, *(each.numel() for each in self.integers), *(each.numel() - len(each) for each in self.integers)}
        self.results = {each.output_nr: each.detach().clone() for each in made if each.numel() in sizes}
        if self.results and self.is_compiled:
            self._try(
                [each.detach() for each in _tensors(outputs) if each.is_floating_point() and each.dim() > 1], None
            )
        return made[0].grad_fn if self.results else None

    def note_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        self.gradients = {n: each.detach().clone() for n in self.results if (each := gradients[n]) is not None}

    def note_leaving(self, leaving: Sequence[Tensor | None], _: object) -> None:
        """Only with ranks can a vocabulary be split, and only then is the logits' gradient worth a look."""
        given = _tensors(leaving)
        if len(given) == len(self.gradients) == len(self.integers) == 1 and torch.distributed.is_initialized():
            ((n, weights),) = self.gradients.items()
            if weights.numel() > 1:
                self.of_shard = split_losses.of_function(self.results[n], weights, self.integers[0], given[0].detach())

    def tokens(self) -> list[Tokens]:
        """Called when the step has ended."""
        readings = (self._read(self.results[n], gradient) for n, gradient in self.gradients.items() if gradient.any())
        return [each for each in readings if each] or ([self.of_shard[0]] if self.of_shard and self.of_shard[1] else [])

    def _read(self, result: Tensor, gradient: Tensor) -> Tokens | None:
        matches = []
        for pairing, sign in itertools.product(self.pairings, (1, -1)):
            counted = pairing.labels >= 0
            losses, got = pairing.losses.double().where(counted, 0), sign * result.double()
            # A function may keep digits inside that its logits have lost.
            tolerance = 2e-2 if result.dtype in HALVES else 2e-3 if pairing.is_rounded else 2e-5
            if result.numel() == 1:
                divisors = [1.0, float(counted.sum()), *(float(each) for each in self.scalars)]
                ways = [
                    (float((got * each / losses.sum() - 1).abs()), counted / each) for each in divisors if each >= 1
                ]
                ways += [] if counted.any() else [(0.0, counted * 0.0)]
            else:
                got = _fitted(got, losses)
                ways = [(float((got - losses)[counted].norm() / losses.norm()) / 10, counted * 1.0)]
            upstream = sign * (gradient.float().view(()) if result.numel() == 1 else _fitted(gradient.float(), losses))
            matches += [(error, pairing, upstream * weights) for error, weights in ways if error <= tolerance]
        if not matches:
            return None
        _, best, weights = min(matches, key=lambda match: match[0])
        if len({(int((each != 0).sum()), f"{float(each.sum()):.4g}") for _, _, each in matches}) > 1:
            return None
        return Tokens(weights, best.labels, best.losses, best.classes, result.dtype in HALVES)


def _fitted(values: Tensor, like: Tensor) -> Tensor:
    """A value for each token, also if the last column was left out. NaN if they cannot be the same tokens."""
    if values.numel() == like.numel():
        return values.reshape(like.shape)
    if like.dim() == 2 and values.numel() == like.numel() - len(like):
        return torch.nn.functional.pad(values.reshape(len(like), -1), (0, 1))
    return torch.full_like(like, torch.nan)


class OwnOp:
    """A call of one of isoloss's ops, whose arguments say how it weights its tokens."""

    def __init__(self, classes: int, labels: Tensor, options: dict[str, Any], result: Tensor) -> None:
        self.classes, self.options, self.result = classes, options, result.detach().clone()
        self.labels = (labels[..., 1:] if options.get("shift") else labels).clone()
        self.gradient: Any = None
        self.integers: list[Tensor] = []

    def note_gradients(self, gradients: Sequence[Any]) -> None:
        self.gradient = gradients[0].detach().clone() if isinstance(gradients[0], Tensor) else gradients[0]

    def tokens(self) -> list[Tokens]:
        if self.gradient is None:
            return []
        options, labels = self.options, self.labels
        counted = labels != options.get("ignore_index", -100)
        weights = counted * (1.0 if options.get("weight") is None else options["weight"][labels * counted])
        if options.get("reduction") == "none":
            sign = options.get("sign", 1)
            weights, losses = sign * weights * _fitted(self.gradient, weights), sign * _fitted(self.result, weights)
        else:
            is_mean, given = options.get("reduction", "mean") == "mean", options.get("normalizer")
            divisor = (float(weights.sum() if given is None else given) or 1) if is_mean else 1
            weights, losses = weights * self.gradient / divisor, counted * self.result * divisor / counted.sum()
        return [
            Tokens(
                weights, labels, losses, self.classes, is_16_bit=False, from_start=True, split=options.get("split", "")
            )
        ]
