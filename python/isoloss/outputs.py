"""Sums up a model's output, so that the runner can tell whether it arrived unchanged."""

from collections.abc import Mapping

from torch import Tensor


def summary(output: object) -> tuple[str, list[float]]:
    """The structure in words, and a size for each tensor."""
    if isinstance(output, Tensor):
        dtype = str(output.dtype).removeprefix("torch.")
        return f"{dtype}{list(output.shape)}", [output.detach().double().abs().sum().item()]
    if isinstance(output, Mapping):
        parts = [(f"{key}: ", summary(value)) for key, value in output.items()]
    elif isinstance(output, tuple | list):
        parts = [("", summary(value)) for value in output]
    else:
        return type(output).__name__, []
    inside = ", ".join(label + text for label, (text, _) in parts)
    return f"{type(output).__name__}({inside})", [size for _, (_, sizes) in parts for size in sizes]
