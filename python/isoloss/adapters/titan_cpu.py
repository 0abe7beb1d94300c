"""Lets torchtitan start without a GPU. Attention is the same function, from the op that a CPU has."""

import itertools
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

NOTE = (
    "On a CPU, torchtitan's device module is a stand-in, SDPA takes the place of its variable-length attention, and "
    "FSDP reduces with a plain sum, since Gloo has no pre-multiplied one."
)


# torchtitan looks each input's sharding up by its name.
def attend(
    self: nn.Module,
    q_THK: Tensor,
    k_THK: Tensor,
    v_THV: Tensor,
    *,
    attention_metadata: Any,
    scale: float | None = None,
    **_: Any,
) -> Tensor:
    """Causal attention inside each document, for a query, a key and a value of [tokens, heads, size]."""
    documents = itertools.starmap(slice, itertools.pairwise(attention_metadata.cu_seq_q.tolist()))
    parts = [[each[document].transpose(0, 1) for each in (q_THK, k_THK, v_THV)] for document in documents]
    return torch.cat(
        [F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale) for q, k, v in parts], 1
    ).transpose(0, 1)


def install() -> None:
    """Before the rest of torchtitan is imported, since it copies the device module then."""
    utils.device_type = "cpu"
    utils.device_module = types.SimpleNamespace(
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: types.SimpleNamespace(total_memory=1),
        memory_stats=lambda _: {},
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
        **vars(torch.cpu),
    )
    from torchtitan.models.common.attention import VarlenInnerAttention

    VarlenInnerAttention.forward = attend


def reduce_with_sums(parts: list[nn.Module]) -> None:
    for module in (each for part in parts for each in part.modules()):
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)
