"""Checks the user's options for the Trainer adapters, and says what those adapters declare."""

import dataclasses
import difflib
import inspect
import tempfile
from collections.abc import Mapping
from typing import Any

import isoloss
from isoloss.adapters import ADAPTERS
from isoloss.adapters.option_rules import (
    CLIPPING,
    NEEDS_GPU,
    NO_EFFECT,
    NO_OUTPUT,
    OPTIMIZER,
    SPLIT,
    is_among,
    is_on_cpu,
    reason_for,
    refusal,
)
from isoloss.declaration import LOSSES

FEATURES = ("output-forms", "unused-output", "unused-parameter", "clipping", "momentum", "schedule", "resume")
LACKS = {
    "two-heads": "Trainer logs one loss, and counts only the targets in `labels`",
    "scale-loss": "Trainer scales the loss inside training_step, and has no scale_loss",
    "static-scale": "Trainer has no static fp16 factor",
    "dynamic-scale": "Trainer scales an fp16 loss only on a GPU, and TrainingArguments has no field for the factor",
    "evaluation": "the variant evaluation checks it",
    "pipeline": "Trainer has no pipeline parallelism",
} | dict.fromkeys((*LOSSES, "rollouts"), "this trainer has another loss")
WEIGHTED = "isoloss's examples/weighted_trainers.py weighs each micro-batch by the samples or tokens of its mean."
FIXES = {
    "mean-of-means": WEIGHTED,
    "not-divided": WEIGHTED,
    "eval-tail": "CountingTrainer in isoloss's examples/custom_trainer.py evaluates in that way.",
}

_OVERRIDDEN = {
    SPLIT: "per_device_*_batch_size gradient_accumulation_steps auto_find_batch_size",
    OPTIMIZER: "optim optim_* adam_* adafactor learning_rate weight_decay lr_scheduler_* warmup_* num_train_epochs "
    "max_steps",
    CLIPPING: "max_grad_norm",
}
_HONOURED = (
    "average_tokens_across_devices label_smoothing_factor label_names bf16 use_cache seed full_determinism "
    "*_checkpointing *_checkpointing_kwargs torch_compile* torch_empty_cache_steps accelerator_config "
    "ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph "
    "prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps "
    "restore_callback_states_from_checkpoint include_num_input_tokens_seen skip_memory_metrics log_level*"
)
_HONOURED_ON_GPU = "fsdp fsdp_config use_liger_kernel liger_kernel_config activation_offloading"
_REFUSED = {
    NEEDS_GPU: _HONOURED_ON_GPU,
    "the reference is the plain cross-entropy": "neftune_noise_alpha",
    "a case has too few steps for the reference policy to be synchronised": "sync_ref_model ref_model_*",
    "each case brings its own samples, tokenized, labelled and in order": (
        "eval_packing max_length truncation_mode shuffle_dataset dataset_* *_only_loss chat_template_path *_token "
        "train_sampling_strategy group_by_length length_column_name data_seed dataloader_* remove_unused_columns"
    ),
    "each case builds its own model; --model chooses another": "model_init_kwargs trust_remote_code",
    "Trainer is checked in fp32 and under bf16 autocast, and in fp16 only by hf-trainer-deepspeed": (
        "fp16* bf16_* tf32"
    ),
    "the ranks are already running, on the device that --device names": (
        "ddp_backend ddp_timeout local_rank use_cpu no_cuda parallelism_config"
    ),
    "the case says when to evaluate, save and resume": (
        "eval_* evaluation_strategy save_* resume_from_checkpoint ignore_data_skip load_best_model_at_end do_*"
    ),
    NO_OUTPUT: "output_dir logging_* report_to push_to_hub* hub_* disable_tqdm",
}
# Where a case departs from the field's default.
_IN_EFFECT = {
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "tf32": False,
    "dataloader_pin_memory": False,
    "train_sampling_strategy": "sequential",
    "max_length": None,
    "dataset_kwargs": {"skip_prepare_dataset": True},
    "remove_unused_columns": False,
    "shuffle_dataset": False,
}


@dataclasses.dataclass(frozen=True)
class Fields:
    """Patterns of the fields that a trainer's arguments add to TrainingArguments."""

    honoured: str = ""
    of_objective: str = ""  # these are honoured too, and make the subject its own reference
    overridden: str = ""  # as a part of the split
    refused: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by the reason


_NO_FIELDS = Fields()


def _is_honoured(name: str) -> bool:
    return is_among(name, _HONOURED) or (is_among(name, _HONOURED_ON_GPU) and not is_on_cpu())


def _is_in_effect(name: str, value: Any, kind: Any) -> bool:
    """Whether every case runs with this value anyway."""
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    return bool(value == (defaults | _IN_EFFECT | {"use_cpu": is_on_cpu()})[name])


