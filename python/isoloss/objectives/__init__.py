"""Each objective as a user would write it, in a file of its name. Importing this package does not import torch.

A file's `loss_sums(forward, batch, dtype)` gives each term's summed losses in that dtype; `forward(input_ids)` runs the
model. It has `counts(batch)` too, if its means divide by something other than the targets.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

NAMES = (
    "causal-lm",
    "two-heads",
    "log-probs",
    "reward",
    "ppo-actor",
    "ppo-critic",
    "advantages",
    "sequence-classes",
    "token-classes",
    "dpo",
    "grpo-token",
    "grpo-sequence",
    "grpo-constant",
    "load-balancing",
)


class Functions(NamedTuple):
    loss_sums: Callable[..., dict[str, Any]]
    counts: Callable[..., dict[str, Any]]


def named(name: str) -> Functions:
    from isoloss.objectives import means

    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    return Functions(module.loss_sums, getattr(module, "counts", means.counts))
