"""Puts a case's weights into a model, and reads them back however the model has been wrapped or sharded since."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from isoloss import shards
from isoloss.errors import SetupError

# Wrappers rename parameters and sharding replaces them, but the modules that own them stay, so these carry the names.
_NAMES = "_isoloss_names"
# For a layer that a script replaces by one of its own, the parent has the names.
_CHILDRENS_NAMES = "_isoloss_childrens_names"
# It spreads a sample over all rows and columns, and takes no value twice.
_PRIME_STRIDE = 2_654_435_761


def encode(tensor: Tensor, sample_size: int | None = None) -> bytes:
    if sample_size and tensor.numel() > sample_size:
        tensor = tensor.detach().flatten()[torch.arange(sample_size) * _PRIME_STRIDE % tensor.numel()]
    buffer = bytearray(4 * tensor.numel())
    if buffer:
        torch.frombuffer(buffer, dtype=torch.float32).copy_(tensor.detach().flatten())
    return bytes(buffer)


def load(model: nn.Module, weights: dict[str, bytes]) -> None:
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.numel():
                parameter.copy_(torch.frombuffer(bytearray(weights[name]), dtype=torch.float32).view_as(parameter))
    mark(model)


def mark(model: nn.Module) -> None:
    """Lets `read` find the parameters later. A tied one goes by the first of its names."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    for module in model.modules():
        setattr(
            module, _NAMES, {local: names[parameter] for local, parameter in module.named_parameters(recurse=False)}
        )
    for module in model.modules():
        setattr(module, _CHILDRENS_NAMES, {place: vars(child)[_NAMES] for place, child in module.named_children()})


def _held_by(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for module in model.modules():
        for local, name in vars(module).get(_NAMES, {}).items():
            yield name, getattr(module, local)
        for place, child in module.named_children():
            if not any(_NAMES in vars(each) for each in child.modules()):
                names = vars(module).get(_CHILDRENS_NAMES, {}).get(place, {})
                yield from ((names[local], each) for local, each in child.named_parameters() if local in names)


def gradient_at(optimizer: torch.optim.Optimizer) -> dict[int, Tensor]:
    """What the optimizer is about to apply, by the parameter's id. Gathering a shard here could hang a rank."""
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return {id(each): each.grad.clone() for each in parameters if type(each.grad) is Tensor and not each.grad.is_sparse}


def by_name(model: nn.Module, gradient: dict[int, Tensor], sample_size: int | None) -> dict[str, bytes]:
    return {name: encode(gradient[id(each)], sample_size) for name, each in _held_by(model) if id(each) in gradient}


def _added_to(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The trained parameters that are not the case's. A wrapper changes their names, but not their order."""
    # peft trains a copy of a head, which comes after the head itself and has its name.
    known = {id(parameter) for parameter in dict(reversed(list(_held_by(model)))).values()}
    added = ((name, each) for name, each in model.named_parameters() if each.requires_grad and id(each) not in known)
    return ((f"added.{index}.{name.rpartition('.')[2]}", each) for index, (name, each) in enumerate(added))


def read(model: nn.Module | Mapping[str, Tensor], with_added: bool = False) -> Iterable[tuple[str, Tensor]]:
    """One whole weight after the other. It gathers sharded ones, so every rank must go through all of them."""
    if isinstance(model, nn.Module):
        named = [*_held_by(model), *(_added_to(model) if with_added else ())]
    elif isinstance(model, Mapping) and all(isinstance(each, Tensor) for each in model.values()):
        named = list(model.items())
    else:
        kind = type(model).__name__
        raise SetupError(f"case.report: the model must be an nn.Module or a dict of its weights, but is a {kind}")
    if not named:
        raise SetupError("case.report: the model must be the one from case.model(), wrapped or sharded as you like")
    first: dict[str, Tensor] = {}
    for name, parameter in named:
        first.setdefault(name, parameter)
    return ((name, torch.no_grad()(shards.whole)(parameter)) for name, parameter in first.items())
