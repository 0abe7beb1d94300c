"""Each token's weight, label and loss, and what a trace keeps of them.

The gradient that enters a `log_softmax` is minus the token's weight times its target distribution. So one hook there
reads a cross-entropy however the script spelt it. The tensors stay on their device until the step has ended.
"""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .graph import Node, below, kind, logits_shape, saved, signed
from .trace_file import as_bytes, number

HALVES = (torch.bfloat16, torch.float16)
_MOST_SAMPLES = 256
_LEAST_LABELS = 8


@dataclasses.dataclass
class Tokens:
    """One cross-entropy of one backward pass. All tensors have one shape."""

    weights: Tensor
    labels: Tensor
    losses: Tensor | None  # of the label alone
    classes: int
    is_16_bit: bool
    order: int = 0  # in the forward pass
    own_losses: Tensor | None = None  # against a target distribution that is not one-hot
    label_share: Tensor | None = None  # how much of that distribution the label has
    loss_errors: Tensor | None = None
    shape: tuple[int, int] | None = None  # of the model's logits, as rows and length
    from_start: bool = False  # column t of the tensors is surely the model's position t
    split: str = ""  # "logits" if the rank has only part of the vocabulary; "losses" if of the labels' losses too


def _without(node: Node, dim: int, classes: int, dtype: torch.dtype, **tensors: Any) -> Tokens:
    shape, from_start = logits_shape(node, classes)
    squeezed: Any = {name: None if each is None else each.squeeze(dim) for name, each in tensors.items()}
    return Tokens(
        classes=classes,
        is_16_bit=dtype in HALVES,
        order=node._sequence_nr(),
        shape=shape,
        from_start=from_start,
        **squeezed,
    )


def at_log_softmax(node: Node, may_be_soft: bool, found: Callable[[Tokens], None]) -> Callable[..., None]:
    def after(leaving: tuple[Tensor | None, ...], entering: tuple[Tensor | None, ...]) -> None:
        gradient, dim = entering[0], signed(node._saved_dim)
        if type(gradient) is not Tensor or leaving[0] is None or gradient.dim() == 0 or not gradient.numel():
            return
        gradient = gradient.detach()
        weights = -gradient.sum(dim, keepdim=True).float()
        least, labels = gradient.min(dim, keepdim=True)
        own = errors = None
        if (log_probs := saved(node, "result")) is not None:
            losses = -log_probs.gather(dim, labels).float()
            if may_be_soft:
                rows = gradient.movedim(dim, -1).unsqueeze(-2), log_probs.movedim(dim, -1).unsqueeze(-1)
                own = torch.matmul(*rows).squeeze(-1).movedim(-1, dim).float() / weights
        else:
            # The gradient that leaves is the weight times the probability, less what entered.
            probabilities = (leaving[0].detach().gather(dim, labels).float() - least.float()) / weights
            losses, errors = -probabilities.log(), torch.finfo(leaving[0].dtype).eps / probabilities
        tensors = {"losses": losses, "own_losses": own, "loss_errors": errors, "label_share": -least / weights}
        found(_without(node, dim, gradient.shape[dim], gradient.dtype, weights=weights, labels=labels, **tensors))

    return after


def picked_labels(node: Node) -> tuple[Tensor, int] | None:
    """The labels that this node picks from its input, with the dimension of the classes kept, and that dimension."""
    if kind(node) == "GatherBackward0" and (index := saved(node, "index")) is not None:
        return (index, dim) if index.shape[dim := signed(node._saved_dim)] == 1 else None
    if kind(node).startswith("NllLoss") and (target := saved(node, "target")) is not None and target.dim():
        return target.unsqueeze(1), 1
    return None


def at_pick(node: Node, log_sum: Node, share: float, found: Callable[[Tokens], None]) -> Callable[..., None] | None:
    """For a node that picks each label's value: from the logits whose `logsumexp` is `log_sum`, or, without that, from
    log-probabilities. The second gives only weights, and costs next to nothing."""
    if (picked := picked_labels(node)) is None:
        return None
    index, dim = picked
    logits, totals = (saved(log_sum, name) for name in ("self", "result"))

    def after(leaving: tuple[Tensor | None, ...], _: object) -> None:
        if type(gradient := leaving[0]) is not Tensor:
            return
        labels = index.clamp(0, gradient.shape[dim] - 1)
        weights, losses = gradient.detach().gather(dim, labels).float() / -share, None
        if logits is not None and totals is not None and totals.numel() == labels.numel():
            losses = totals.float().reshape(labels.shape) - logits.gather(dim, labels).float()
        at = node if log_sum else below(node)
        found(_without(at, dim, gradient.shape[dim], gradient.dtype, weights=weights, labels=labels, losses=losses))

    return after


