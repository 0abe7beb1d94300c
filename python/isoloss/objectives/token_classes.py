"""The weighted cross-entropy of a class at each position that has a target."""

import torch
import torch.nn.functional as F

from isoloss.objectives.predictions import Batch, Forward, response_of


def counts(batch: Batch) -> Batch:
    return {"loss": batch["class_weights"][0][batch["class_ids"][response_of(batch)]].sum()}


def loss_sums(forward: Forward, batch: Batch, dtype: torch.dtype) -> Batch:
    logits = forward(batch["input_ids"])[:, :-1][response_of(batch)].to(dtype)
    weights = batch["class_weights"][0].to(dtype)
    return {"loss": F.cross_entropy(logits, batch["class_ids"][response_of(batch)], weights, reduction="sum")}
