"""Hugging Face Trainer on DeepSpeed, at each ZeRO stage."""

import functools
from typing import Any

from transformers import Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import isoloss
from isoloss.adapters import deepspeed_options, hf_trainer
from isoloss.adapters.deepspeed_setup import FP16_NOTES
from isoloss.adapters.deepspeed_zero import ENGINE_FIXES, FactorReader, fp16_config
from isoloss.adapters.option_rules import refusal
from isoloss.adapters.trainer_options import FEATURES, LACKS, configured
from isoloss.adapters.trainer_run import RESOLUTION, run

SCALING = ("static-scale", "dynamic-scale")


def build(case: isoloss.Case) -> Any:
    unset_hf_deepspeed_config()  # The last case's config would have the model sharded before it has its weights.
    config = case.options["config"] | {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": case.options["config"].get("bf16", {}) | {"enabled": "auto"},
        "fp16": fp16_config(case),
    }
    trainer = hf_trainer.build(case, deepspeed=config)
    if trainer.accelerator.distributed_type != "DEEPSPEED":
        raise isoloss.SetupError(f"Trainer runs as {trainer.accelerator.distributed_type}, not on DeepSpeed")
    return trainer


def train(case: isoloss.Case) -> None:
    run(case, build, FactorReader(case))


def configure(stage: int, features: tuple[str, ...], options: dict[str, Any]) -> dict[str, Any] | None:
    own: dict[str, Any] = {name: options.pop(name) for name in ("stage", "config") if name in options}
    by_dtype = {dtype: deepspeed_options.configure(stage, dtype, (), own) for dtype in ("fp32", "bf16", "fp16")}
    for name in options:
        if name.startswith(("ddp_", "fsdp")):
            raise refusal(name, "DeepSpeed takes the place of DDP and FSDP")
    kept = {dtype: changes for dtype, changes in by_dtype.items() if changes}
    for dtype in ("bf16", "fp16"):
        if isinstance(options.get(dtype), bool):
            is_wanted = options.pop(dtype)
            kept = {each: changes for each, changes in kept.items() if (each == dtype) == is_wanted}
    if options.get("peft") is not None:  # The model of a 16-bit case has no layer to adapt.
        if kept and "fp32" not in kept:
            raise refusal("peft", "LoRA is checked in fp32, and the options ask for 16 bits")
        kept = {dtype: changes for dtype, changes in kept.items() if dtype == "fp32"}
    if not kept:
        return None
    has_fp16 = "fp16" in kept
    lacks = LACKS | dict.fromkeys(SCALING, "the options do not enable fp16")
    lacks["evaluation"] = "Trainer evaluates without training only on ZeRO-3, which the variant evaluation checks"
    features = tuple(feature for feature in features if has_fp16 or feature not in SCALING)
    declared = configured(options, Trainer, TrainingArguments, features, lacks)
    engine = next(iter(kept.values()))
    return declared | {
        "dtypes": tuple(kept),
        "fixes": declared["fixes"] | ENGINE_FIXES,
        "options": declared["options"] | engine["options"],
        "notes": (*declared["notes"], *engine["notes"], *(FP16_NOTES if has_fp16 else ())),
    }


declare = functools.partial(isoloss.subject, model="hf", uniform_rows=True, loss_resolution=RESOLUTION, cases=2)
declare(variant="evaluation", focus="state/evaluation*", configure=functools.partial(configure, 3, ("evaluation",)))(
    train
)
for stage in reversed(deepspeed_options.STAGES):
    declare(variant=f"zero{stage}", configure=functools.partial(configure, stage, (*FEATURES, *SCALING)))(train)
