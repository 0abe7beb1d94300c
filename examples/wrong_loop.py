"""The textbook accumulation loop, which is subtly wrong.    isoloss check examples/wrong_loop.py:train

It is right while all micro-batches have as many targets. Once they differ, a token in a short one counts for more.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import isoloss


def train(case: isoloss.Case) -> None:
    model = torch.nn.parallel.DistributedDataParallel(case.model())
    optimizer = torch.optim.SGD(model.parameters(), lr=case.lr)
    for window in case.windows():
        logged = torch.zeros((), device=case.device)
        for batch in window:
            logits = model(batch["input_ids"], batch["attention_mask"])
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()) / len(window)
            loss.backward()
            logged += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(logged)
        case.report(logged / case.world_size, model)
