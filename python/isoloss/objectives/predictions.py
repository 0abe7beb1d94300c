"""What the objectives read from a model. Column t of each stands for the prediction of label t + 1."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Batch = dict[str, Tensor]
Forward = Callable[[Tensor], Any]


def response_of(batch: Batch) -> Tensor:
    return batch["labels"][:, 1:] != -100


def first_of(output: Any) -> Tensor:
    """The logits, or the loss of a model that computes its own."""
    first: Tensor = output["loss"] if isinstance(output, dict) else output[0] if isinstance(output, tuple) else output
    return first


def log_probs_of(output: Any, batch: Batch, dtype: torch.dtype) -> Tensor:
    logits = first_of(output)[:, :-1].to(dtype)
    return -F.cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:], reduction="none")


def values_of(output: tuple[Tensor, Tensor], dtype: torch.dtype) -> Tensor:
    return output[1][:, :-1].to(dtype)
