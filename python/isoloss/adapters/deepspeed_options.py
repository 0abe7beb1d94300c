"""The `stage` and `config` options of the deepspeed subject."""

import fnmatch
import json
from pathlib import Path
from typing import Any

import isoloss

STAGES = (0, 1, 2, 3)

OVERRIDDEN = {
    "each case sets the split and the dtype": "train_batch_size train_micro_batch_size_per_gpu "
    "gradient_accumulation_steps managed_gradient_accumulation fp16 torch_autocast",
    "only plain SGD on the mean gradient shows it": "gradient_clipping optimizer scheduler gradient_allreduce_op",
    "the tolerances assume that gradients are summed and applied in fp32": "communication_data_type "
    "bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states",
    "some cases clip": "zero_optimization.compute_grad_norm",
    "offloading is not checked": "zero_optimization.*offload* zero_optimization.zenflow zero_optimization.reflow",
    "nothing is kept or sent": "tensorboard wandb comet csv_monitor",
}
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
    for name in ("zero_optimization", "bf16", "fp16"):
        if not isinstance(config.get(name, {}), dict):
            raise isoloss.UsageError(f"--option config: {name} must be an object, but is {config[name]!r}")
    return config


def reason_to_override(path: str) -> str | None:
    for reason, patterns in OVERRIDDEN.items():
        if any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns.split()):
            return reason
    return None


def usable(config: dict[str, Any], dropped: dict[str, list[str]], prefix: str = "") -> dict[str, Any]:
    """Leaves out what is overridden, which it lists in `dropped` by reason, and "auto", which only Trainer fills in."""
    kept = {}
    for name, value in config.items():
        if reason := reason_to_override(prefix + name):
            dropped.setdefault(reason, []).append(prefix + name)
        elif value != "auto":
            kept[name] = usable(value, dropped, f"{prefix}{name}.") if isinstance(value, dict) else value
    return kept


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

    if dropped:
        parts = [f"{', '.join(names)} ({reason})" for reason, names in dropped.items()]
        notes = (*notes, f"overridden in the config: {'; '.join(parts)}")
    config["zero_optimization"] = BUCKETS | zero | {"stage": stage}
    return {"options": {"config": config}, "notes": notes}
