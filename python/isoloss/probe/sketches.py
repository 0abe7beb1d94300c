"""A sketch is a few entries of each parameter's gradient, at places that depend only on the parameter's size.

Any rank can therefore compare its sketches with any other's, also when it holds only a shard.
"""

import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .trace_file import as_bytes

_PRIME_STRIDE = 2_654_435_761

# By a parameter of FSDP2: the gathered one that stands for it in the autograd graph.
gathered: Any = WeakIdKeyDictionary()
# The DTensors among the graph's leaves, of which a tensor rank knows only its own part. Each has whether its
# gradient comes in the same shape, which that of an embedding does not.
split: Any = WeakIdKeyDictionary()
# Of parameters and modules, where they are known.
names: Any = WeakIdKeyDictionary()


@functools.lru_cache(4096)
def _places(size: int, entries: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(min(size, entries), device=device) * _PRIME_STRIDE % max(1, size)


def sketch(tensor: Tensor, entries: int) -> Tensor:
    return tensor.detach().take(_places(tensor.numel(), entries, tensor.device))


def local(tensor: Any) -> Any:
    """An operation on a DTensor itself might communicate."""
    return getattr(tensor, "_local_tensor", tensor)


def _held_for(parameter: Any) -> Any:
    leaf = gathered.get(parameter, parameter)
    return local(leaf) if leaf in split else parameter


def size_of(parameter: Any) -> int:
    return int(getattr(parameter, "ds_numel", None) or _held_for(parameter).numel())


class Piece(NamedTuple):
    """The part of a parameter's gradient that an optimizer on this rank is given."""

    parameter: Any
    gradient: Tensor
    start: int = 0  # in the whole parameter, flattened

    def sketch(self, entries: int) -> Tensor:
        """NaN where another rank holds the entry."""
        size, held = size_of(self.parameter), self.gradient.numel()
        places = _places(size, entries, self.gradient.device) - self.start
        if not held:
            return torch.full(places.shape, torch.nan)
        values = self.gradient.detach().take(places.clamp(0, held - 1)).float()
        return values.where((places >= 0) & (places < held), torch.nan)


def pieces_of(parameters: Sequence[Any]) -> Iterator[Piece]:
    for parameter in parameters:
        gradient: Any = parameter.grad
        if gradient is None or gradient.is_sparse or not split.get(gathered.get(parameter, parameter), True):
            continue
        if not hasattr(gradient, "placements") or parameter in split:
            yield Piece(parameter, local(gradient))
        elif parameter in gathered:
            # FSDP2's axes come before those of tensor parallelism, and cut the rows of what those have left.
            leaf, held = gathered[parameter], _held_for(parameter)
            placements = gradient.placements[
                : len(gradient.placements) - (len(leaf.placements) if leaf in split else 0)
            ]
            if (hasattr(leaf, "placements") and leaf not in split) or not all(
                each.is_replicate() or getattr(each, "dim", None) == 0 for each in placements
            ):
                continue
            mesh, start, rows = gradient.device_mesh, 0, len(held)
            for axis, placement in enumerate(placements):
                if not placement.is_replicate():
                    rows = -(-rows // mesh.size(axis))
                    start += rows * mesh.get_coordinate()[axis]
            yield Piece(parameter, gradient._local_tensor, start * (held.numel() // max(1, len(held))))


def deepspeed_pieces(engine: Any, parameters: Sequence[Any], given: Sequence[Tensor]) -> Iterator[Piece]:
    """DeepSpeed hands its inner optimizer fp32 copies, most of them flat and sharded."""
    outer, own = engine.optimizer, set(map(id, parameters))
    flats = getattr(outer, "fp32_partitioned_groups_flat", None) or getattr(outer, "fp32_groups_flat", [])
    pairs = zip(getattr(outer, "fp32_groups", []), getattr(outer, "fp16_groups", []), strict=False)
    casts = {id(master): cast for masters, group in pairs for master, cast in zip(masters, group, strict=True)}
    for tensor in given:
        if tensor.grad is None:
            continue
        if id(tensor) in own or id(tensor) in casts:
            yield Piece(casts.get(id(tensor), tensor), tensor.grad)
        elif (index := next((i for i, flat in enumerate(flats) if flat is tensor), None)) is not None:
            offset = 0
            for parameter in outer.fp16_groups[index]:
                is_sharded = hasattr(parameter, "ds_id")
                length = parameter.partition_numel() if is_sharded else parameter.numel()
                rank = torch.distributed.get_rank(parameter.ds_process_group) if is_sharded else 0
                yield Piece(parameter, tensor.grad[offset : offset + length], rank * length)
                offset += length
        else:
            memory = tensor.untyped_storage().data_ptr()
            for parameter in parameters:
                part = getattr(parameter, "_hp_mapping", None)
                if part and part.hp_fragment.untyped_storage().data_ptr() == memory:
                    place = part.hp_fragment_address
                    yield Piece(
                        parameter, tensor.grad.narrow(0, place.start, place.numel), part.lp_fragment_address.start
                    )


def leaves_for(parameters: Sequence[Any], leaves: Sequence[Tensor]) -> list[Any]:
    """What stands for each parameter in the graph: itself, its gathered form, or the 16-bit copy of a master weight."""
    found = [gathered.get(parameter, parameter) for parameter in parameters]
    known, claimed = set(map(id, leaves)), set(map(id, found))
    spare = [leaf for leaf in leaves if id(leaf) not in claimed and leaf.dtype != torch.float32]
    for index, parameter in enumerate(found if spare else []):
        for leaf in spare if id(parameter) not in known and parameter.dtype == torch.float32 else []:
            if leaf.shape == parameter.shape and torch.equal(sketch(leaf, 64), sketch(parameter, 64).to(leaf)):
                found[index] = leaf
                spare = [each for each in spare if each is not leaf]
                break
    return found


def _is_copy(parameter: Any) -> bool:
    return parameter in split and all(placement.is_replicate() for placement in parameter.placements)


def weight_digests(parameters: Sequence[Any], entries: int) -> list[int]:
    """Equal weights have equal digests. It is 0 for a shard of a parameter, and 1 for weights that are all 0."""
    parameters = [local(each) if _is_copy(each) else each for each in parameters]
    whole = [not hasattr(each, "placements") and each.numel() == size_of(each) > 0 for each in parameters]
    samples = [sketch(each, entries).float() for each, is_whole in zip(parameters, whole, strict=True) if is_whole]
    data, offset, digests = as_bytes(torch.cat([each.cpu() for each in samples])) if samples else b"", 0, []
    for parameter, is_whole in zip(parameters, whole, strict=True):
        end = offset + 4 * min(entries, parameter.numel()) * is_whole
        digests.append(zlib.crc32(data[offset:end]) if any(data[offset:end]) else int(is_whole))
        offset = end
    return digests
