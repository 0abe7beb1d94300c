"""The subject that answers the runner's questions about the user's model."""

import contextlib
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from isoloss import files, weights
from isoloss.case import Case
from isoloss.errors import SetupError, Unsupported, UsageError
from isoloss.models import building, prepared, router, tasks, trust
from isoloss.models.inputs import Inputs, safe_ids
from isoloss.models.reference import Reference, take_gradient
from isoloss.process.tracebacks import one_line

_MOST_WHOLE_VALUES = 300_000
_SAMPLED_VALUES = 100_000
_OWN_LOSSES = {
    "token-classes": "its own loss on a class for each token",
    "class": "its own loss on a class for each sample",
    "scores": "its own squared error",
    "tags": "its own loss on several classes for each sample",
    "span": "its own loss on a span, in samples of one length",
}

# Before any rank is forked, since each model that is turned down ends one.
with contextlib.suppress(ImportError):
    import isoloss.models.hugging_face  # noqa: F401

# The prepared model in each dtype.
_models: dict[torch.dtype, nn.Module] = {}


def _hugging_face() -> ModuleType:
    if importlib.util.find_spec("transformers") is None:
        raise SetupError(f"{sys.executable} has no transformers; run `pip install transformers` there")
    from isoloss.models import hugging_face

    return hugging_face


def _encoded(tensors: Mapping[str, Tensor], sample_size: int | None) -> dict[str, bytes]:
    return {name: weights.encode(tensor, sample_size) for name, tensor in tensors.items()}


def _file_builder(name: str) -> building.Builder:
    try:
        files.load(name)
    except UsageError as error:
        raise SetupError(str(error)) from None
    except Exception as error:
        raise SetupError(f"importing '{name}' raised {one_line(error)}") from error
    return functools.partial(building.from_file, name)


def _vocab_size(model: nn.Module) -> int:
    """An image or a sound is drawn from tokens too, and any will do."""
    return building.vocab_size_of(model) if tasks.input_name(model) == "input_ids" else 2**15


def _inputs(model: Any, style: str) -> Inputs:
    special = {
        each
        for settings in building.settings_of(model)
        for name, value in settings.items()
        if re.search(r"token_(ids?|index)$|padding_idx", name)
        for each in (value if isinstance(value, list) else [value])
        if type(each) is int
    }
    ids = safe_ids(_vocab_size(model), special)
    if tasks.task_of(model) != "tokens":
        return tasks.inputs_for(model, Inputs(ids))
    if style == "hf" and building.has_decoder(model):
        decoder = [getattr(model.config, name, None) or 0 for name in ("decoder_start_token_id", "pad_token_id")]
        return Inputs(ids, shifts=False, decoder=decoder)
    return Inputs(ids)


def _note(model: nn.Module, origin: str, size: int, left: prepared.Prepared) -> str:
    name = type(model.model if isinstance(model, building.LogitsOnly) else model).__name__
    own_loss = _OWN_LOSSES.get(
        left.inputs.task, f"its own loss on {'shifted' if left.inputs.shifts else 'unshifted'} labels"
    )
    parts = [f"{size:,} parameters", "no dropout", own_loss if left.style == "hf" else "the next-token loss"]
    parts += [f"its router loss on, with {name}={value:g}" for name, value in left.router_weights.items()]
    parts.append(f"a reference in {'float64' if left.has_float64 else 'fp32'}")
    if left.sample_size:
        parts.append(f"up to {left.sample_size:,} values of each tensor compared")
    return f"The model is {name}, {origin}: {', '.join(parts)}."


def _objective(left: prepared.Prepared) -> str:
    """The runner's record of what the loss counts."""
    if left.inputs.is_per_token:
        return "experts" if left.router_weights else "causal-lm"
    return "batch-normalised" if left.is_coupled else "per-sample"


def _require_task(model: nn.Module, style: str) -> None:
    if style == "scores" and (tasks.task_of(model) != "scores" or model.config.num_labels != 1):  # type: ignore[union-attr]
        raise Unsupported(
            "this subject needs a sequence classifier with one label, such as LlamaForSequenceClassification"
        )
    if style == "plain" and tasks.task_of(model) != "tokens":
        raise Unsupported(
            "this subject takes the next-token loss; check one that takes the model's own, such as hf-trainer"
        )


