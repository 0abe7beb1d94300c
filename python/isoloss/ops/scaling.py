"""The two steps of fp16 loss scaling. Neither makes the host wait for a GPU."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Unscaled(NamedTuple):
    non_finite: Tensor
    sum_of_squares: Tensor


def unscale_check_norm(gradients: Iterable[Tensor | None], inverse_scale: float | Tensor) -> Unscaled:
    """Multiplies gradients on one device in place, in one pass that also flags inf and NaN and sums the squares.

    An element that several gradients hold is multiplied once, and counts in the sum for each of them.
    """
    present = [gradient.detach() for gradient in gradients if gradient is not None]
    if not isinstance(inverse_scale, Tensor):
        if not 2.0**-149 <= inverse_scale <= torch.finfo(torch.float32).max:
            raise ValueError(
                f"unscale_check_norm: inverse_scale must be finite and positive in float32, but got {inverse_scale}"
            )
        inverse_scale = torch.full(
            (), inverse_scale, dtype=torch.float32, device=present[0].device if present else None
        )
    return Unscaled(*torch.ops.isoloss.unscale_check_norm(present, inverse_scale))


def update_scale(
    scale: Tensor,
    clean_steps: Tensor,
    non_finite: Tensor,
    *,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
) -> None:
    """The step of `torch.amp.GradScaler`, in place on a float32 scale and an int32 count."""
    torch.ops.isoloss.update_scale(scale, clean_steps, non_finite, growth_factor, backoff_factor, growth_interval)
