"""Decides whether a model can be its own reference. One whose loss depends on the split by design cannot."""

import dataclasses
import math

import torch
from torch import Tensor, nn

from isoloss.errors import Unsupported
from isoloss.models.inputs import NO_TARGET, Sample, collate
from isoloss.models.reference import Reference, take_gradient

# The runner judges no step whose reference is noisier than this.
_LOSS_NOISE = 1e-5
_GRADIENT_NOISE = 4e-5

Result = tuple[Tensor, dict[str, Tensor]]  # losses and a gradient


def _sample(padding: int, prompt: list[int], answer: list[int]) -> Sample:
    return {
        "input_ids": [0] * padding + prompt + answer,
        "labels": [NO_TARGET] * (padding + len(prompt)) + answer,
        "attention_mask": [0] * padding + [1] * (len(prompt) + len(answer)),
    }


# What cases hold: unequal lengths, left padding, a prompt, and a sample without a target.
_PROBE = [_sample(0, [], [3, 17, 8, 30, 22, 5, 11]), _sample(2, [9, 14], [27, 2, 35]), _sample(0, [20, 6], [])]


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor)) for tensor in tensors))


def _agree(one: Result, other: Result) -> bool:
    """NaN agrees with nothing."""
    loss_error = _norm([one[0] - other[0]])
    gradient_error = _norm([one[1][name] - other[1][name] for name in one[1]])
    return loss_error <= _LOSS_NOISE * max(1, _norm([one[0]])) and (
        gradient_error <= _GRADIENT_NOISE * _norm([*one[1].values()])
    )


def _probe(reference: Reference, split: bool = False, further_padding: int = 0) -> Result:
    batches = [[reference.inputs.translate(sample)] for sample in _PROBE]
    shares = torch.ones(1, len(batches))
    sums = reference.split(batches, shares) if split else reference.unsplit(batches, shares, further_padding)
    return sums, take_gradient(reference.model)


def _own_loss_and_mean(reference: Reference) -> tuple[Tensor, Tensor]:
    batch = collate([reference.inputs.translate(sample) for sample in _PROBE])
    logits, loss = reference.forward(batch)
    assert loss is not None
    if not loss.isfinite().all():
        raise Unsupported("its loss is not finite")
    return loss, reference.mean(logits, batch)


def has_plain_loss(reference: Reference) -> bool:
    """Whether the model's own loss is the usual one of its logits, and no more."""
    loss, mean = _own_loss_and_mean(reference)
    return loss.numel() == 1 and bool(torch.isclose(loss, mean, rtol=_LOSS_NOISE))


def with_convention(reference: Reference) -> Reference:
    """Learns from the model's own loss whether it shifts its labels."""
    for shifts in (True, False) if reference.inputs.shifts else (False,):
        candidate = dataclasses.replace(reference, inputs=dataclasses.replace(reference.inputs, shifts=shifts))
        if has_plain_loss(candidate):
            return candidate
    usual = "squared error" if reference.inputs.task == "scores" else "cross-entropy"
    raise Unsupported(f"its own loss is not the mean {usual} of its logits")


def has_batch_norm(reference: Reference) -> bool:
    """Such a classifier is judged all the same: its verdict says that its loss is defined on the micro-batch."""
    modules = reference.model.modules()
    return not reference.inputs.is_per_token and any(
        isinstance(each, nn.modules.batchnorm._BatchNorm) for each in modules
    )


def trusted_result(reference: Reference) -> Result:
    """What the model gives for a few samples. Raises Unsupported, with the reason, if that cannot be relied on."""
    whole = _probe(reference)
    if not 0 < _norm([whole[0]]) * _norm([*whole[1].values()]) < math.inf:
        raise Unsupported("its loss or gradient is zero or not finite")
    padding = 0 if reference.inputs.has_one_shape else 11
    if _agree(whole, _probe(reference, split=not has_batch_norm(reference))) and _agree(
        whole, _probe(reference, False, padding)
    ):
        return whole
    if not _agree(whole, _probe(reference)):
        raise Unsupported("it gives another result each time, even without dropout")
    if not _agree(whole, _probe(reference, False, padding)):
        raise Unsupported("a sample's loss or gradient depends on the padding after it")
    raise Unsupported("a sample's loss or gradient depends on the other samples in its batch")


def has_float64(reference: Reference, in_fp32: Result) -> bool:
    """Leaves the model in float64."""
    try:
        reference.model.double()
        sums, gradient = _probe(reference)
    except Exception:
        return False
    # A float64 mask that is cast to fp32 on its way makes NaN of a padded row.
    return torch.allclose(sums.float(), in_fp32[0], rtol=1e-3) and math.isfinite(_norm([*gradient.values()]))
