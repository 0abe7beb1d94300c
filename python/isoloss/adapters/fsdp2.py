"""fully_shard, in the loop of the DDP adapter: losses summed and divided by the step's count over all ranks."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

import isoloss
from isoloss.adapters.ddp import parts_for, step

REDUCES_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")


@functools.cache
def mesh_for(device_type: str, ranks: int, is_hybrid: bool) -> DeviceMesh:
    if not is_hybrid:
        return init_device_mesh(device_type, (ranks,))
    copies = 2 if ranks % 2 == 0 else ranks
    return init_device_mesh(device_type, (copies, ranks // copies), mesh_dim_names=("replicate", "shard"))


def build_sharded(case: isoloss.Case) -> dict[str, Any]:
    model: Any = case.model()
    mesh = mesh_for(case.device.type, case.world_size, case.variant == "hsdp")
    policy = MixedPrecisionPolicy(param_dtype=case.dtype, reduce_dtype=torch.float32)
    layers = [layer for each in model.modules() if isinstance(each, nn.ModuleList) for layer in each]
    # From the inside out. A container has no forward to gather its parameters in.
    for module in (*reversed(layers), model):
        if not isinstance(module, nn.ModuleList | nn.ModuleDict):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    if case.has_unused_parameters and REDUCES_UNUSED:
        model.set_reduce_scatter_unused_params(True)
    return parts_for(case, model)


@contextlib.contextmanager
def no_sync(model: FSDPModule) -> Iterator[None]:
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def state_of(model: Any, optimizer: Any, scaler: Any, schedule: Any) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "scaler": scaler.state_dict(), "schedule": schedule.state_dict()}


def restore(case: isoloss.Case, model: Any, optimizer: Any, scaler: Any, schedule: Any) -> None:
    state = state_of(model, optimizer, scaler, schedule)
    load(state, checkpoint_id=case.folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    scaler.load_state_dict(state["scaler"])
    schedule.load_state_dict(state["schedule"])


@isoloss.subject(
    dtypes=("fp32", "bf16", "fp16"),
    features="output-forms two-heads unused-output dynamic-scale clipping momentum schedule resume"
    + (" unused-parameter" if REDUCES_UNUSED else ""),
    lacks={
        "scale-loss": "FSDP2 leaves the scaling of the loss to its user",
        "unused-parameter": "this release of FSDP2 needs gradients for the same parameters on every rank",
        "evaluation": "FSDP2 gathers in every forward, so ranks cannot have different numbers of batches",
        "pipeline": "FSDP2 has no stages; the subject torch-pipelining checks those",
    },
    cases=3,
)
@isoloss.subject(
    variant="hsdp", features="clipping", focus="world/any-split-* world/replicas-agree scaling/clip*", cases=3
)
def train(case: isoloss.Case) -> None:
    parts = build_sharded(case)
    for done, window in enumerate(case.windows(), start=1):
        step(case, window, no_sync, **parts)
        if done == case.resume_after:
            save(state_of(**parts), checkpoint_id=case.folder)
            parts = build_sharded(case)
            restore(case, **parts)
