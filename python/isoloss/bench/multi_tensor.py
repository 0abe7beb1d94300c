"""Unscale, check and norm of fp32 gradients, shaped like those of a transformer."""

from typing import Any

import torch
from torch import Tensor

from isoloss import ops
from isoloss.bench.measure import Contender


def contenders(layers: int, width: int, device: str) -> list[Contender]:
    sizes = [size * width for size in (3 * width, 3, width, 1, 4 * width, 4, 4 * width, 1, 1, 1)] * layers
    scaled = torch.randn(sum(sizes), generator=torch.Generator(device).manual_seed(1), device=device)
    memory = scaled.clone()
    gradients = list(memory.split(sizes))
    inverse = torch.full((), 2.0**-16, device=device)
    exact = sum(float(part.double().square().sum()) for part in scaled.split(1 << 20)) ** 0.5 * 2.0**-16

    def refill() -> None:
        memory.copy_(scaled)

    def ours() -> tuple[Tensor, Tensor]:
        non_finite, squares = ops.unscale_check_norm(gradients, inverse)
        return non_finite, squares.sqrt()

    def foreach() -> tuple[Tensor, Tensor]:
        non_finite = torch.zeros((), device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, non_finite, inverse)
        return non_finite, torch.stack(torch._foreach_norm(gradients)).norm()

    def check(result: Any) -> tuple[float, bool]:
        error = abs(result[1].item() - exact) / exact
        return error, not result[0].item() and error < 1e-3 and torch.equal(memory, scaled * inverse)

    size = 2 * memory.nbytes
    return [
        Contender("unscale_check_norm", "ours", ours, check, refill, size),
        Contender("foreach ops", "peer", foreach, check, refill),
        Contender("copy", "limit", refill, bytes_moved=size),
    ]
