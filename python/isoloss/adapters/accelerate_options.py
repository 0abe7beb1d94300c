"""Checks the options of the `accelerate` subject before any case, and says what they change."""

from typing import Any

import isoloss
from isoloss.adapters.option_rules import NO_EFFECT, NO_OUTPUT, OPTIMIZER, SPLIT, reason_for, refusal

FEATURES = "output-forms two-heads unused-output unused-parameter clipping momentum schedule resume evaluation"
LACKS = {
    "scale-loss": "Accelerate's backward scales the loss itself, and returns nothing",
    "static-scale": "Accelerate has no static fp16 factor",
    "dynamic-scale": "Accelerate scales an fp16 loss only on a GPU, and this subject does not check that",
    "pipeline": "Accelerate trains a pipeline only through Megatron-LM",
}

# Each goes to the constructor that has its name.
CHOICES = {"mixed_precision": ("no", "bf16"), "dynamo_backend": ("no", "eager", "aot_eager", "inductor")}
FLAGS = (
    "split_batches dispatch_batches non_blocking sync_each_batch "
    "broadcast_buffers find_unused_parameters gradient_as_bucket_view static_graph"
)
KINDS = dict.fromkeys(FLAGS.split(), bool) | {"bucket_cap_mb": int}
OVERRIDDEN = {
    SPLIT: "gradient_accumulation_steps num_steps sync_with_dataloader even_batches",
    OPTIMIZER: "step_scheduler_with_optimizer adjust_scheduler",
}
REFUSED = {
    "--device chooses the device": "cpu",
    "the loop resumes with skip_first_batches": "use_stateful_dataloader",
    NO_OUTPUT: "log_with project_dir",
    NO_EFFECT: "use_seedable_sampler data_seed check_reduction dim",
}


def _check(name: str, value: Any) -> None:
    if reason := reason_for(name, REFUSED):
        raise refusal(name, reason)
    if name not in CHOICES and name not in KINDS:
        raise isoloss.UsageError(f"--option: accelerate has no '{name}'; it takes {', '.join([*CHOICES, *KINDS])}")
    if name in CHOICES and value not in CHOICES[name]:
        raise isoloss.UsageError(f"--option: {name} must be one of {', '.join(CHOICES[name])}, but is {value!r}")
    if name in KINDS and type(value) is not KINDS[name]:
        wanted = "a whole number" if KINDS[name] is int else "true or false"
        raise isoloss.UsageError(f"--option: {name} must be {wanted}, but is {value!r}")


def configure(evaluates: bool, options: dict[str, Any]) -> dict[str, Any]:
    overridden = {name: reason for name in options if (reason := reason_for(name, OVERRIDDEN))}
    kept = {name: value for name, value in options.items() if name not in overridden}
    for name, value in kept.items():
        _check(name, value)
    dropped = {} if evaluates else {"evaluation": "the variant token-count checks it"}
    if kept.get("static_graph"):
        dropped["unused-parameter"] = "under static_graph every micro-batch must use the same parameters"
    if kept.get("find_unused_parameters") is False:
        dropped |= dict.fromkeys(("unused-output", "unused-parameter"), "find_unused_parameters is off")
    return {
        "options": kept,
        "notes": tuple(f"The option {name} is overridden: {reason}." for name, reason in overridden.items()),
        "dtypes": {"no": "fp32", "bf16": "bf16", "": "fp32 bf16"}[kept.get("mixed_precision", "")],
        "features": [each for each in FEATURES.split() if each not in dropped],
        "lacks": LACKS | dropped,
        "uniform_shapes": kept.get("dispatch_batches", False),  # Rank 0 then joins the batches of all ranks.
    }
