"""Finds a Hugging Face model by its class name, hub id or folder."""

import copy
import difflib
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from isoloss.errors import SetupError, Unsupported
from isoloss.models.building import Builder
from isoloss.models.shrinking import shrunk
from isoloss.process.tracebacks import one_line

# Each maps a model type to a class name. A type that is in several is taken for the first.
_KINDS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}
_CLASSIFIERS = {
    "AutoModelForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForTokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForQuestionAnswering": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    "AutoModelForImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForAudioClassification": modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
}
_MOST_SHRUNK_VALUES = 30_000_000


def architectures() -> list[str]:
    entries = (entry for kind in (_KINDS | _CLASSIFIERS).values() for entry in kind.values())
    names = {name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)}
    # Not dir(transformers), which takes half a second.
    names |= {name for name in transformers.__all__ if name.endswith("DoubleHeadsModel")}
    return sorted(names, key=str.lower)


def _by_class_name(name: str) -> tuple[Any, Any]:
    known = architectures()
    if name not in known:
        close = " or ".join(difflib.get_close_matches(name, known, n=2)) or "one like LlamaForCausalLM"
        raise SetupError(
            f"transformers {transformers.__version__} has no language model or classifier '{name}'; "
            f"give {close}, a hub id, a folder or FILE.py:FUNCTION"
        )
    try:
        model_class = getattr(transformers, name)
        config = model_class.config_class()
    except ImportError as error:
        raise Unsupported(f"it cannot be imported: {one_line(error.__cause__ or error)}") from error
    except Exception as error:
        raise Unsupported(f"it has no default configuration: {one_line(error)}") from error
    is_causal = [name in kind.values() for kind in _KINDS.values()] == [False, False, True]
    if is_causal and hasattr(config, "is_decoder") and not config.is_encoder_decoder:
        config.is_decoder = True
    return model_class, config


def _by_repository(name: str, trust_remote_code: bool) -> tuple[Any, Any]:
    if (Path(name).exists() or name.startswith((".", "/", "~"))) and not (Path(name) / "config.json").is_file():
        raise SetupError(f"'{name}' is no folder with a config.json; give one that save_pretrained wrote")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise _needs_trust(name) from error
        raise SetupError(
            f"cannot read the configuration of '{name}' ({one_line(error)}); check the hub id, or give a folder"
        ) from error

    return _class_of(name, config, trust_remote_code), config


def _needs_trust(name: str) -> SetupError:
    return SetupError(f"'{name}' needs the code in its repository; read it, then add --trust-remote-code")


def _class_of(name: str, config: Any, trust_remote_code: bool) -> Any:
    """The class that the checkpoint names. Only if it names none does its model type decide."""
    named = (config.architectures or [None])[0]
    kinds = _CLASSIFIERS if re.search("Classification|QuestionAnswering", named or "") else _KINDS
    remote = [reference for kind, reference in getattr(config, "auto_map", {}).items() if kind in kinds]
    own = [reference for reference in remote if named in (None, reference.rpartition(".")[2])]
    is_built_in = named in architectures()
    if trust_remote_code and (own or (remote and is_built_in)):
        return get_class_from_dynamic_module((own or remote)[0], name)
    if is_built_in:
        return getattr(transformers, named)
    if own:
        raise _needs_trust(name)
    of_type = [kind[config.model_type] for kind in _KINDS.values() if config.model_type in kind]
    if named or not of_type:
        raise SetupError(
            f"'{name}' is a {named or config.model_type + ' model'}, and only language models, classifiers and "
            "question-answering models can be checked; give one of those"
        )
    return getattr(transformers, of_type[0])


def _from_config(model_class: Any, config: Any) -> nn.Module:
    config = copy.deepcopy(config)
    # The grouped kernel has no float64.
    if hasattr(PreTrainedModel, "set_experts_implementation"):
        config._experts_implementation = "eager"
    model: nn.Module = model_class(config)
    return model


def _pretrained(model_class: Any, name: str, **keywords: Any) -> nn.Module:
    model: nn.Module = model_class.from_pretrained(name, **keywords)
    return model


def _outline(model_class: Any, config: Any) -> nn.Module:
    with torch.device("meta"):
        return _from_config(model_class, config)


def _kinds_of_module(model: nn.Module) -> set[str]:
    return {type(module).__name__ for module in model.modules() if any(True for _ in module.parameters())}


def _shrunk_builder(model_class: Any, config: Any, uncut: Any) -> Builder:
    outline = _outline(model_class, config)
    size = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
    if size > _MOST_SHRUNK_VALUES:
        raise Unsupported(f"it could not be shrunk below {size:,} values")
    try:
        lost = _kinds_of_module(_outline(model_class, uncut)) - _kinds_of_module(outline)
    except Exception:  # Some default configurations hold together only once their layers are cut.
        lost = set()
    if lost:
        raise ValueError(f"cutting its layers loses {', '.join(sorted(lost))}")
    return functools.partial(_from_config, model_class, config)


def _pretrained_builder(model_class: Any, name: str, trust_remote_code: bool) -> Builder:
    build = functools.partial(_pretrained, model_class, name, trust_remote_code=trust_remote_code)
    try:
        build()  # This downloads what the ranks will need.
    except OSError as error:
        raise SetupError(f"cannot load the weights of '{name}' ({one_line(error)}); drop --real-weights") from error
    return functools.partial(build, local_files_only=True)


def attempts(name: str, real_weights: bool, trust_remote_code: bool, one_score: bool) -> list[Callable[[], Builder]]:
    """Ways to get a builder of the model, to be tried in turn."""
    is_class_name = name.isidentifier() and not name.islower() and not Path(name).exists()
    if is_class_name and real_weights:
        raise SetupError(f"the class {name} has no weights; give --real-weights a hub id or a folder")
    model_class, config = _by_class_name(name) if is_class_name else _by_repository(name, trust_remote_code)
    if one_score and is_class_name:
        config.num_labels = 1
    if real_weights:
        return [functools.partial(_pretrained_builder, model_class, name, trust_remote_code)]
    forms = list(shrunk(config))
    return [functools.partial(_shrunk_builder, model_class, small, forms[-1]) for small in forms]
