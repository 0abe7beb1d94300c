"""Gives every loader one order of samples. It is a shuffled one, so that the first steps of sorted data are mixed."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from ..guard import Observation, observe
from . import draws

_fetch = _MapDatasetFetcher.fetch
_weighted = data.WeightedRandomSampler.__iter__


def _order(sampler: Any, items: Any) -> list[int]:
    if getattr(sampler, "_holds_batches", False) or "Sampler" in type(items).__name__:
        return list(range(len(items)))
    return torch.randperm(len(items), generator=draws.generator_for("order"), device="cpu").tolist()


def _whole(sampler: Any) -> Iterator[int]:
    return itertools.islice(itertools.cycle(_order(sampler, sampler.data_source)), len(sampler))


def _subset(sampler: Any) -> Iterator[int]:
    return (sampler.indices[index] for index in _order(sampler, sampler.indices))


def _by_weight(sampler: Any) -> Iterator[int]:
    sampler.generator = draws.generator_for("order")
    return _weighted(sampler)


def _of_rank(sampler: Any) -> Iterator[int]:
    """Batch k goes to rank k mod W, as under Accelerate. What fills no round of batches is dealt out one by one."""
    order, ranks = _order(sampler, sampler.dataset), sampler.num_replicas
    batch = 1 if getattr(sampler, "_holds_batches", False) else draws.BATCH
    in_rounds = sampler.total_size - sampler.total_size % (batch * ranks)
    places = range(sampler.total_size)
    return (order[i % len(order)] for i in places if (i // batch if i < in_rounds else i) % ranks == sampler.rank)


def _new_loader(loader: Any, *_: Any, **__: Any) -> Observation:
    yield
    if loader.batch_sampler is None and isinstance(loader.sampler, data.Sampler):
        loader.sampler._holds_batches = True  # type: ignore[attr-defined]


def _fetch_alike(fetcher: Any, indices: Any) -> Any:
    """A sample's augmentation and masks depend on its index alone."""
    if not fetcher.auto_collation:
        with draws.for_sample(indices):
            return _fetch(fetcher, indices)  # type: ignore[no-untyped-call]
    samples = []
    for index in indices:
        with draws.for_sample(index):
            samples.append(fetcher.dataset[index])
    with draws.for_rows(list(indices)):
        return fetcher.collate_fn(samples)


def install() -> None:
    for owner, name, replacement in (
        (data.SequentialSampler, "__iter__", _whole),
        (data.RandomSampler, "__iter__", _whole),
        (data.SubsetRandomSampler, "__iter__", _subset),
        (data.WeightedRandomSampler, "__iter__", _by_weight),
        (data.DistributedSampler, "__iter__", _of_rank),
        (_MapDatasetFetcher, "fetch", _fetch_alike),
    ):
        setattr(owner, name, replacement)
    observe(data.DataLoader, "__init__", _new_loader)
