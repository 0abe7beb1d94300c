"""A subject that is its own reference: its declaration, its samples, and its optimizer."""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from isoloss import files
from isoloss.declaration import Declaration
from isoloss.errors import UsageError

_NOTE = (
    "The subject is its own reference, with plain SGD for its optimizer and without dropout. A fault that its unsplit "
    "run shares cannot show."
)


@dataclasses.dataclass(frozen=True)
class Data:
    samples: Sequence[Any]
    collate: Callable[[list[Any]], Any] | None = None
    model: Callable[[], nn.Module] | None = None

    def translate(self, steps: list[Any]) -> list[Any]:
        """A drawn sample stands for the same one of the user's, wherever the split puts it."""

        def users(drawn: dict[str, Any]) -> Any:
            return self.samples[zlib.crc32(repr(drawn["input_ids"]).encode()) % len(self.samples)]

        return [[[list(map(users, batch)) for batch in window] for window in step] for step in steps]


@functools.cache
def data_of(name: str) -> Data:
    torch.manual_seed(0)
    given = files.load(name)()
    has_parts = isinstance(given, tuple) and len(given) in (2, 3) and all(e is None or callable(e) for e in given[1:])
    data = Data(*given) if has_parts else Data(given)
    if not (hasattr(data.samples, "__getitem__") and hasattr(data.samples, "__len__") and len(data.samples) > 1):
        raise UsageError(
            f"--data: {name} must return a list or dataset of several samples, alone or with their collator"
        )
    if not data.collate and not isinstance(data.samples[0], dict):
        raise UsageError(f"--data: the samples of {name} are no dicts, so return their collator too: samples, collate")
    return data


def declared(declaration: Declaration, is_asked: bool, data: str) -> Declaration:
    if not (is_asked or data or declaration.objective == "own"):
        return declaration
    if declaration.reduction == "batch-mean":
        raise UsageError(
            "the subject declares batch-mean, which depends on the split, so it cannot be its own reference"
        )
    if data:
        data_of(data)
    return dataclasses.replace(declaration, objective="own", notes=(*declaration.notes, _NOTE))


@contextlib.contextmanager
def without_dropout() -> Iterator[None]:
    def switch_off(module: nn.Module, _: object) -> None:
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0

    with nn.modules.module.register_module_forward_pre_hook(switch_off):
        yield


@contextlib.contextmanager
def plain_steps(lr: float | None, note_rate: Callable[[float], None]) -> Iterator[None]:
    """Whatever an optimizer does, its step ends as one of plain SGD, at `lr` or else at its own rate.

    Adam would hide a gradient of the wrong size, and would turn rounding errors into differences.
    """
    before: dict[int, list[tuple[Tensor, Tensor, Tensor | None, float]]] = {}

    def save(optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        has_closure = any(arguments[1:]) or keywords.get("closure")
        scale = getattr(optimizer, "grad_scale", None) or 1
        before[id(optimizer)] = [
            (each, each.detach().clone(), None if has_closure or each.grad is None else each.grad / scale, group["lr"])
            for group in optimizer.param_groups
            for each in group["params"]
        ]

    @torch.no_grad()
    def replace(optimizer: Any, *_: Any) -> None:
        note_rate(float(optimizer.param_groups[0]["lr"]))
        for parameter, weights, saved, own_rate in before.pop(id(optimizer), []):
            gradient, rate = parameter.grad if saved is None else saved, own_rate if lr is None else lr
            is_moved = gradient is not None and rate and not getattr(optimizer, "found_inf", False)
            parameter.copy_(weights - rate * gradient if is_moved else weights)  # type: ignore[operator]

    with register_optimizer_step_pre_hook(save), register_optimizer_step_post_hook(replace):
        yield
