"""Loss plus gradient of bf16 logits."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isoloss import ops
from isoloss.bench.measure import Contender
from isoloss.bench.peers import why_missing

Loss = Callable[[Tensor, Tensor], Tensor]


def upcast(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)


def _liger(logits: Tensor, labels: Tensor) -> Tensor:
    loss: Tensor = importlib.import_module("liger_kernel.transformers").LigerCrossEntropyLoss()(logits, labels)
    return loss


def _quack(logits: Tensor, labels: Tensor) -> Tensor:
    loss: Tensor = importlib.import_module("quack").cross_entropy(logits, labels).mean()
    return loss


def _checker(logits: Tensor, labels: Tensor, is_ours: bool) -> Callable[[Any], tuple[float, bool]]:
    """Ours must keep the bounds of docs/kernels.md. A peer need only be right to bf16's precision."""

    def check(result: tuple[Tensor, Tensor]) -> tuple[float, bool]:
        loss, gradient = result
        count = int((labels != -100).sum())
        bound = 1e-6 * max(1.0, float(logits.max()), -float(logits.min()))
        total = squares = errors = 0.0
        within = True
        step = max(1, (1 << (24 if logits.is_cuda else 18)) // logits.shape[1])
        for some, targets, got in zip(logits.split(step), labels.split(step), gradient.split(step), strict=True):
            exact = some.double().requires_grad_()
            share = F.cross_entropy(exact, targets, reduction="sum") / count
            (want,) = torch.autograd.grad(share, exact)
            error = (got - want).abs_()
            total, squares, errors = total + share.item(), squares + want.norm() ** 2, errors + error.norm() ** 2
            within = within and (not is_ours or bool((error <= want.abs_() * 2**-7 + bound / count).all()))
        relative = float(errors / squares) ** 0.5
        off = abs(loss.item() - total)
        return relative, within and relative < 1e-2 and off <= (max(bound, 1e-6 * total) if is_ours else 1e-2 * total)

    return check


def contenders(rows: int, vocab: int, device: str) -> list[Contender]:
    random = torch.Generator(device).manual_seed(1)
    logits = torch.randn(rows, vocab, generator=random, device=device).mul_(2).bfloat16()
    labels = torch.randint(vocab, (rows,), generator=random, device=device)
    # Prompts are masked in stretches.
    half_ignored = labels.masked_fill(torch.arange(rows, device=device) // 32 % 2 == 0, -100)
    scratch = logits.clone()
    size = logits.nbytes

    def refill() -> None:
        scratch.copy_(logits)

    def with_autograd(name: str, role: Any, loss_of: Loss, **more: Any) -> Contender:
        def run() -> tuple[Tensor, Tensor]:
            leaf = scratch.detach().requires_grad_()
            loss = loss_of(leaf, labels)
            return loss.detach(), torch.autograd.grad(loss, leaf)[0]

        return Contender(name, role, run, _checker(logits, labels, role == "ours"), refill, **more)

    def in_one_pass(name: str, targets: Tensor, **more: Any) -> Contender:
        def run() -> tuple[Tensor, Tensor]:
            return ops.cross_entropy_and_grad(scratch, targets, out=scratch)

        return Contender(name, "ours", run, _checker(logits, targets, True), refill, **more)

    def in_place(leaf: Tensor, targets: Tensor) -> Tensor:
        return ops.cross_entropy(leaf, targets, inplace_backward=True)

    torch.compiler.reset()
    on_gpus = {"Liger": _liger, "QuACK": _quack} if device == "cuda" else {}
    return [
        with_autograd("cross_entropy", "ours", ops.cross_entropy, bytes_moved=3 * size, warms_up=True),
        with_autograd("inplace_backward", "ours", in_place, bytes_moved=3 * size),
        in_one_pass("cross_entropy_and_grad", labels, bytes_moved=2 * size),
        in_one_pass("the same, half ignored", half_ignored, bytes_moved=3 * size // 2, is_alike=False),
        with_autograd("eager", "peer", upcast),
        with_autograd("torch.compile", "peer", torch.compile(upcast, dynamic=False), warms_up=True),
        *(with_autograd(name, "peer", f, warms_up=True, declined=why_missing(name)) for name, f in on_gpus.items()),
        Contender("copy", "limit", refill, bytes_moved=2 * size),
    ]
