"""Loops with one fault each, as the variants of `train`."""

from loop import Loop, summed_over_ranks

import isoloss

PLANTED = {}


def train(case):
    PLANTED[case.variant](case).run()


def planted(name):
    def register(loop):
        PLANTED[name] = loop
        isoloss.subject(variant=name)(train)
        return loop

    return register


@planted("loss-summed")
class LossSummed(Loop):
    def logged(self, shares):
        return super().logged(shares) * len(shares)


@planted("loss-rank-local")
class LossRankLocal(Loop):
    def logged(self, shares):
        return sum(shares) * self.case.world_size


@planted("count-before-shift")
class CountBeforeShift(Loop):
    def count(self, batch):
        return int((batch["labels"] != -100).sum())


@planted("short-window-divisor")
class ShortWindowDivisor(Loop):
    def divisors(self, window):
        return [divisor * self.case.accumulation_steps / len(window) for divisor in super().divisors(window)]


@planted("empty-batch-nan")
class EmptyBatchNan(Loop):
    def loss_sum(self, batch):
        logits = self.model(batch["input_ids"], batch["attention_mask"])[:, :-1]
        labels = batch["labels"][:, 1:]
        losses = -logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        return (losses * (labels != -100)).sum() / self.count(batch) * self.count(batch)


@planted("replicas-diverge")
class ReplicasDiverge(Loop):
    def synchronised(self):
        return [parameter for name, parameter in self.model.named_parameters() if name != "model.norm.weight"]


@planted("gradients-not-cleared")
class GradientsNotCleared(Loop):
    def update(self):
        self.optimizer.step()


@planted("count-of-first-step")
class CountOfFirstStep(Loop):
    first = None

    def divisors(self, window):
        self.first = self.first or summed_over_ranks(sum(map(self.count, window))) / len(window)
        return [self.first * len(window)] * len(window)