def _prepare_with(builder: building.Builder, models: Mapping[str, Any], style: str, origin: str) -> dict[str, Any]:
    model = building.unpatched(building.as_given(builder))
    _require_task(model, style)
    style = "hf" if style == "scores" else style
    # Other subjects take their own loss from the logits, and only a language model's loss has the router's in it.
    router_weights = router.weights_of(model) if style == "hf" and tasks.task_of(model) == "tokens" else {}
    model = building.adapted(model, style)
    router.switch(model, {})
    if not models["real_weights"]:
        building.redraw_weights(model, _vocab_size(model))
    reference = Reference(model, style, _inputs(model, style))
    reference = trust.with_convention(reference) if style == "hf" else reference
    in_fp32 = trust.trusted_result(reference)
    router.switch(model, router_weights)
    if router_weights and trust.has_plain_loss(reference):  # Its loss leaves the router's out.
        router_weights = {}
    has_float64 = trust.has_float64(reference, in_fp32)
    del in_fp32
    model.zero_grad()
    parameters = dict(model.float().named_parameters())
    size = sum(parameter.numel() for parameter in parameters.values())
    sample_size = max(16, _SAMPLED_VALUES // len(parameters)) if size > _MOST_WHOLE_VALUES else None
    has_remote_code = any(name.startswith("transformers_modules.") for name in sys.modules)
    is_coupled = bool(router_weights) or trust.has_batch_norm(reference)
    left = prepared.Prepared(
        models["folder"], style, reference.inputs, sample_size, has_float64, has_remote_code, router_weights, is_coupled
    )
    left.save(builder, model)
    _models[torch.float32] = model
    return {
        "weights": _encoded(parameters, sample_size),
        "values": {"sampled": [1] if sample_size else []},
        "texts": {"note": _note(model, origin, size, left), "objective": _objective(left)},
    }


def _prepare(name: str, models: Mapping[str, Any], style: str) -> dict[str, Any]:
    prepared.drop(models)
    _models.clear()
    attempts: list[Callable[[], building.Builder]]
    is_file = ":" in name or name.endswith(".py")
    if is_file:
        attempts = [functools.partial(_file_builder, name)]
        origin = f"from {name}, with {'its own' if models['real_weights'] else 'random'} weights"
    else:
        attempts = _hugging_face().attempts(
            name, models["real_weights"], models["trust_remote_code"], one_score=style == "scores"
        )
        origin = f"with the weights of {name}" if models["real_weights"] else "shrunk, with random weights"

    errors = []
    for attempt in attempts:
        try:
            return _prepare_with(attempt(), models, style, origin)
        except (SetupError, Unsupported):
            raise
        except Exception as error:
            errors.append(error)
    if is_file:
        raise SetupError(f"building or calling the model of '{name}' raised {one_line(errors[0])}") from errors[0]
    how = "on tokens alone" if models["real_weights"] else "when shrunk"
    raise Unsupported(f"it does not run {how}: {one_line(errors[0])}") from errors[0]


def _evaluate(request: Mapping[str, Any], is_exact: bool) -> dict[str, Any]:
    left = prepared.find(request["models"])
    assert left is not None
    dtype = torch.float64 if is_exact and left.has_float64 else torch.float32
    if dtype not in _models:
        _models[dtype] = building.unpatched(left.model()).to(dtype)
    model = _models[dtype]
    if not left.sample_size:
        weights.load(model, request["weights"])
    batches = left.translate(request["case"]["steps"])[0][0]
    reference = Reference(model, left.style, left.inputs, request["case"]["label_smoothing"], bool(left.router_weights))
    shares = torch.tensor(request["task"]["shares"], dtype=torch.float64)
    sums = (reference.unsplit if is_exact or left.is_coupled else reference.split)(batches, shares)
    terms = ("lm", "router") if left.router_weights else ("loss",)
    return {
        "weights": _encoded(take_gradient(model), left.sample_size),
        "values": {
            f"loss_sums/{term}": [float(each) if each.isfinite() else "nan" for each in row]
            for term, row in zip(terms, sums, strict=True)
        },
    }


def answer(case: Case) -> None:
    request = case._request
    task = request["task"]
    reply: dict[str, Any]
    if task["name"] == "list":
        reply = {"texts": {"models": " ".join(_hugging_face().architectures())}}
    elif task["name"] == "prepare":
        reply = _prepare(request["case"]["model"]["name"], request["models"], task["style"])
    else:
        reply = _evaluate(request, is_exact=task["name"] == "exact")
    case._reported.append({"loss": None, "weights": {}, "values": {}, "texts": {}} | reply)
