"""Where the probe attaches itself to torch. No hook changes an argument or a result."""

import atexit
import contextlib
import inspect
import os
import sys
from typing import Any

import torch
from torch import Tensor
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import frameworks, guard
from .backward_pass import BOUNDARY
from .boundary import Boundary
from .guard import Observation, State, guarded, observe, observed, safely
from .imports import after_import
from .process import Process
from .recorder import is_watched_step
from .sketches import deepspeed_pieces, local, pieces_of, sketch
from .trace_file import FOLDER, IS_VARIED, TraceFile
from .vary import draws, harmless, loaders, samples


def _listed(value: Any) -> list[Any]:
    return [value] if value is None or isinstance(value, Tensor) or not hasattr(value, "__len__") else list(value)


def _backward(tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> Observation:
    recorder, roots = Process.recorder, [each for each in _listed(tensors) if isinstance(each, Tensor)]
    if recorder.current and recorder.is_watching:
        recorder.current.watch(roots, may_be_soft=True)
    # A fused loss may call `backward` on its own chunks. It is read at its boundary.
    if recorder.current or Process.functions_running:
        return
    Process.expect_end()
    Process.steps_running = min(Process.steps_running, Process.closures_running)
    recorder.begin_pass(roots, _listed(grad_tensors))
    try:
        yield
    finally:
        recorder.end_pass()


def _is_watched_forward() -> bool:
    is_plain = not torch._C._are_functorch_transforms_active() and not torch._C._is_tracing()
    return Process.recorder.is_watching and torch.is_grad_enabled() and is_plain


def _apply(function: Any, *arguments: Any, **keywords: Any) -> Observation:
    is_read = _is_watched_forward() and "Checkpoint" not in function.__name__
    boundary = Boundary([*arguments, *keywords.values()], function.__name__ == "CompiledFunction") if is_read else None
    Process.functions_running += 1
    try:
        outputs = yield
    finally:
        Process.functions_running -= 1
    if boundary and (node := boundary.note_outputs(outputs)):
        node.metadata[BOUNDARY] = boundary


def _embedding(_module: Any, *arguments: Any, **_: Any) -> Observation:
    recorder = Process.recorder
    ids: Any = arguments[0] if arguments else None
    are_tokens = type(ids) is Tensor and ids.dim() == 2 and ids.numel() and not ids.is_meta
    if are_tokens and not recorder.current and _is_watched_forward():
        recorder.inputs.append(ids.clone())
    yield from ()


def _recurrent(module: Any, *_: Any, **__: Any) -> Observation:
    if Process.recorder.is_watching and torch.is_grad_enabled():
        Process.recorder.causal_modules = [all([*Process.recorder.causal_modules, not module.bidirectional])]
    yield from ()


def _parameters_of(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _new_optimizer(optimizer: Any, *_: Any, **__: Any) -> Observation:
    yield
    trained = sum(each.requires_grad for each in _parameters_of(optimizer))
    Process.recorder.most_parameters = max(Process.recorder.most_parameters, trained)


def _read_gradient(optimizer: Any) -> None:
    # A fused optimizer is told of an overflow, and unscales by itself.
    is_skipped = Process.recorder.is_watching and bool(getattr(optimizer, "found_inf", False))
    update = Process.recorder.begin_update(optimizer, lambda: _parameters_of(optimizer), is_skipped)
    Process.update = update and (update, is_skipped)
    if update and not is_skipped:
        scale = getattr(optimizer, "grad_scale", None)
        update.add(pieces_of(update.parameters), 1.0 if scale is None else scale)


def _before_step(optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if Process.engine:
        if Process.update:
            update = Process.update[0]
            update.add(deepspeed_pieces(Process.engine, update.parameters, _parameters_of(optimizer)))
        return None
    Process.steps_running += 1
    closure = keywords.get("closure") or next(iter(arguments[1:]), None)
    if Process.steps_running > 1:  # One optimizer wraps another.
        return None
    if not callable(closure):
        return _read_gradient(optimizer)

    def after_closure() -> Observation:
        _finish_update(optimizer)  # L-BFGS calls it many times.
        Process.closures_running += 1
        try:
            yield
        finally:
            Process.closures_running -= 1
        _read_gradient(optimizer)

    watched = observed(lambda: closure(), after_closure)
    return (
        (arguments, keywords | {"closure": watched})
        if "closure" in keywords
        else ((optimizer, watched, *arguments[2:]), keywords)
    )


def _finish_update(optimizer: Any) -> None:
    if Process.update:
        Process.recorder.end_update(optimizer, *Process.update)
    Process.update = None


def _after_step(optimizer: Any, *_: Any) -> None:
    if not Process.engine:
        Process.steps_running = max(0, Process.steps_running - 1)
        if not Process.steps_running:
            _finish_update(optimizer)


def _ids(parameters: Any) -> set[int] | None:
    """None stands for all. An iterator cannot be looked into."""
    return set(map(id, parameters)) if isinstance(parameters, list | tuple) else None


def _partial_sums(parameters: Any) -> dict[int, Tensor]:
    """Sketches of the gradients that are not yet summed over ranks, unless they are too small to show a scaling."""
    sketches = {
        id(each): sketch(local(each.grad), 64)
        for each in parameters
        if any(placement.is_partial() for placement in getattr(each.grad, "placements", ()))
    }
    return {key: each for key, each in sketches.items() if (each.abs() >= torch.finfo(each.dtype).tiny).any()}


def _clip(parameters: Any, max_norm: float, total_norm: Any, *_: Any, **__: Any) -> Observation:
    norm = getattr(total_norm, "_local_tensor", total_norm).detach()
    factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1)
    details = {
        "is_scaled": Process.is_scaled,
        "knows_scale": Process.has_read_scale,
        "limit": min(float(max_norm), 1e300),
    }
    # Torch 2.11 scales a reduced copy of a partial sum, and leaves the gradient itself as it was.
    ids = _ids(parameters)
    before = _partial_sums(parameters) if ids and is_watched_step(Process.recorder.window.step) else {}
    yield
    after = _partial_sums(parameters) if before and factor < 0.9 else {}
    missed = {key for key in before.keys() & after.keys() if torch.equal(before[key], after[key])}
    Process.recorder.note("clip", of=ids and ids - missed, factor=factor, missed=len(missed), **details)


def _clip_values(parameters: Any, clip_value: float, *_: Any, **__: Any) -> Observation:
    Process.recorder.note("clip", of=_ids(parameters), factor=1.0, bound=min(float(clip_value), 1e300))
    yield from ()


def _scale(scaler: Any, *_: Any, **__: Any) -> Observation:
    yield
    if scaler.is_enabled() and scaler._scale is not None:
        Process.recorder.scale, Process.is_scaled = scaler._scale.clone(), True


def _unscale(*_: Any, **__: Any) -> Observation:
    Process.is_scaled = False
    yield from ()


def _get_scale(*_: Any, **__: Any) -> Observation:
    Process.has_read_scale = True
    yield from ()


def _scaler_step(scaler: Any, optimizer: Any, *_: Any, **__: Any) -> Observation:
    stepped = len(Process.recorder.window.stepped)
    yield
    inner = getattr(optimizer, "optimizer", optimizer)
    was_skipped = scaler.is_enabled() and not Process.engine and len(Process.recorder.window.stepped) == stepped
    if was_skipped and (update := Process.recorder.begin_update(inner, lambda: _parameters_of(inner), is_skipped=True)):
        Process.recorder.end_update(inner, update, is_skipped=True)


def _schedule_step(schedule: Any, *_: Any, **__: Any) -> Observation:
    if Process.schedule_running or not Process.recorder.window.length:
        return

    def rates() -> list[Any]:
        # A rate that is a tensor is replaced or written to, and is not read here.
        groups = getattr(schedule.optimizer, "param_groups", [])
        return [rate._version if isinstance(rate := group.get("lr"), Tensor) else rate for group in groups]

    before, Process.schedule_running = rates(), True
    try:
        yield
    finally:
        Process.schedule_running = False
    Process.recorder.note("schedule", changes=rates() != before, line=guard.users_line())


def _new_epoch(*_: Any, **__: Any) -> Observation:
    Process.recorder.note("epoch")
    yield from ()


def _console(name: str) -> None:
    def written(text: Any) -> Observation:
        yield
        if isinstance(text, str):
            Process.logs.note_text(name, text)

    with contextlib.suppress(AttributeError, TypeError):
        stream = getattr(sys, name)
        stream.write = observed(stream.write, written)


def _observe_call(module_class: Any, observer: Any) -> None:
    """Without a module hook, which torch.compile would compile into the model."""
    module_class.__call__ = observed(_call_module, observer)


def _call_module(module: Any, *arguments: Any, **keywords: Any) -> Any:
    return torch.nn.Module.__call__(module, *arguments, **keywords)


def _observe_functions() -> None:
    original = inspect.getattr_static(torch.autograd.Function, "apply")

    def apply(function: Any, *arguments: Any, **keywords: Any) -> Any:
        return original.__get__(None, function)(*arguments, **keywords)

    torch.autograd.Function.apply = classmethod(observed(apply, _apply))
    _never_compiled.append(apply.__code__)


_never_compiled = [*guard.entry_points(), _call_module.__code__]


def _after_fork() -> None:
    """A rank that is forked begins its own trace. A loader's worker never calls `backward`, so it writes none."""
    most_parameters = Process.recorder.most_parameters
    Process.reset()
    Process.recorder.most_parameters, State.trace = most_parameters, TraceFile()


def _install() -> None:
    with contextlib.suppress(OSError):
        os.close(os.open(os.path.join(FOLDER, "torch-was-imported"), os.O_CREAT | os.O_WRONLY, 0o666))
    Process.reset()
    os.register_at_fork(after_in_child=_after_fork)
    atexit.register(Process.end)
    if IS_VARIED:  # Its hooks must have restored the learning rate before ours read it.
        harmless.install()
    observe(torch.autograd, "backward", _backward)
    _observe_functions()
    _observe_call(torch.nn.Embedding, _embedding)
    _observe_call(torch.nn.RNNBase, _recurrent)
    observe(torch.optim.Optimizer, "__init__", _new_optimizer)
    register_optimizer_step_pre_hook(guarded(_before_step))
    register_optimizer_step_post_hook(guarded(_after_step))
    observe(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", _clip)
    observe(torch.nn.utils, "clip_grads_with_norm_", _clip)
    for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
        observe(owner, "clip_grad_value_", _clip_values)
    for name, observer in {
        "scale": _scale,
        "unscale_": _unscale,
        "get_scale": _get_scale,
        "step": _scaler_step,
    }.items():
        observe(torch.amp.GradScaler, name, observer)
    for each in set(filter(inspect.isclass, vars(lr_scheduler).values())):
        if issubclass(each, lr_scheduler.LRScheduler) and "step" in vars(each):
            observe(each, "step", _schedule_step)
    observe(torch.utils.data.DataLoader, "__iter__", _new_epoch)
    _console("stdout")
    _console("stderr")
    after_import("torch._dynamo.eval_frame", lambda module: [module.skip_code(code) for code in _never_compiled])
    frameworks.install()
    for part in (draws, loaders, samples) if IS_VARIED else ():
        part.install()


def install() -> None:
    safely(_install)