def _without_split(config: Any) -> tuple[dict[str, Any], list[str]]:
    """An accelerator_config without what would change the split, and the names of that."""
    if not isinstance(config, dict) or not isinstance(config.get("gradient_accumulation_kwargs") or {}, dict):
        raise isoloss.UsageError(f"--option accelerator_config must be a JSON object of its fields, but is {config!r}")
    split = ("split_batches", "dispatch_batches", "even_batches", "num_steps")
    accumulation = config.get("gradient_accumulation_kwargs") or {}
    kept = {name: value for name, value in config.items() if name not in split}
    if accumulation:
        kept["gradient_accumulation_kwargs"] = {name: each for name, each in accumulation.items() if name not in split}
    return kept, [name for name in split if name in config or name in accumulation]


def _check_fields(given: dict[str, Any], kind: Any) -> None:
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    for name, value in given.items():
        if name not in fields:
            close = difflib.get_close_matches(name, [*fields, "trainer", "collator", "peft"], n=1)
            remedy = f"did you mean {close[0]}?" if close else "give one of its fields, trainer, collator or peft"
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
    # Asking whether the GPU has TF32 would start CUDA, which the forked ranks could then not use.
    tried = {name: value for name, value in arguments.items() if not name.startswith("torch_compile")}
    tried["per_device_train_batch_size"] = max(1, arguments.get("num_generations", 8))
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
    of_trl = [each.__name__ for each in found.__mro__ if each.__module__.startswith("trl.") and issubclass(each, base)]
    if not of_trl or base.__name__ in of_trl:
        return
    subjects = [subject for subject, each in ADAPTERS.items() for known, _ in each.subclasses if known in of_trl]
    if subjects:
        raise isoloss.UsageError(
            f"--option trainer: '{name}' is a subclass of {of_trl[0]}; check {subjects[0]} with it"
        )
    raise isoloss.UsageError(
        f"'{name}' is a subclass of {of_trl[0]}, which trains on other data than a case's; "
        "run your script under `isoloss vary`"
    )


def _lora_fields(given: object) -> dict[str, Any] | None:
    if given is None:
        return None
    if given != "lora" and not isinstance(given, dict):
        raise isoloss.UsageError(
            f"--option peft must be lora, or a JSON object of LoraConfig's fields, but is {given!r}"
        )
    import peft

    fields = given if isinstance(given, dict) else {}
    try:
        peft.LoraConfig(**fields)
    except (TypeError, ValueError) as error:
        raise isoloss.UsageError(f"--option peft: LoraConfig refuses it: {error}") from None
    return fields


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
    options: dict[str, Any],
    base: type,
    kind: Any,
    features: tuple[str, ...],
    lacks: dict[str, str],
    own: Fields = _NO_FIELDS,
) -> dict[str, Any]:
    """The declaration's keywords for these options. `base` is the trainer's class, and `kind` that of its arguments."""
    given = dict(options)
    trainer, collator = (str(given.pop(name, "")) for name in ("trainer", "collator"))
    lora = _lora_fields(given.pop("peft", None))
    _check_fields(given, kind)
    if "deepspeed" in given:
        raise isoloss.UsageError("--option deepspeed: check hf-trainer-deepspeed, with --option config=FILE.json")
    notes, arguments = [], {}
    for name, value in given.items():
        if reason := reason_for(name, _OVERRIDDEN) or reason_for(name, {SPLIT: own.overridden}):
            notes.append(f"{name} is overridden: {reason}.")
        elif _is_honoured(name) or is_among(name, f"{own.honoured} {own.of_objective}"):
            arguments[name] = value
        elif not _is_in_effect(name, value, kind):
            raise refusal(name, reason_for(name, own.refused) or reason_for(name, _REFUSED) or NO_EFFECT)
    if "accelerator_config" in arguments:
        arguments["accelerator_config"], names = _without_split(arguments["accelerator_config"])
        notes += [f"{name} is overridden: {SPLIT}." for name in names]
    dtypes = {None: ("fp32", "bf16"), False: ("fp32",), True: ("bf16",)}[arguments.pop("bf16", None)]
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
    if arguments.get("average_tokens_across_devices") is False:
        notes.append("average_tokens_across_devices=false asks for a mean on each rank, which is no token-mean.")
    if trainer:
        _check_trainer(trainer, base)
        notes.append(f"{trainer} runs with plain SGD, the case's schedule and the samples in order.")
        dropped["output-forms"] = "a subclass may rely on the model's own output"
    if lora is not None:
        if "fp32" not in dtypes:
            raise refusal("bf16", "the model of a 16-bit case has no layer for LoRA to adapt")
        dtypes = ("fp32",)
        notes.append("LoRA starts from random weights, so that both of its matrices get a gradient.")
        dropped |= dict.fromkeys(
            ("output-forms", "unused-output", "unused-parameter"), "only LoRA's weights are trained"
        )
    is_own = lora is not None or any(is_among(name, own.of_objective) for name in arguments)
    return {
        "options": {"arguments": arguments, "trainer": trainer, "collator": collator, "peft": lora},
        "objective": "own" if is_own else None,
        "dtypes": dtypes,
        "label_smoothing": smoothing,
        "notes": tuple(notes),
        "features": tuple(feature for feature in features if feature not in dropped),
        "lacks": dropped | lacks,
        "fixes": FIXES,
    }
