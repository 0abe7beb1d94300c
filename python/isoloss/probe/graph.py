"""What the autograd graph of a backward pass tells, without running any of it."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

Node = Any

# These keep each position's logits where they are.
_IN_PLACE = ("View", "UnsafeView", "Reshape", "Clone", "ToCopy", "Slice", "Alias", "Mul", "Div", "Tanh", "Add0")


def kind(node: Node) -> str:
    return type(node).__name__


def below(node: Node) -> Node:
    return node.next_functions[0][0] if node.next_functions else None


def walk(roots: Iterable[Tensor]) -> Iterator[Node]:
    """Each node once, the nearest first."""
    queue = collections.deque(dict.fromkeys(root.grad_fn for root in roots if root.grad_fn is not None))
    seen = set(queue)
    while queue:
        yield (node := queue.popleft())
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                queue.append(child)


def saved(node: Node, name: str) -> Tensor | None:
    """Nothing under checkpointing or offloading, where reading it would run the user's code once more."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    try:
        tensor: Tensor | None = getattr(node, f"_saved_{name}") if getattr(raw, "unpack_hook", True) is None else None
    except RuntimeError:  # It was freed or changed, which is for the backward pass to say.
        return None
    return None if tensor is None else tensor.detach()


def signed(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number


def logits_shape(node: Node, classes: int) -> tuple[tuple[int, int] | None, bool]:
    """The rows and length of the logits that feed this loss, before any slice, and whether all slices start at 0."""
    shape, from_start = None, True
    while (node := below(node)) is not None and kind(node).startswith((*_IN_PLACE, "Transpose", "Permute")):
        sizes: Any = getattr(node, "_saved_self_sym_sizes", ())
        if len(sizes) == 3 and sizes[2] == classes:
            shape = sizes[0], sizes[1]
        if kind(node).startswith("Slice") and node._saved_start:
            from_start = False
    return shape, from_start


def divides_each_row(node: Node) -> bool:
    """Whether this is how a mean for each sequence is spelt."""
    return kind(node) == "MeanBackward1" or (kind(node).startswith("Div") and kind(below(node)) == "SumBackward1")


class Causality:
    """Collects evidence on whether a position can see later ones. Its tensors are read when the step has ended."""

    def __init__(self) -> None:
        self._evidence: list[Tensor | bool] = []

    def _note_triangle(self, visible: Tensor) -> None:
        if visible.dim() >= 2 and visible.shape[-1] == visible.shape[-2] > 2:
            self._evidence.append(~visible.triu(1).any())

    def look_at(self, node: Node, guarded: Any) -> Any:
        """Gives the handle of its hook, if it sets one."""
        name = kind(node)
        if name.startswith("ScaledDotProduct"):
            mask = saved(node, "attn_mask") if hasattr(node, "_raw_saved_attn_mask") else saved(node, "attn_bias")
            if node._saved_is_causal or mask is None:
                self._evidence.append(bool(node._saved_is_causal))
            else:
                self._note_triangle(mask[(0,) * (mask.dim() - 2)] > -1e3)
        elif name in ("SoftmaxBackward0", "SafeSoftmaxBackward0"):

            def after(gradients: tuple[Tensor | None, ...], _: object) -> None:
                # A score that was masked gets no gradient.
                if (scores := gradients[0]) is not None and scores.dim() > 2:
                    self._note_triangle(scores[(0,) * (scores.dim() - 2)] != 0)

            return node.register_hook(guarded(after))
        return None

    def note(self, is_causal: bool) -> None:
        self._evidence.append(is_causal)

    def holds(self) -> bool | None:
        return all(map(bool, self._evidence)) if self._evidence else None
