"""Checks the user's options for the Trainer adapters, and says what those adapters declare."""

import dataclasses
import difflib
import fnmatch
import inspect
import tempfile
from typing import Any

import isoloss

FEATURES = ("output-forms", "unused-output", "unused-parameter", "clipping", "momentum", "schedule", "resume")
LACKS = {
    "two-heads": "Trainer logs one loss, and counts only the targets in `labels`",
    "scale-loss": "Trainer scales the loss inside training_step, and has no scale_loss",
    "static-scale": "Trainer has no static fp16 factor",
    "dynamic-scale": "Trainer scales an fp16 loss only on a GPU, and TrainingArguments has no field for the factor",
    "evaluation": "evaluation is checked apart: pass --variant evaluation --suite state",
    "pipeline": "Trainer has no pipeline parallelism",
} | dict.fromkeys(
    ("log-probs", "reward", "ppo-actor", "ppo-critic", "advantages"), "this trainer computes no RLHF loss"
)

_OVERRIDDEN = {
    "each case sets the split, the dtype and the samples": (
        "per_device_*_batch_size gradient_accumulation_steps auto_find_batch_size num_train_epochs max_steps use_cpu "
        "no_cuda bf16* fp16* tf32 train_sampling_strategy group_by_length ignore_data_skip dataloader_* "
        "remove_unused_columns *packing* max_length shuffle_dataset dataset_kwargs *_only_loss"
    ),
    "only plain SGD shows the gradient": (
        "optim optim_* adam_* adafactor learning_rate lr_scheduler_* warmup_* weight_decay max_grad_norm"
    ),
    "the loss must be the plain cross-entropy": "neftune_noise_alpha loss_type",
    "the ranks are already running, over Gloo or NCCL": "ddp_backend ddp_timeout",
    "each step's loss is read as it is logged, and nothing is kept or sent": (
        "output_dir logging_* save_* eval_strategy evaluation_strategy eval_on_start load_best_model_at_end "
        "resume_from_checkpoint report_to push_to_hub* hub_* disable_tqdm"
    ),
}


def _reason_to_override(name: str) -> str | None:
    for reason, patterns in _OVERRIDDEN.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return reason
    return None


def _check_fields(given: dict[str, Any], kind: Any) -> None:
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    for name, value in given.items():
        if name not in fields:
            close = difflib.get_close_matches(name, [*fields, "trainer", "collator"], n=1)
            remedy = f"did you mean {close[0]}?" if close else "give one of its fields, trainer or collator"
            raise isoloss.UsageError(f"--option {name}: {kind.__name__} has no such field; {remedy}")
        for types, allowed, words in (
            ((bool, bool | None), (bool,), "true or false"),
            ((int, int | None), (int,), "a whole number"),
            ((float, float | None), (int, float), "a number"),
        ):
            wanted = fields[name].type
            if wanted in types and type(value) not in allowed and not (value is None and wanted == types[1]):
                raise isoloss.UsageError(f"--option {name} must be {words}, but is {value!r}")


def _check_values(arguments: dict[str, Any], kind: Any) -> None:
    if not 0 <= (smoothing := arguments.get("label_smoothing_factor", 0)) < 1:
        raise isoloss.UsageError(f"--option label_smoothing_factor must be in [0, 1), but is {smoothing}")
    if "deepspeed" in arguments:
        raise isoloss.UsageError("--option deepspeed: check hf-trainer-deepspeed, with --option config=FILE.json")
    # Asking whether the GPU has TF32 would start CUDA, which the forked ranks could then not use.
    tried = {name: value for name, value in arguments.items() if not name.startswith("torch_compile")}
    with tempfile.TemporaryDirectory() as folder:
        try:
            kind(output_dir=folder, use_cpu=True, bf16=False, report_to="none", **tried)
        except Exception as error:
            cause = " ".join(str(error).split())
            raise isoloss.UsageError(f"--option: {kind.__name__} refuses {', '.join(arguments)}: {cause}") from None


def _check_trainer(name: str, base: type) -> None:
    found = isoloss.load(name)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise isoloss.UsageError(f"--option trainer: '{name}' must be a subclass of {base.__name__}")
    if base.__name__ != "SFTTrainer" and any(each.__name__ == "SFTTrainer" for each in found.__mro__):
        raise isoloss.UsageError(f"--option trainer: '{name}' is an SFTTrainer; check trl-sft with it")


def _check_collator(name: str) -> None:
    found = isoloss.load(name)
    try:
        inspect.signature(found).bind(*(() if isinstance(found, type) else ("samples",)))
    except TypeError:
        raise isoloss.UsageError(
            f"--option collator: '{name}' must take a list of samples, or be a class that needs no arguments; "
            "build the collator in that file, and name the instance"
        ) from None


def configured(
    options: dict[str, Any], base: type, kind: Any, features: tuple[str, ...], lacks: dict[str, str]
) -> dict[str, Any]:
    """The declaration's keywords for these options. `base` is the trainer's class, and `kind` that of its arguments."""
    given = dict(options)
    trainer, collator = (str(given.pop(name, "")) for name in ("trainer", "collator"))
    _check_fields(given, kind)
    notes = [f"{name} is overridden: {reason}." for name in given if (reason := _reason_to_override(name))]
    arguments = {name: value for name, value in given.items() if not _reason_to_override(name)}
    if arguments:
        _check_values(arguments, kind)
    if collator:
        _check_collator(collator)

    smoothing = arguments.get("label_smoothing_factor", 0.0)
    dropped = {}
    if smoothing:
        dropped["output-forms"] = "with label smoothing the model gets no labels, and returns no loss"
    if arguments.get("ddp_find_unused_parameters") is False:
        dropped |= dict.fromkeys(("unused-output", "unused-parameter"), "ddp_find_unused_parameters is off")
    if arguments.get("ddp_static_graph"):
        dropped["unused-parameter"] = "under ddp_static_graph every micro-batch must use the same parameters"
    if "accelerator_config" in arguments:
        notes.append("split_batches and dispatch_batches are overridden: each case deals out the batches.")
    if arguments.get("fsdp"):
        notes.append("On a CPU, Accelerate ignores fsdp and shards nothing. The subject fsdp2 does shard there.")
    if arguments.get("average_tokens_across_devices") is False:
        notes.append("average_tokens_across_devices=false asks for a mean on each rank, which is no token-mean.")
    if trainer:
        _check_trainer(trainer, base)
        notes.append(f"{trainer} runs with plain SGD, the case's schedule and the samples in order.")
        dropped["output-forms"] = "a subclass may rely on the model's own output"
    return {
        "options": {"arguments": arguments, "trainer": trainer, "collator": collator},
        "label_smoothing": smoothing,
        "notes": tuple(notes),
        "features": tuple(feature for feature in features if feature not in dropped),
        "lacks": dropped | lacks,
    }
