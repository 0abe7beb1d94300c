"""Hugging Face Accelerate, with the two loops of its guide to gradient accumulation.

The first gives each micro-batch's mean to `backward`. The variant `token-count` is that for samples of variable size.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DataLoaderConfiguration, DistributedDataParallelKwargs, GradientAccumulationPlugin
from torch import Tensor
from torch.utils.data import DataLoader

import isoloss
from isoloss.adapters.accelerate_options import configure

Batch = dict[str, Tensor]

RECIPE = (
    'Follow "Gradient accumulation on training samples of variable size" in Accelerate\'s guide. '
    "The variant token-count is that loop."
)


def with_options(case: isoloss.Case, part: Any, **arguments: Any) -> Any:
    names = [field.name for field in dataclasses.fields(part)]
    return part(**arguments | {name: value for name, value in case.options.items() if name in names})


def start(case: isoloss.Case) -> tuple[Any, Any]:
    """An accelerator as a new process would have it, and its loader."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    ddp = with_options(case, DistributedDataParallelKwargs, find_unused_parameters=case.has_unused_parameters)
    accelerator = Accelerator(
        cpu=case.device.type == "cpu",
        mixed_precision="bf16" if case.dtype == torch.bfloat16 else "no",
        dynamo_backend=case.options.get("dynamo_backend", "no"),
        gradient_accumulation_plugin=with_options(case, GradientAccumulationPlugin, num_steps=case.accumulation_steps),
        dataloader_config=with_options(case, DataLoaderConfiguration),
        kwargs_handlers=[ddp],
    )
    if accelerator.num_processes != case.world_size:
        raise isoloss.SetupError(f"Accelerate sees {accelerator.num_processes} of the {case.world_size} ranks")
    samples: Any = case.samples()
    rows = case.micro_batch_size * (case.world_size if accelerator.split_batches else 1)
    return accelerator, accelerator.prepare(DataLoader(samples, rows, collate_fn=case.collate))


def losses(case: isoloss.Case, model: torch.nn.Module, batch: Batch) -> dict[str, Tensor]:
    output = model(batch["input_ids"], batch["attention_mask"], batch["labels"])
    case.report_forward(output)
    return case.losses(output, batch)


def accumulate(
    case: isoloss.Case, accelerator: Any, batches: Iterator[Batch], model: Any, optimizer: Any, schedule: Any
) -> None:
    window = []
    for batch in batches:
        with accelerator.accumulate(model):
            means = losses(case, model, batch)
            accelerator.backward(case.total(means))
            if case.max_grad_norm and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), case.max_grad_norm)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        window.append(torch.stack(list(means.values())).detach())
        if accelerator.sync_gradients:
            # Accelerate logs no loss. Its examples log the mean over batches.
            terms = dict(zip(means, accelerator.reduce(torch.stack(window).mean(0), "mean"), strict=True))
            case.report(case.total(terms), model, terms=terms)
            window = []


def count_tokens(
    case: isoloss.Case, accelerator: Any, batches: Iterator[Batch], model: Any, optimizer: Any, schedule: Any
) -> None:
    while window := list(itertools.islice(batches, case.accumulation_steps)):
        counts = torch.stack([torch.stack(list(case.counts(batch).values())) for batch in window])
        weights = counts / accelerator.reduce(counts.sum(0), "sum").clamp(min=1)
        shares = []
        for batch, weight in zip(window, weights, strict=True):
            syncs = batch is window[-1] or case.options.get("sync_each_batch")
            with contextlib.nullcontext() if syncs else accelerator.no_sync(model):
                means = losses(case, model, batch)
                share = weight * torch.stack(list(means.values()))
                # Accelerate divides by the accumulation count, and DDP by the number of ranks.
                undone = case.accumulation_steps * case.world_size
                accelerator.backward(undone * case.total(dict(zip(means, share, strict=True))))
            shares.append(share.detach())
        if case.max_grad_norm:
            accelerator.clip_grad_norm_(model.parameters(), case.max_grad_norm)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        terms = dict(zip(means, accelerator.reduce(torch.stack(shares).sum(0), "sum"), strict=True))
        case.report(case.total(terms), model, terms=terms)


def in_order(order: torch.nn.Module, batch: Batch) -> Batch:
    order(batch["input_ids"])
    return batch


def fit(case: isoloss.Case, order: torch.nn.Module, first_step: int, end_step: int | None) -> None:
    accelerator, loader = start(case)
    model = case.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=case.lr, momentum=case.momentum)
    # As the manual says, a prepared schedule advances once for each rank unless batches are split.
    ticks = 1 if accelerator.split_batches else case.world_size
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, case.lr_decay ** (1 / ticks))
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    if first_step:
        accelerator.load_state(str(case.folder))
        loader = accelerator.skip_first_batches(loader, first_step * case.accumulation_steps)

    batches = (
        in_order(order, each) for each in itertools.islice(loader, end_step and end_step * case.accumulation_steps)
    )
    loop = count_tokens if case.variant == "token-count" else accumulate
    loop(case, accelerator, batches, model, optimizer, schedule)
    if end_step:
        accelerator.save_state(str(case.folder))
        accelerator.wait_for_everyone()


@torch.no_grad()
def evaluate(case: isoloss.Case) -> None:
    accelerator, loader = start(case)
    model = accelerator.prepare_model(case.model().eval(), evaluation_mode=True)
    gathered = []
    for batch in loader:
        # Only with a value for each sample can gather_for_metrics drop those that the loader has repeated.
        rows = [{key: value[i : i + 1] for key, value in batch.items()} for i in range(len(batch["input_ids"]))]
        counts = torch.stack([case.counts(row)["loss"] for row in rows])
        sums = counts * torch.stack([case.total(losses(case, model, row)) for row in rows])
        gathered.append(accelerator.gather_for_metrics(torch.stack([sums, counts], dim=1)))
    total, count = torch.cat(gathered).sum(0)
    case.report(total / count, model)


@isoloss.subject(
    averages_means=True,
    cases=3,
    uniform_rows=True,
    fixes=dict.fromkeys(("mean-of-means", "mean-of-rank-means", "short-window-divisor"), RECIPE),
    configure=functools.partial(configure, False),
)
@isoloss.subject(variant="token-count", cases=2, uniform_rows=True, configure=functools.partial(configure, True))
def train(case: isoloss.Case) -> None:
    if case.evaluating:
        return evaluate(case)
    order = torch.nn.Identity()  # It outlives the model, so the order is checked across a resume too.
    case.expect_inputs(order)
    fit(case, order, 0, case.resume_after)
    if case.resume_after:
        fit(case, order, case.resume_after, None)
