"""Wrong scripts. Each names the property that must catch it, and the faults that it must be put down to."""

import torch
import torch.nn.functional as F
from split_loops import ByHand, DTensors, OneLoss, Stages, WholeSequences
from styles import bf16_model, classified, compiled_mean, fused_mean, no_sync, plain_mean, sharded
from torch import nn
from watched_loop import Loop, Model, mean_loss, over_ranks, targets

FAULTS = {}


def planted(caught_by, fault, variant="", base=Loop, **members):
    name = f"{fault.replace(' ', '+')}-{variant}".rstrip("-")
    FAULTS[name] = type(name, (base,), members | {"caught_by": f"watch/{caught_by}", "faults": set(fault.split())})


def averaged(mean, divisor=None):
    return lambda self, *batch: mean(self, *batch) / (divisor or len(self.window)) / self.ranks


def times(factor):
    return lambda self, share, is_last: Loop.backward(self, share * factor(self), is_last)


def after_backward(then):
    return lambda self, share, is_last: (Loop.backward(self, share, is_last), then(self, is_last))


def own_count(self, window):
    return sum(targets(labels) for _, labels in window) * self.ranks


def chunk_means(self, ids, labels):
    pairs = zip(self.logits(ids).chunk(2), labels.chunk(2), strict=True)
    return sum(mean_loss(*pair) for pair in pairs) / 2 / len(self.window)


def second_head_undivided(self, ids, labels):
    logits = self.logits(ids)
    return mean_loss(logits, labels, reduction="sum") / self.total + F.cross_entropy(logits[:, 0, :5], ids[:, 1] % 5)


def second_head_mean(self, ids, labels):
    logits = self.logits(ids)
    second = mean_loss(logits[..., :7], labels.where(labels < 0, labels % 7)) / len(self.window)
    return mean_loss(logits, labels, reduction="sum") / self.total + 0.1 * second


def by_hand_mean(self, ids, labels):
    losses = F.cross_entropy(self.logits(ids)[:, :-1].transpose(1, 2), labels[:, 1:].clamp(min=0), reduction="none")
    return (losses * (labels[:, 1:] != -100)).sum() / targets(labels) * targets(labels) / self.total


def with_an_empty_batch(self):
    for step, window in enumerate(Loop.windows(self)):
        yield [(window[0][0], torch.full_like(window[0][1], -100)), *window[1:]] if step == 4 else window


def ragged_batch(self):
    ids, labels = Loop.batch(self)
    width = int(torch.randint(6, 13, (), generator=self.data))
    return ids[:, :width], labels[:, :width]


def mean_over_positions(self, ids, labels):
    return mean_loss(self.logits(ids), labels, reduction="none").mean()


def drop_short(self):
    return self.clear() if len(self.window) < self.accumulation else Loop.update(self)


def carry_short(self):
    return None if len(self.window) < self.accumulation else Loop.update(self)


def clip_first(self):
    nn.utils.clip_grad_norm_(self.model.parameters(), self.limit)


def clip_inside(self, is_last):
    return None if is_last else clip_first(self)


def clear_inside(self, is_last):
    return None if is_last else self.clear()


def one_parameter_unsynchronised(self, model):
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["head.bias"])
    return Loop.wrap(self, model)


def same_data(self):
    self.data = torch.Generator().manual_seed(self.seed)
    return Loop.windows(self)


def unshifted(self, ids, labels):
    return F.cross_entropy(self.logits(ids).flatten(0, 1), labels.flatten(), reduction="sum") / self.total


def shifted_twice(self):
    ids, labels = Loop.batch(self)
    return ids, F.pad(labels[:, 1:], (0, 1), value=-100)


