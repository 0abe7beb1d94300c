"""Fits a user's unchanged LightningModule to a case."""

import functools
import importlib
import inspect
from typing import Any

from torch import nn

import isoloss
from isoloss.adapters.first_step import OTHER_DATA, described, expect_first_step

TRAINING_NAMES = ("loss", "train_loss", "train/loss", "training_loss")
VALIDATION_NAMES = ("val_loss", "val/loss", "valid_loss", "validation_loss")


def package_of(module_class: type) -> str:
    """Lightning is published under two names, and the Trainer of one rejects a module of the other."""
    is_older = any(base.__module__.startswith("pytorch_lightning.") for base in module_class.__mro__)
    return "pytorch_lightning" if is_older else "lightning.pytorch"


def takes_model(module_class: type, model_name: str) -> bool:
    return model_name in inspect.signature(module_class).parameters


def other_model(case: isoloss.Case) -> str:
    if case.options["model_kind"] == "hf":
        return "it gets a Hugging Face model; if it expects one that returns logits, leave out --option model_kind=hf"
    return "it gets a model that returns logits; if it expects a Hugging Face model, add --option model_kind=hf"


def expect_own_steps(case: isoloss.Case, module: Any) -> None:
    def remedy(error: Exception) -> str:
        reads_other_data = isinstance(error, KeyError) or "values to unpack" in str(error)
        return OTHER_DATA if reads_other_data else other_model(case)

    expect_first_step(module, "validation_step" if case.evaluating else "training_step", type(module), remedy)


def training_callbacks(package: Any, given: Any) -> list[Any]:
    """Without Lightning's own for the split, for saving, stopping or showing progress. The others may change a step."""
    idle = ("GradientAccumulationScheduler", "Checkpoint", "EarlyStopping", "ProgressBar", "ModelSummary")
    kinds = tuple(getattr(package.callbacks, name) for name in idle)
    listed = given if isinstance(given, list | tuple) else [given] if given else []
    return [each for each in listed if not isinstance(each, kinds)]


def users_module(case: isoloss.Case, model: nn.Module) -> Any:
    module_class = isoloss.load(case.options["module"])
    name, arguments = case.options["model_name"], case.options["init"]
    is_argument = takes_model(module_class, name)
    try:
        module = module_class(**arguments, **({name: model} if is_argument else {}))
    except Exception as error:
        raise isoloss.SetupError(
            f"building {module_class.__name__} raised {described(error, module_class)}: {other_model(case)}"
        ) from None
    if not is_argument:
        if not isinstance(getattr(module, name, None), nn.Module):
            raise isoloss.SetupError(
                f"{module_class.__name__} has no argument or submodule '{name}' for the case's model; "
                "name one with --option model_name=NAME"
            )
        setattr(module, name, model)
    if not module.automatic_optimization:
        raise isoloss.SetupError("under manual optimization the module chooses its own steps; check it as a loop")
    if {*module.parameters()} != {*model.parameters()} and not case.is_own_reference:
        raise isoloss.SetupError(
            "the module has parameters beside the model's, so its right loss is unknown; give --objective own"
        )
    package = importlib.import_module(package_of(module_class))
    # Its own clipping would hide a gradient of the wrong size.
    module.configure_gradient_clipping = functools.partial(package.LightningModule.configure_gradient_clipping, module)
    own_callbacks = module.configure_callbacks
    module.configure_callbacks = lambda: training_callbacks(package, own_callbacks())
    expect_own_steps(case, module)
    return module


def loss_among(case: isoloss.Case, metrics: dict[str, float]) -> float | None:
    """Lightning adds a suffix to a name that is logged both for each step and for the epoch."""
    if case.evaluating:
        chosen, usual, suffix = case.options.get("val_loss_name"), VALIDATION_NAMES, "_epoch"
    else:
        chosen, usual, suffix = case.options.get("loss_name"), TRAINING_NAMES, "_step"
    keys = [key for name in ([chosen] if chosen else usual) for key in (name, name + suffix)]
    return next((metrics[key] for key in keys if key in metrics), None)
