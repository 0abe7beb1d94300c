"""Reads a cross-entropy for which each tensor rank has only part of the vocabulary, and no rank a whole softmax."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .graph import Node, saved
from .sketches import local
from .token_losses import HALVES, Tokens

_MEAN = 1


def at_loss_parallel(node: Node, found: Callable[[Tokens], None]) -> Callable[..., None] | None:
    """For the `nll_loss` of torch's `loss_parallel`. A token's loss is 0 on the ranks that do not hold its label."""
    log_probs: Any = saved(node, "self")
    labels, total = local(saved(node, "target")), local(saved(node, "total_weight"))
    if not hasattr(log_probs, "placements") or labels is None or node._saved_weight is not None:
        return None
    axes = [axis for axis, placement in enumerate(log_probs.placements) if placement.is_shard(1)]
    if len(axes) != 1 or not log_probs.placements[-1].is_shard(1):
        return None
    mesh, classes, own = log_probs.device_mesh, log_probs.shape[1], local(log_probs)
    places = labels - -(-classes // mesh.size(axes[0])) * mesh.get_coordinate()[axes[0]]
    is_here = (places >= 0) & (places < own.shape[1])
    counted = (labels >= 0) & (labels < classes) & (labels != node._saved_ignore_index)

    def after(_: object, entering: tuple[Any, ...]) -> None:
        weights = local(entering[0]).detach().float() * counted
        weights = weights / total.clamp(min=1) if node._saved_reduction == _MEAN else weights
        losses = -own.gather(1, (places * is_here).unsqueeze(1)).squeeze(1).float() * is_here
        found(Tokens(weights, labels, losses, classes, own.dtype in HALVES, node._sequence_nr(), split="losses"))

    return after


def of_function(losses: Tensor, weights: Tensor, labels: Tensor, gradient: Tensor) -> tuple[Tokens, Tensor] | None:
    """For a function that gives each token's loss, as Megatron's does, with whether it is a cross-entropy.

    If so, the `gradient` of the logits' shard is the weight times the probabilities, less the weight at the label.
    """
    if gradient.dim() < 2 or not gradient.shape[:-1].numel() == losses.numel() == labels.numel():
        return None
    is_16_bit, weights, losses = losses.dtype in HALVES, weights.float().flatten(), losses.float().flatten()
    rows, signs = gradient.flatten(0, -2), weights.sign()
    least = torch.where(signs > 0, rows.amin(1), rows.amax(1)) / weights
    is_here, due, tolerance = least < 0, (-losses).expm1(), 2e-2 if gradient.dtype in HALVES else 1e-4
    masses = rows.sum(1, dtype=torch.float32) / weights + is_here
    fits = torch.where(is_here, (least - due).abs() <= tolerance, masses <= tolerance - due)
    fits &= (masses >= -tolerance) & (masses <= 1 + tolerance)
    tokens = Tokens(weights.view_as(labels), labels, losses.view_as(labels), rows.shape[1], is_16_bit, split="logits")
    return tokens, (fits | (signs == 0)).all()
