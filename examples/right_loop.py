"""A data-parallel loop that is right for any split.    isoloss check examples/right_loop.py:train"""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import isoloss


def train(case: isoloss.Case) -> None:
    model = torch.nn.parallel.DistributedDataParallel(case.model())
    optimizer = torch.optim.SGD(model.parameters(), lr=case.lr)
    for window in case.windows():
        # Count the targets of the whole step first: after the shift, and over all micro-batches and ranks.
        targets = torch.stack([(batch["labels"][:, 1:] != -100).sum() for batch in window]).sum()
        dist.all_reduce(targets)
        logged = torch.zeros((), device=case.device)
        for batch in window:
            logits = model(batch["input_ids"], batch["attention_mask"])
            total = F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), reduction="sum")
            loss = total / targets.clamp(min=1)  # A step may have no target.
            (loss * case.world_size).backward()  # DDP divides the gradient by the world size.
            logged += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(logged)
        case.report(logged, model)
