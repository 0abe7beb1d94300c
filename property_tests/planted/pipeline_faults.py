"""Pipelines with one fault each, as the variants of `train`."""

import torch
from pipe import PIPELINE, Pipe
from registry import Registry

PLANTED = Registry()
train = PLANTED.train


def catalogued(fault, caught_by):
    return PLANTED.add(fault, caught_by, fault=fault, **PIPELINE)


def uncatalogued(name, caught_by, fault=None):
    return PLANTED.add(name, caught_by, fault=fault, **PIPELINE)


def is_cargo(name):
    return name.startswith("cargo")


@catalogued("input-not-routed", "pipeline/labels-at-first pipeline/mask-at-first pipeline/ends")
class InputNotRouted(Pipe):
    def outgoing(self, inputs, outputs, reader):
        return super().outgoing({}, outputs, reader)


@catalogued("labels-mispaired", "pipeline/labels-at-* pipeline/split-loss")
class LabelsMispaired(Pipe):
    def inputs(self, window):
        if self.plan.stages == 1 or not self.case.uniform_shapes:
            return super().inputs(window)
        following = window[1:] + window[:1]
        return super().inputs([own | {"labels": other["labels"]} for own, other in zip(window, following, strict=True)])


@catalogued("name-dependent", "pipeline/class-names*")
class NameDependent(Pipe):
    def outgoing(self, inputs, outputs, reader):
        values = super().outgoing(inputs, outputs, reader)
        if type(self.stage).__name__ != "GPT2ModelPipe":
            return values
        return {name: value.bool().to(value.dtype) if is_cargo(name) else value for name, value in values.items()}


@catalogued("boundary-assumption", "pipeline/strided-value pipeline/empty-value")
class BoundaryAssumption(Pipe):
    def send(self, values, stage):
        # A tensor is taken for its memory, and one without any is not sent.
        is_forward = stage > self.plan.stage
        raw = {
            name: each.as_strided(each.shape, torch.empty(each.shape).stride())
            for name, each in values.items()
            if each.numel()
        }
        super().send(raw if is_forward else values, stage)


@catalogued("shape-cached", "pipeline/changing-shapes")
class ShapeCached(Pipe):
    def receive(self, stage):
        values = super().receive(stage)
        for name, value in values.items():
            torch.empty(vars(self).setdefault(name, value.shape)).view_as(value)
        return values


@catalogued("skip-not-routed", "pipeline/skip-connection")
class SkipNotRouted(Pipe):
    def outgoing(self, inputs, outputs, reader):
        return super().outgoing(inputs, outputs if reader.index == self.plan.stage + 1 else {}, reader)


@catalogued("scaled-per-stage", "pipeline/split-update")
class ScaledPerStage(Pipe):
    def gradient_for(self, value):
        return value.grad / self.case.accumulation_steps


@catalogued("tied-gradient", "pipeline/tied-weights")
class TiedGradient(Pipe):
    def summed_gradients(self, of_ranks):
        replicas = [of_ranks[self.plan.rank_of(self.plan.stage, replica)] for replica in range(self.plan.replicas)]
        return super().summed_gradients(of_ranks) | super().summed_gradients(replicas)


@uncatalogued("norm-of-one-stage", "pipeline/clipping", fault="norm-partial")
class NormOfOneStage(Pipe):
    def norm(self, gradients):
        return super().norm({self.names[each]: gradients[self.names[each]] for each in self.stage.parameters()})


@uncatalogued("mask-for-first-stage-only", "pipeline/mask-at-readers pipeline/mask-at-all", fault="input-not-routed")
class MaskForFirstStageOnly(Pipe):
    def arguments(self, inputs, received):
        values = super().arguments(inputs, received)
        return {name: value for name, value in values.items() if name != "attention_mask" or self.stage.is_first}


@uncatalogued("value-of-first-micro-batch", "pipeline/[bifg]*-value pipeline/scalar-value")
class ValueOfFirstMicroBatch(Pipe):
    def arguments(self, inputs, received):
        stale = {}
        for name in filter(is_cargo, received):
            value = received[name]
            first = vars(self).setdefault(name, value.detach())
            stale[name] = first + (value - value.detach()) if value.requires_grad else first
        return super().arguments(inputs, received | stale)


@uncatalogued("nothing-recomputed", "pipeline/checkpointing")
class NothingRecomputed(Pipe):
    def forward(self, values):
        return self.stage(**{name: values[name] for name in self.stage.reads})
