"""Hands a case's samples to a collator that is not the case's own."""

from collections.abc import Callable
from typing import Any

import torch

import isoloss

Collator = Callable[[list[Any]], Any]


def without_padding(sample: dict[str, list[Any]]) -> dict[str, list[Any]]:
    kept = sample["attention_mask"]
    return {key: [value for value, keep in zip(values, kept, strict=True) if keep] for key, values in sample.items()}


def ignores_padding(model: Any) -> bool:
    """Llama's positions are relative, so its loss stays the same when a sample loses its left padding."""
    return getattr(getattr(model, "config", None), "model_type", None) == "llama"


def unpadding(collator: Collator) -> Collator:
    """A collator expects samples as a tokenizer gives them."""
    return lambda samples: collator([without_padding(sample) for sample in samples])


def require_same_targets(collator: Collator, samples: list[Any]) -> None:
    """One sample needs no padding, so a collator that changes its targets has an objective of its own."""
    for sample in samples:
        wanted = [label for label in sample["labels"][1:] if label != -100]
        labels = torch.as_tensor(collator([dict(sample)])["labels"])[0, 1:]
        if labels[labels != -100].tolist() != wanted:
            raise isoloss.SetupError("the collator makes its own labels; give one that keeps those of its samples")


def collator_of(case: isoloss.Case, model: Any) -> Collator:
    if not case.options["collator"]:
        return case.collate
    found = isoloss.load(case.options["collator"])
    collator: Collator = found() if isinstance(found, type) else found
    if ignores_padding(model):
        collator = unpadding(collator)
    require_same_targets(collator, case.samples())
    return collator
