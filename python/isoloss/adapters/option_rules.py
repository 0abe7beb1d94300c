"""What all adapters do with an option: honour it, or refuse it.

Only the split, the optimizer, the schedule and the clipping belong to the case, and are overridden with a note. Each
adapter lists what it honours, so an option that a later release of its framework adds is refused until it is listed.
"""

import fnmatch
import os
from collections.abc import Mapping

import isoloss

SPLIT = "each case sets the split"
OPTIMIZER = "only plain SGD, with the case's schedule, shows the gradient"
CLIPPING = "clipping would hide a gradient of the wrong size, so only some cases clip"

NO_EFFECT = "it would take no effect in a case"
NO_OUTPUT = "isoloss reads each step's loss as it is logged, and keeps or sends nothing else"
NEEDS_GPU = "it works only on a GPU, with --device cuda"


def is_among(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


def reason_for(name: str, patterns_by_reason: Mapping[str, str]) -> str | None:
    return next((reason for reason, patterns in patterns_by_reason.items() if is_among(name, patterns)), None)


def refusal(name: str, reason: str) -> isoloss.UsageError:
    return isoloss.UsageError(f"--option {name} cannot be checked: {reason}; leave it out to check the rest")


def is_on_cpu() -> bool:
    """The worker hides the GPUs unless it is to use them."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") == ""
