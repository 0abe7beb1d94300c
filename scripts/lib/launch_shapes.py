"""Times the one-pass cross-entropy in every launch shape, and prints the best:    launch_shapes.py cpu|cuda

A shape is a block's threads, the blocks of a row's cluster, and the KiB of a slice that stay in shared memory.
kernels/row_shape.h chooses the default. A CPU has no shapes, so there it only tries this script, on a few rows.
"""

import itertools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isoloss import ops
from isoloss.bench.measure import Contender, timed

VOCABULARIES = (32000, 50257, 128256, 151936, 262144)
DEFAULT = (0, 0, 0)
SHAPES = list(itertools.product((128, 256, 512, 1024), (1, 2, 4, 8), (0, 32, 48, 64, 74, 112, 226)))
# The softcap, and the share of rows that are ignored.
VARIANTS = {"plain": (None, 0.0), "softcap": (30.0, 0.0), "90% ignored": (None, 0.9)}


def exact_gradient(logits: Tensor, labels: Tensor, softcap: float | None) -> Tensor:
    leaf = logits.double().requires_grad_()
    capped = leaf if softcap is None else softcap * torch.tanh(leaf / softcap)
    return torch.autograd.grad(F.cross_entropy(capped, labels, reduction="sum"), leaf)[0]


def seconds_of(run: Callable[[], Any], device: str) -> float:
    # Several launches in a row keep the device busy while the host prepares the next.
    several = Contender("", "ours", lambda: [run() for _ in range(4)])
    return statistics.median(timed(several, device)[1] for _ in range(3)) / 4


def sweep(logits: Tensor, softcap: float | None, ignored: float, device: str) -> str:
    labels = torch.randint(logits.shape[1], logits.shape[:1], device=device)
    labels[: int(ignored * len(labels))] = -100
    out = torch.empty_like(logits)
    right = exact_gradient(logits[-2:], labels[-2:], softcap)
    bound = right.abs() * torch.finfo(logits.dtype).eps + 1e-6 * logits[-2:].abs().max()

    def run() -> None:
        ops.cross_entropy_and_grad(logits, labels, softcap=softcap, reduction="sum", out=out)

    times = {}
    for shape in [*(SHAPES if device == "cuda" else []), DEFAULT]:
        if device == "cuda":
            torch.ops.isoloss.force_row_shape(shape[0], shape[1], shape[2] << 10)
        out[-2:] = torch.nan
        run()
        if not ((out[-2:] - right).abs() <= bound).all():
            raise SystemExit(f"the shape {shape} gives a wrong gradient at {logits.shape[1]} logits of {logits.dtype}")
        times[shape] = seconds_of(run, device)
    copy, best = seconds_of(lambda: out.copy_(logits), device), min(times, key=times.__getitem__)
    return f"{times[DEFAULT] / copy:8.2f} {times[best] / copy:6.2f}  {'the default' if best == DEFAULT else best}"


def main(device: str) -> None:
    torch.manual_seed(1)
    print("Times are in copies.\n logits dtype    variant      default   best  (threads, slices, kept KiB)")
    for vocabulary, dtype in itertools.product(VOCABULARIES, (torch.bfloat16, torch.float32)):
        rows = (1 << 30) // (vocabulary * dtype.itemsize) if device == "cuda" else 4
        logits = torch.randn(rows, vocabulary, dtype=dtype, device=device).mul_(2)
        for name, (softcap, ignored) in VARIANTS.items():
            figures = sweep(logits, softcap, ignored, device)
            print(f"{vocabulary:7} {str(dtype).removeprefix('torch.'):8} {name:11} {figures}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
