"""What one optimizer was given at one step."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .backward_pass import BackwardPass
from .sketches import Piece, leaves_for, names, size_of, weight_digests
from .trace_file import as_bytes, number


class Update:
    def __init__(self, parameters: Sequence[Any], passes: Sequence[BackwardPass], with_weights: bool) -> None:
        self.parameters, self.passes, self.entries = parameters, passes, passes[0].entries
        leaves = {key: leaf for each in passes for key, leaf in each.leaves.items()}
        self.leaves = leaves_for(parameters, list(leaves.values()))
        self.sizes = [min(self.entries, size_of(each)) for each in parameters]
        self.weights_before = weight_digests(parameters, self.entries) if with_weights else []
        self._given: dict[int, Tensor] = {}
        self._norms: list[Tensor] = []
        self._holds_all = True

    def add(self, pieces: Iterable[Piece], unscale: Any = 1.0) -> None:
        wanted = set(map(id, self.parameters))
        for piece in pieces:
            if id(piece.parameter) in wanted:
                self._given[id(piece.parameter)] = piece.sketch(self.entries) / unscale
                self._norms.append(torch.linalg.vector_norm(piece.gradient.detach()) / unscale)
                self._holds_all &= piece.gradient.numel() == size_of(piece.parameter)

    def undo_clipping(self, parameters: set[int] | None, factor: Any = 1.0, bound: float = float("inf")) -> None:
        """Entries that were cut off at a bound cannot be restored, and count as unknown."""
        for key, given in self._given.items():
            if parameters is None or key in parameters:
                self._given[key] = given.where(given.abs() < 0.99 * bound, torch.nan) / float(factor)

    def _joined(self, parts: Iterable[Tensor | None], missing: float) -> bytes:
        tensors = [
            torch.full((size,), missing, dtype=torch.float32, device="cpu") if part is None else part.float().cpu()
            for part, size in zip(parts, self.sizes, strict=True)
        ]
        return as_bytes(torch.cat(tensors)) if tensors else b""

    def summary(self) -> dict[str, Any]:
        passes = []
        for each in self.passes:
            parts = [each.sketches.get(id(leaf)) for leaf in self.leaves]
            fitting = [
                part if part is not None and len(part) == size else None
                for part, size in zip(parts, self.sizes, strict=True)
            ]
            reaches = any(part is not None for part in fitting)
            passes.append(each.summary() | {"gradient": self._joined(fitting, 0) if reaches else b""})
        return {
            "passes": passes,
            "sizes": self.sizes,
            "names": [names.get(each, "") for each in self.parameters] if len(names) else [],
            "gradient": self._joined((self._given.get(id(each)) for each in self.parameters), torch.nan),
            "norm": number(sum(float(each) ** 2 for each in self._norms) ** 0.5),
            "is_sharded": not self._holds_all,
            "weights_before": self.weights_before,
            "weights_after": weight_digests(self.parameters, self.entries) if self.weights_before else [],
        }
