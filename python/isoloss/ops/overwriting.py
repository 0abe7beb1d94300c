"""Keeps a gradient that is written over the logits from reaching the op that computed them.

An op such as tanh saves its result for the backward pass. Autograd raises if that has been overwritten, but not if the
op ran under a hook on saved tensors, which may keep the very same memory. Only Python can see such a hook.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def _packed_results(tensor: Tensor) -> Iterator[tuple[Any, object]]:
    """The nodes that may have given `tensor` to a hook, each with what the hook made of it."""
    for each in (tensor,) if tensor._base is None else (tensor, tensor._base):
        # A custom Function has only "tensors", and does not say which of them is its result.
        for field in ("result", f"result{each.output_nr}", "output", "tensors"):
            with contextlib.suppress(RuntimeError):  # Its backward pass is over.
                saved = getattr(each.grad_fn, f"_raw_saved_{field}", ())
                for one in saved if isinstance(saved, tuple) else (saved,):
                    if one.unpack_hook is not None:
                        yield each.grad_fn, one.data


def may_be_saved_unchecked(logits: Tensor) -> bool:
    node = (logits if logits._base is None else logits._base).grad_fn
    # The op is out of sight behind a reentrant checkpoint's detached input, and after it has changed a view in place.
    hidden = torch._C._current_graph_task_id() != -1 if node is None else node.name().endswith("::CopySlices")
    return hidden or any(_packed_results(logits))


def refuse_backward_through(out: Tensor) -> None:
    """Makes the op whose hook kept the memory of `out` raise when it needs it, as it would without the hook."""

    def refuse(_: object) -> None:
        raise RuntimeError(
            "cross_entropy_and_grad: out must not be needed in a backward pass, but the op that computed it saved it "
            "and it has been modified by an inplace operation; leave out `out`"
        )

    for node, packed in _packed_results(out):
        tensors = (kept for kept in tree_leaves(packed) if isinstance(kept, Tensor))
        if any(torch._C._is_alias_of(kept, out) for kept in tensors):  # type: ignore[attr-defined]
            node.register_prehook(refuse)
