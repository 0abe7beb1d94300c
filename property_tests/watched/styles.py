"""Right scripts. Each says which rule it follows, or None if its weights follow none that `watch` can judge."""

import contextlib
import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from split_loops import ByHand, DTensors, OneLoss, Stages, WholeSequences
from torch import nn
from torch.utils.checkpoint import checkpoint
from watched_loop import LENGTH, VOCAB, WIDTH, Loop, Model, mean_loss, over_ranks, targets, token_losses

STYLES = {}


def style(name, rule="token-mean", places_log=True, base=Loop, **members):
    STYLES[name] = type(name, (base,), members | {"rule": rule, "places_log": places_log})


def picked(log_probs, labels):
    return log_probs.gather(-1, labels[:, 1:, None].clamp(min=0))[..., 0] * (labels[:, 1:] != -100)


def by_gather(self, ids, labels):
    return -picked(self.logits(ids)[:, :-1].log_softmax(-1), labels).sum() / self.total


def by_logsumexp(self, ids, labels):
    logits = self.logits(ids)[:, :-1]
    return ((logits.logsumexp(-1) * (labels[:, 1:] != -100)).sum() - picked(logits, labels).sum()) / self.total


def in_chunks(self, ids, labels):
    pairs = zip(self.logits(ids)[:, :-1].flatten(0, 1).chunk(3), labels[:, 1:].flatten().chunk(3), strict=True)
    return sum(F.cross_entropy(*pair, reduction="sum") for pair in pairs) / self.total


def checkpointed(is_reentrant):
    def share(self, ids, labels):
        def rest(embedded):
            return mean_loss(self.model.head(self.model.block(embedded)), labels, reduction="sum")

        return checkpoint(rest, self.model.embed(ids), use_reentrant=is_reentrant) / self.total

    return share


def under_default_device(self, share, is_last):
    with torch.device("cpu"):
        torch.autograd.backward(share)


def with_z_loss(self, ids, labels):
    logits = self.logits(ids)
    penalty = (logits[:, :-1].logsumexp(-1).square() * (labels[:, 1:] != -100)).sum()
    return (mean_loss(logits, labels, reduction="sum") + 1e-3 * penalty) / self.total


def two_tokens_ahead(self, ids, labels):
    logits, further = self.logits(ids), over_ranks(sum(targets(each[:, 1:]) for _, each in self.window))
    second = mean_loss(logits[:, :-1], labels[:, 1:], reduction="sum") / further
    return mean_loss(logits, labels, reduction="sum") / self.total + second / 3


def distilled(self, ids, labels):
    logits = self.logits(ids)
    teacher = torch.randn(logits.shape).softmax(-1)
    soft = F.kl_div(logits.log_softmax(-1), teacher, reduction="sum") / (len(self.window) * ids.numel())
    return mean_loss(logits, labels, reduction="sum") / self.total / 3 + 2 * soft / 3


def for_each_sequence(self, ids, labels):
    means = token_losses(self.logits(ids), labels).sum(1) / (labels[:, 1:] != -100).sum(1)
    return means.sum() / (len(self.window) * self.rows * self.ranks)


def masked(self, ids, labels):
    logits = self.logits(ids.masked_fill(labels != -100, 0))
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / self.total


def masked_batch(self):
    ids, _ = Loop.batch(self)
    return ids, ids.masked_fill((torch.rand(ids.shape, generator=self.data) > 0.3) | (torch.arange(LENGTH) == 0), -100)


def divide_afterwards(self):
    for parameter in self.model.parameters():
        parameter.grad /= self.total
    Loop.clip(self)


def sum_by_hand(self):
    for parameter in self.model.parameters():
        dist.all_reduce(parameter.grad)
    Loop.clip(self)


def clip_by_hand(self):
    norm = torch.cat([each.grad.flatten() for each in self.model.parameters()]).norm()
    for parameter in self.model.parameters():
        parameter.grad *= (self.limit / norm).clamp(max=1)


def clip_scaled(self):
    nn.utils.clip_grad_norm_(self.model.parameters(), self.limit * self.scaler.get_scale())


def sharded(self, model):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.block)
    return fully_shard(model)


def redundant_optimizer(self):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return [ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW, lr=1e-2)]


