"""A causal model and its head, changed so that the head gives the loss and no logits.

The model's `forward` stays its own. It leaves the labels with the head, the head computes the loss while its weight is
at hand, as FSDP2 needs, and the model's `loss_function` hands that loss on. So whatever the model adds to it stays.
"""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isoloss.ops.cross_entropies import linear_cross_entropy


@dataclasses.dataclass(frozen=True)
class Logits:
    """What a model does between its head and its loss: softcap * tanh(scale * z / softcap)."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, z: Tensor) -> Tensor:
        return self.scale * z if self.softcap is None else self.softcap * torch.tanh(self.scale * z / self.softcap)


def loss_options(labels: Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
    """From the keywords that transformers gives its causal loss."""
    shifted, count = keywords.get("shift_labels"), keywords.get("num_items_in_batch")
    return {
        "labels": labels if shifted is None else shifted,
        "shift": shifted is None,
        "ignore_index": keywords.get("ignore_index", -100),
        "normalizer": count.reshape(()) if isinstance(count, Tensor) else count,
    }


def _head_forward(head: Any, hidden: Tensor) -> Tensor:
    if head._isoloss_options is None:
        return F.linear(hidden, head.weight, head.bias)
    logits: Logits = head._isoloss_logits
    options: dict[str, Any] = {
        k: v.to(hidden.device) if isinstance(v, Tensor) else v for k, v in head._isoloss_options.items()
    }
    bias = head.bias
    if logits.scale != 1:
        hidden, bias = hidden * logits.scale, None if bias is None else bias * logits.scale
    loss = linear_cross_entropy(hidden, head.weight, bias=bias, softcap=logits.softcap, **options)
    head._isoloss_loss = loss.reshape(1, 1, 1).clone()  # FSDP2 hooks what a module returns, so this is that tensor.
    return head._isoloss_loss  # type: ignore[no-any-return]


def _active_head(model: Any) -> Any:
    head = model.get_output_embeddings()
    if getattr(head, "_isoloss_logits", None) is not None:
        return head
    warnings.warn(
        "isoloss.ops.patch: the model's head was replaced since, so the model takes its own loss", stacklevel=2
    )
    return None


def with_fused_loss(head: Any, labels: Tensor, keywords: dict[str, Any], run: Callable[[], Any]) -> Any:
    head._isoloss_options = loss_options(labels, keywords)
    try:
        output = run()
    finally:
        head._isoloss_options = head._isoloss_loss = None
    return type(output)(**{name: value for name, value in output.items() if name != "logits"})


def _model_members(base: Any) -> dict[str, Any]:
    place = list(inspect.signature(base.forward).parameters).index("labels") - 1

    @functools.wraps(base.forward)
    def forward(model: Any, *arguments: Any, **keywords: Any) -> Any:
        labels: Any = arguments[place] if len(arguments) > place else keywords.get("labels")
        wants_tuple = not (model.config.return_dict if keywords.get("return_dict") is None else keywords["return_dict"])
        keeps_all = isinstance(kept := keywords.get("logits_to_keep", 0), int) and kept == 0
        head = _active_head(model) if model.training and labels is not None and keeps_all and not wants_tuple else None
        if head is None:
            return base.forward(model, *arguments, **keywords)
        return with_fused_loss(head, labels, keywords, lambda: base.forward(model, *arguments, **keywords))

    def loss_function(model: Any) -> Any:
        loss = getattr(model.get_output_embeddings(), "_isoloss_loss", None)
        return base.loss_function.fget(model) if loss is None else lambda *_, **__: loss.sum()

    return {"forward": forward, "loss_function": property(loss_function, base.loss_function.fset)}


def _new(base: Any) -> Any:
    return object.__new__(fused_class(base))


@functools.cache
def fused_class(base: Any) -> type:
    """It has its base's name, since transformers goes by that."""
    members = {"forward": _head_forward} if issubclass(base, nn.Linear) else _model_members(base)
    members |= {"__module__": base.__module__, "__qualname__": base.__qualname__, "_isoloss_base": base}
    members |= {"_isoloss_options": None, "_isoloss_loss": None}

    def reduce(module: nn.Module, _protocol: int) -> Any:
        return _new, (base,), module.__getstate__()

    return type(base.__name__, (base,), members | {"__reduce_ex__": reduce})
