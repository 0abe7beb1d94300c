"""Builds the user's model so that it gives the same result every time, in the style that a subject calls it in."""

import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from isoloss import files
from isoloss.errors import SetupError

Builder = Callable[[], nn.Module]  # It can be pickled.

_RANDOMNESS = re.compile(
    r"dropout|pdrop|layerdrop|drop_path|drop_prob|drop_rate|jitter|mask_(time|feature)_prob|stochastic_depth|drop_connect"
)
_EMBEDDING_SPREAD = 0.3
_GAIN = 0.6


class LogitsOnly(nn.Module):
    """A Hugging Face model that is called like the case model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.vocab_size = vocab_size_of(model)
        self.has_decoder = has_decoder(model)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None) -> Tensor:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()
        decoder = {"decoder_input_ids": input_ids} if self.has_decoder else {}
        logits: Tensor = self.model(input_ids=input_ids, attention_mask=mask, **decoder).logits
        return logits


def from_file(name: str) -> nn.Module:
    model = files.load(name)()
    if not isinstance(model, nn.Module):
        raise SetupError(f"'{name}' must return an nn.Module, but returned a {type(model).__name__}")
    return model


def is_hugging_face(model: nn.Module) -> bool:
    return hasattr(getattr(model, "config", None), "model_type")


def has_decoder(model: Any) -> bool:
    return (
        is_hugging_face(model)
        and getattr(model.config, "is_encoder_decoder", False)
        and "decoder_input_ids" in inspect.signature(model.forward).parameters
    )


def vocab_size_of(model: Any) -> int:
    owners = [model.config.get_text_config(), model.config, model] if is_hugging_face(model) else [model]
    for owner in owners:
        if type(size := getattr(owner, "vocab_size", None)) is int and size > 1:
            return size
    if is_hugging_face(model):
        return len(model.get_input_embeddings().weight)
    raise SetupError(f"the {type(model).__name__} needs an attribute vocab_size, a whole number from 2")


def settings_of(model: nn.Module) -> list[dict[str, Any]]:
    """The attributes of each module and of its configuration."""
    owners = {id(each): each for module in model.modules() for each in (module, getattr(module, "config", module))}
    return [vars(owner) for owner in owners.values() if hasattr(owner, "__dict__")]


def _switch_off_randomness(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
    for settings in settings_of(model):
        settings |= {name: 0.0 for name, value in settings.items() if type(value) is float and _RANDOMNESS.search(name)}
        if "use_cache" in settings:
            settings["use_cache"] = False


def as_given(builder: Builder) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return builder().float()


def unpatched(model: nn.Module) -> nn.Module:
    """Undoes `isoloss.ops.patch`, since a reference must not run the code that it is to judge."""
    for module in model.modules():
        module.__class__ = getattr(type(module), "_isoloss_base", type(module))
    return model


def adapted(model: Any, style: str) -> nn.Module:
    _switch_off_randomness(model)
    if is_hugging_face(model) and "ForSequenceClassification" in type(model).__name__:
        # A decoder reads its result at the last token that is not this one.
        model.config.get_text_config().pad_token_id = 0
    ready: nn.Module = LogitsOnly(model) if style == "plain" and is_hugging_face(model) else model
    return ready.train()


@torch.no_grad()
def redraw_weights(model: nn.Module, vocab_size: int) -> None:
    """The usual initial weights give every token nearly the same loss, which hides a wrong weighting of tokens."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.dim() > 1 and parameter.requires_grad and parameter.numel():
            is_embedding = parameter.dim() == 2 and len(parameter) == vocab_size
            inputs = parameter[0].numel() if parameter.dim() == 4 else max(parameter.shape[-2:])
            spread = _EMBEDDING_SPREAD if is_embedding else _GAIN / math.sqrt(inputs)
            parameter.normal_(0, spread, generator=generator)
