"""`patch`: finds out what a model does with its logits by trying it, and fuses its loss only if that is all it does."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isoloss.ops.fused_head import Logits, fused_class, with_fused_loss

Model = TypeVar("Model", bound=nn.Module)

_LENGTH = 6


class _Refusal(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"isoloss.ops.patch: {reason}; the model is unchanged")


def _causal_model_in(model: nn.Module) -> Any:
    """Wrappers such as peft's pass attributes on, so only a class's own count."""
    for module in model.modules():
        has_loss = isinstance(getattr(type(module), "loss_function", None), property)
        if has_loss and "labels" in inspect.signature(type(module).forward).parameters:
            return module
    raise _Refusal(f"the model must be a causal language model of transformers, but is a {type(model).__name__}")


def _head_of(model: Any) -> Any:
    head = model.get_output_embeddings()
    if getattr(type(head), "forward", None) is not nn.Linear.forward:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise _Refusal(f"the model's head must be a plain nn.Linear, but is {kind if head is not None else 'missing'}")
    if any(each.is_meta for each in model.parameters()):
        raise _Refusal(
            "the model must be able to run, but has weights on the meta device; patch it once they are loaded"
        )
    return head


@contextlib.contextmanager
def _without_a_trace(model: nn.Module) -> Iterator[None]:
    """Dropout is off. The modes and the generators are put back, and FSDP2 lets go of what it has gathered."""
    modes = {module: module.training for module in model.modules()}
    devices = {each.device for each in model.parameters() if each.is_cuda}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices):
            model.eval()
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
            if hasattr(type(module), "reshard"):
                module.reshard()  # type: ignore[operator]


def _logits_of(given: Tensor, taken: Tensor | None) -> Logits:
    """The first two classes have a tiny logit and a huge one."""
    if taken is None or taken.shape != given.shape:
        raise _Refusal("the model's logits must come from its head, for every position")
    (tiny, huge), (slope, most) = given[0, 0, :2].tolist(), taken[0, 0, :2].tolist()
    scale = float(f"{slope / tiny:.7g}")
    logits = Logits(scale, float(f"{most:.7g}") if 0 < most < scale * huge / 2 else None)
    if not torch.allclose(taken.double(), logits(given), rtol=1e-5, atol=1e-6):
        raise _Refusal("the model must do no more to its logits than scale and softcap them, but does")
    return logits


def _check(name: str, own: Tensor, fused: Tensor, tolerance: float) -> None:
    if not abs(float(fused) - float(own)) <= tolerance * max(1, abs(float(own))):
        raise _Refusal(f"{name}, the model's own loss is {float(own):.6f} and the fused one {float(fused):.6f}")


def _try(run: Callable[..., Any], head: Any, labels: Tensor) -> None:
    """The head's logits are replaced by wide ones, on which any other loss than ours gives another value."""
    wide = 4 * torch.randn((*labels.shape, head.out_features), generator=torch.Generator().manual_seed(0)).double()
    wide[0, 0, :2] = torch.tensor([2.0**-12, 2.0**24])
    wide = wide.to(labels.device)
    with head.register_forward_hook(lambda *_: wide.clone()):
        head._isoloss_logits = logits = _logits_of(wide, run().logits)
        wide[0, 0, :2] = 0
        owns = [(keywords, run(**keywords).loss) for keywords in ({}, {"num_items_in_batch": torch.tensor(20)})]
    total = F.cross_entropy(logits(wide)[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")

    def fused(keywords: dict[str, Any]) -> Tensor:
        return with_fused_loss(head, labels, keywords, lambda: run(**keywords)).loss  # type: ignore[no-any-return]

    for keywords, own in owns:
        due = total / keywords.get("num_items_in_batch", (labels[:, 1:] != -100).sum())
        with head.register_forward_hook(lambda _head, _inputs, loss, due=due: loss.copy_(due)):
            _check("given num_items_in_batch" if keywords else "on a trial batch", own, fused(keywords), 1e-5)
    _check(
        "with its own weights",
        run().loss,
        fused({}),
        1e-4 if head.weight.dtype == torch.float32 and not torch.is_autocast_enabled(labels.device.type) else 2e-2,
    )


def patch(model: Model) -> Model:
    """Makes a causal model of transformers take its training loss with `linear_cross_entropy`, and returns it.

    In training mode and with `labels`, its output then has no logits. A model whose own loss is another raises
    ValueError. The model is run a few times on a tiny batch, so under FSDP2 every rank must call this.
    """
    causal = _causal_model_in(model)
    if hasattr(type(causal), "_isoloss_base") and hasattr(causal.get_output_embeddings(), "_isoloss_logits"):
        return model
    head = _head_of(causal)
    classes: dict[Any, Any] = {
        module: type(module) for module in (causal, head) if not hasattr(type(module), "_isoloss_base")
    }
    ids = (1 + torch.arange(2 * _LENGTH, device=next(model.parameters()).device) * 7 % (head.out_features - 1)).view(
        2, -1
    )
    labels = ids.masked_fill(ids == ids[1, 2], -100)
    try:
        for module, base in classes.items():
            module.__class__ = fused_class(base)
        with _without_a_trace(model):
            _try(lambda **more: model(input_ids=ids, labels=labels, return_dict=True, **more), head, labels)
    except Exception as error:
        for module, base in classes.items():
            module.__class__ = base
        for name in ("_isoloss_logits", "_isoloss_options", "_isoloss_loss"):
            vars(head).pop(name, None)
        if isinstance(error, _Refusal):
            raise
        raised = f"{type(error).__name__}: {error}"
        reason = f"the model must take its loss with `loss_function`, but a trial batch raised {raised}"
        raise _Refusal(reason) from error
    return model
