"""An ordinary training loop that is right, in pieces that a style or a fault can replace."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, LENGTH = 50, 16, 12


class Block(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.is_causal, self.mix, self.out = is_causal, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        query, key, value = self.mix(hidden)[:, None].chunk(3, -1)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=self.is_causal)[:, 0]
        return hidden + F.dropout(self.out(mixed), 0.1, self.training)


class Model(nn.Module):
    def __init__(self, is_causal=True):
        super().__init__()
        self.embed, self.block, self.head = nn.Embedding(VOCAB, WIDTH), Block(is_causal), nn.Linear(WIDTH, VOCAB)

    def hidden(self, ids):
        return self.block(self.embed(ids))

    def forward(self, ids):
        return 3 * self.head(self.hidden(ids))


def over_ranks(value):
    value = torch.as_tensor(value).detach().clone()
    if dist.is_initialized():
        dist.all_reduce(value)
    return value


def token_losses(logits, labels, **options):
    """For each row and position, and 0 where there is no target."""
    return F.cross_entropy(logits[:, :-1].float().transpose(1, 2), labels[:, 1:], reduction="none", **options)


def mean_loss(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].float().flatten(0, 1), labels[:, 1:].flatten(), **options)


def targets(labels):
    return (labels[:, 1:] != -100).sum()


class Loop:
    ranks, accumulation, rows, steps = 1, 3, 4, 6
    lengths = None  # of an epoch's windows, if they are not all full
    has_padding, limit, dtype, loss_scale = True, 0.5, torch.float32, None
    overflows_at = None

    def __init__(self, rank, seed):
        self.rank, self.seed = rank, seed
        torch.manual_seed(seed)
        self.model = self.wrap(self.new_model())
        torch.manual_seed(seed + rank)
        self.data = torch.Generator().manual_seed(1000 * seed + rank)
        self.optimizers = self.new_optimizers()
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizers[0], 0.95)
        self.scaler = torch.amp.GradScaler("cpu", self.loss_scale or 1, enabled=bool(self.loss_scale))

    def new_model(self):
        return Model()

    def wrap(self, model):
        return nn.parallel.DistributedDataParallel(model) if self.ranks > 1 else model

    def new_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), 1e-2)]

    def batch(self):
        ids = torch.randint(1, VOCAB, (self.rows, LENGTH), generator=self.data)
        lengths = torch.randint(3, LENGTH + 1, (self.rows, 1), generator=self.data)
        return ids, ids.masked_fill((torch.arange(LENGTH) >= lengths) & self.has_padding, -100)

    def windows(self):
        for step in range(self.steps):
            length = self.lengths[step % len(self.lengths)] if self.lengths else self.accumulation
            yield [self.batch() for _ in range(length)]

    def count(self, window):
        return over_ranks(sum(targets(labels) for _, labels in window))

    def logits(self, ids):
        with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
            return self.model(ids)

    def share(self, ids, labels):
        """Of the step's loss. The shares of all micro-batches and ranks add up to it."""
        return mean_loss(self.logits(ids), labels, reduction="sum") / self.total

    def backward(self, share, is_last):
        overflow = torch.inf if self.step == self.overflows_at else 1
        share.register_hook(lambda gradient: gradient * overflow)
        self.scaler.scale(share * self.ranks).backward()  # DDP averages over the ranks.

    def syncing(self, is_last):
        return contextlib.nullcontext()

    def clip(self):
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if self.limit:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.limit)

    def update(self):
        self.clip()
        scale = self.scaler.get_scale()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        self.advance(was_skipped=self.scaler.get_scale() < scale)
        self.clear()

    def advance(self, was_skipped):
        if not was_skipped:
            self.schedule.step()

    def clear(self):
        self.model.zero_grad()

    def logged(self, shares):
        return over_ranks(sum(shares))

    def log(self, value):
        if self.rank == 0:
            print(f"step {self.step} loss {value:.4f}")

    def train(self):
        for self.step, self.window in enumerate(self.windows(), start=1):  # noqa: B020
            self.total, shares = self.count(self.window), []
            for batch in self.window:
                with self.syncing(batch is self.window[-1]):
                    shares.append(self.share(*batch))
                    self.backward(shares[-1], batch is self.window[-1])
            self.update()
            self.log(self.logged([each.detach() for each in shares]))
