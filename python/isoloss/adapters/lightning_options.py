"""Checks the options of the `lightning` subject before any case, and says what they change."""

import importlib
import inspect
from typing import Any

import lightning.pytorch

import isoloss
from isoloss.adapters.lightning_module import TRAINING_NAMES, VALIDATION_NAMES, package_of, takes_model
from isoloss.adapters.option_rules import (
    CLIPPING,
    NO_EFFECT,
    NO_OUTPUT,
    OPTIMIZER,
    SPLIT,
    is_on_cpu,
    reason_for,
    refusal,
)

OF_MODULE = {"module": str, "init": dict, "model_name": str, "model_kind": str, "loss_name": str, "val_loss_name": str}
PRECISIONS = {"32-true": "fp32", "32": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16"}
OVERRIDDEN = {
    SPLIT: "devices num_nodes accumulate_grad_batches use_distributed_sampler",
    OPTIMIZER: "max_epochs min_epochs max_steps min_steps",
    CLIPPING: "gradient_clip_val gradient_clip_algorithm",
}
HONOURED = ("inference_mode", "deterministic", "profiler")
REFUSED = {
    "the cases run under DDP, on the device that --device names": "accelerator strategy plugins",
    "some cases overflow on purpose": "detect_anomaly",
    "every batch of a case must run once": "fast_dev_run overfit_batches max_time limit_* *val_*",
    "an option cannot hold a callback; return it from your module's configure_callbacks": "callbacks",
    NO_OUTPUT: "logger log_every_n_steps barebones default_root_dir enable_* model_registry",
}
# Where a case departs from the argument's default.
IN_EFFECT = {"strategy": "ddp", "log_every_n_steps": 1} | dict.fromkeys(
    ("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)
WEIGHTING = (
    "Lightning averages what training_step returns, so the module must weigh its micro-batches itself, as WholeWindow "
    "in isoloss's examples/lightning_module.py does."
)
FIXES = dict.fromkeys(
    ("mean-of-means", "mean-of-rank-means", "short-window-divisor", "loss-last-micro-batch"), WEIGHTING
) | {"schedule-on-skip": "WholeWindow in isoloss's examples/lightning_module.py overrides lr_scheduler_step for this."}
FEATURES = ("dynamic-scale", "clipping", "momentum", "schedule", "resume")
OUTPUT_FEATURES = ("output-forms", "two-heads", "unused-output", "unused-parameter")
LACKS = {
    "scale-loss": "Lightning scales the loss and calls backward itself",
    "pipeline": "Lightning has no pipeline parallelism",
}


def trainer_arguments(options: dict[str, Any]) -> dict[str, Any]:
    known = inspect.signature(lightning.pytorch.Trainer).parameters
    for name in options:
        if name not in known and name not in OF_MODULE:
            raise isoloss.UsageError(
                f"--option: lightning has no '{name}'; it takes {', '.join(OF_MODULE)} and the Trainer's arguments"
            )
    in_effect = {name: each.default for name, each in known.items()} | IN_EFFECT
    in_effect["accelerator"] = "cpu" if is_on_cpu() else "cuda"
    for name, value in options.items():
        is_handled = name in (*OF_MODULE, *HONOURED, "precision") or reason_for(name, OVERRIDDEN)
        if not is_handled and value != in_effect[name]:
            raise refusal(name, reason_for(name, REFUSED) or NO_EFFECT)
    arguments = {name: value for name, value in options.items() if name in HONOURED}
    if arguments:
        try:
            lightning.pytorch.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, **arguments)
        except Exception as error:
            raise isoloss.UsageError(f"--option: the Trainer refuses {arguments}: {error}".splitlines()[0]) from None
    return arguments


def module_class(options: dict[str, Any]) -> Any:
    found = isoloss.load(options["module"])
    if not (isinstance(found, type) and issubclass(found, importlib.import_module(package_of(found)).LightningModule)):
        raise isoloss.UsageError(f"--option: module must be a LightningModule, but {options['module']} is not")
    if options["model_kind"] not in ("plain", "hf"):
        raise isoloss.UsageError(f"--option: model_kind must be plain or hf, but is {options['model_kind']!r}")
    name = options["model_name"]
    try:
        inspect.signature(found).bind(**options["init"], **({name: None} if takes_model(found, name) else {}))
    except TypeError as error:
        raise isoloss.UsageError(
            f"cannot build {found.__name__}: {error}; name the model's argument with --option model_name=NAME, "
            """and give the others with --option 'init={"NAME": VALUE}'"""
        ) from None
    return found


def validates(found: Any) -> bool:
    return found.validation_step is not importlib.import_module(package_of(found)).LightningModule.validation_step


def module_notes(found: Any, options: dict[str, Any]) -> list[str]:
    name = options["model_name"]
    place = f"as its argument `{name}`" if takes_model(found, name) else f"in the place of `self.{name}`"
    loss = options.get("loss_name") or f"the first of {', '.join(TRAINING_NAMES)}"
    if validates(found):
        loss += "; in validation, as " + (options.get("val_loss_name") or f"the first of {', '.join(VALIDATION_NAMES)}")
    return [
        f"{found.__name__} gets the case's model {place}. Its loss is what it logs as {loss}.",
        "Its configure_optimizers is replaced by plain SGD, and its configure_gradient_clipping by the default.",
    ]


def dtypes_of(options: dict[str, Any]) -> tuple[str, ...]:
    if "precision" not in options:
        return ("fp32", "bf16", "fp16")
    if str(options["precision"]) not in PRECISIONS:
        raise isoloss.UsageError(
            f"--option: precision must be one of {', '.join(PRECISIONS)}, but is {options['precision']!r}"
        )
    return (PRECISIONS[str(options["precision"])],)


def configure(options: dict[str, Any], variant: str) -> dict[str, Any] | None:
    for name, kind in OF_MODULE.items():
        if name in options and not isinstance(options[name], kind):
            wanted = "text" if kind is str else "a JSON object"
            raise isoloss.UsageError(f"--option: {name} must be {wanted}, but is {options[name]!r}")
        if name in options and "module" not in options:
            raise isoloss.UsageError(f"--option: {name} describes your own module; add --option module=FILE.py:CLASS")
    kept = {name: options[name] for name in OF_MODULE if name in options} | {"trainer": trainer_arguments(options)}
    dtypes, lacks = dtypes_of(options), dict(LACKS)
    notes = [
        f"The option {name} is overridden: {reason}." for name in options if (reason := reason_for(name, OVERRIDDEN))
    ]
    if variant == "self-log":
        # Its one fault would fail every further loss property, and hide whatever else is wrong there.
        lacks = (
            dict.fromkeys([*FEATURES, *OUTPUT_FEATURES, "evaluation", "static-scale"], "window-log checks it") | lacks
        )
        return None if "module" in options else {"options": kept, "dtypes": dtypes[:1], "lacks": lacks}

    features = [each for each in FEATURES if each != "dynamic-scale" or "fp16" in dtypes]
    if "fp16" in dtypes:
        notes.append('fp16 runs through the MixedPrecision plugin, since precision="16-mixed" becomes bf16 on a CPU.')
    if "module" in options:
        kept = {"init": {}, "model_name": "model", "model_kind": "plain"} | kept
        found = module_class(kept)
        if "val_loss_name" in options and not validates(found):
            raise refusal("val_loss_name", f"{found.__name__} has no validation_step")
        variant = "module"
        features += ["evaluation"] if validates(found) else []
        lacks |= dict.fromkeys(OUTPUT_FEATURES, "your module decides what the model must return")
        lacks["evaluation"] = "your module has no validation_step"
        notes += module_notes(found, kept)
    else:
        features += [*OUTPUT_FEATURES, "evaluation"]
        notes.append("self-log gives self.log each micro-batch's loss, and window-log gives it the window's mean.")
    return {
        "variant": variant,
        "averages_means": "module" not in options,
        "options": kept,
        "model": kept.get("model_kind", "plain"),
        "dtypes": dtypes,
        "features": features,
        "lacks": lacks,
        "notes": tuple(notes),
    }