def two_optimizers(self):
    matrices = [each for each in self.model.parameters() if each.dim() > 1]
    rest = [each for each in self.model.parameters() if each.dim() == 1]
    return [torch.optim.Muon(matrices, 1e-2), torch.optim.SGD(rest, 0.1, momentum=0.9, nesterov=True)]


def with_adapter(self):
    model = Model().requires_grad_(False)
    model.adapter = nn.Sequential(nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False))
    nn.init.zeros_(model.adapter[1].weight)
    model.block.register_forward_hook(lambda _, inputs, output: output + model.adapter(inputs[0]))
    return model


def master_optimizer(self):
    self.masters = copy.deepcopy(self.model).float()
    return [torch.optim.AdamW(self.masters.parameters(), 1e-2)]


def master_update(self):
    for master, parameter in zip(self.masters.parameters(), self.model.parameters(), strict=True):
        master.grad, parameter.grad = parameter.grad.float(), None
    self.optimizers[0].step()
    self.model.load_state_dict(self.masters.state_dict())


def skip_a_spike(self):
    return self.clear() if self.step == 3 else Loop.update(self)


def sharpness_aware(self, ids, labels):
    Loop.share(self, ids, labels).backward()
    self.model.zero_grad()
    return Loop.share(self, ids, labels)


def with_closure(self):
    for self.step, self.window in enumerate(self.windows(), start=1):  # noqa: B020
        self.total = self.count(self.window)

        def closure():
            self.clear()
            shares = [self.share(*batch) for batch in self.window]
            for share in shares:
                share.backward()
            return sum(shares).detach()

        self.log(self.optimizers[0].step(closure))


def running_average(self, shares):
    self.average = 0.7 * getattr(self, "average", sum(shares)) + 0.3 * sum(shares)
    return self.average


def log_every_third(self, value):
    self.values = [*getattr(self, "values", []), value]
    if self.step % 3 == 0:
        print({"step": self.step, "train/loss": round(float(sum(self.values[-3:]) / 3), 5)})


def own_op(name):
    def share(self, ids, labels):
        from isoloss import ops

        if name == "linear":
            hidden, head = self.model.hidden(ids), self.model.head
            return ops.linear_cross_entropy(
                hidden, head.weight, labels, bias=head.bias, shift=True, normalizer=self.total
            )
        return ops.cross_entropy(self.logits(ids), labels, shift=True, normalizer=self.total, label_smoothing=0.1)

    return share


class Fused(torch.autograd.Function):
    """A mean cross-entropy that makes its gradient in the forward pass, as fused kernels do."""

    @staticmethod
    def forward(context, hidden, weight, labels):
        with torch.enable_grad():
            inputs = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
            loss = F.cross_entropy(inputs[0] @ inputs[1].T, labels)
            context.save_for_backward(*torch.autograd.grad(loss, inputs))
        return loss.detach()

    @staticmethod
    def backward(context, upstream):
        return *(upstream * each for each in context.saved_tensors), None


def fused_mean(self, ids, labels):
    return Fused.apply(self.model.hidden(ids)[:, :-1].flatten(0, 1), self.model.head.weight, labels[:, 1:].flatten())


def compiled_mean(self, ids, labels):
    if not hasattr(self, "compiled"):
        both = lambda ids, labels: (logits := self.model(ids), mean_loss(logits, labels))  # noqa: E731
        self.compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    return self.compiled(ids, labels)[1]


def reweighted(mean):
    return lambda self, ids, labels: mean(self, ids, labels) * targets(labels) / self.total


def classified(self, ids, labels):
    return F.cross_entropy(self.logits(ids).mean(1), ids[:, 0] % 5) / len(self.window) / self.ranks


def plain_mean(self, ids, labels):
    return mean_loss(self.logits(ids), labels)


def summed(divisor=1, **options):
    return lambda self, ids, labels: (
        mean_loss(self.logits(ids), labels, reduction="sum", **options) / (divisor or self.total)
    )


def bf16_model(self):
    return Model().bfloat16()


def no_sync(self, is_last):
    return contextlib.nullcontext() if is_last else self.model.no_sync()


