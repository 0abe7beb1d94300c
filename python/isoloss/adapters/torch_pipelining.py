"""torch.distributed.pipelining, with stages cut by hand or by its tracer.

Losses are summed, and the gradient is divided once by the step's count over all replicas.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining

import isoloss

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


def build_stage(case: isoloss.Case, stages: list[Any], group: Any) -> Any:
    pipeline = case.pipeline
    if case.variant == "manual":
        module = pipeline.renamed(Manual)(stages[pipeline.stage])
        return pipelining.PipelineStage(module, pipeline.stage, pipeline.stages, case.device, group=group)
    example = case.windows()[0][0]
    keywords = {"attention_mask": example["attention_mask"]}
    if pipeline.labels_at != "usual":
        keywords["labels"] = example["labels"]
    whole = pipeline.renamed(Whole)(stages, prepares_mask=pipeline.mask_at == "usual")
    return pipelining.pipeline(whole, (example["input_ids"],), keywords).build_stage(pipeline.stage, case.device, group)


def build_schedule(case: isoloss.Case, stage: Any, micro_batches: int) -> Any:
    loss_fn = summed_loss if case.pipeline.labels_at == "usual" else lambda loss, _target: loss
    if case.pipeline.schedule == "gpipe":
        return pipelining.ScheduleGPipe(stage, micro_batches, loss_fn, scale_grads=False)
    return pipelining.Schedule1F1B(stage, micro_batches, loss_fn, scale_grads=False)


def run(case: isoloss.Case, schedule: Any, window: list[dict[str, Tensor]]) -> list[Tensor]:
    """Forward and backward over a window. The last stage gets the micro-batches' losses."""
    pipeline = case.pipeline
    given = case.supplied({name: torch.cat([batch[name] for batch in window]) for name in window[0]})
    inputs = (given.pop("input_ids"),) if pipeline.stage == 0 else ()
    if case.variant == "traced" and pipeline.mask_at == "usual" and pipeline.stage > 0:
        del given["attention_mask"]
    # A schedule wants a target even if the model computes the loss.
    target = given.pop("labels") if pipeline.labels_at == "usual" else torch.zeros(len(window))
    losses: list[Tensor] = []
    if pipeline.stage == pipeline.stages - 1:
        schedule.step(*inputs, target=target, losses=losses, return_outputs=False, **given)
    else:
        schedule.step(*inputs, **given)
    return losses


@isoloss.subject(variant="manual", stages=4, schedules="gpipe 1f1b", uniform_shapes=True, lacks=LACKS, cases=2)
# Every rank spends most of a second tracing each case.
@isoloss.subject(
    variant="traced", stages=3, max_world=3, schedules="gpipe 1f1b", uniform_shapes=True, lacks=LACKS, cases=1
)
def train(case: isoloss.Case) -> None:
    pipeline = case.pipeline
    if pipeline.schedule == "1f1b" and min(map(len, case.windows())) < pipeline.stages:
        raise isoloss.Unsupported("Schedule1F1B needs at least as many micro-batches as stages")
    mesh = dist.device_mesh.init_device_mesh(case.device.type, (pipeline.stages, pipeline.replicas))
    stages = pipeline.split(case.model(), relay=("embedded",) if case.variant == "manual" else ())
    micro_batches = 0
    for window in case.windows():
        if len(window) != micro_batches:
            micro_batches = len(window)
            stage = build_stage(case, stages, mesh.get_group(0))
            schedule = build_schedule(case, stage, micro_batches)
            optimizer = torch.optim.SGD(stage.submod.parameters(), lr=case.lr)
        losses = run(case, schedule, window)
        count = torch.stack([case.counts(batch)["loss"] for batch in window]).sum()
        dist.all_reduce(count, group=mesh.get_group(1))
        count.clamp_(min=1)
        for parameter in stage.submod.parameters():
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad, group=mesh.get_group(1))
                parameter.grad /= count
        optimizer.step()
        optimizer.zero_grad()
        loss = None
        if losses:
            loss = torch.stack(losses).detach().sum() / count
            dist.all_reduce(loss, group=mesh.get_group(1))
        case.report(loss, stages[pipeline.stage])
