"""torch.distributed.pipelining, with stages cut by hand or by its tracer.

Losses are summed, and the gradient is divided once by the step's count over all replicas. Only the variant
`scale-grads` leaves the division to the schedule, as it is by default.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining

import isoloss
from isoloss.adapters import torch_schedules
from isoloss.objectives.means import causal_lm_loss

LACKS = {
    "tied-stages": "torch pipelining does not sum a weight's gradients across stages",
    "clipping": "torch pipelining leaves the norm over all stages to its user",
    "checkpointing": "torch pipelining leaves activation checkpointing to its user",
}


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


class Manual(nn.Module):
    """One stage. As in Hugging Face models, the last gives the loss if it has `labels`, and else the logits."""

    def __init__(self, stage: Any) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, *inputs: Tensor, labels: Tensor | None = None, **named: Tensor) -> Any:
        outputs = self.stage(*inputs, **named)
        if not self.stage.is_last:
            return outputs
        return outputs[0] if labels is None else summed_loss(outputs[0], labels)


class Whole(nn.Module):
    """All stages, for the tracer to cut."""

    def __init__(self, stages: list[Any], prepares_mask: bool) -> None:
        super().__init__()
        self.stages: Any = nn.ModuleList(stages)
        self.prepares_mask = prepares_mask

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor | None = None) -> Tensor:
        # The tracer orders the first stage's arguments by first use, and sends on only what a stage computes. So, as in
        # Hugging Face models, the ids are used first and the layers' mask is derived in the first stage.
        values = {"input_ids": input_ids.clone()}
        values["attention_mask"] = attention_mask != 0 if self.prepares_mask else attention_mask
        for stage in self.stages:
            values.update(zip(stage.writes, stage(*(values[name] for name in stage.reads)), strict=True))
            if not stage.is_last:
                pipelining.pipe_split()
        return values["logits"] if labels is None else summed_loss(values["logits"], labels)


def build_stage(case: isoloss.Case, stages: list[Any], index: int) -> Any:
    pipeline, group = case.pipeline, case.mesh.group("stage")
    if case.variant != "traced":
        module = pipeline.renamed(Manual)(stages[index])
        return pipelining.PipelineStage(module, index, len(stages), case.device, group=group)
    example = case.windows()[0][0]
    keywords = {"attention_mask": example["attention_mask"]}
    if pipeline.labels_at != "usual":
        keywords["labels"] = example["labels"]
    whole = pipeline.renamed(Whole)(stages, prepares_mask=pipeline.mask_at == "usual")
    return pipelining.pipeline(whole, (example["input_ids"],), keywords).build_stage(index, case.device, group)


def build_schedule(case: isoloss.Case, own: list[Any], micro_batches: int) -> Any:
    loss_fn = summed_loss if case.pipeline.labels_at == "usual" else lambda loss, _target: loss
    if case.variant in torch_schedules.SCHEDULES:
        return torch_schedules.schedule_class(case)(own, micro_batches, loss_fn, scale_grads=False)
    kind = pipelining.ScheduleGPipe if case.pipeline.schedule == "gpipe" else pipelining.Schedule1F1B
    if case.variant == "scale-grads":
        return kind(own[0], micro_batches, causal_lm_loss)
    return kind(own[0], micro_batches, loss_fn, scale_grads=False)


def run(case: isoloss.Case, schedule: Any, own: list[Any], window: list[dict[str, Tensor]]) -> list[Tensor]:
    """Forward and backward over some micro-batches. The last stage gets their losses."""
    pipeline = case.pipeline
    given = case.supplied({name: torch.cat([batch[name] for batch in window]) for name in window[0]})
    inputs = (given.pop("input_ids"),) if pipeline.stage == 0 else ()
    if case.variant == "traced" and pipeline.mask_at == "usual" and pipeline.stage > 0:
        del given["attention_mask"]
    # A schedule wants a target even if the model computes the loss.
    target = given.pop("labels") if pipeline.labels_at == "usual" else torch.zeros(len(window))
    losses: list[Tensor] = []
    if own[-1].is_last:
        schedule.step(*inputs, target=target, losses=losses, return_outputs=False, **given)
    else:
        schedule.step(*inputs, **given)
    return losses


def calls_of(case: isoloss.Case, window: list[dict[str, Tensor]]) -> list[list[dict[str, Tensor]]]:
    """Two variants give a window to the schedule in equal parts, as many as they can."""
    if case.variant not in ("several-calls", "scale-grads"):
        return [window]
    size = next((each for each in range(2, len(window)) if len(window) % each == 0), len(window))
    return [window[start : start + size] for start in range(0, len(window), size)]


def train(case: isoloss.Case) -> None:
    pipeline, replicas, model = case.pipeline, case.mesh.group("replica"), case.model()
    if case.variant == "scale-grads" and pipeline.labels_at != "usual":
        raise isoloss.Unsupported("this variant takes each micro-batch's mean from the logits and `target`")
    indices: tuple[int, ...] = (pipeline.stage,)
    if case.variant in torch_schedules.SCHEDULES:
        pipeline, indices = pipeline.chunked(model, 2), torch_schedules.own_stages(case)
    elif pipeline.schedule == "1f1b" and min(map(len, case.windows())) < pipeline.stages:
        raise isoloss.Unsupported("Schedule1F1B needs at least as many micro-batches as stages")
    stages = pipeline.split(model, relay=() if case.variant == "traced" else ("embedded",))
    micro_batches = 0
    for window in case.windows():
        calls = calls_of(case, window)
        if len(calls[0]) != micro_batches:
            micro_batches = len(calls[0])
            own = [build_stage(case, stages, index) for index in indices]
            schedule = build_schedule(case, own, micro_batches)
            parameters = list(nn.ModuleList(each.submod for each in own).parameters())
        losses = [loss for each in calls for loss in run(case, schedule, own, each)]
        count = torch.stack([case.counts(batch)["loss"] for batch in window]).sum()
        dist.all_reduce(count, group=replicas)
        divisor = max(1, int(count))
        loss = None
        if losses:
            loss = torch.stack(losses).detach().sum()
            dist.all_reduce(loss, group=replicas)
            loss /= len(window) * replicas.size() if case.variant == "scale-grads" else divisor
        if case.variant == "scale-grads":  # Each call gives the mean over its own micro-batches.
            divisor = len(calls) * replicas.size()
        for parameter in parameters:
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad, group=replicas)
                parameter.grad /= divisor
        optimizer = torch.optim.SGD(parameters, lr=case.lr)
        optimizer.step()
        optimizer.zero_grad()
        case.report(loss, nn.ModuleList(stages[index] for index in indices))


ON_SPLITS: dict[str, Any] = {"stages": 4, "chunks": 2, "focus": "pipeline/split-* pipeline/ends", "cases": 2}
VARIANTS: dict[str, dict[str, Any]] = {
    "manual": {"stages": 4, "schedules": "gpipe 1f1b", "cases": 2},
    # Every rank spends most of a second tracing each case.
    "traced": {"stages": 3, "max_world": 3, "schedules": "gpipe 1f1b", "cases": 1},
    **dict.fromkeys((*torch_schedules.SCHEDULES, "several-calls"), ON_SPLITS),
    "scale-grads": ON_SPLITS
    | {
        "reduction": "batch-mean",
        "fixes": {"divided-twice": "With several calls of step for one update, give the schedule scale_grads=False."},
    },
}
for variant, declared in reversed(VARIANTS.items()):
    isoloss.subject(variant=variant, uniform_shapes=True, lacks=LACKS, **declared)(train)
