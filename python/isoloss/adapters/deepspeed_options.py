"""The `stage` and `config` options of the deepspeed subject."""

import json
from pathlib import Path
from typing import Any

import isoloss
from isoloss.adapters.option_rules import (
    CLIPPING,
    NO_EFFECT,
    NO_OUTPUT,
    OPTIMIZER,
    SPLIT,
    is_among,
    reason_for,
    refusal,
)

STAGES = (0, 1, 2, 3)
DTYPES = ("fp32", "bf16", "fp16")

# Entries go by their path in the config. The fp16 factor is part of DeepSpeed's optimizer, and cases vary it.
OVERRIDDEN = {
    SPLIT: "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps managed_gradient_accumulation",
    OPTIMIZER: "optimizer scheduler fp16.*scale* fp16.*hysteresis",
    CLIPPING: "gradient_clipping zero_optimization.compute_grad_norm",
}
HONOURED = (
    "zero_optimization zero_optimization.* bf16 bf16.* fp16 fp16.enabled fp16.auto_cast data_types data_types.* "
    "communication_data_type prescale_gradients gradient_predivide_factor sparse_gradients disable_allgather "
    "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer checkpoint checkpoint.* "
    "steps_per_print wall_clock_breakdown memory_breakdown dump_state"
)
# These are refused even inside a section that is honoured, unless they are switched off.
REFUSED = {
    "the tolerances assume that gradients are averaged and applied without further rounding": (
        "gradient_allreduce_op *master_weights_and_grads bf16.bf16_optimizer_states zero_optimization.*quantized* "
        "zero_optimization.zenflow zero_optimization.reflow"
    ),
    "the cases use DeepSpeed's own fp16 and bf16 modes": "torch_autocast amp",
    "it ties the run to one world size": "zero_optimization.zero_hpz_partition_size zero_optimization.mics_*",
    "offloading to a disk is not checked": "aio zero_optimization.*.nvme_path",
    NO_OUTPUT: "tensorboard wandb comet csv_monitor",
}
NEUTRAL = (("gradient_allreduce_op", "mean"), ("zero_optimization.zero_hpz_partition_size", 1))
# The default buckets would take gigabytes on every rank.
BUCKETS = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}


def read_config(given: object) -> dict[str, Any]:
    config = given
    if isinstance(given, str):
        try:
            config = json.loads(Path(given).read_bytes())  # As bytes, it may have a byte-order mark or be UTF-16.
        except (OSError, ValueError, RecursionError) as error:
            raise isoloss.UsageError(f"--option config: cannot read {given} as JSON: {error}") from None
    if not isinstance(config, dict):
        raise isoloss.UsageError(f"--option config: must be a JSON object or a file with one, but is {config!r}")
    if "bfloat16" in config:  # Its older name.
        config = {"bf16": config["bfloat16"]} | {name: value for name, value in config.items() if name != "bfloat16"}
    for name in ("zero_optimization", "bf16", "fp16", "data_types"):
        if not isinstance(config.get(name, {}), dict):
            raise isoloss.UsageError(f"--option config: {name} must be an object, but is {config[name]!r}")
    return config


def is_off(path: str, value: Any) -> bool:
    if isinstance(value, dict) and "enabled" in value:
        return not value["enabled"]
    return value is None or value is False or (path, value) in NEUTRAL


def usable(config: dict[str, Any], dropped: dict[str, list[str]], prefix: str = "") -> dict[str, Any]:
    """Leaves out what is overridden, which it lists in `dropped` by reason, and "auto", which only Trainer fills in."""
    kept = {}
    for name, value in config.items():
        path = prefix + name
        if reason := reason_for(path, OVERRIDDEN):
            dropped.setdefault(reason, []).append(path)
        elif reason_for(path, REFUSED) or not is_among(path, HONOURED):
            if not is_off(path, value):
                raise refusal(f"config: {path}", reason_for(path, REFUSED) or NO_EFFECT)
        elif value != "auto":
            kept[name] = usable(value, dropped, f"{path}.") if isinstance(value, dict) else value
    return kept


def check_sums(config: dict[str, Any], dtype: str) -> None:
    """A gradient may travel and be summed in the model's dtype, since the tolerances allow for that one."""
    given = {"communication_data_type": config.get("communication_data_type")}
    given["data_types.grad_accum_dtype"] = config.get("data_types", {}).get("grad_accum_dtype")
    for path, name in given.items():
        if name not in (None, "fp32", dtype):
            raise refusal(f"config: {path}", f"{name} would round the gradients of a run in {dtype}")


def dtypes_of(config: dict[str, Any]) -> list[str]:
    enabled = {dtype: config.get(dtype, {}).get("enabled", False) for dtype in ("bf16", "fp16")}
    chosen = [dtype for dtype, value in enabled.items() if value and value != "auto"]
    return chosen or ["fp32", *(dtype for dtype, value in enabled.items() if value)]


def configure(stage: int, dtype: str, notes: tuple[str, ...], options: dict[str, Any]) -> dict[str, Any] | None:
    """Keeps the variant of this stage and dtype if the options allow it, and gives it its config."""
    for name in options.keys() - {"stage", "config"}:
        raise isoloss.UsageError(f"--option: deepspeed takes stage and config, but got {name}")
    given = read_config(options.get("config", {}))
    dropped: dict[str, list[str]] = {}
    config = usable(given, dropped)
    zero = config.get("zero_optimization", {})
    wanted = options.get("stage", zero.get("stage", 0) if "config" in options else stage)
    if type(wanted) is not int or wanted not in STAGES:
        raise isoloss.UsageError(f"--option: the ZeRO stage must be 0, 1, 2 or 3, but is {wanted!r}")
    if wanted != stage or ("config" in options and dtype not in dtypes_of(given)):
        return None

    check_sums(config, dtype)
    if dropped:
        parts = [f"{', '.join(names)} ({reason})" for reason, names in dropped.items()]
        notes = (*notes, f"overridden in the config: {'; '.join(parts)}")
    config["zero_optimization"] = BUCKETS | zero | {"stage": stage}
    config["zero_force_ds_cpu_optimizer"] = False  # Offloading would otherwise insist on DeepSpeed's Adam.
    return {"options": {"config": config}, "notes": notes, "dtypes": dtype}


def configure_first(options: dict[str, Any]) -> dict[str, Any]:
    """For a variant that runs at one stage and in one dtype: the first that the options allow."""
    fitting = (configure(stage, dtype, (), options) for stage in (2, 0, 1, 3) for dtype in DTYPES)
    return next(changes for changes in fitting if changes)
