"""An ordinary script for any objective, in pieces that a style or a fault can replace."""

import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

FEATURES, WIDTH, CLASSES, SAMPLES = 6, 16, 5, 64


def over_ranks(value):
    value = torch.as_tensor(value).detach().clone()
    if dist.is_initialized():
        dist.all_reduce(value)
    return value


class Script:
    """A classifier, whose data is sorted by class."""

    dtype, loss_scale, collate = torch.float32, None, None

    def __init__(self, seed, batch, accum, world, rank):
        self.batch, self.accum, self.world, self.rank = batch, accum, world, rank
        torch.manual_seed(self.seed(seed))
        self.data, self.model = self.new_data(), self.wrap(self.new_model())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2)
        self.schedule = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.1, total_iters=100)
        self.scaler = torch.amp.GradScaler("cpu", self.loss_scale or 1, enabled=bool(self.loss_scale))

    def seed(self, given):
        return given

    def new_data(self):
        return [(torch.randn(FEATURES), torch.tensor(i * CLASSES // SAMPLES)) for i in range(SAMPLES)]

    def new_model(self, middle=nn.LayerNorm):
        return nn.Sequential(
            nn.Linear(FEATURES, WIDTH), middle(WIDTH), nn.Tanh(), nn.Dropout(0.2), nn.Linear(WIDTH, CLASSES)
        )

    def wrap(self, model):
        return nn.parallel.DistributedDataParallel(model) if self.world > 1 else model

    def batches(self):
        sampler = DistributedSampler(self.data) if self.world > 1 else None
        return iter(DataLoader(self.data, self.batch, shuffle=not sampler, sampler=sampler, collate_fn=self.collate))

    def outputs(self, *inputs):
        with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
            return self.model(*inputs).float()

    def loss_sum(self, inputs, targets):
        return F.cross_entropy(self.outputs(inputs), targets, reduction="sum")

    def count(self, inputs, targets):
        return len(inputs)

    def share(self, batch):
        """Of the step's loss. DDP averages over the ranks."""
        return self.loss_sum(*batch) / self.total * self.world

    def backward(self, share):
        self.scaler.scale(share).backward()

    def accumulate(self, window):
        shares = []
        for batch in window:
            shares.append(self.share(batch))
            self.backward(shares[-1])
        return shares

    def advance(self):
        self.schedule.step()

    def logged(self, shares):
        return over_ranks(sum(shares)) / self.world

    def train(self):
        batches = self.batches()
        for step in range(4):
            window = list(itertools.islice(batches, self.accum))
            self.own_total = sum(self.count(*batch) for batch in window)
            self.total = over_ranks(self.own_total)
            shares = self.accumulate(window)
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.advance()
            self.optimizer.zero_grad()
            loss = self.logged([each.detach() for each in shares])
            if self.rank == 0:
                print(f"step {step} loss {loss:.5f}")
