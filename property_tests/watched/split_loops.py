"""Right loops whose model is split over ranks. `ranks` counts all processes."""

import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from watched_loop import VOCAB, WIDTH, Loop, mean_loss, targets


def layers():
    model = nn.Sequential(
        nn.Embedding(VOCAB, WIDTH),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, 2 * WIDTH),
        nn.GELU(),
        nn.Linear(2 * WIDTH, WIDTH, bias=False),
        nn.Linear(WIDTH, VOCAB, bias=False),
    )
    model[2].bias.data.zero_()  # So its shards start equal, as copies do.
    return model


def summed(value, group):
    value = torch.as_tensor(value).detach().clone()
    dist.all_reduce(value, group=group)
    return value


class Split(Loop):
    """Two ranks share each replica's model, and its samples."""

    ranks = 2

    def __init__(self, rank, seed):
        self.mesh = init_device_mesh("cpu", (self.ranks // 2, 2), mesh_dim_names=("replica", "part"))
        self.replicas, self.parts = self.mesh.get_group("replica"), self.mesh.get_group("part")
        super().__init__(rank, seed)
        self.data.manual_seed(self.data_seed())

    def data_seed(self):
        return 1000 * self.seed + self.rank // 2

    def new_model(self):
        return layers()

    def new_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), 1e-2, foreach=False)]

    def count(self, window):
        return int(summed(sum(targets(labels) for _, labels in window), self.replicas))

    def backward(self, share, is_last):
        (share * self.replicas.size()).backward()

    def logged(self, shares):
        return summed(sum(shares), self.replicas)


class DTensors(Split):
    """Tensor and sequence parallelism with `loss_parallel`, and FSDP2 if there are replicas."""

    gathers_logits = False

    def wrap(self, model):
        plan = {
            "0": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "1": parallel.SequenceParallel(),
            "2": parallel.ColwiseParallel(input_layouts=Shard(1)),
            "4": parallel.RowwiseParallel(),
            "5": parallel.ColwiseParallel(
                output_layouts=Replicate() if self.gathers_logits else Shard(2), use_local_output=self.gathers_logits
            ),
        }
        parallel.parallelize_module(model, self.mesh["part"], plan)
        return fully_shard(model, mesh=self.mesh["replica"]) if self.ranks > 2 else model

    def logged(self, shares):
        return super().logged([each if self.gathers_logits else each.full_tensor() for each in shares])

    def train(self):
        with parallel.loss_parallel():
            super().train()


class Collective(torch.autograd.Function):
    @staticmethod
    def forward(context, value, forward, backward):
        context.map = backward
        return forward(value)

    @staticmethod
    def backward(context, gradient):
        return context.map(gradient), None, None


class ShardedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context, logits, labels, group):
        chosen = F.one_hot(labels, VOCAB).chunk(2, -1)[group.rank()]
        total = summed(logits.exp().sum(-1), group)
        context.slope = logits.exp() / total[..., None] - chosen
        return total.log() - summed((logits * chosen).sum(-1), group)

    @staticmethod
    def backward(context, gradient):
        return gradient[..., None] * context.slope, None, None


class ByHand(Split):
    """As in Megatron: plain tensors, a norm on each rank's slice, its own loss function and its own clipping."""

    def wrap(self, model):
        for parameter, dim in ((model[2].weight, 0), (model[2].bias, 0), (model[4].weight, 1), (model[5].weight, 0)):
            parameter.data = parameter.data.chunk(2, dim)[self.parts.rank()].clone()
        return model

    def share(self, ids, labels):
        add, model, first = (
            functools.partial(summed, group=self.parts),
            self.model,
            self.parts.rank() * ids.shape[1] // 2,
        )
        own = model[:2](ids.chunk(2, 1)[self.parts.rank()])
        hidden = Collective.apply(F.pad(own, (0, 0, first, own.shape[1] - first)), add, add)
        logits = model[5](Collective.apply(model[2:5](hidden), add, add))[:, :-1]
        losses = ShardedCrossEntropy.apply(logits, labels[:, 1:].clamp(min=0), self.parts)
        return (losses * (labels[:, 1:] != -100)).sum() / self.divisor(labels)

    def divisor(self, labels):
        return self.total

    def complete(self, gradient):
        dist.all_reduce(gradient, group=self.parts)

    def clip(self):
        for parameter in self.model[:2].parameters():
            self.complete(parameter.grad)
        squares = [
            sum(each.grad.square().sum() for each in part.parameters()) for part in (self.model[:2], self.model[2:])
        ]
        norm = summed(squares[0] / 2 + squares[1], self.parts).sqrt()
        for parameter in self.model.parameters():
            parameter.grad *= (self.limit / norm).clamp(max=1)


class WholeSequences(Split):
    """Only the two layers in the middle are split. Every rank has the rest, and the whole loss."""

    limit = None

    def wrap(self, model):
        for parameter, dim in ((model[2].weight, 0), (model[2].bias, 0), (model[4].weight, 1)):
            parameter.data = parameter.data.chunk(2, dim)[self.parts.rank()].clone()
        return model

    def before_split(self, hidden):
        return Collective.apply(hidden, torch.clone, functools.partial(summed, group=self.parts))

    def logits(self, ids):
        hidden = self.model[:2](ids)
        part = self.model[2:5](self.before_split(hidden))
        return self.model[5](hidden + Collective.apply(part, functools.partial(summed, group=self.parts), torch.clone))


class OneLoss(Loop):
    """Replicas with as many targets that sum their losses with a gradient. They have one loss, as tensor ranks do."""

    ranks, has_padding, factor = 2, False, 1

    def backward(self, share, is_last):
        add = functools.partial(summed, group=None)
        (Collective.apply(share, add, add) * self.factor).backward()


class Stages(Split):
    """torch's 1F1B schedule, with summed losses. The gradient is divided afterwards."""

    scales_gradients, limit = False, 0.05

    def wrap(self, model):
        return model[3:] if self.parts.rank() else model[:3]

    def loss(self, logits, labels):
        return mean_loss(logits, labels, reduction="sum")

    def finish(self, gradient):
        gradient.copy_(summed(gradient, self.replicas) / self.total)

    def clip(self):
        norm = summed(nn.utils.get_total_norm([each.grad for each in self.model.parameters()]) ** 2, self.parts).sqrt()
        nn.utils.clip_grads_with_norm_(self.model.parameters(), self.limit, norm)

    def train(self):
        stage = pipelining.PipelineStage(self.model, self.parts.rank(), 2, torch.device("cpu"), group=self.parts)
        schedule = pipelining.Schedule1F1B(stage, self.accumulation, self.loss, scale_grads=self.scales_gradients)
        for self.step, window in enumerate(self.windows(), start=1):  # noqa: B020
            self.total, (ids, labels), losses = self.count(window), map(torch.cat, zip(*window, strict=True)), []
            schedule.step(target=labels, losses=losses) if stage.is_last else schedule.step(ids)
            for parameter in self.model.parameters():
                self.finish(parameter.grad)
            self.update()
            self.log(summed(self.logged([torch.zeros(()), *losses]), self.parts))

    def logged(self, shares):
        return super().logged(shares) / self.total
