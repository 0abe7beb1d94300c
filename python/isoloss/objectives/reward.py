"""The pairwise loss of a reward model, as a mean over pairs."""

import torch
import torch.nn.functional as F

from isoloss.objectives.predictions import Batch, Forward


def counts(batch: Batch) -> dict[str, int]:
    return {"loss": len(batch["chosen_ids"])}


def loss_sums(forward: Forward, batch: Batch, dtype: torch.dtype) -> Batch:
    chosen_ids, rejected_ids = batch["chosen_ids"], batch["rejected_ids"]
    margins = forward(chosen_ids)[1].to(dtype) - forward(rejected_ids)[1].to(dtype)
    differs = chosen_ids != rejected_ids
    span = (differs.cumsum(1) > 0) & ((chosen_ids != 0) | (rejected_ids != 0))
    span[~differs.any(1), -1] = True
    return {"loss": ((-F.logsigmoid(margins) * span).sum(1) / span.sum(1)).sum()}
