"""Hugging Face Accelerate, with the `accumulate` loop of its manual."""

import dataclasses
import itertools
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DataLoaderConfiguration, DistributedDataParallelKwargs, GradientAccumulationPlugin
from torch import Tensor
from torch.utils.data import DataLoader

import isoloss

# An option goes to the constructor that has its name. Accelerator's other arguments take objects, or are overridden.
CHOICES = {"mixed_precision": ("no", "bf16"), "dynamo_backend": ("no", "eager", "aot_eager", "inductor")}
FEATURES = "output-forms two-heads unused-output unused-parameter clipping momentum schedule resume evaluation"
LACKS = {
    "scale-loss": "Accelerate's backward scales the loss itself, and returns nothing",
    "static-scale": "Accelerate has no static fp16 factor",
    "dynamic-scale": "Accelerate scales an fp16 loss only on a GPU, and this subject does not check that",
    "pipeline": "Accelerate trains a pipeline only through Megatron-LM",
    "unused-parameter": "under static_graph every micro-batch must use the same parameters",
}
OVERRIDDEN = {
    "the case sets it": "gradient_accumulation_steps num_steps cpu find_unused_parameters",
    "it changes what a step is": "sync_with_dataloader step_scheduler_with_optimizer even_batches",
    "the loop resumes with skip_first_batches": "use_stateful_dataloader",
    "a check writes no logs": "log_with project_dir",
}


def configure(options: dict[str, Any]) -> dict[str, Any]:
    reasons = {name: reason for reason, names in OVERRIDDEN.items() for name in names.split()}
    kinds = {
        field.name: int if type(field.default) is int else bool
        for part in (DataLoaderConfiguration, GradientAccumulationPlugin, DistributedDataParallelKwargs)
        for field in dataclasses.fields(part)
        if (isinstance(field.default, int) or field.name == "dispatch_batches") and field.name not in reasons
    }
    kept = {name: value for name, value in options.items() if name not in reasons}
    for name, value in kept.items():
        if name not in CHOICES and name not in kinds:
            raise isoloss.UsageError(f"--option: accelerate has no '{name}'; it takes {', '.join([*CHOICES, *kinds])}")
        if name in CHOICES and value not in CHOICES[name]:
            raise isoloss.UsageError(f"--option: {name} must be one of {', '.join(CHOICES[name])}, but is {value!r}")
        if name in kinds and type(value) is not kinds[name]:
            wanted = "a whole number" if kinds[name] is int else "true or false"
            raise isoloss.UsageError(f"--option: {name} must be {wanted}, but is {value!r}")
    return {
        "options": kept,
        "notes": tuple(f"The option {name} is overridden: {reasons[name]}." for name in options if name in reasons),
        "dtypes": {"no": "fp32", "bf16": "bf16", "": "fp32 bf16"}[kept.get("mixed_precision", "")],
        "features": [each for each in FEATURES.split() if each != "unused-parameter" or not kept.get("static_graph")],
        "uniform_shapes": kept.get("dispatch_batches", False),  # Rank 0 then joins the batches of all ranks.
    }


def with_options(case: isoloss.Case, part: Any, **arguments: Any) -> Any:
    names = [field.name for field in dataclasses.fields(part)]
    return part(**arguments, **{name: value for name, value in case.options.items() if name in names})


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


def losses(case: isoloss.Case, model: torch.nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    output = model(batch["input_ids"], batch["attention_mask"], batch["labels"])
    case.report_forward(output)
    return case.losses(output, batch)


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

    window = []
    for batch in itertools.islice(loader, end_step and end_step * case.accumulation_steps):
        order(batch["input_ids"])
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
        gathered.append(accelerator.gather_for_metrics(torch.stack([case.total(losses(case, model, r)) for r in rows])))
    case.report(torch.cat(gathered).mean(), model)


@isoloss.subject(
    reduction="batch-mean",
    uniform_rows=True,
    dtypes=("fp32", "bf16"),
    lacks=LACKS,
    configure=configure,
)
def train(case: isoloss.Case) -> None:
    if case.evaluating:
        return evaluate(case)
    order = torch.nn.Identity()  # It outlives the model, so the order is checked across a resume too.
    case.expect_inputs(order)
    fit(case, order, 0, case.resume_after)
    if case.resume_after:
        fit(case, order, case.resume_after, None)
