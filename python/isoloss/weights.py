"""Puts a case's weights into a model, and reads them back however the model has been wrapped or sharded since."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from isoloss import shards
from isoloss.errors import SetupError

# Wrappers rename parameters and sharding replaces them, but the modules that own them stay, so these carry the names.
_NAMES = "_isoloss_names"


def decode(text: str) -> Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.float32)


def encode(tensor: Tensor) -> str:
    buffer = bytearray(4 * tensor.numel())
    if buffer:
        torch.frombuffer(buffer, dtype=torch.float32).copy_(tensor.detach().flatten())
    return buffer.hex()


def load(model: nn.Module, weights: dict[str, str]) -> None:
    # A tied parameter goes by the first of its names.
    names = {parameter: name for name, parameter in model.named_parameters()}
    with torch.no_grad():
        for parameter, name in names.items():
            parameter.copy_(decode(weights[name]).view_as(parameter))
    for module in model.modules():
        setattr(
            module, _NAMES, {local: names[parameter] for local, parameter in module.named_parameters(recurse=False)}
        )


def _parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for module in model.modules():
        for local, name in vars(module).get(_NAMES, {}).items():
            yield name, getattr(module, local)


def read(model: nn.Module) -> dict[str, str]:
    """Gathers sharded parameters, so every rank must call it."""
    if not isinstance(model, nn.Module):
        raise SetupError(f"case.report: the model must be an nn.Module, but is a {type(model).__name__}")
    weights: dict[str, str] = {}
    with torch.no_grad():
        for name, parameter in _parameters(model):
            if name not in weights:
                weights[name] = encode(shards.whole(parameter))
    if not weights:
        raise SetupError("case.report: the model must be the one from case.model(), wrapped or sharded as you like")
    return weights
