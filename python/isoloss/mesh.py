"""A rank's place among a case's ranks, and what the case model needs in order to run on a slice or a shard."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from isoloss.errors import SetupError
from isoloss.model import Attention, Slice

# From the outermost to the innermost: the tensor ranks of one slice are neighbours.
AXES = ("stage", "replica", "context", "tensor")


@functools.cache
def _device_mesh(device_type: str, shape: tuple[int, ...]) -> DeviceMesh:
    return init_device_mesh(device_type, shape, mesh_dim_names=AXES)


class _SumOverRanks(torch.autograd.Function):
    """Each rank goes on with the sum in its own way, so the gradients add up too."""

    @staticmethod
    def forward(context: Any, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group = group
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.forward(context, gradient, context.group), None


def _check_positions(positions: Tensor, group: dist.ProcessGroup) -> None:
    if not isinstance(positions, Tensor) or positions.dim() != 1 or positions.dtype != torch.int64:
        raise SetupError(f"case.mesh.holding: positions must be a vector of int64, but is {positions!r}")
    of_ranks: list[Any] = [None] * group.size()
    dist.all_gather_object(of_ranks, positions.tolist(), group)
    if sorted(itertools.chain(*of_ranks)) != list(range(len(positions) * group.size())):
        raise SetupError(
            "case.mesh.holding: the context ranks must hold each position of the whole row once, and as many each, "
            f"but they hold {of_ranks}"
        )


class Mesh:
    """docs/your-loop.md describes each member."""

    def __init__(self, rank: int, shape: tuple[int, ...], device_type: str) -> None:
        self._shape, self._device_type = shape, device_type
        self._place = {axis: rank // self._stride(axis) % self.size(axis) for axis in AXES}

    def size(self, axis: str) -> int:
        return self._shape[self._number_of(axis)]

    def index(self, axis: str) -> int:
        return self._place[AXES[self._number_of(axis)]]

    def rank_of(self, **place: int) -> int:
        """The rank whose place is this one's, but for the axes that are named."""
        return sum(index * self._stride(axis) for axis, index in (self._place | place).items())

    @property
    def devices(self) -> DeviceMesh:
        return _device_mesh(self._device_type, self._shape)

    def group(self, axis: str) -> dist.ProcessGroup:
        return self.devices.get_group(self._number_of(axis))

    @contextlib.contextmanager
    def holding(self, model: nn.Module, positions: Tensor) -> Iterator[None]:
        """In here the model takes only these positions of each sequence, and attends to all context ranks' keys."""
        group = self.group("context")
        _check_positions(positions, group)

        def join(part: Tensor, dim: int) -> Tensor:
            if part.shape[dim] != len(positions):
                raise SetupError(
                    f"case.mesh.holding: the model must get the {len(positions)} positions that it holds, "
                    f"but got {part.shape[dim]}"
                )
            whole = part.new_zeros((*part.shape[:dim], len(positions) * group.size(), *part.shape[dim + 1 :]))
            return _SumOverRanks.apply(whole.index_copy(dim, positions, part), group)  # type: ignore[no-any-return]

        layers = [each for each in model.modules() if isinstance(each, Attention)]
        for layer in layers:
            layer.slice = Slice(positions, join)
        try:
            yield
        finally:
            for layer in layers:
                layer.slice = None

    def _whole(self, held: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
        """Joins the weights of which each tensor rank holds a part, and drops their padding. Every rank calls it."""
        # As lists, since megatron-core replaces the way in which torch unpickles a tensor.
        parts = {name: each.tolist() for name, each in held.items() if each.shape != shapes.get(name, each.shape)}
        of_ranks: list[Any] = [None] * math.prod(self._shape)
        dist.all_gather_object(of_ranks, parts)
        whole = dict(held)
        for name in parts:
            shape, own = shapes[name], held[name].shape
            dims = [dim for dim, size in enumerate(own) if len(own) == len(shape) and size != shape[dim]]
            peers = [of_ranks[self.rank_of(tensor=index)].get(name) for index in range(self.size("tensor"))]
            joined = None if len(dims) != 1 or None in peers else torch.cat(list(map(torch.tensor, peers)), dims[0])
            if joined is None or joined.shape[dims[0]] < shape[dims[0]]:
                raise SetupError(
                    f"case.report: '{name}' must have the shape {list(shape)}, or be split over the tensor ranks along "
                    f"one dimension, but has {list(own)}"
                )
            whole[name] = joined.narrow(dims[0], 0, shape[dims[0]])
        return whole

    def _stride(self, axis: str) -> int:
        return math.prod(self._shape[self._number_of(axis) + 1 :])

    @staticmethod
    def _number_of(axis: str) -> int:
        if axis not in AXES:
            raise SetupError(f"case.mesh: an axis must be one of {', '.join(AXES)}, but is {axis!r}")
        return AXES.index(axis)
