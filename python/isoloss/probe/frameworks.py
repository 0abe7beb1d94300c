"""Where the probe attaches itself to frameworks and loggers, once the script has imported them."""

import functools
from typing import Any

from torch import Tensor

from .backward_pass import BOUNDARY
from .boundary import OwnOp
from .guard import Observation, observe, users_line
from .imports import after_import
from .process import Process
from .sketches import gathered


def _gathered(parameter: Any, *_: Any, **__: Any) -> Observation:
    yield
    gathered[parameter.sharded_param] = parameter._unsharded_param


def _note_deepspeed_clip(limit: float, norm: Any) -> None:
    if limit and norm is not None:
        factor = limit / (norm + 1e-6)
        Process.recorder.note(
            "clip", of=None, factor=factor.clamp(max=1) if isinstance(factor, Tensor) else min(factor, 1)
        )


def _deepspeed_step(engine: Any, *_: Any, **__: Any) -> Observation:
    recorder, outer = Process.recorder, engine.optimizer
    update = recorder.begin_update(outer, engine.module.parameters)
    scale = float(getattr(getattr(outer, "loss_scale_config", outer), "cur_scale", 1) or 1)
    for each in recorder.window.passes:
        each.scale = scale
    Process.engine, Process.update = engine, update and (update, False)
    try:
        yield
    finally:
        Process.engine = Process.update = None
    if update:
        norm: Any = getattr(outer, "_global_grad_norm", None)
        is_scaled = norm is not None and type(outer).__name__ == "FP16_UnfusedOptimizer"
        _note_deepspeed_clip(engine.gradient_clipping(), norm / scale if is_scaled else norm)
        recorder.end_update(outer, update, is_skipped=not engine.was_step_applied())


def _deepspeed_clip(*_: Any, max_norm: float = 0, **__: Any) -> Observation:
    _note_deepspeed_clip(max_norm, (yield))


def _deepspeed_output(engine: Any, gradient: Any) -> Observation:
    """Under a plain `loss.backward()`, DeepSpeed divides at the model's outputs, which lie below the loss."""
    result = yield
    if result is not gradient and gradient.dim() and Process.recorder.current:
        Process.recorder.current.factor = 1 / engine.gradient_accumulation_steps()


def _deepspeed(module: Any) -> None:
    observe(module.DeepSpeedEngine, "_take_model_step", _deepspeed_step)
    observe(module.DeepSpeedEngine, "_backward_prologue_per_tensor", _deepspeed_output)
    observe(module, "clip_grad_norm_", _deepspeed_clip)


def _own_op(name: str, first: Tensor, *arguments: Any, **options: Any) -> Observation:
    is_linear = name == "linear_cross_entropy"
    labels: Any = options.get("labels", next(iter(arguments[is_linear:]), None))
    classes = len(options.get("head_weight", next(iter(arguments), ()))) if is_linear else first.shape[-1]
    result = yield
    if not Process.recorder.is_watching:
        return
    if name == "cross_entropy_and_grad":
        reading = OwnOp(classes, labels, options, result[0])
        reading.note_gradients([options.get("grad_scale", 1.0)])
        Process.recorder.handed_over = [*Process.recorder.handed_over[-63:], (result[1].data_ptr(), reading)]
    elif result.grad_fn is not None:
        more = {"reduction": "none", "sign": -1} if name == "token_log_probs" else {}
        more |= {"split": "logits"} if name == "vocab_parallel_cross_entropy" else {}
        result.grad_fn.metadata[BOUNDARY] = OwnOp(classes, labels, options | more, result)


def _own_ops(module: Any) -> None:
    def observer(name: str, *arguments: Any, **options: Any) -> Observation:
        first = [options.pop(key) for key in ("logits", "hidden") if key in options]
        return _own_op(name, *first, *arguments, **options)

    for name in (
        "cross_entropy",
        "cross_entropy_and_grad",
        "linear_cross_entropy",
        "token_log_probs",
        "vocab_parallel_cross_entropy",
    ):
        observe(module, name, functools.partial(observer, name))


def logged(source: str, _logger: Any, *arguments: Any, **keywords: Any) -> Observation:
    """A logger's method that takes a dict of values first."""
    Process.logs.note_values(source, next(iter([*arguments, *keywords.values()]), None))
    yield from ()


def _scalar(_writer: Any, tag: Any = None, scalar_value: Any = None, *_: Any, **__: Any) -> Observation:
    Process.logs.note_values("TensorBoard", {tag: scalar_value})
    yield from ()


def _module_log(_module: Any, name: Any = None, *_: Any, **__: Any) -> Observation:
    if isinstance(name, str) and "loss" in name.lower() and Process.recorder.window.step == 1:
        Process.logs.lines[name] = users_line()
    yield from ()


def _method(module: str, owner: str, name: str, observer: Any) -> None:
    after_import(module, lambda found: observe(getattr(found, owner, None), name, observer))


def install() -> None:
    _method("torch.distributed.fsdp._fully_shard._fsdp_param", "FSDPParam", "init_unsharded_param", _gathered)
    after_import("deepspeed.runtime.engine", _deepspeed)
    after_import("isoloss.ops.cross_entropies", _own_ops)
    _method("transformers.trainer", "Trainer", "log", functools.partial(logged, "Trainer"))
    _method("wandb.sdk.wandb_run", "Run", "log", functools.partial(logged, "Weights & Biases"))
    for module in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        _method(module, "SummaryWriter", "add_scalar", _scalar)
    lightning = functools.partial(logged, "Lightning")
    for package in ("lightning.pytorch", "pytorch_lightning"):
        _method(
            f"{package}.trainer.connectors.logger_connector.logger_connector",
            "_LoggerConnector",
            "log_metrics",
            lightning,
        )
        _method(f"{package}.core.module", "LightningModule", "log", _module_log)
    for package in ("lightning.fabric", "lightning_fabric"):
        _method(f"{package}.fabric", "Fabric", "log_dict", lightning)
