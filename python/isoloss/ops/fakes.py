"""The shapes and dtypes of the opaque ops' results. The dispatcher leaves out options at their defaults."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Fake = TypeVar("Fake", bound=Callable[..., Any])


def _fake_of(*ops: str) -> Callable[[Fake], Fake]:
    def register(fake: Fake) -> Fake:
        for op in ops:
            torch.library.register_fake(f"isoloss::{op}", fake)
        return fake

    return register


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _loss(labels: Tensor, reduction: str = "mean", shift: bool = False, **_: Any) -> Tensor:
    if reduction != "none":
        return _floats(labels)
    return _floats(labels, *(labels[..., 1:] if shift else labels).shape)


@_fake_of("cross_entropy_forward")
def _forward(logits: Tensor, labels: Tensor, *_: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return _loss(labels, **options), _floats(logits, labels.numel(), 4)


@_fake_of("cross_entropy_backward", "scaled_like")
def _gradient(input: Tensor, *_: Any, **options: Any) -> Tensor:
    return input.new_empty(input.shape)


@_fake_of("cross_entropy_backward_", "update_scale")
def _nothing(*_: Any, **options: Any) -> None:
    return None


@_fake_of("cross_entropy_and_grad")
def _fused(logits: Tensor, labels: Tensor, *_: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return _loss(labels, **options), logits.new_empty(logits.shape)


@_fake_of("cross_entropy_and_grad_out")
def _fused_into(out: Tensor, logits: Tensor, labels: Tensor, *_: Any, **options: Any) -> Tensor:
    return _loss(labels, **options)


def _head_gradients(hidden: Tensor, head: Tensor, wanted: list[bool]) -> list[Tensor]:
    shapes = [hidden.shape, head.shape, head.shape[:1]]
    return [_floats(hidden, *(shape if want else [0])) for shape, want in zip(shapes, wanted, strict=True)]


@_fake_of("linear_cross_entropy_pass")
def _linear(
    hidden: Tensor, head: Tensor, labels: Tensor, bias: Any, upstream: Any, wanted: list[bool], *_: Any, **options: Any
) -> tuple[Tensor, ...]:
    return _loss(labels, **options), *_head_gradients(hidden, head, wanted)


@_fake_of("linear_token_log_probs_pass")
def _policy(
    hidden: Tensor, head: Tensor, labels: Tensor, bias: Any, upstream: Any, wanted: list[bool], *_: Any
) -> tuple[Tensor, ...]:
    return _floats(labels, *labels.shape, 2), *_head_gradients(hidden, head, wanted)


@_fake_of("ppo_forward")
def _mean_and_slopes(input: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _floats(input), _floats(input, *input.shape), _floats(input)


@_fake_of("pairwise_reward_forward")
def _pairwise(ids: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return *_mean_and_slopes(ids), ids.new_empty((2, ids.shape[0]), dtype=torch.int64)


@_fake_of("unscale_check_norm")
def _unscale(gradients: list[Tensor], inverse_scale: Tensor) -> tuple[Tensor, Tensor]:
    return inverse_scale.new_empty((), dtype=torch.bool), inverse_scale.new_empty((), dtype=torch.float64)
