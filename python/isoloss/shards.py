"""The whole weight that an optimizer updates, for a parameter that a framework has sharded or cast to 16 bits."""

import gc
import sys

import torch
from torch import Tensor

from isoloss.errors import SetupError


def whole(parameter: Tensor) -> Tensor:
    """May gather, so every rank must call it. It imports no framework that the subject has not."""
    dtensors = sys.modules.get("torch.distributed.tensor")
    if dtensors is not None and isinstance(parameter, dtensors.DTensor):
        gathered: Tensor = parameter.full_tensor()
        return gathered
    if "deepspeed" not in sys.modules:
        return parameter
    try:
        return _from_deepspeed(parameter)
    except (AttributeError, KeyError, TypeError) as error:  # This reads internals, which a release may change.
        version = sys.modules["deepspeed"].__version__
        raise SetupError(f"cannot read the fp32 weights of deepspeed {version}: {error!r}") from error


def _from_deepspeed(parameter: Tensor) -> Tensor:
    deepspeed = sys.modules["deepspeed"]
    is_partitioned = hasattr(parameter, "ds_id")
    if not is_partitioned and parameter.dtype not in (torch.bfloat16, torch.float16):
        return parameter  # This rank's own copy, so that one which has drifted from the others shows.
    if is_partitioned and not (parameter.requires_grad and hasattr(parameter, "_z3_optimizer")):
        with deepspeed.zero.GatheredParameters(parameter):  # No optimizer holds it.
            return parameter.clone()
    master: Tensor | None = deepspeed.utils.safe_get_full_fp32_param(parameter)
    return _without_zero(parameter) if master is None else master


def _without_zero(parameter: Tensor) -> Tensor:
    """At stage 0 DeepSpeed's optimizer keeps fp32 copies, but nothing leads from a parameter to that optimizer."""
    keeper = sys.modules["deepspeed.runtime.fp16.unfused_optimizer"].FP16_UnfusedOptimizer
    for optimizer in gc.get_referrers(keeper):
        if type(optimizer) is keeper:
            for group, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
                for cast, master in zip(group, masters, strict=True):
                    if cast is parameter:
                        return torch.as_tensor(master)
    return parameter
