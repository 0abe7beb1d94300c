"""DistributedDataParallel, with token losses summed and divided by the step's count over all ranks."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import isoloss


def train(case: isoloss.Case) -> None:
    model = DistributedDataParallel(case.model())
    optimizer = torch.optim.SGD(model.parameters(), lr=case.lr)
    for window in case.windows():
        targets = torch.stack([(batch["labels"][:, 1:] != -100).sum() for batch in window]).sum()
        dist.all_reduce(targets)
        logged = torch.zeros((), device=case.device)
        for batch in window:
            with contextlib.nullcontext() if batch is window[-1] else model.no_sync():
                logits = model(batch["input_ids"], batch["attention_mask"])
                total = F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), reduction="sum")
                loss = total / targets
                (loss * case.world_size).backward()  # DDP averages the ranks' gradients.
            logged += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(logged)
        case.report(logged, model)
