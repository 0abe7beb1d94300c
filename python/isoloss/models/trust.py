"""Decides whether a model can be its own reference. One whose loss depends on the split by design cannot."""

import dataclasses
import math

import torch
from torch import Tensor, nn

from isoloss.errors import Unsupported
from isoloss.models.inputs import NO_TARGET, Inputs, Sample, collate
from isoloss.models.reference import Reference, forward, row_sums, take_gradient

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


def _probe(reference: Reference, inputs: Inputs, split: bool = False, further_padding: int = 0) -> Result:
    batches = [[inputs.translate(sample)] for sample in _PROBE]
    shares = [1.0] * len(batches)
    sums = reference.split(batches, shares) if split else reference.unsplit(batches, shares, further_padding)
    return sums, take_gradient(reference.model)


def _with_convention(model: nn.Module, inputs: Inputs) -> Inputs:
    """Learns from the model's own loss whether it shifts its labels."""
    for shifts in (False,) if inputs.decoder else (True, False):
        candidate = dataclasses.replace(inputs, shifts=shifts)
        batch = collate([candidate.translate(sample) for sample in _PROBE])
        targets = (batch["labels"][:, int(shifts) :] != NO_TARGET).sum()
        logits, loss = forward(model, "hf", batch)
        assert loss is not None
        if not loss.isfinite().all():
            raise Unsupported("its loss is not finite")
        mean = row_sums(logits, batch["labels"], shifts).sum() / targets
        if loss.numel() == 1 and torch.isclose(loss, mean, rtol=_LOSS_NOISE):
            return candidate
    raise Unsupported("its own loss is not the mean cross-entropy of its logits")


def trusted_inputs(model: nn.Module, style: str, inputs: Inputs) -> tuple[Inputs, Result]:
    """The inputs that suit the model, and what it gave for them. Raises Unsupported with the reason."""
    if style == "hf":
        inputs = _with_convention(model, inputs)
    reference = Reference(model, style, inputs.shifts)
    whole = _probe(reference, inputs)
    if not 0 < _norm([whole[0]]) * _norm([*whole[1].values()]) < math.inf:
        raise Unsupported("its loss or gradient is zero or not finite")
    if _agree(whole, _probe(reference, inputs, split=True)) and _agree(whole, _probe(reference, inputs, False, 11)):
        return inputs, whole
    if not _agree(whole, _probe(reference, inputs)):
        raise Unsupported("it gives another result each time, even without dropout")
    if not _agree(whole, _probe(reference, inputs, further_padding=11)):
        raise Unsupported("a sample's loss or gradient depends on the padding after it")
    raise Unsupported("a sample's loss or gradient depends on the other samples in its batch")


def has_float64(model: nn.Module, style: str, inputs: Inputs, in_fp32: Result) -> bool:
    """Leaves the model in float64."""
    try:
        sums, gradient = _probe(Reference(model.double(), style, inputs.shifts), inputs)
    except Exception:
        return False
    # A float64 mask that is cast to fp32 on its way makes NaN of a padded row.
    return torch.allclose(sums.float(), in_fp32[0], rtol=1e-3) and math.isfinite(_norm([*gradient.values()]))
