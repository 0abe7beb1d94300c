"""Switches off what would make two runs differ, or would reach the world: dropout, updates, trackers and uploads."""

import functools
import os
import re
import shutil
import tempfile
from typing import Any

import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..frameworks import logged
from ..guard import observe
from ..imports import after_import

_DROPPING = re.compile("Dropout|DropPath|DropBlock|DropConnect|StochasticDepth")
_attend = F.scaled_dot_product_attention
_rates: dict[int, list[Any]] = {}  # by optimizer, while it steps


def _attend_to_all(*arguments: Any, **keywords: Any) -> Any:
    rate = [0.0] if len(arguments) > 4 else []
    return _attend(*arguments[:4], *rate, *arguments[5:], **{k: v for k, v in keywords.items() if k != "dropout_p"})


def _before_module(module: Any, _: Any) -> None:
    # TF32 would round differently for each shape.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    if _DROPPING.search(type(module).__name__):
        module.training = False
    for name, value in vars(module).items():
        if type(value) is float and "drop" in name and "keep" not in name:
            vars(module)[name] = 0.0


def _hold_weights(optimizer: Any, *_: Any) -> None:
    """Adam would turn the first step's rounding errors into differences in the second."""
    if id(optimizer) not in _rates:
        _rates[id(optimizer)] = [group.get("lr") for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            if group.get("lr") is not None:
                group["lr"] = group["lr"] * 0


def _restore_rates(optimizer: Any, *_: Any) -> None:
    for group, rate in zip(optimizer.param_groups, _rates.pop(id(optimizer), []), strict=False):
        if rate is not None:
            group["lr"] = rate


def _wandb(module: Any) -> None:
    start = module.init

    def init(*arguments: Any, **keywords: Any) -> Any:
        run = start(*arguments, **keywords | {"mode": "disabled"})
        observe(run, "log", functools.partial(logged, "Weights & Biases", run))
        module.log = run.log
        return run

    module.init = init


def _refuse_upload(*_: Any, **__: Any) -> None:
    raise RuntimeError("a trial run of `isoloss vary` uploads nothing; leave out the flag that pushes to the hub")


def _hub(module: Any) -> None:
    for name in ("create_repo", "create_commit", "preupload_lfs_files"):
        setattr(module.HfApi, name, _refuse_upload)
        setattr(module, name, _refuse_upload)


def _safetensors(module: Any) -> None:
    """It replaces a file by system calls of its own, which the shield cannot see."""
    write = module.serialize_file

    def serialize_file(tensors: Any, filename: Any, *arguments: Any, **keywords: Any) -> None:
        with tempfile.TemporaryDirectory(dir=os.environ["ISOLOSS_SHIELD"]) as folder:
            write(tensors, f"{folder}/tensors", *arguments, **keywords)
            shutil.copyfile(f"{folder}/tensors", filename)

    module.serialize_file = serialize_file


def install() -> None:
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"):
        setattr(F, name, lambda input, *_, **__: input)
    F.scaled_dot_product_attention = _attend_to_all
    torch.nn.modules.module.register_module_forward_pre_hook(_before_module)
    register_optimizer_step_pre_hook(_hold_weights)
    register_optimizer_step_post_hook(_restore_rates)
    after_import("safetensors", _safetensors)
    after_import("wandb", _wandb)
    after_import("huggingface_hub.hf_api", _hub)
