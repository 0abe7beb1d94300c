"""Loops that are right, in different styles, as the variants of `train`. None may raise an alarm."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from loop import EVERYTHING, Loop, over_ranks
from pipe import PIPELINE, Pipe
from registry import Registry
from sharded import MESH, Sharded, Zigzag

RIGHT = Registry()
train = RIGHT.train

NARROW = {"dtypes": "bf16 fp16", "losses": EVERYTHING["losses"]}

RIGHT.add("manual-all-reduce", **EVERYTHING)(Loop)
RIGHT.add("pipeline", **PIPELINE)(Pipe)
RIGHT.add("mesh", **MESH)(Sharded)
RIGHT.add("zigzag", **MESH)(Zigzag)
RIGHT.add("static-scale", dtypes="fp16", features="static-scale clipping momentum schedule resume")(Loop)


@RIGHT.add("last-micro-batch-first", dtypes="bf16 fp32 fp16", features="two-heads clipping dynamic-scale")
class LastMicroBatchFirst(Loop):
    def windows(self):
        return [window[::-1] for window in super().windows()]


@RIGHT.add("sample-by-sample", dtypes="fp16 fp32 bf16", losses=EVERYTHING["losses"])
class SampleBySample(Loop):
    def windows(self):
        def rows(batch):
            return [{name: each[row : row + 1] for name, each in batch.items()} for row in range(len(batch["labels"]))]

        return [[row for batch in window for row in rows(batch)] for window in super().windows()]


@RIGHT.add("one-backward", **NARROW, features="two-heads unused-output dynamic-scale")
class OneBackward(Loop):
    def accumulate(self, window):
        sums = [self.loss_sums(batch) for batch in window]
        shares = {term: sum(each[term] for each in sums) / self.divisors(window, term)[0] for term in self.case.terms}
        self.backward(shares)
        return {term: [share.detach()] for term, share in shares.items()}


@RIGHT.add("normalised-after-backward", dtypes="fp32 bf16", features="clipping momentum")
class NormalisedAfterBackward(Loop):
    def divisors(self, window, term):
        self.targets = super().divisors(window, term)[0]
        return [1] * len(window)

    def unscale(self):
        torch._foreach_div_(self.gradients(), self.targets)

    def logged(self, shares):
        return super().logged(shares) / self.targets


@RIGHT.add("one-hot-log-softmax", dtypes="bf16 fp32 fp16")
class OneHotLogSoftmax(Loop):
    def loss_sums(self, batch):
        logits = self.forward(batch["input_ids"], batch)[:, :-1].float()
        labels = batch["labels"][:, 1:]
        chosen = F.one_hot(labels.clamp(min=0), logits.shape[-1]) * (labels != -100)[..., None]
        return {"loss": -(chosen * logits.softmax(-1).log()).sum()}


@RIGHT.add("sharded-optimizer", dtypes="fp16 fp32 bf16", features="clipping static-scale")
class ShardedOptimizer(Loop):
    def apply(self):
        weights = torch.nn.utils.parameters_to_vector(self.model.parameters()).detach()
        gradient = torch.cat([each.flatten() for each in self.gradients()])
        own = torch.arange(len(weights)) % self.case.world_size == self.case.rank
        updated = over_ranks(torch.where(own, weights - self.case.lr * gradient, 0))
        torch.nn.utils.vector_to_parameters(updated, self.model.parameters())


@RIGHT.add("master-weights", **NARROW, features="dynamic-scale clipping")
class MasterWeights(Loop):
    """The model is cast, and each micro-batch's gradient is added to the master weights' in fp32."""

    def accumulate(self, window):
        self.narrow = self.case.model().to(self.case.dtype)
        self.narrow.load_state_dict(self.model.state_dict())
        return super().accumulate(window)

    def backward(self, shares):
        share = super().backward(shares)
        for master, parameter in zip(self.model.parameters(), self.narrow.parameters(), strict=True):
            if parameter.grad is not None:
                master.grad = parameter.grad.float() + (0 if master.grad is None else master.grad)
        self.narrow.zero_grad()
        return share

    def forward(self, input_ids, batch):
        return self.narrow(input_ids, batch["attention_mask"])


@RIGHT.add("no-master-weights", dtypes="bf16", master_weights=False, features="clipping")
class NoMasterWeights(Loop):
    def build(self):
        super().build()
        self.model.to(self.case.dtype)


@RIGHT.add("mean-of-means-as-promised", dtypes="bf16 fp32", reduction="batch-mean", features="two-heads")
class MeanOfMeansAsPromised(Loop):
    def divisors(self, window, term):
        return [self.counts(batch)[term] * len(window) * self.case.world_size for batch in window]


@RIGHT.add("rounded-log", dtypes="fp16 fp32", loss_resolution=1e-3)
class RoundedLog(Loop):
    def logged(self, shares):
        gathered = [None] * self.case.world_size
        dist.all_gather_object(gathered, [share.item() for share in shares])
        return torch.tensor(round(sum(map(sum, gathered)), 3), dtype=torch.float64)


@RIGHT.add("no-mask", padding="right", features="two-heads")
class NoMask(Loop):
    def forward(self, input_ids, batch):
        return super().forward(input_ids, batch | {"attention_mask": torch.ones_like(batch["attention_mask"])})


@RIGHT.add("full-windows-of-equal-counts", equal_counts=True, short_windows=False, features="two-heads clipping")
class FullWindowsOfEqualCounts(Loop):
    def divisors(self, window, term):
        return [self.counts(batch)[term] * self.case.accumulation_steps * self.case.world_size for batch in window]
