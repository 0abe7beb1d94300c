"""The cross-entropy, and the squared error of the values over a mask of their own."""

import torch

from isoloss.objectives.predictions import Batch, Forward, log_probs_of, values_of


def loss_sums(forward: Forward, batch: Batch, dtype: torch.dtype) -> Batch:
    output = forward(batch["input_ids"])
    errors = (values_of(output, dtype) - batch["returns"].to(dtype))[batch["value_mask"]]
    return {"lm": -log_probs_of(output, batch, dtype).sum(), "value": errors.square().sum()}
