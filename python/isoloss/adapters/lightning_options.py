"""Checks the options of the `lightning` subject before any case, and says what they change."""

import importlib
import inspect
from typing import Any

import lightning.pytorch

import isoloss
from isoloss.adapters.lightning_module import TRAINING_NAMES, VALIDATION_NAMES, package_of, takes_model

OF_MODULE = {"module": str, "init": dict, "model_name": str, "model_kind": str, "loss_name": str, "val_loss_name": str}
PRECISIONS = {"32-true": "fp32", "32": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16"}
OVERRIDDEN = {
    "the case sets it": "accelerator devices num_nodes strategy plugins accumulate_grad_batches "
    "use_distributed_sampler",
    "clipping would hide a gradient of the wrong size": "gradient_clip_val gradient_clip_algorithm",
    "some cases overflow on purpose": "detect_anomaly",
    "every batch must run once": "fast_dev_run overfit_batches max_epochs min_epochs max_steps min_steps max_time "
    "limit_train_batches limit_val_batches val_check_interval",
    "isoloss reads every step's log and writes nothing else": "logger log_every_n_steps barebones callbacks "
    "default_root_dir enable_checkpointing enable_progress_bar enable_model_summary model_registry",
}
REASONS = {name: reason for reason, names in OVERRIDDEN.items() for name in names.split()}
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
    arguments = {name: value for name, value in options.items() if name in known.keys() - {"precision", *REASONS}}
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
        "Its configure_optimizers is replaced by plain SGD, and its configure_gradient_clipping and "
        "configure_callbacks by Lightning's defaults.",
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
    notes = [f"The option {name} is overridden: {REASONS[name]}." for name in options if name in REASONS]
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
        "options": kept,
        "model": kept.get("model_kind", "plain"),
        "dtypes": dtypes,
        "features": features,
        "lacks": lacks,
        "notes": tuple(notes),
    }
