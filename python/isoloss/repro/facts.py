"""What is the same on every rank of a failing case, and so can stand in its script as a constant."""

import dataclasses
import functools
import os
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from isoloss.case import Case
from isoloss.loaded import Subject
from isoloss.model import Config
from isoloss.models import building

_BY_RANK = (
    "rank",
    "folder",
    "device",
    "pipeline",
    "_reported",
    "_values",
    "_texts",
    "_request",
    "_case",
    "_declaration",
)
_PLAN = ("cuts", "schedule", "cargo", "labels_at", "mask_at", "checkpoint", "class_name")
# The script draws the user's model its own weights, so the conditioning that the check measured does not apply.
_OWN_MODEL_TOLERANCES = {"loss": 1e-3, "update": 2e-3, "replicas": 1e-5}
CHECKS = ("loss", "update", "replicas", "outputs", "forwards", "finite", "steps")


class NoScript(Exception):
    """The failure cannot be shown without isoloss."""


def facts_of(subject: Subject, request: dict[str, Any]) -> dict[str, Any]:
    declaration = subject.variants[request["variant"]]
    case = Case(request | {"models": subject.models}, declaration, 0, Path(), "cpu")
    spelt, failure, own = request["case"], request["failure"], case._own_model
    quantity, step = failure["quantity"], failure["step"]
    plan = {name: getattr(case.pipeline, name) for name in _PLAN}
    facts = {name: value for name, value in vars(case).items() if name not in _BY_RANK} | {
        "_own_model": own is not None,
        "_watches_outputs": quantity == "outputs",
        "config": SimpleNamespace(**{each.name: spelt["model"][each.name] for each in dataclasses.fields(Config)}),
        "seed": spelt["model"]["seed"],
        "returns": spelt["model"]["returns"],
        "style": declaration.model,
        "reduction": spelt["reduction"],
        "replicas": case.pipeline.replicas,
        "plan": plan,
        "has_stages": spelt["pipeline"] is not None or declaration.stages is not None,
        "on_gpus": subject.device == "cuda",
        "shifts": own.inputs.shifts if own else True,
        "has_float64": own.has_float64 if own else True,
        "logits_only": own is not None and own.style == "plain" and isinstance(own.model(), building.LogitsOnly),
        "origin": os.getcwd(),
        "seconds": failure["seconds"],
        "quantity": quantity,
        "step": step,
        "failed_rank": failure["rank"],
        "expected": failure["values"],
        "tolerance": _OWN_MODEL_TOLERANCES.get(quantity, 0) if own else failure["tolerance"],
        "lr_of_step": case.lr * case.lr_decay ** sum(each < step for each in failure["applied"]),
        "is_skipped": step not in failure["applied"],
        "earlier_steps": [
            each for each in failure["applied"] if each < step and case.momentum and step in failure["applied"]
        ],
        "keeps_weights": quantity in ("update", "replicas", "finite") or (quantity == "loss" and step > 0),
        "keeps_values": quantity not in ("loss", "update", "replicas", "finite", "steps"),
    }
    if declaration.uniform_rows or case.uniform_shapes:
        facts["micro_batch_size"] = case.micro_batch_size
    return facts


def own_model_source(subject: Subject, request: dict[str, Any]) -> str:
    """A definition of `own_model()`, which builds the model of --model."""
    case = Case(request | {"models": subject.models}, subject.variants[request["variant"]], 0, Path(), "cpu")
    assert case._own_model is not None
    builder = case._own_model.builder()
    assert isinstance(builder, functools.partial)
    if builder.func is building.from_file:
        return f"def own_model():\n    return load({builder.args[0]!r})()\n"
    if case._own_model.has_remote_code:
        raise NoScript("the model needs its repository's code")
    model_class, origin = builder.args
    if isinstance(origin, str):
        place = os.path.abspath(origin) if os.path.isdir(origin) else origin
        return f"def own_model():\n    return transformers.{model_class.__name__}.from_pretrained({place!r})\n"
    defaults = {} if getattr(origin, "has_no_defaults_at_init", False) else type(origin)().to_dict()
    settings = "".join(
        f"        {name}={value!r},\n"
        for name, value in origin.to_dict().items()
        if re.fullmatch(r"[a-zA-Z]\w*", name, re.ASCII) and (name not in defaults or defaults[name] != value)
    )
    if hasattr(model_class, "set_experts_implementation") and "expert" in settings:
        settings += '        experts_implementation="eager",\n'
    return (
        f"def own_model():\n    config = transformers.{type(origin).__name__}(\n{settings}    )\n"
        f"    return transformers.{model_class.__name__}(config)\n"
    )
