"""megatron-core's GPTModel, DDP wrapper, schedules, `finalize_model_grads` and optimizer.

The loss function and the log are those that its GPT pre-training uses: a micro-batch gives its summed loss and its
count, and the log divides the step's sums.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import isoloss
from isoloss.adapters import megatron_cpu, shimmed
from isoloss.adapters.option_rules import is_on_cpu, refusal
from isoloss.model import CaseModel

if is_on_cpu():
    megatron_cpu.install()

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func

from isoloss.adapters import megatron_model

PER_TOKEN = "calculate_per_token_loss"
# The other properties of `pipeline` are about stages that the user writes.
ON_STAGES = "pipeline/split-* pipeline/tied-weights pipeline/clipping pipeline/ends mesh/*"
DECLARED: dict[str, Any] = {
    "stages": 4,
    "tensor": 4,
    "schedules": "1f1b",
    "uniform_shapes": True,
    "padding": "right",
    "features": "clipping momentum tied-stages",
    "lacks": {
        "context": "megatron-core splits the context only with Transformer Engine, which this adapter does not use"
    },
    "fixes": {"mean-of-means": f"In megatron-core, set {PER_TOKEN}=True."},
    "notes": (megatron_cpu.NOTE,) if is_on_cpu() else (),
    "cases": 2,
}


def summed_loss(targets: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    total, count = (losses.float() * (targets != -100)).sum(), (targets != -100).sum().int()
    return total, count, {"lm loss": torch.stack((total.detach().clone(), count))}


def forward_step(batches: Iterator[dict[str, Tensor]], model: Any) -> tuple[Tensor, Any]:
    batch = next(batches)
    tokens, targets = batch["input_ids"], F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    is_hidden = (positions[:, None] < positions)[None, None]
    output = model(tokens, positions.expand_as(tokens), is_hidden, labels=targets.clamp(min=0))
    return output, functools.partial(summed_loss, targets)


def step(chunks: list[Any], optimizer: Any, window: list[dict[str, Tensor]]) -> Tensor | None:
    for chunk in chunks:
        chunk.zero_grad_buffer()
        chunk.config.microbatch_group_size_per_vp_stage = len(window)
    optimizer.zero_grad()
    rows, length = window[0]["input_ids"].shape
    logged = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(window) for _ in chunks],
        model=chunks,
        num_microbatches=len(window),
        seq_length=length,
        micro_batch_size=rows,
        forward_only=False,
    )
    optimizer.step()
    if not logged:
        return None
    sums = torch.stack([each["lm loss"] for each in logged]).sum(0)
    dist.all_reduce(sums, group=parallel_state.get_data_parallel_group())
    return sums[0] / sums[1]


def configure(variant: str, options: dict[str, Any]) -> dict[str, Any] | None:
    for name in options.keys() - {PER_TOKEN}:
        raise refusal(name, f"the case sets the model and the split, and only {PER_TOKEN} is left")
    if not isinstance(options.get(PER_TOKEN, False), bool):
        raise isoloss.UsageError(f"--option {PER_TOKEN} must be true or false, but is {options[PER_TOKEN]!r}")
    if PER_TOKEN in options and variant == "per-token":
        return None
    is_per_token = options.get(PER_TOKEN, variant != "")
    return {"options": {PER_TOKEN: is_per_token}, "averages_means": not is_per_token}


@isoloss.subject(
    focus=f"accumulation/* world/* state/* {ON_STAGES}", configure=functools.partial(configure, ""), **DECLARED
)
@isoloss.subject(
    variant="per-token",
    focus=f"accumulation/* world/* state/* {ON_STAGES}",
    configure=functools.partial(configure, "per-token"),
    **DECLARED,
)
@isoloss.subject(
    variant="interleaved",
    chunks=2,
    focus="pipeline/split-* pipeline/tied-weights pipeline/clipping pipeline/ends mesh/combined-*",
    configure=functools.partial(configure, "interleaved"),
    **DECLARED,
)
@shimmed.running("megatron")
def train(case: isoloss.Case) -> None:
    model, stages, ranks = case.model(), case.pipeline.stages, case.mesh.size("tensor")
    if not isinstance(model, CaseModel):
        raise isoloss.Unsupported("megatron-core trains its own GPTModel, and no model of --model")
    shape, count = model.case_config, 2 if case.variant == "interleaved" and stages > 1 else 1
    if shape.vocab_size % ranks:
        raise isoloss.Unsupported("megatron-core needs a vocabulary that the tensor ranks can share evenly")
    if count > 1 and min(map(len, case.windows())) < stages:
        raise isoloss.Unsupported("the interleaved schedule needs at least as many micro-batches as stages")

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(ranks, stages, count if count > 1 else None)
    if not is_on_cpu():
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = megatron_model.config_for(
        case, model, count, finalize_model_grads_func=finalize_model_grads, **case.options
    )
    parts = [
        megatron_model.chunk_of(config, shape, index if count > 1 else None).to(case.device) for index in range(count)
    ]
    for part in parts:
        megatron_model.load(case, megatron_model.views_of(part, shape), model.state_dict())
        for parameter in part.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    chunks = [DistributedDataParallel(config, DistributedDataParallelConfig(), part) for part in parts]
    sgd = OptimizerConfig(
        optimizer="sgd", lr=case.lr, weight_decay=0.0, sgd_momentum=case.momentum, clip_grad=case.max_grad_norm or 0.0
    )
    optimizer = get_megatron_optimizer(sgd, chunks)
    for window in case.windows():
        loss = step(chunks, optimizer, window)
        views = {name: view for part in parts for name, view in megatron_model.views_of(part, shape).items()}
        case.report(loss, megatron_model.held(views))