style("plain")
style("one-micro-batch", accumulation=1, share=plain_mean)
style("equal-counts", has_padding=False, share=lambda self, *batch: plain_mean(self, *batch) / 3)
style("reweighted-means", share=reweighted(plain_mean))
style("short-windows", lengths=(3, 3, 1))
style("late-short-window", steps=30, lengths=(3,) * 27 + (2,))
style("gather", share=by_gather)
style("logsumexp", share=by_logsumexp)
style("chunks", share=in_chunks)
style("smoothing", share=summed(None, label_smoothing=0.1))
style("z-loss", share=with_z_loss)
style("two-tokens-ahead", share=two_tokens_ahead, places_log=False)
style("distillation", share=distilled, places_log=False)
style("reentrant-checkpoint", share=checkpointed(True))
style("checkpoint", share=checkpointed(False))
style("divide-afterwards", share=summed(), clip=divide_afterwards, logged=lambda self, shares: sum(shares) / self.total)
style("sum", "sum", share=summed(), limit=None)
style("constant", "constant", share=summed(1000))
style("half-weight", share=lambda self, *batch: Loop.share(self, *batch) / 2)
style("sequence-mean", "sequence-mean", share=for_each_sequence)
style("sequence-mean-of-one", "sequence-mean", share=for_each_sequence, rows=1, ranks=2)
style("masked-model", share=masked, batch=masked_batch, new_model=lambda self: Model(is_causal=False))
style("classifier", share=classified, ranks=2)
style("class-weights", None, share=summed(None, weight=torch.linspace(0.5, 2, VOCAB)), places_log=False)
style("regression", None, share=lambda self, ids, labels: self.logits(ids).square().mean(), places_log=False)
style("bf16-autocast", dtype=torch.bfloat16)
style("bf16-weights", new_model=bf16_model)
style("master-weights", new_model=bf16_model, new_optimizers=master_optimizer, update=master_update)
style("grad-scaler", dtype=torch.float16, loss_scale=1024, overflows_at=3)
style(
    "fused-optimizer",
    loss_scale=1024,
    overflows_at=3,
    limit=None,
    clip=lambda self: None,
    new_optimizers=lambda self: [torch.optim.AdamW(self.model.parameters(), 1e-2, fused=True)],
)
style("scaled-limit", loss_scale=1024, clip=clip_scaled)
style("own-clipping", clip=clip_by_hand, limit=0.37)
style("value-clipping", clip=lambda self: nn.utils.clip_grad_value_(self.model.parameters(), 0.02))
style("two-optimizers", new_optimizers=two_optimizers)
style("closure", train=with_closure)
style("adapter", new_model=with_adapter)
style("skipped-spike", update=skip_a_spike, places_log=False)
style("sharpness-aware", accumulation=1, share=sharpness_aware)
style("schedule-for-each-epoch", advance=lambda self, was_skipped: self.step % 3 or self.schedule.step())
style("running-average", logged=running_average, places_log=False)
style("mean-of-three-steps", log=log_every_third)
style("ddp", ranks=2)
style("ddp-no-sync", ranks=3, syncing=no_sync)
style(
    "all-reduce-by-hand",
    ranks=2,
    wrap=lambda self, model: model,
    clip=sum_by_hand,
    backward=lambda self, share, _: share.backward(),
)
style("zero-redundancy", ranks=2, new_optimizers=redundant_optimizer)
style("default-device", backward=under_default_device)
style("fsdp2", ranks=2, wrap=sharded)
style("own-op", share=own_op("logits"))
style("own-linear-op", share=own_op("linear"))
style("fused-function", share=reweighted(fused_mean))
style("compiled", share=reweighted(compiled_mean))
style("parts-dtensors", base=DTensors, limit=None)
style("parts-dtensors-gathered", base=DTensors, gathers_logits=True, limit=None)
style("parts-dtensors-fsdp2", base=DTensors, ranks=4, limit=None)
style("parts-dtensors-clipped", base=DTensors, limit=0.05)
style("parts-by-hand", base=ByHand, limit=0.05)
style("parts-stages", base=Stages)
style("parts-stages-replicas", base=Stages, ranks=4)
style("parts-whole-sequences", base=WholeSequences)
style("one-loss", base=OneLoss)