def _rows_of(tokens: Tokens, inputs: Sequence[Tensor]) -> int:
    """How many sequences the tokens are, or 0 if that is unknown."""
    size = tokens.weights.numel()
    if tokens.weights.dim() > 1:
        return len(tokens.weights)
    for rows, length in [*([tokens.shape] if tokens.shape else []), *(each.shape for each in inputs)]:
        if size % rows == 0 and length - 2 <= size // rows <= length:
            return int(rows)
    return size if inputs and all(len(each) == size for each in inputs) else 0


def _shift_of(labels: Tensor, counted: Tensor, inputs: Sequence[Tensor]) -> tuple[int, torch.Size] | None:
    """How many places on each label stands in the model's inputs, if all do at one distance, and their shape."""
    for shift in (1, 0, 2):
        for ids in inputs:
            if len(ids) != len(labels) or not 0 <= ids.shape[1] - labels.shape[1] <= 2:
                continue
            width = max(0, min(labels.shape[1], ids.shape[1] - shift))
            same = (ids[:, shift : shift + width] == labels[:, :width])[counted[:, :width]]
            if len(same) >= _LEAST_LABELS and same.float().mean() >= (0.5 if shift == 1 else 0.95):
                return shift, ids.shape
    return None


def _digests(labels: Tensor, losses: Tensor, counted: Tensor, inputs: Sequence[Tensor]) -> list[int]:
    """One for each sample. Without its tokens, a sample is known by the exact bits of its loss."""
    tokens = [each for each in inputs if len(each) == len(labels) and not (each.diff() == 1).all()]
    rows = torch.cat([labels * counted, *(tokens or [(losses * counted).abs()])], 1)[counted.any(1)]
    return [zlib.crc32(as_bytes(row)) for row in rows[:_MOST_SAMPLES]]


def _spread(values: Tensor) -> float | str:
    return number((values.max() - values.min()) / values.abs().max()) if len(values) else 0.0


def summary(tokens: Tokens, inputs: Sequence[Tensor], factor: float) -> dict[str, Any]:
    """Counts and sums, with no token in them. `inputs` are the token ids that the model was given."""
    rows = _rows_of(tokens, inputs)

    def table(tensor: Tensor | None) -> Tensor:
        return (torch.full(tokens.weights.shape, torch.nan) if tensor is None else tensor.cpu()).reshape(rows or 1, -1)

    weights, losses, labels = (
        table(tokens.weights).double() * factor,
        table(tokens.losses).double(),
        table(tokens.labels),
    )
    # A mean over no target, taken by hand, gives every position the weight 0/0.
    divides_by_zero = bool(weights.isnan().all() and losses.isfinite().all())
    counted = (weights != 0) & (not divides_by_zero)
    counts, masses = counted.sum(1), weights.where(counted, 0).sum(1)
    filled = counts > 0
    label_share = float(table(tokens.label_share)[counted].mean().nan_to_num(1))
    own = losses if label_share > 0.999 else table(tokens.own_losses).double()
    row_errors = (weights - (masses / counts)[:, None]).abs() / weights.abs()
    result: dict[str, Any] = {
        "classes": tokens.classes,
        "is_16_bit": tokens.is_16_bit,
        "divides_by_zero": divides_by_zero,
        "positions": weights.numel(),
        "targets": int(counts.sum()),
        "rows": rows,
        "sequences": int(filled.sum()) if rows else 0,
        "mass": number(masses.sum()),
        "spread": _spread(weights[counted]),
        "sequence_spread": number(
            max(float(_spread(masses[filled])), *row_errors[counted].topk(min(1, int(counts.sum())))[0], 0)
        ),
        "label_share": label_share,
        "loss_sum": number(losses[counted].sum()),
        "own_sum": number(own[counted].sum()),
        "sequence_sum": number((own.where(counted, 0).sum(1) / counts)[filled].sum()),
        "loss_error": 0.0 if tokens.loss_errors is None else number(table(tokens.loss_errors)[counted].norm()),
        "samples": []
        if tokens.losses is None
        else _digests(labels, losses * (tokens.split != "losses"), counted, inputs if rows else []),
        "label_digest": 0 if tokens.labels is None else zlib.crc32(as_bytes(labels * counted)),
        "is_vocabulary_split": bool(tokens.split),
        "has_own_labels_only": tokens.split == "losses",
    }
    if rows and (found := _shift_of(labels, counted, inputs)):
        shift, shape = found
        result |= {"shift": shift, "is_shift_sure": tokens.from_start and shape == (tokens.shape or labels.shape)}
    return result
