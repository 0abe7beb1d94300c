"""Which samples each backward pass had, and what each module made of them."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import graph
from ..guard import Observation, State, observe
from ..process import Process
from ..sketches import names
from ..token_losses import HALVES
from ..trace_file import number
from .draws import random_state

_KEY = "isoloss.forward"
_MAIN_INPUTS = ("input_ids", "pixel_values", "input_features", "input_values")
_WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine", "_FabricModule")
_LONGEST_WINDOW = 16 * int(os.environ.get("ISOLOSS_VARY_TOTAL") or 8)
_MOST_ROWS, _MOST_LAYERS, _VALUES = 4096, 1024, 4


class _Now:
    depth = 0
    forward: dict[str, Any] | None = None  # the latest that was given samples
    random_state: bytes | None = None  # at the first of those since the last backward pass


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors([*(value[key] for key in _MAIN_INPUTS if key in value), *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _token_marks(row: Tensor) -> list[float]:
    """Of the whole row, and of what is left without the run of equal tokens at its end, or at its start."""
    values = (row.flatten().long() + 7) * 2_654_435_761 % 16_777_213
    values = values * values % 16_777_213
    lengths = values.unique_consecutive(return_counts=True)[1]
    total = values.sum()
    return [float(each) for each in (total, total - lengths[-1] * values[-1], total - lengths[0] * values[0])]


def _marks(samples: Tensor) -> list[list[Any]]:
    """Numbers by which each row is known whatever its padding."""
    samples = samples.detach()[:_MOST_ROWS].cpu()
    if not samples.is_floating_point():
        return [_token_marks(row) for row in samples]
    marks = samples.double().abs() + samples.double() / 2
    while marks.dim() > 1:
        marks = marks @ (torch.arange(marks.shape[-1], dtype=torch.float64, device="cpu").cos() + 1.5)
    return [[number(each)] for each in marks]


def _are_samples(given: Any) -> bool:
    if type(given) is not Tensor or given.grad_fn or not given.dim() or not given.numel() or given.is_sparse:
        return False
    length = given.shape[-1]
    return not (given.dtype == torch.int64 and length > 2 and (given.cpu() == torch.arange(length)).all())


def _name_parts(root: Any) -> None:
    if root not in names:
        for name, part in (*root.named_modules(), *root.named_parameters()):
            names[part] = f"{type(root).__name__}.{name}".rstrip(".")


def _note_output(module: Any, output: Any) -> None:
    forward, first = _Now.forward, next(_tensors(output), None)
    if not forward or type(first) is not Tensor or not first.is_floating_point():
        return
    forward["is_16_bit"] |= first.dtype in HALVES
    is_kept = Process.recorder.window.step == 1 and not Process.recorder.window.stepped
    if is_kept and first.shape[:1] == (len(forward["rows"]),) and len(forward["layers"]) < _MOST_LAYERS:
        values = first.detach().reshape(len(first), -1)[:, :_VALUES].double().nan_to_num().tolist()
        forward["layers"].append({"name": f"`{names.get(module, '')}` ({type(module).__name__})", "rows": values})


def _call(module: Any, *arguments: Any, **keywords: Any) -> Observation:
    is_wrapper = type(module).__name__ in _WRAPPERS or hasattr(type(module), "training_step")
    if is_wrapper or Process.recorder.current or not torch.is_grad_enabled():
        return
    if torch._C._are_functorch_transforms_active():
        return
    forward = None
    if not _Now.depth:
        _name_parts(module)
        given: Any = next(_tensors([arguments, keywords]), None)
        if _are_samples(given):
            error = 2e-2 if given.dtype in HALVES else 1e-5 * given.is_floating_point()
            forward = _Now.forward = {"rows": _marks(given), "error": error, "layers": [], "is_16_bit": False}
            _Now.random_state = _Now.random_state or random_state()
    _Now.depth += 1
    try:
        output = yield
    finally:
        _Now.depth -= 1
    _note_output(module, output)
    for each in _tensors(output) if forward else ():
        if each.grad_fn is not None:
            each.grad_fn.metadata[_KEY] = forward  # type: ignore[index]


def _backward(tensors: Any, *_: Any, **__: Any) -> Observation:
    if Process.recorder.current or Process.functions_running:
        return
    draws = _Now.random_state not in (None, random_state())
    found = [node.metadata.pop(_KEY, None) for node in graph.walk(_tensors(tensors))]
    yield
    _Now.forward = _Now.random_state = None
    window = Process.recorder.window
    for forward in found:
        if forward:
            State.trace.write("forward", step=window.step, draws=draws, **forward)
            forward.clear()  # Its other outputs hold it too.
    if window.length == _LONGEST_WINDOW:
        State.trace.write("fault", reason=f"it called backward {window.length} times, and never stepped an optimizer")


def install() -> None:
    observe(torch.nn.Module, "__call__", _call)
    observe(torch.autograd, "backward", _backward)
