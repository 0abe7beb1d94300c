"""The loss by which a mixture of experts spreads its tokens over them."""

import re
from collections.abc import Mapping

from torch import nn

from isoloss.models.building import settings_of

_WEIGHT = re.compile(r"(router_\w+|aux|moe)_loss_(coef|weight|alpha)")
# At the usual 0.001, a fault in this loss changes the update by about as much as rounding does.
LEAST_WEIGHT = 0.1


def weights_of(model: nn.Module) -> dict[str, float]:
    """The settings that give it weight, if the model has experts."""
    if not any(re.search(r"expert|router|moe", name, re.IGNORECASE) for name, _ in model.named_parameters()):
        return {}
    return {
        name: max(value, LEAST_WEIGHT)
        for settings in settings_of(model)
        for name, value in settings.items()
        if _WEIGHT.fullmatch(str(name)) and isinstance(value, int | float) and value > 0
    }


def switch(model: nn.Module, weights: Mapping[str, float]) -> None:
    """On with these weights, or off without any."""
    for settings in settings_of(model):
        settings |= {name: weights.get(name, 0.0) for name in settings if _WEIGHT.fullmatch(str(name))}
        if weights and "output_router_logits" in settings:
            settings["output_router_logits"] = True
