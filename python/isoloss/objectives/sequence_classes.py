"""The weighted cross-entropy of one class for each sample, read at its last token."""

import torch
import torch.nn.functional as F

from isoloss.objectives.predictions import Batch, Forward


def counts(batch: Batch) -> Batch:
    return {"loss": batch["class_weights"][0][batch["class_ids"]].sum()}


def loss_sums(forward: Forward, batch: Batch, dtype: torch.dtype) -> Batch:
    last = batch["attention_mask"].sum(1) - 1
    logits = forward(batch["input_ids"])[torch.arange(len(last)), last].to(dtype)
    weights = batch["class_weights"][0].to(dtype)
    return {"loss": F.cross_entropy(logits, batch["class_ids"][:, 0], weights, reduction="sum")}
