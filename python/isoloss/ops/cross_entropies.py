"""The cross-entropy, in its four forms."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isoloss.ops.overwriting import may_be_saved_unchecked, refuse_backward_through


def _options(
    labels: Tensor,
    ignore_index: int,
    reduction: str,
    weight: Tensor | None,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    shift: bool,
    normalizer: float | Tensor | None,
) -> dict[str, Any]:
    if normalizer is not None and not isinstance(normalizer, Tensor):
        # As a tensor, a count that changes with each step compiles once. On the CPU, its value can be checked at once,
        # but a graph takes none from there.
        in_graph = labels.is_cuda and (torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing())
        normalizer = torch.ones((), dtype=torch.float64, device=labels.device if in_graph else "cpu") * normalizer
    return {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "weight": weight,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "softcap": softcap,
        "shift": shift,
        "normalizer": normalizer,
    }


def _may_overwrite(logits: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not may_be_saved_unchecked(logits)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    shift: bool = False,
    normalizer: float | Tensor | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    """The fp32 loss of logits [..., V] against labels [...], without an fp32 copy of the logits.

    With `shift`, position t predicts label t + 1. `normalizer` replaces the mean's divisor. With `inplace_backward`,
    the backward pass writes the gradient over the logits. It does not under torch.compile, which plans memory itself,
    nor under checkpointing or another hook on saved tensors.
    """
    options = _options(labels, ignore_index, reduction, weight, label_smoothing, z_loss, softcap, shift, normalizer)
    in_place = inplace_backward and _may_overwrite(logits)
    loss: Tensor = torch.ops.isoloss.cross_entropy(logits, labels, **options, inplace_backward=in_place)
    return loss


def cross_entropy_and_grad(
    logits: Tensor,
    labels: Tensor,
    *,
    grad_scale: float | Tensor = 1.0,
    out: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    shift: bool = False,
    normalizer: float | Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss, and the gradient of `grad_scale` times its sum, in one pass and without autograd.

    The gradient goes to `out` if that is given. It may be the logits.
    """
    options = _options(labels, ignore_index, reduction, weight, label_smoothing, z_loss, softcap, shift, normalizer)
    scale = (1.0, grad_scale.detach()) if isinstance(grad_scale, Tensor) else (grad_scale, None)
    if out is None:
        loss, gradient = torch.ops.isoloss.cross_entropy_and_grad(logits.detach(), labels, *scale, **options)
        return loss, gradient
    loss = torch.ops.isoloss.cross_entropy_and_grad_out(out.detach(), logits.detach(), labels, *scale, **options)
    if out.requires_grad and not torch.compiler.is_compiling():
        refuse_backward_through(out)
    return loss, out.detach() if out.requires_grad else out


def linear_cross_entropy(
    hidden: Tensor,
    head_weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    shift: bool = False,
    normalizer: float | Tensor | None = None,
    inplace_backward: bool = False,
    chunk_rows: int = 0,
    product_dtype: torch.dtype | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(hidden, head_weight, bias), labels)`, a chunk of rows at a time.

    `chunk_rows` limits the rows whose logits exist at once, and `product_dtype` is that of the matrix products: float32
    or the inputs' own. `inplace_backward` changes nothing, since a chunk's gradient always replaces its logits.
    """
    options = _options(labels, ignore_index, reduction, weight, label_smoothing, z_loss, softcap, shift, normalizer)
    loss: Tensor = torch.ops.isoloss.linear_cross_entropy(
        hidden, head_weight, labels, bias, chunk_rows, product_dtype, **options, inplace_backward=inplace_backward
    )
    return loss


def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    shard_sizes: Sequence[int] | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    shift: bool = False,
    normalizer: float | Tensor | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    """`cross_entropy` where the group's ranks hold consecutive slices of the vocabulary, of any widths.

    All ranks give the same labels and options. `shard_sizes`, the width on each rank, spares an exchange that the host
    waits for; torch.compile(fullgraph=True) and CUDA graphs need it.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if shard_sizes is None:
        widths = [labels.new_empty(1) for _ in range(ranks)]
        dist.all_gather(widths, labels.new_full((1,), logits.shape[-1]), group)
        shard_sizes = torch.cat(widths).tolist()
    if len(shard_sizes) != ranks or shard_sizes[rank] != logits.shape[-1]:
        raise ValueError(
            f"vocab_parallel_cross_entropy: shard_sizes must give the width on each of {ranks} ranks, "
            f"{logits.shape[-1]} on rank {rank}, but got {list(shard_sizes)}"
        )
    options = _options(labels, ignore_index, reduction, weight, label_smoothing, z_loss, softcap, shift, normalizer)
    members: Any = dist.group.WORLD if group is None else group
    loss: Tensor = torch.ops.isoloss.vocab_parallel_cross_entropy(
        logits,
        labels,
        [sum(shard_sizes[:rank]), sum(shard_sizes)],
        members.group_name,
        **options,
        inplace_backward=inplace_backward and _may_overwrite(logits),
    )
    return loss


def token_log_probs(logits: Tensor, labels: Tensor, *, ignore_index: int = -100) -> Tensor:
    """`z[y] - logsumexp(z)` in fp32 for each position, with a gradient, and 0 where the label is ignored."""
    log_probs: Tensor = torch.ops.isoloss.token_log_probs(logits, labels, ignore_index)
    return log_probs
