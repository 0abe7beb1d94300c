"""DTensor's tensor parallelism with `loss_parallel`, with and without sequence parallelism, and FSDP2 over replicas.

Losses are summed, and divided by the step's count over all replicas.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import isoloss

DECLARED: dict[str, Any] = {
    "tensor": 4,
    "features": "clipping",
    "lacks": {"context": "torch's context parallelism has no attention for a CPU, and this adapter does not run it"},
    "cases": 2,
}


def plan_for(is_sequence_parallel: bool) -> dict[str, Any]:
    between = Shard(1) if is_sequence_parallel else Replicate()
    layer: dict[str, Any] = {
        name: ColwiseParallel() for name in ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj")
    }
    layer |= {name: RowwiseParallel(output_layouts=between) for name in ("self_attn.o_proj", "mlp.down_proj")}
    plan: dict[str, Any] = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "lm_head": ColwiseParallel(input_layouts=between, use_local_output=False),
    }
    if is_sequence_parallel:
        plan["model.norm"] = SequenceParallel()
        layer["*_layernorm"] = SequenceParallel()
        layer["self_attn"] = PrepareModuleInput(
            input_layouts=(between, None), desired_input_layouts=(Replicate(), None)
        )
        layer["mlp"] = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
    return plan | {f"model.layers.*.{name}": style for name, style in layer.items()}


def build(case: isoloss.Case) -> nn.Module:
    model: Any = case.model()
    is_tied = model.lm_head.weight is model.model.embed_tokens.weight
    parallelize_module(model, case.mesh.devices["tensor"], plan_for(case.variant == "sequence"))
    if is_tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    if case.mesh.size("replica") > 1:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=case.mesh.devices["replica"])
    return model  # type: ignore[no-any-return]


def clip(model: nn.Module, limit: float) -> None:
    """`clip_grad_norm_` takes the gradients of one mesh at a time."""
    by_mesh: dict[object, list[Any]] = {}
    for parameter in model.parameters():
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    norms = [whole(torch.nn.utils.get_total_norm([each.grad for each in group])) for group in by_mesh.values()]
    for group in by_mesh.values():
        torch.nn.utils.clip_grads_with_norm_(group, limit, torch.stack(norms).norm())


def whole(value: Tensor) -> Tensor:
    return value.full_tensor() if isinstance(value, DTensor) else value


@isoloss.subject(variant="tensor", focus="mesh/* */uneven-tokens-* */empty-batch-*", **DECLARED)
@isoloss.subject(variant="sequence", focus="mesh/*", **DECLARED)
def train(case: isoloss.Case) -> None:
    model, replicas = build(case), case.mesh.group("replica")
    optimizer = torch.optim.SGD(model.parameters(), lr=case.lr, foreach=False)
    for window in case.windows():
        count = torch.stack([case.counts(batch)["loss"] for batch in window]).sum()
        dist.all_reduce(count, group=replicas)
        logged = torch.zeros((), device=case.device)
        for batch in window:
            logits = model(batch["input_ids"], batch["attention_mask"])
            with loss_parallel():
                total = F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), reduction="sum")
                share = total / max(1, int(count))
                (share * replicas.size()).backward()  # FSDP2 averages.
            logged += whole(share.detach())
        if case.max_grad_norm:
            clip(model, case.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(logged, group=replicas)
        case.report(logged, model)
