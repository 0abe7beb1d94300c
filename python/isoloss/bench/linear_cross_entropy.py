"""Loss plus both gradients of a bf16 head."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isoloss import ops
from isoloss.bench.measure import Contender

_LONGEST_PEER_SECONDS = 120


def _eager(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def _in_fp32(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda hidden, weight, labels: loss(hidden.float(), weight.float(), labels)


def _torchs_own(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    # Without options it holds all logits.
    options = vars(torch.nn)["LinearCrossEntropyOptions"]()
    loss: Tensor = vars(F)["linear_cross_entropy"](hidden, weight, labels, options=options)
    return loss


def _products(hidden: Tensor, weight: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
    return hidden @ weight.T, logits @ weight, logits.T @ hidden


def too_slow(hidden: Tensor, weight: Tensor) -> str:
    """On a CPU without bf16 instructions, bf16 products of this size can take hours. A small one tells."""
    if hidden.is_cuda:
        return ""
    left, right = hidden[:128].detach().requires_grad_(), weight[:1024].detach().requires_grad_()
    times = []
    for _ in range(3):
        began = time.perf_counter()
        F.linear(left, right).square().sum().backward()
        times.append(time.perf_counter() - began)
    estimate = min(times) * len(hidden) / len(left) * len(weight) / len(right)
    return f"not run: its bf16 products would take about {estimate:.0f} s" if estimate > _LONGEST_PEER_SECONDS else ""


def head_problem(rows: int, width: int, vocab: int, device: str, is_half_ignored: bool) -> tuple[Tensor, ...]:
    random = torch.Generator(device).manual_seed(1)
    hidden = torch.randn(rows, width, generator=random, device=device).bfloat16().requires_grad_()
    weight = torch.randn(vocab, width, generator=random, device=device).mul_(2 / width**0.5).bfloat16().requires_grad_()
    labels = torch.randint(vocab, (rows,), generator=random, device=device)
    # Prompts are masked in stretches.
    return (
        hidden,
        weight,
        labels.masked_fill((torch.arange(rows, device=device) // 32 % 2 == 0) & is_half_ignored, -100),
    )


def contenders(rows: int, width: int, vocab: int, device: str, is_half_ignored: bool = False) -> list[Contender]:
    hidden, weight, labels = head_problem(rows, width, vocab, device, is_half_ignored)

    # In float64: the loss, and the gradients of the first rows and of the first classes.
    of_hidden: list[Tensor] = []
    total, of_weight = 0.0, torch.zeros(256, width, dtype=torch.float64, device=device)
    exact_weight = weight.detach().double()
    for some, targets in zip(hidden.detach().double().split(256), labels.split(256), strict=True):
        logits = F.linear(some, exact_weight).requires_grad_()
        share = F.cross_entropy(logits, targets, reduction="sum") / (labels != -100).sum()
        (of_logits,) = torch.autograd.grad(share, logits)
        total += share.item()
        of_hidden = of_hidden or [of_logits @ exact_weight]
        of_weight += of_logits[:, :256].T @ some

    def check(result: tuple[Tensor, Tensor, Tensor], bound: float) -> tuple[float, bool]:
        pairs = ((result[1][:256], of_hidden[0]), (result[2][:256], of_weight))
        error = max(float((got - want).norm() / want.norm()) for got, want in pairs)
        return error, error < bound and abs(result[0].item() - total) < bound * total

    def contender(name: str, role: Any, loss_of: Callable[..., Tensor], **more: Any) -> Contender:
        def run() -> tuple[Tensor, ...]:
            loss = loss_of(hidden, weight, labels)
            return loss.detach(), *torch.autograd.grad(loss, (hidden, weight))

        # A peer that sums in bf16 is far less exact, and still a peer.
        return Contender(name, role, run, lambda result: check(result, 1e-2 if role == "ours" else 0.25), **more)

    torch.compiler.reset()
    peers: dict[str, Callable[..., Tensor]] = {"eager": _eager, "torch.compile": torch.compile(_eager, dynamic=False)}
    peers["F.linear_cross_entropy"] = _torchs_own
    slow = too_slow(hidden, weight)
    all_ = [contender("linear_cross_entropy", "ours", ops.linear_cross_entropy, warms_up=device == "cuda")]
    for name, loss in peers.items():
        if loss is _torchs_own and not hasattr(F, "linear_cross_entropy"):
            all_.append(contender(name, "peer", loss, declined=f"not in torch {torch.__version__}"))
            continue
        warms_up = name == "torch.compile"
        all_.append(contender(name, "peer", loss, warms_up=warms_up, declined=slow))
        if device == "cpu":
            all_.append(contender(f"{name} in fp32", "peer", _in_fp32(loss), warms_up=warms_up))
    if device == "cuda":
        logits = F.linear(hidden, weight).detach()
        all_.append(
            Contender("its three products", "limit", lambda: _products(hidden.detach(), weight.detach(), logits))
        )
    return all_
