"""One call of `backward`: its losses, and a sketch of the gradient that it alone gave each parameter."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import graph, split_losses, token_losses
from .guard import guarded
from .sketches import local, sketch, split
from .token_losses import HALVES, Tokens
from .trace_file import IS_VARIED, number

BOUNDARY = "isoloss"  # the key under which a node's metadata holds its reading
_NEAR_NODES = 32


class BackwardPass:
    def __init__(self, line: str, entries: int) -> None:
        self.line, self.entries = line, entries
        self.leaves: dict[int, Tensor] = {}
        self.sketches: dict[int, Tensor] = {}  # by the leaf's id
        self.tokens: list[Tokens] = []
        self.boundaries: list[Any] = []
        self.inputs: list[Tensor] = []  # token ids
        self.causality = graph.Causality()
        self.factor = 1.0  # by which a framework scales the gradient between the loss and the model
        self.total: Tensor | None = None  # the value of what `backward` was called on
        self.scale: Any = 1.0  # the fp16 factor
        self._by_sequence = False
        self._roots: list[Tensor] = []
        self._handles: list[Any] = []
        self._summary: dict[str, Any] | None = None

    def _add_sketch(self, key: int, gradient: Tensor | None) -> None:
        if gradient is not None and (leaf := self.leaves[key]) in split:
            part = local(gradient)
            split[leaf] &= part.shape == local(leaf).shape
            gradient = part.wait() if hasattr(part, "wait") else part
        if type(gradient) is Tensor and gradient.layout == torch.strided and not gradient.is_complex():
            entries = sketch(gradient, self.entries)
            self.sketches[key] = self.sketches[key] + entries if key in self.sketches else entries

    def watch_leaf(self, leaf: Tensor) -> None:
        if id(leaf) not in self.leaves and leaf.requires_grad:
            self.leaves[id(leaf)] = leaf
            # Under `vary`, one split's shard cannot be compared with another's.
            if hasattr(leaf, "placements") and not IS_VARIED:
                split.setdefault(leaf, True)
            self._handles.append(leaf.register_hook(guarded(functools.partial(self._add_sketch, id(leaf)))))

    def _hook(self, node: Any, hook: Any) -> None:
        if hook:
            self._handles.append(node.register_hook(guarded(hook)))

    def watch(self, roots: Sequence[Tensor], may_be_soft: bool) -> None:
        """Also for the inner calls of a reentrant checkpoint."""
        # Under a TorchFunctionMode, such as a default device, `backward` calls itself with the same roots.
        roots = [each for each in roots if not any(each is known for known in self._roots)]
        self._roots += roots
        log_sums, picks = {}, []
        is_above_losses = True
        for node in graph.walk(roots):
            kind = graph.kind(node)
            if kind == "AccumulateGrad":
                self.watch_leaf(node.variable)
            elif kind == "LogSoftmaxBackward0":
                self._hook(node, token_losses.at_log_softmax(node, may_be_soft, self.tokens.append))
            elif kind.startswith("NllLoss"):
                self._hook(node, split_losses.at_loss_parallel(node, self.tokens.append))
            elif kind == "LogsumexpBackward0":
                log_sums[_source_of(node)] = node
            elif kind == "GatherBackward0":
                picks.append(node)
            elif not kind[-1].isdigit() and BOUNDARY in node.metadata:
                self.boundaries.append(reading := node.metadata[BOUNDARY])
                self._handles.append(node.register_prehook(guarded(reading.note_gradients)))
                self._hook(node, getattr(reading, "note_leaving", None))
            elif handle := self.causality.look_at(node, guarded):
                self._handles.append(handle)
            is_above_losses &= kind not in ("LogSoftmaxBackward0", "LogsumexpBackward0") and not self.boundaries
            self._by_sequence |= is_above_losses and graph.divides_each_row(node)
        for node in picks:
            if log_sum := log_sums.get(_source_of(node)):
                self._hook(node, token_losses.at_pick(node, log_sum, 1.0, self.tokens.append))

    def glance(self, roots: Sequence[Tensor], label_share: float) -> None:
        """Only the weights of the nearest loss."""
        for node in itertools.islice(graph.walk(roots), _NEAR_NODES):
            if graph.kind(node).startswith(("NllLoss", "Gather")) and _picks_log_probs(node):
                return self._hook(node, token_losses.at_pick(node, None, label_share, self.tokens.append))
            self._by_sequence |= graph.divides_each_row(node)

    def end(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._roots.clear()

    def summary(self) -> dict[str, Any]:
        """This waits for the device, so it is for the step's end."""
        if self._summary is None:
            tokens = sorted(self.tokens, key=lambda each: each.order)
            tokens += [each for boundary in reversed(self.boundaries) for each in boundary.tokens()]
            given = [each for boundary in self.boundaries for each in boundary.integers if each.dim() == 2]
            inputs = [each.cpu() for each in self.inputs or given]
            self._summary = {
                "line": self.line,
                "losses": [token_losses.summary(each, inputs, self.factor) for each in tokens],
                "total": "nan" if self.total is None else number(self.total),
                "is_total_16_bit": self.total is not None and self.total.dtype in HALVES,
                "is_gradient_16_bit": any(each.dtype in HALVES for each in self.sketches.values()),
                "scale": number(self.scale),
                "by_sequence": self._by_sequence,
                "is_causal": bool(self.causality.holds()),
            }
        return self._summary


def _picks_log_probs(node: Any) -> bool:
    return graph.kind(_source_of(node)) == "LogSoftmaxBackward0"


def _source_of(node: Any) -> Any:
    """The node whose values this one gets, whatever their shape and dtype."""
    while graph.kind(node := graph.below(node)).startswith(("View", "UnsafeView", "ToCopy", "Reshape", "Clone")):
        pass
    return node
