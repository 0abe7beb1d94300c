"""DistributedDataParallel, with losses summed and divided by the step's count over all ranks."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import isoloss


def over_ranks(values: list[Tensor]) -> Tensor:
    total = torch.stack(values).sum()
    dist.all_reduce(total)
    return total


def parts_for(case: isoloss.Case, model: torch.nn.Module) -> dict[str, Any]:
    optimizer = torch.optim.SGD(model.parameters(), lr=case.lr, momentum=case.momentum)
    scaler = torch.amp.GradScaler(
        case.device.type, case.loss_scale or 1, growth_interval=case.growth_interval or 1, enabled=bool(case.loss_scale)
    )
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, case.lr_decay)
    return {"model": model, "optimizer": optimizer, "scaler": scaler, "schedule": schedule}


def build(case: isoloss.Case) -> dict[str, Any]:
    return parts_for(case, DistributedDataParallel(case.model(), find_unused_parameters=case.has_unused_parameters))


def losses(case: isoloss.Case, model: torch.nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    with torch.autocast(case.device.type, case.dtype, enabled=case.dtype != torch.float32):
        output = model(batch["input_ids"], batch["attention_mask"], batch["labels"])
    case.report_forward(output)
    return case.losses(output, batch)


def step(
    case: isoloss.Case,
    window: list[dict[str, Tensor]],
    no_sync: Callable[[Any], Any],
    model: Any,
    optimizer: Any,
    scaler: Any,
    schedule: Any,
) -> None:
    totals = {name: over_ranks([case.counts(batch)[name] for batch in window]).clamp(min=1) for name in case.terms}
    logged: dict[str, list[Tensor]] = {name: [] for name in case.terms}
    for batch in window:
        with contextlib.nullcontext() if batch is window[-1] else no_sync(model):
            shares = {
                name: mean * case.counts(batch)[name] / totals[name]
                for name, mean in losses(case, model, batch).items()
            }
            # The ranks' gradients are averaged.
            scaler.scale(case.world_size * case.total(shares)).backward()
        for name, share in shares.items():
            logged[name].append(share.detach())
    if case.max_grad_norm:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), case.max_grad_norm)
    scale = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    if scaler.get_scale() >= scale:  # The factor falls exactly when the step was skipped.
        schedule.step()
    optimizer.zero_grad()
    terms = {name: over_ranks(shares) for name, shares in logged.items()}
    case.report(case.total(terms), model, terms=terms, scale=scaler.get_scale())


@torch.no_grad()
def evaluate(case: isoloss.Case) -> None:
    model = case.model().eval()
    (batches,) = case.windows()
    zero = torch.zeros((), device=case.device)  # A rank may have no batch.
    sums = [losses(case, model, batch)["loss"] * case.counts(batch)["loss"] for batch in batches]
    counts = [case.counts(batch)["loss"] for batch in batches]
    case.report(over_ranks([zero, *sums]) / over_ranks([zero, *counts]), model)


@isoloss.subject(
    dtypes=("fp32", "bf16", "fp16"),
    features="output-forms two-heads unused-output unused-parameter dynamic-scale clipping momentum schedule resume "
    "evaluation",
    lacks={"scale-loss": "DDP leaves the scaling of the loss to its user"},
    cases=3,
)
def train(case: isoloss.Case) -> None:
    if case.evaluating:
        return evaluate(case)
    parts = build(case)
    for done, window in enumerate(case.windows(), start=1):
        step(case, window, DistributedDataParallel.no_sync, **parts)
        if done == case.resume_after:
            file = case.folder / f"rank-{case.rank}.pt"
            torch.save({name: part.state_dict() for name, part in parts.items()}, file)
            parts = build(case)
            for name, state in torch.load(file).items():
                parts[name].load_state_dict(state)