def in_bf16(self, ids, labels):
    return (
        F.cross_entropy(self.logits(ids)[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum") / self.total
    )


def all_labels(self, window):
    return over_ranks(sum((labels != -100).sum() for _, labels in window))


def rounded_count(self, window):
    return Loop.count(self, window).bfloat16().float()


def one_batch_many_times(self):
    for _ in range(2):
        yield [tuple(Loop.batch(self))] * 600


def last_mean(self, shares):
    return shares[-1] * self.total / targets(self.window[-1][1])


def means(self, shares):
    return [share * self.total / targets(labels) for share, (_, labels) in zip(shares, self.window, strict=True)]


class Recurrent(Model):
    def __init__(self):
        super().__init__()
        self.block = nn.GRU(16, 16, batch_first=True)

    def hidden(self, ids):
        return self.block(self.embed(ids))[0]


WEIGHTS, PATH = "token-weights", "gradient-path"
planted(WEIGHTS, "mean-of-means", share=averaged(plain_mean))
planted(WEIGHTS, "mean-of-means", "ddp", share=averaged(plain_mean), ranks=2, syncing=no_sync)
planted(WEIGHTS, "mean-of-means", "fsdp2", share=averaged(plain_mean), ranks=2, wrap=sharded)
planted(WEIGHTS, "mean-of-means", "bf16", share=averaged(plain_mean), new_model=bf16_model)
planted(WEIGHTS, "mean-of-means", "chunks", share=chunk_means)
planted(WEIGHTS, "mean-of-means", "compiled", share=averaged(compiled_mean))
planted(WEIGHTS, "mean-of-means", "fused", share=averaged(fused_mean))
planted(WEIGHTS, "mean-of-rank-means", count=own_count, ranks=2)
planted(WEIGHTS, "not-divided", share=averaged(plain_mean, 1))
planted(WEIGHTS, "not-divided", "classifier", share=lambda self, *batch: 3 * classified(self, *batch))
planted(WEIGHTS, "divided-twice", backward=times(lambda self: 1 / 3))
planted(WEIGHTS, "world-factor", backward=times(lambda self: 1 / 2), ranks=2)
planted(WEIGHTS, "count-before-shift", count=all_labels)
planted(WEIGHTS, "count-rounded", count=rounded_count, rows=70, steps=4)
planted(WEIGHTS, "ignored-in-mean", share=mean_over_positions, batch=ragged_batch, accumulation=1)
planted(WEIGHTS, "short-window-divisor", share=averaged(plain_mean, 3), has_padding=False, lengths=(3, 3, 2))
planted(
    WEIGHTS,
    "short-window-divisor",
    "late",
    share=averaged(plain_mean, 3),
    has_padding=False,
    steps=35,
    lengths=(3,) * 34 + (1,),
)
planted(
    WEIGHTS,
    "short-window-dropped",
    "carried",
    share=averaged(plain_mean, 3),
    has_padding=False,
    lengths=(3, 3, 1),
    steps=5,
    update=carry_short,
)
planted(WEIGHTS, "aux-loss-scale", "undivided", share=second_head_undivided)
planted(WEIGHTS, "aux-loss-scale", "mean-of-means", share=second_head_mean)
planted(WEIGHTS, "amp-scale-leak", loss_scale=1024, update=lambda self: (self.optimizers[0].step(), self.clear()))
planted(PATH, "short-window-dropped", lengths=(3, 3, 1), steps=8, update=drop_short)
planted(PATH, "short-window-dropped", "at-the-end", lengths=(3, 3, 3, 2), steps=4, update=drop_short)
planted(PATH, "micro-batch-lost", backward=after_backward(clear_inside))
planted(PATH, "gradient-not-cleared", clear=lambda self: None)
planted(PATH, "gradient-not-cleared", "ddp", clear=lambda self: None, ranks=2, limit=None)
planted(PATH, "clip-in-window", backward=after_backward(clip_inside), limit=0.1)
planted(PATH, "clip-before-unscale", loss_scale=1024, clip=clip_first)
planted(
    PATH,
    "gradient-low-precision",
    new_model=lambda self: Model().bfloat16().eval(),
    windows=one_batch_many_times,
    rows=1,
)
planted(PATH, "empty-batch-nan", share=by_hand_mean, windows=with_an_empty_batch, steps=5)
planted("replicas-agree", "replicas-diverge", ranks=2, wrap=lambda self, model: model)
planted("replicas-agree", "replicas-diverge", "one-parameter", ranks=2, wrap=one_parameter_unsynchronised, limit=None)
planted("samples-differ", "samples-repeated", ranks=2, windows=same_data)
planted("labels-aligned", "labels-misaligned", "unshifted", share=unshifted, count=all_labels)
planted(
    "labels-aligned",
    "labels-misaligned",
    "recurrent",
    share=unshifted,
    count=all_labels,
    new_model=lambda self: Recurrent(),
)
planted("labels-aligned", "labels-misaligned", "twice", batch=shifted_twice)
planted("fp32-loss", "loss-low-precision", new_model=bf16_model, share=in_bf16)
planted(
    "schedule",
    "schedule-per-micro-batch",
    backward=after_backward(lambda self, _: self.schedule.step()),
    advance=lambda *_, **__: None,
)
planted(
    "schedule",
    "schedule-on-skip",
    loss_scale=1024,
    overflows_at=3,
    advance=lambda self, was_skipped: self.schedule.step(),
)
planted("logged-loss", "loss-summed", logged=lambda self, shares: 3 * sum(shares))
planted("logged-loss", "loss-divided-twice", logged=lambda self, shares: sum(shares) / 3)
planted("logged-loss", "loss-last-micro-batch", logged=last_mean)
planted("logged-loss", "loss-rank-local", ranks=2, logged=lambda self, shares: sum(shares) * 2)
planted(
    "logged-loss", "loss-carries-amp-scale", loss_scale=1024, logged=lambda self, shares: self.scaler.scale(sum(shares))
)
planted("logged-loss", "mean-of-means", "logged", logged=lambda self, shares: sum(means(self, shares)) / 3)
planted(
    "token-weights",
    "mean-of-means",
    "parts-dtensors",
    DTensors,
    limit=None,
    share=lambda self, *batch: plain_mean(self, *batch) / 3,
)
planted(
    "token-weights",
    "mean-of-means",
    "parts-by-hand",
    ByHand,
    limit=0.05,
    divisor=lambda self, labels: 3 * targets(labels),
)
planted("token-weights", "divided-twice", "parts-stages", Stages, scales_gradients=True)
planted("parts-agree", "replicated-gradient-partial", "parts", ByHand, complete=lambda self, gradient: None)
planted("parts-agree", "norm-partial", "parts-stages", Stages, clip=Loop.clip)
planted("samples-differ", "samples-repeated", "parts", DTensors, ranks=4, limit=None, data_seed=lambda self: self.seed)
planted("parts-agree", "replicated-gradient-partial", "parts-input", WholeSequences, before_split=lambda self, x: x)
planted("token-weights", "world-factor", "one-loss", OneLoss, factor=2)
