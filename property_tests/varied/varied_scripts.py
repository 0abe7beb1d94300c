"""varied_scripts.py NAME SEED BATCH ACCUM WORLD trains with one of the right or wrong scripts below."""

import multiprocessing
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from varied_loop import CLASSES, FEATURES, SAMPLES, WIDTH, Script, over_ranks

RIGHT, WRONG = {}, {}
CLASS_WEIGHTS = torch.linspace(0.5, 3, CLASSES)


def right(name, base=Script, **members):
    RIGHT[name] = type(name, (base,), members)
    return RIGHT[name]


def wrong(name, caught_by, fault, base=Script, words="", **members):
    WRONG[name] = type(name, (base,), members | {"caught_by": f"vary/{caught_by}", "fault": fault, "words": words})


def pairs_of(first, second):
    return lambda self: [(first(), second()) for _ in range(SAMPLES)]


def features():
    return torch.randn(FEATURES)


def sparse_targets():
    return torch.randn(CLASSES) * (torch.arange(CLASSES) < torch.randint(1, CLASSES + 1, ()))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, WIDTH), nn.Linear(WIDTH, 30)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True)

    def forward(self, ids):
        return self.head(self.layer(self.embed(ids), src_key_padding_mask=ids == 0))


def masking(side):
    def collate(sentences):
        ids = nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_side=side)
        chance = torch.full(ids.shape, 0.3) * (ids != 0)
        hidden = torch.bernoulli(chance).bool() if side == "right" else (ids % 3 == 2)
        return ids.masked_fill(hidden, 1), ids.where(hidden, -100)

    return staticmethod(collate)


class Augmented(list):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return (image.flip(-1) if torch.rand(()) < 0.5 else image) + 0.1 * torch.randn_like(image), label


class DropPath(nn.Module):
    def forward(self, hidden):
        return hidden * hidden.new_empty(len(hidden), 1).bernoulli_(0.5) * 2 if self.training else hidden


def convolutional(self):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.GELU(), nn.Flatten(), DropPath(), nn.Linear(16, CLASSES)
    )


def denoising(self, inputs, _):
    noise, level = torch.randn_like(inputs), torch.rand(len(inputs), 1)
    return (self.outputs(inputs + level * noise) - noise[:, :CLASSES]).square().sum()


def drawn_batches(self):
    inputs, targets = map(torch.stack, zip(*self.data, strict=True))
    while True:
        chosen = torch.randint(SAMPLES, (self.batch,))
        yield inputs[chosen], targets[chosen]


def one_backward(self, window):
    shares = [self.share(batch) for batch in window]
    self.backward(sum(shares))
    return shares


def penalised(divisor):
    return lambda self, batch: (
        Script.share(self, batch) + 0.05 * list(self.model.parameters())[-2].square().sum() / divisor(self)
    )


def running_average(self, shares):
    for share in shares:
        self.average = 0.8 * getattr(self, "average", 0) + 0.2 * share * self.accum
    return self.average


def own_mean(self, batch):
    return self.loss_sum(*batch) / self.count(*batch) / self.accum


def in_batch_negatives(self, inputs, others):
    return F.cross_entropy(self.outputs(inputs) @ self.outputs(others).T, torch.arange(len(inputs)), reduction="sum")


def whitened(self, inputs, rewards):
    advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6)
    return -(self.outputs(inputs).log_softmax(-1)[:, 0] * advantages).sum()


def then(action):
    return lambda self, share: (Script.backward(self, share), action(self))


def bias_unsynchronised(self, model):
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["4.bias"])
    return Script.wrap(self, model)


