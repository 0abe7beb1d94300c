"""Fits a user's unchanged LightningModule to a case."""

import functools
import importlib
import inspect
from typing import Any

from torch import nn

import isoloss

TRAINING_NAMES = ("loss", "train_loss", "train/loss", "training_loss")
VALIDATION_NAMES = ("val_loss", "val/loss", "valid_loss", "validation_loss")


def package_of(module_class: type) -> str:
    """Lightning is published under two names, and the Trainer of one rejects a module of the other."""
    is_older = any(base.__module__.startswith("pytorch_lightning.") for base in module_class.__mro__)
    return "pytorch_lightning" if is_older else "lightning.pytorch"


def takes_model(module_class: type, model_name: str) -> bool:
    return model_name in inspect.signature(module_class).parameters


def users_module(case: isoloss.Case, model: nn.Module) -> Any:
    module_class = isoloss.load(case.options["module"])
    name, arguments = case.options["model_name"], case.options["init"]
    is_argument = takes_model(module_class, name)
    try:
        module = module_class(**arguments, **({name: model} if is_argument else {}))
    except Exception as error:
        raise isoloss.SetupError(f"building {module_class.__name__} raised {type(error).__name__}: {error}") from error
    if not is_argument:
        if not isinstance(getattr(module, name, None), nn.Module):
            raise isoloss.SetupError(
                f"{module_class.__name__} has no argument or submodule '{name}' for the case's model; "
                "name one with --option model_name=NAME"
            )
        setattr(module, name, model)
    if not module.automatic_optimization:
        raise isoloss.Unsupported("under manual optimization the module chooses its own steps; check it as a loop")
    if {*module.parameters()} != {*model.parameters()}:
        raise isoloss.Unsupported("the module's parameters are not those of the model, so its right loss is unknown")
    # Its own clipping would hide a gradient of the wrong size, and its callbacks may stop the run or write files.
    base = importlib.import_module(package_of(module_class)).LightningModule
    for hook in ("configure_gradient_clipping", "configure_callbacks"):
        setattr(module, hook, functools.partial(getattr(base, hook), module))
    return module


def loss_among(case: isoloss.Case, metrics: dict[str, float]) -> float | None:
    """Lightning adds a suffix to a name that is logged both for each step and for the epoch."""
    if case.evaluating:
        chosen, usual, suffix = case.options.get("val_loss_name"), VALIDATION_NAMES, "_epoch"
    else:
        chosen, usual, suffix = case.options.get("loss_name"), TRAINING_NAMES, "_step"
    keys = [key for name in ([chosen] if chosen else usual) for key in (name, name + suffix)]
    return next((metrics[key] for key in keys if key in metrics), None)
