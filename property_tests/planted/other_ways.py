"""Loops that do not depend on the split, but are not what the reference is, as the variants of `train`."""

import random

import torch
import torch.nn.functional as F
from loop import Loop, over_ranks
from registry import Registry
from right_loops import NoMask

OTHER = Registry()
train = OTHER.train
WORDS = {}  # what each one's message must say


def differs(name, words):
    WORDS[name] = words
    return OTHER.add(name)


def with_optimizer(kind, **settings):
    class WithOptimizer(Loop):
        def build(self):
            super().build()
            self.optimizer = kind(self.model.parameters(), lr=self.case.lr, **settings)

    return WithOptimizer


differs("adamw", "as Adam does")(with_optimizer(torch.optim.AdamW))
differs("weight-decay", "it has weight decay")(with_optimizer(torch.optim.SGD, weight_decay=0.1))
differs("momentum", "it has momentum")(with_optimizer(torch.optim.SGD, momentum=0.9))
differs("no-mask", "it needs right padding")(NoMask)


@differs("clipping", "it clips")
class Clipping(Loop):
    def clip(self):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)


@differs("own-schedule", "a schedule of its own")
class OwnSchedule(Loop):
    def advance_schedule(self):
        self.optimizer.param_groups[0]["lr"] *= 0.9


@differs("z-loss", "Its objective differs")
class ZLoss(Loop):
    def loss_sums(self, batch):
        logits, labels = self.forward(batch["input_ids"], batch)[:, :-1], batch["labels"][:, 1:]
        losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        return {"loss": (losses + 1e-4 * logits.logsumexp(-1) ** 2)[labels != -100].sum()}


@differs("label-smoothing", "Its objective differs")
class LabelSmoothing(Loop):
    def loss_sums(self, batch):
        logits, labels = self.forward(batch["input_ids"], batch)[:, :-1], batch["labels"][:, 1:]
        return {"loss": F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum", label_smoothing=0.1)}


@differs("mean-per-sequence", "a mean per sequence")
class MeanPerSequence(Loop):
    def counts(self, batch):
        return {"loss": len(batch["labels"])}

    def loss_sums(self, batch):
        logits, labels = self.forward(batch["input_ids"], batch)[:, :-1], batch["labels"][:, 1:]
        losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        return {"loss": (losses.sum(1) / (labels != -100).sum(1).clamp(min=1)).sum()}


@differs("frozen-embedding", "frozen weights: model.embed_tokens.weight")
class FrozenEmbedding(Loop):
    def build(self):
        super().build()
        self.model.get_parameter("model.embed_tokens.weight").requires_grad_(False)


@differs("shuffle", "Its order of samples differs")
class Shuffle(Loop):
    def windows(self):
        windows = super().windows()
        random.Random(0).shuffle(windows)
        return windows


@differs("running-average", "a running average")
class RunningAverage(Loop):
    def logged(self, shares):
        history = vars(self).setdefault("history", [])
        history.append(over_ranks(sum(shares)))
        return sum(history) / len(history)


@differs("rounded-log", "Declare loss_resolution=1e-3")
class RoundedLog(Loop):
    def logged(self, shares):
        return super().logged(shares).round(decimals=3)
