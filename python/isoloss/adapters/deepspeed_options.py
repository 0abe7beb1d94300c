"""The `stage` and `config` options of the deepspeed subject."""

import json
from pathlib import Path
from typing import Any

import isoloss

STAGES = (0, 1, 2, 3)

# The case decides these. Adam or clipping would hide a wrong gradient.
OVERRIDDEN = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "optimizer",
    "scheduler",
    "fp16",
)
# Offloading needs DeepSpeed's own Adam, and the default buckets would take gigabytes on every rank.
OFFLOADING = ("offload_optimizer", "offload_param", "cpu_offload")
BUCKETS = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}


def read_config(given: object) -> dict[str, Any]:
    config = given
    if isinstance(given, str):
        try:
            config = json.loads(Path(given).read_text())
        except (OSError, ValueError) as error:
            raise isoloss.UsageError(f"--option config: cannot read {given} as JSON: {error}") from None
    if not isinstance(config, dict):
        raise isoloss.UsageError(f"--option config: must be a JSON object or a file with one, but is {config!r}")
    for name in ("zero_optimization", "bf16", "fp16"):
        if not isinstance(config.get(name, {}), dict):
            raise isoloss.UsageError(f"--option config: {name} must be an object, but is {config[name]!r}")
    return config


def without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """Only the Trainer fills in "auto". Here DeepSpeed's default stands in for it."""
    return {
        name: without_auto(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if value != "auto"
    }


def dtypes_of(config: dict[str, Any]) -> list[str]:
    enabled = {dtype: config.get(dtype, {}).get("enabled", False) for dtype in ("bf16", "fp16")}
    chosen = [dtype for dtype, value in enabled.items() if value and value != "auto"]
    return chosen or ["fp32", *(dtype for dtype, value in enabled.items() if value)]


def configure(stage: int, dtype: str, notes: tuple[str, ...], options: dict[str, Any]) -> dict[str, Any] | None:
    """Keeps the variant of this stage and dtype if the options allow it, and gives it its config."""
    for name in options.keys() - {"stage", "config"}:
        raise isoloss.UsageError(f"--option: deepspeed takes stage and config, but got {name}")
    given = read_config(options.get("config", {}))
    config = without_auto(given)
    zero = config.get("zero_optimization", {})
    wanted = options.get("stage", zero.get("stage", 0) if "config" in options else stage)
    if type(wanted) is not int or wanted not in STAGES:
        raise isoloss.UsageError(f"--option: the ZeRO stage must be 0, 1, 2 or 3, but is {wanted!r}")
    if wanted != stage or ("config" in options and dtype not in dtypes_of(given)):
        return None

    dropped = [name for name in OVERRIDDEN if name in given] + [name for name in OFFLOADING if name in zero]
    if dropped:
        notes = (*notes, f"overridden in the config: {', '.join(dropped)}")
    config = {name: value for name, value in config.items() if name not in OVERRIDDEN}
    kept = {name: value for name, value in zero.items() if name not in OFFLOADING}
    config["zero_optimization"] = BUCKETS | kept | {"stage": stage}
    return {"options": {"config": config}, "notes": notes}
