"""Loops with one fault each, as the variants of `train`."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from loop import EVERYTHING, Loop, over_ranks
from registry import Registry

PLANTED = Registry()
train = PLANTED.train


def catalogued(fault, caught_by):
    return PLANTED.add(fault, caught_by, fault=fault, **EVERYTHING)


def uncatalogued(name, caught_by):
    return PLANTED.add(name, caught_by, **EVERYTHING)


# The reported loss


@catalogued("loss-summed", "accumulation/*-loss world/*-loss objectives/*-loss")
class LossSummed(Loop):
    def logged(self, shares):
        return super().logged(shares) * len(shares)


@catalogued("loss-divided-twice", "outputs/[dtu]*-loss outputs/scalar-loss outputs/two-heads-terms")
class LossDividedTwice(Loop):
    def logged(self, shares):
        return super().logged(shares) / len(shares)


@catalogued("loss-last-micro-batch", "accumulation/equal-tokens-loss")
class LossLastMicroBatch(Loop):
    def accumulate(self, window):
        seen = super().accumulate(window)
        return {term: [self.last[term].detach() / max(1, self.counts(window[-1])[term])] for term in seen}

    def loss_sums(self, batch):
        self.last = super().loss_sums(batch)
        return self.last

    def logged(self, shares):
        return super().logged(shares) / self.case.world_size


@catalogued("loss-rank-local", "world/equal-tokens-loss")
class LossRankLocal(Loop):
    def logged(self, shares):
        return sum(shares) * self.case.world_size


@catalogued("loss-carries-amp-scale", "scaling/factor-loss")
class LossCarriesAmpScale(Loop):
    def logged(self, shares):
        return super().logged(shares) * self.scale


@catalogued("loss-low-precision", "precision/*-loss")
class LossLowPrecision(Loop):
    @property
    def loss_dtype(self):
        return self.case.dtype


@PLANTED.add("log-rounded-to-bf16", "accumulation/equal-tokens-loss", fault="loss-low-precision")
class LogRoundedToBf16(Loop):
    def logged(self, shares):
        return super().logged(shares).bfloat16()


@catalogued("eval-tail", "state/evaluation-ragged-tail state/evaluation-uneven-tokens")
class EvalTail(Loop):
    def evaluation_loss(self, batches):
        means = [self.loss_sums(batch)["loss"] / self.counts(batch)["loss"] for batch in batches]
        return over_ranks(sum(means, torch.zeros(()))) / over_ranks(len(means))


# Normalisation


@catalogued("mean-of-means", "accumulation/uneven-tokens-* world/uneven-tokens-* accumulation/short-batch-*")
class MeanOfMeans(Loop):
    def divisors(self, window, term):
        return [max(1, self.counts(batch)[term]) * len(window) * self.case.world_size for batch in window]


@catalogued("mean-of-rank-means", "world/uneven-tokens-*")
class MeanOfRankMeans(Loop):
    def divisors(self, window, term):
        return [max(1, sum(self.counts(batch)[term] for batch in window)) * self.case.world_size] * len(window)


@catalogued("not-divided", "accumulation/*-update precision/*-update objectives/*-update")
class NotDivided(Loop):
    def divisors(self, window, term):
        return [max(1, self.counts(batch)[term]) * self.case.world_size for batch in window]


@catalogued("divided-twice", "outputs/*-update")
class DividedTwice(Loop):
    def backward(self, shares):
        steps = self.case.accumulation_steps
        return super().backward({term: share / steps for term, share in shares.items()}) * steps


@catalogued("world-factor", "world/*-update")
class WorldFactor(Loop):
    def reduce_gradients(self):
        super().reduce_gradients()
        torch._foreach_div_(self.gradients(), self.case.world_size)


@catalogued("count-before-shift", "accumulation/equal-tokens-*")
class CountBeforeShift(Loop):
    def counts(self, batch):
        counts = super().counts(batch)
        if self.case.objective != "reward":
            counts["lm" if "lm" in counts else "loss"] = int((batch["labels"] != -100).sum())
        return counts


@catalogued("short-window-divisor", "accumulation/short-window-*")
class ShortWindowDivisor(Loop):
    def divisors(self, window, term):
        return [divisor * self.case.accumulation_steps / len(window) for divisor in super().divisors(window, term)]


@catalogued("short-window-dropped", "accumulation/short-window-*")
class ShortWindowDropped(Loop):
    def step(self, window):
        if len(window) == self.case.accumulation_steps:
            super().step(window)


@catalogued("empty-batch-nan", "accumulation/empty-batch-*")
class EmptyBatchNan(Loop):
    def loss_sums(self, batch):
        if min(self.counts(batch).values()) > 0:
            return super().loss_sums(batch)
        logits = self.forward(batch["input_ids"], batch)
        return {"loss": (F.log_softmax(logits, -1) * 0).sum() / 0 * 0}


@PLANTED.add("empty-step-nan", "accumulation/empty-step-* world/empty-step-*", fault="empty-batch-nan", **EVERYTHING)
class EmptyStepNan(Loop):
    def unscale(self):
        """It has divided by at least 1, and now puts the true count in the place of that."""
        super().unscale()
        torch._foreach_mul_(self.gradients(), self.targets.clamp(min=1) / self.targets)

    def divisors(self, window, term):
        self.targets = over_ranks(sum(self.counts(batch)[term] for batch in window))
        return super().divisors(window, term)


@catalogued("count-rounded", "accumulation/many-targets-* world/many-targets-* precision/many-targets-loss")
class CountRounded(Loop):
    def divisors(self, window, term):
        return torch.tensor(super().divisors(window, term)).bfloat16().tolist()


@catalogued("aux-loss-scale", "outputs/two-heads-update")
class AuxLossScale(Loop):
    def backward(self, shares):
        steps = self.case.accumulation_steps
        return super().backward({term: share * steps if term == "value" else share for term, share in shares.items()})


@PLANTED.add("second-term-undivided", "outputs/two-heads-update", fault="aux-loss-scale", **EVERYTHING)
class SecondTermUndivided(Loop):
    def divisors(self, window, term):
        own_means = [max(1, self.counts(batch)[term]) * self.case.world_size for batch in window]
        return own_means if term == "value" else super().divisors(window, term)


@catalogued("micro-batch-lost", "accumulation/equal-tokens-update")
class MicroBatchLost(Loop):
    def backward(self, shares):
        self.clear_gradients()
        return super().backward(shares)


@catalogued("replicas-diverge", "world/replicas-agree")
class ReplicasDiverge(Loop):
    def synchronised(self):
        return [parameter for name, parameter in self.model.named_parameters() if name != "model.norm.weight"]


@catalogued("tied-weights-apart", "accumulation/several-steps-*")
class TiedWeightsApart(Loop):
    """The head goes on with a copy of the tied weight, and passes its gradient on."""

    def build(self):
        super().build()
        head, stale = self.model.lm_head, self.model.lm_head.weight.detach().clone()
        if head.weight is next(self.model.parameters()) and self.model.model.layers:
            head.forward = lambda hidden: F.linear(hidden, stale + (head.weight - head.weight.detach()))


@catalogued("gradient-not-cleared", "accumulation/several-steps-update")
class GradientNotCleared(Loop):
    def clear_gradients(self):
        pass


@catalogued("gradient-low-precision", "precision/gradient-sum-update")
class GradientLowPrecision(Loop):
    def backward(self, shares):
        share = super().backward(shares)
        for gradient in filter(torch.is_tensor, self.gradients()):
            gradient.copy_(gradient.to(self.case.dtype))
        return share


# Samples and labels


@PLANTED.add("samples-repeated", "world/equal-tokens-update", fault="samples-repeated")
class SamplesRepeated(Loop):
    def windows(self):
        box = [super().windows()]
        dist.broadcast_object_list(box, 0)
        return box[0]


@PLANTED.add("samples-leak", "accumulation/equal-tokens-update", fault="samples-leak")
class SamplesLeak(Loop):
    def forward(self, input_ids, batch):
        packed = super().forward(input_ids.reshape(1, -1), {name: each.reshape(1, -1) for name, each in batch.items()})
        return packed.reshape(*input_ids.shape, -1)


@PLANTED.add("batch-coupled", "accumulation/equal-tokens-update", fault="batch-coupled")
class BatchCoupled(Loop):
    def forward(self, input_ids, batch):
        logits = super().forward(input_ids, batch)
        return logits + (logits - logits.mean(0)) / 2


@PLANTED.add("balanced-per-micro-batch", "objectives/load-balancing-*", fault="batch-coupled", **EVERYTHING)
class BalancedPerMicroBatch(Loop):
    def expert_counts(self, counts):
        return counts


@PLANTED.add("labels-shifted-twice", "accumulation/equal-tokens-update", fault="labels-misaligned")
class LabelsShiftedTwice(Loop):
    places = 1

    def windows(self):
        def shifted(batch):
            return batch | {"labels": F.pad(batch["labels"], (-self.places, self.places), value=-100)}

        return [list(map(shifted, window)) for window in super().windows()]


@PLANTED.add("labels-not-shifted", "accumulation/equal-tokens-loss", fault="labels-misaligned")
class LabelsNotShifted(LabelsShiftedTwice):
    places = -1


# Outputs, scaling and state


@catalogued("output-altered", "outputs/unchanged")
class OutputAltered(Loop):
    def forward(self, input_ids, batch):
        output = super().forward(input_ids, batch)
        if isinstance(output, dict):
            return output["loss"]
        return output[0] if isinstance(output, tuple) and output[0].dim() == 0 else output


@catalogued("gradient-misrouted", "outputs/two-heads-update")
class GradientMisrouted(Loop):
    def backward(self, shares):
        if len(shares) < 2:
            return super().backward(shares)
        upstream = [torch.tensor(weight * self.scale) for weight in self.case.terms.values()]
        torch.autograd.backward(list(shares.values()), upstream[::-1])
        return self.case.total(shares).detach() * self.case.world_size


@catalogued("unused-output", "outputs/unused-output-* outputs/unused-parameter-*")
class UnusedOutput(Loop):
    def reduce_gradients(self):
        for parameter in self.model.parameters():
            parameter.grad.copy_(over_ranks(parameter.grad))


@catalogued("clip-before-unscale", "scaling/clipped-update")
class ClipBeforeUnscale(Loop):
    def unscale(self):
        super().clip()
        super().unscale()


@catalogued("amp-scale-leak", "scaling/factor-update")
class AmpScaleLeak(Loop):
    def unscale(self):
        super().unscale()
        super().unscale()


@PLANTED.add("unscales-after-growth", "scaling/overflow-skips", fault="amp-scale-leak", **EVERYTHING)
class UnscalesAfterGrowth(Loop):
    def unscale(self):
        grows = self.clean_steps + 1 == self.case.growth_interval
        torch._foreach_div_(self.gradients(), self.scale * (2 if grows else 1))


@catalogued("overflow-rank-local", "scaling/overflow-skips scaling/back-off")
class OverflowRankLocal(Loop):
    def reduce_gradients(self):
        self.found = not all(gradient is None or gradient.isfinite().all() for gradient in self.gradients())
        super().reduce_gradients()

    def overflowed(self):
        return self.case.growth_interval is not None and self.found


@catalogued("schedule-on-skip", "scaling/overflow-skips")
class ScheduleOnSkip(Loop):
    def skip(self):
        super().skip()
        self.advance_schedule()


@catalogued("schedule-per-rank", "state/schedule-update")
class SchedulePerRank(Loop):
    def advance_schedule(self):
        for _ in range(self.case.world_size):
            super().advance_schedule()


@catalogued("schedule-per-micro-batch", "state/schedule-update")
class SchedulePerMicroBatch(Loop):
    def advance_schedule(self):
        for _ in range(self.case.accumulation_steps):
            super().advance_schedule()


@catalogued("schedule-not-restored", "state/resume-update")
class ScheduleNotRestored(Loop):
    def restore(self, state):
        super().restore(state)
        self.optimizer.param_groups[0]["lr"] = self.case.lr


@catalogued("clip-in-window", "scaling/clipped-update")
class ClipInWindow(Loop):
    def backward(self, shares):
        share = super().backward(shares)
        if self.case.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.case.max_grad_norm * self.scale)
        return share


@catalogued("scaler-not-restored", "state/resume-scale")
class ScalerNotRestored(Loop):
    def restore(self, state):
        super().restore(state | {"scaler": (self.scale, 0)})


@catalogued("norm-partial", "scaling/clipped-update")
class NormPartial(Loop):
    def norm(self):
        return super().norm() * self.case.world_size**0.5  # as if every replica were a shard


# Two faults at once


@PLANTED.add(
    "means-logged-by-one-rank", "world/uneven-tokens-loss", fault="mean-of-means loss-rank-local", **EVERYTHING
)
class MeansLoggedByOneRank(MeanOfMeans, LossRankLocal):
    pass


@PLANTED.add(
    "early-count-averaged-again", "world/equal-tokens-update", fault="count-before-shift world-factor", **EVERYTHING
)
class EarlyCountAveragedAgain(CountBeforeShift, WorldFactor):
    pass


# Faults that the catalogue does not list


@uncatalogued("count-of-first-step", "accumulation/several-steps-*")
class CountOfFirstStep(Loop):
    def divisors(self, window, term):
        return [vars(self).setdefault(term, super().divisors(window, term)[0] / len(window)) * len(window)] * len(
            window
        )


@uncatalogued("old-policy-follows", "objectives/rollout-*")
class OldPolicyFollows(Loop):
    def old_log_probs(self, current):
        return current


@uncatalogued("class-weights-not-counted", "objectives/token-classes-update")
class ClassWeightsNotCounted(Loop):
    def counts(self, batch):
        return super().counts(batch | {"class_weights": batch.get("class_weights", torch.ones(1)) ** 0})


@uncatalogued("count-plus-one", "accumulation/equal-tokens-*")
class CountPlusOne(Loop):
    def divisors(self, window, term):
        return [divisor + 1 for divisor in super().divisors(window, term)]


@uncatalogued("counts-the-mask", "accumulation/equal-tokens-*")
class CountsTheMask(Loop):
    def counts(self, batch):
        return dict.fromkeys(self.case.terms, int(batch["attention_mask"][:, 1:].sum()))


@uncatalogued("log-interval-not-restored", "state/resume-loss")
class LogIntervalNotRestored(Loop):
    steps_since_log = 1

    def restore(self, state):
        super().restore(state)
        self.steps_since_log += self.case.resume_after

    def logged(self, shares):
        return super().logged(shares) / self.steps_since_log


@uncatalogued("momentum-per-micro-batch", "state/momentum-update")
class MomentumPerMicroBatch(Loop):
    def build(self):
        super().build()
        self.optimizer.param_groups[0]["momentum"] **= self.case.accumulation_steps


@uncatalogued("factor-never-grows", "scaling/growth")
class FactorNeverGrows(Loop):
    def apply(self):
        self.clean_steps = -1
        super().apply()


@uncatalogued("momentum-not-restored", "state/resume-update")
class MomentumNotRestored(Loop):
    def restore(self, state):
        super().restore(state)
        self.optimizer.state.clear()


@uncatalogued("clips-each-parameter", "scaling/clipped-update")
class ClipsEachParameter(Loop):
    def clip(self):
        for parameter in self.model.parameters() if self.case.max_grad_norm else []:
            torch.nn.utils.clip_grad_norm_(parameter, self.case.max_grad_norm)


@uncatalogued("evaluation-rank-local", "state/evaluation")
class EvaluationRankLocal(Loop):
    def evaluation_loss(self, batches):
        total = sum(self.loss_sums(batch)["loss"] for batch in batches)
        return total / max(1, sum(self.counts(batch)["loss"] for batch in batches))


@uncatalogued("backward-returns-unscaled", "outputs/scale-loss")
class BackwardReturnsUnscaled(Loop):
    def backward(self, shares):
        return super().backward(shares) * self.case.accumulation_steps
