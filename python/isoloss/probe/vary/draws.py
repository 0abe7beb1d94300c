"""Gives a sample the same random numbers under every split."""

import contextlib
import functools
import itertools
import os
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..imports import after_import
from ..process import Process

BATCH = int(os.environ.get("ISOLOSS_VARY_BATCH") or 1)
_SEEDS = os.environ.get("ISOLOSS_VARY_SEEDS", "")
_LARGEST_TYPED_SEED = 2**24  # A larger one may come from the clock.
_rand = torch.rand


class _Now:
    seed: object = 0  # the script's latest
    streams: dict[object, torch.Generator] = {}  # noqa: RUF012
    is_seeded_for_a_sample = False
    collated: Sequence[object] = ()  # the indices of the samples, while a loader collates them
    draws = itertools.count()


def seed_of(*key: object) -> int:
    return zlib.crc32(repr(key).encode())


def generator_for(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(seed_of(*key))


def _generators() -> list[tuple[Callable[..., Any], ...]]:
    """How the state of each global generator is read, set and seeded."""
    found: list[Any] = [(torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed)]
    found.append((random.getstate, random.setstate, random.seed))
    if numpy := sys.modules.get("numpy.random"):
        found.append((numpy.get_state, numpy.set_state, numpy.seed))
    return found


def random_state() -> bytes:
    states = [read() for read, _, _ in _generators()]
    states += torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return pickle.dumps([each.tolist() if isinstance(each, Tensor) else each for each in states])


@contextlib.contextmanager
def for_sample(index: object) -> Iterator[None]:
    states = [(write, read()) for read, write, _ in _generators()]
    _Now.is_seeded_for_a_sample = True
    try:
        for _, _, seed in _generators():
            seed(seed_of(index))
        yield
    finally:
        _Now.is_seeded_for_a_sample = False
        for write, state in states:
            write(state)


@contextlib.contextmanager
def for_rows(indices: Sequence[object]) -> Iterator[None]:
    _Now.collated, _Now.draws = indices, itertools.count()
    try:
        yield
    finally:
        _Now.collated = ()


def _uniform(shape: torch.Size, caller: Any) -> Tensor | None:
    """A collator's row gets numbers of its own. Elsewhere each line has one stream, dealt out as batches are."""

    def draw(count: int, generator: torch.Generator) -> Tensor:
        return _rand(count, generator=generator, dtype=torch.float64, device="cpu").clamp(1e-12, 1 - 1e-7)

    if _Now.collated and shape[:1] == (len(_Now.collated),):
        number = next(_Now.draws)
        return torch.cat([draw(shape[1:].numel(), generator_for(index, number)) for index in _Now.collated])
    if _Now.collated or _Now.is_seeded_for_a_sample or not Process.recorder.most_parameters:
        return None
    key = caller.f_code.co_filename, caller.f_lineno, caller.f_lasti, torch.is_grad_enabled(), _Now.seed
    stream = _Now.streams.setdefault(key, generator_for(key))
    if dist.is_initialized() and shape[:1] == (BATCH,):
        return draw(dist.get_world_size() * shape.numel(), stream).chunk(dist.get_world_size())[dist.get_rank()]
    return draw(shape.numel(), stream)


def _whole_numbers(uniform: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    bounds = [each for each in arguments if not (hasattr(each, "__len__") and getattr(each, "ndim", True))]
    low, high = map(int, [0, *bounds, *(keywords[name] for name in ("low", "high") if name in keywords)][-2:])
    return low + (uniform * (high - low)).floor()


def _replace(name: str, values_of: Callable[..., Tensor]) -> None:
    original = getattr(torch, name)

    @functools.wraps(original)
    def drawn(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        is_open = type(result) is Tensor and not result.is_meta and (_Now.collated or not keywords.get("generator"))
        if is_open and result.numel() and (uniform := _uniform(result.shape, sys._getframe(1))) is not None:
            result.detach().copy_(values_of(uniform.view(result.shape), *arguments, **keywords))
        return result

    setattr(torch, name, drawn)


def _repeat_seeds(owner: Any, name: str) -> None:
    """No seed becomes 0. One that may come from the clock becomes that of the first run."""
    original, calls = getattr(owner, name), itertools.count()

    def seeded(seed: Any = None, *arguments: Any, **keywords: Any) -> Any:
        seed = keywords.pop("a", 0) if seed is None else seed
        if _Now.is_seeded_for_a_sample:
            return original(seed, *arguments, **keywords)
        if isinstance(seed, int | float) and seed > _LARGEST_TYPED_SEED and not Process.recorder.most_parameters:
            first = Path(_SEEDS, f"{owner.__name__}.{name}-{next(calls)}-{os.environ.get('RANK', 0)}")
            with contextlib.suppress(FileExistsError):
                first.symlink_to(str(int(seed)))
            seed = int(os.readlink(first))
        if owner is torch:
            _Now.seed, _Now.streams = int(seed), {}
        return original(seed, *arguments, **keywords)

    setattr(owner, name, seeded)


def _numpy(module: Any) -> None:
    module.seed(0)
    _repeat_seeds(module, "seed")
    _repeat_seeds(module, "default_rng")


def install() -> None:
    torch.manual_seed(0)
    random.seed(0)
    torch.seed = torch.initial_seed
    _repeat_seeds(torch, "manual_seed")
    _repeat_seeds(random, "seed")
    after_import("numpy.random", _numpy)
    for ending in ("", "_like"):
        _replace(f"rand{ending}", lambda uniform, *_, **__: uniform)
        _replace(f"randn{ending}", lambda uniform, *_, **__: torch.special.ndtri(uniform))
        _replace(f"randint{ending}", _whole_numbers)
    _replace("bernoulli", lambda uniform, input, p=None, **_: uniform < (input.detach().cpu() if p is None else p))
