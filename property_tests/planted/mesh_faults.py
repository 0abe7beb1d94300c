"""Loops with one fault each along the tensor or the context axis, as the variants of `train`."""

import torch.nn.functional as F
from registry import Registry
from sharded import MESH, Sharded, Zigzag, summed

PLANTED = Registry()
train = PLANTED.train


def planted(name, caught_by, fault=None):
    return PLANTED.add(name, caught_by, fault=fault or name, **MESH)


@planted("replicated-gradient-partial", "mesh/tensor-update mesh/copies-agree mesh/combined-update")
class NormsNotSummed(Sharded):
    def reduced(self, gradient):
        return summed(gradient, self.context, self.replicas)


@planted("norms-averaged", "mesh/tensor-update", "replicated-gradient-partial")
class NormsAveraged(Sharded):
    def reduced(self, gradient):
        return super().reduced(gradient) / (self.tensor.size() if gradient.dim() == 1 else 1)


@planted("slices-not-summed", "mesh/context-update", "replicated-gradient-partial")
class SlicesNotSummed(Sharded):
    def reduced(self, gradient):
        return super().reduced(gradient) if gradient.dim() == 1 else summed(gradient, self.replicas)


@planted("input-gradient-not-summed", "mesh/tensor-update mesh/copies-agree", "replicated-gradient-partial")
class InputGradientNotSummed(Sharded):
    def joined(self, hidden):
        own = F.pad(hidden, (0, 0, self.tensor.rank() * hidden.shape[1], 0))
        own = F.pad(own, (0, 0, 0, self.tensor.size() * hidden.shape[1] - own.shape[1]))
        return summed(own, self.tensor) + (own - own.detach())

    def reduced(self, gradient):
        return summed(gradient, self.context, self.replicas)


@planted("context-count", "mesh/uneven-slices-* mesh/empty-slice-* mesh/combined-loss")
class MeanOfSliceMeans(Sharded):
    def divisor(self, window):
        return summed(self.count(window), self.replicas).clamp(min=1) * self.context.size()


@planted("whole-count-on-each-slice", "mesh/context-*", "context-count")
class WholeCountOnEachSlice(Sharded):
    def count(self, window):
        return sum(self.case.counts(batch)["loss"] for batch in window)


@planted("empty-slice-mean", "mesh/empty-slice-*", "empty-batch-nan")
class EmptySliceMean(Sharded):
    def loss_sum(self, logits, targets):
        count = (targets != -100).sum()
        return super().loss_sum(logits, targets) / count * count


class ShiftsItsSlice:
    def targets(self, batch):
        return F.pad(batch["labels"][:, self.positions(batch["labels"].shape[1])][:, 1:], (0, 1), value=-100)


@planted("context-edge", "mesh/slice-edge")
class ContextEdge(ShiftsItsSlice, Sharded):
    pass


@planted("zigzag-edge", "mesh/slice-edge", "context-edge")
class ZigzagEdge(ShiftsItsSlice, Zigzag):
    pass


@planted("loss-summed-over-tensor-ranks", "mesh/tensor-loss", "world-factor")
class LossSummedOverTensorRanks(Sharded):
    def logged(self, loss):
        return summed(super().logged(loss), self.tensor)


@planted("slices-averaged", "mesh/context-update", "world-factor")
class SlicesAveraged(Sharded):
    def reduced(self, gradient):
        return super().reduced(gradient) / self.context.size()


@planted("softmax-of-one-shard", "mesh/tensor-*", "shard-as-whole")
class SoftmaxOfOneShard(Sharded):
    def log_partition(self, logits):
        return logits.logsumexp(-1)


@planted("vocabulary-uneven", "mesh/uneven-vocabulary")
class OffsetByOwnWidth(Sharded):
    def first_token(self):
        return self.tensor.rank() * len(self.model.lm_head.weight)


@planted("padding-in-softmax", "mesh/uneven-vocabulary", "vocabulary-uneven")
class PaddingInSoftmax(Zigzag):
    log_partition = Sharded.log_partition


@planted("copies-in-norm", "mesh/clipping", "norm-partial")
class CopiesInNorm(Sharded):
    def norm(self, gradients):
        return summed(sum(each.square().sum() for each in gradients), self.tensor).sqrt()


@planted("norm-of-one-shard", "mesh/clipping", "norm-partial")
class NormOfOneShard(Sharded):
    def norm(self, gradients):
        return sum(each.square().sum() for each in gradients).sqrt()