right("classification")
right(
    "regression",
    new_data=pairs_of(features, sparse_targets),
    loss_sum=lambda self, x, y: (self.outputs(x) - y).square().sum(),
)
Pairs = right(
    "preference",
    new_data=pairs_of(features, features),
    loss_sum=lambda self, chosen, rejected: (
        -F.logsigmoid(self.outputs(chosen)[:, 0] - self.outputs(rejected)[:, 0]).sum()
    ),
)
Masked = right(
    "masked-language-model",
    new_data=lambda self: [torch.randint(2, 30, (length,)) for length in torch.randint(6, 20, (SAMPLES,)).tolist()],
    new_model=lambda self: Encoder(),
    collate=masking("right"),
    loss_sum=lambda self, ids, labels: F.cross_entropy(self.outputs(ids).mT, labels, reduction="sum"),
    count=lambda self, ids, labels: (labels != -100).sum(),
)
right("left-padding", Masked, collate=masking("left"))
Weighted = right(
    "class-weights",
    loss_sum=lambda self, x, y: F.cross_entropy(self.outputs(x), y, CLASS_WEIGHTS, reduction="sum"),
    count=lambda self, x, y: CLASS_WEIGHTS[y].sum(),
)
Sparse = right(
    "masked-regression",
    new_data=pairs_of(features, sparse_targets),
    loss_sum=lambda self, x, y: ((self.outputs(x) - y).square() * (y != 0)).sum(),
    count=lambda self, x, y: (y != 0).sum(),
)
right(
    "images",
    new_data=lambda self: Augmented(pairs_of(lambda: torch.randn(2, 4, 4), lambda: torch.randint(CLASSES, ()))(self)),
    new_model=convolutional,
)
right("denoising", loss_sum=denoising)
right("no-loader", batches=drawn_batches)
right("one-backward", accumulate=one_backward)
right("penalty", share=penalised(lambda self: self.accum))
right("running-average", logged=running_average)
right("seed-from-the-clock", seed=lambda self, _: int(over_ranks(time.time_ns() * (self.rank == 0)) % 2**31 + 2**25))
right("bf16", Masked, dtype=torch.bfloat16)
right("fp16", dtype=torch.float16, loss_scale=256)

GRADIENT, LOG, RATE = "gradient", "logged-loss", "learning-rate"
wrong("class-weights-mean", GRADIENT, "mean-of-means", Weighted, share=own_mean)
wrong("masked-regression-mean", GRADIENT, "mean-of-means", Sparse, share=own_mean)
wrong(
    "rank-mean",
    GRADIENT,
    "mean-of-rank-means",
    Sparse,
    share=lambda self, batch: self.loss_sum(*batch) / self.own_total,
)
wrong("not-divided", GRADIENT, "not-divided", share=lambda self, batch: own_mean(self, batch) * self.accum)
wrong("world-factor", GRADIENT, "world-factor", share=lambda self, batch: Script.share(self, batch) / self.world)
wrong(
    "batch-norm",
    GRADIENT,
    "batch-coupled",
    words="`Sequential.1` (BatchNorm1d)",
    new_model=lambda self: Script.new_model(self, nn.BatchNorm1d),
)
wrong("in-batch-negatives", GRADIENT, "batch-coupled", Pairs, "it is the loss", loss_sum=in_batch_negatives)
wrong(
    "whitening",
    GRADIENT,
    "batch-coupled",
    words="it is the loss",
    new_data=pairs_of(features, lambda: torch.rand(())),
    loss_sum=whitened,
)
wrong(
    "undivided-penalty", GRADIENT, "aux-loss-scale", words="only in `Sequential.4.weight`", share=penalised(lambda _: 1)
)
wrong("unsynchronised", GRADIENT, "replicas-diverge", wrap=bias_unsynchronised)
wrong(
    "clip-in-window",
    GRADIENT,
    "clip-in-window",
    backward=then(lambda self: nn.utils.clip_grad_norm_(self.model.parameters(), 0.2)),
)
wrong("schedule-in-window", RATE, "schedule-per-micro-batch", backward=then(Script.advance), advance=lambda self: None)
wrong(
    "schedule-for-each-rank",
    RATE,
    "schedule-per-rank",
    advance=lambda self: [Script.advance(self) for _ in range(self.world)],
)
wrong("log-summed", LOG, "loss-summed", logged=lambda self, shares: Script.logged(self, shares) * self.accum)
wrong(
    "log-last", LOG, "loss-last-micro-batch", logged=lambda self, shares: Script.logged(self, shares[-1:]) * self.accum
)
wrong("log-rank-local", LOG, "loss-rank-local", logged=lambda self, shares: sum(shares))


def train(name, seed, batch, accum, world, rank, folder):
    if world > 1:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world)
    (RIGHT | WRONG)[name](seed, batch, accum, world, rank).train()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    name, *numbers = sys.argv[1], *map(int, sys.argv[2:])
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=train, args=(name, *numbers, rank, folder)) for rank in range(numbers[-1])]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
