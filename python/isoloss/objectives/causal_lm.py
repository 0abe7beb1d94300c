"""The cross-entropy of each next token."""

import torch

from isoloss.objectives.predictions import Batch, Forward, first_of, log_probs_of, response_of


def loss_sums(forward: Forward, batch: Batch, dtype: torch.dtype) -> Batch:
    output = forward(batch["input_ids"])
    if first_of(output).dim() == 0:
        return {"loss": first_of(output) * response_of(batch).sum()}
    return {"loss": -log_probs_of(output, batch, dtype).sum()}
