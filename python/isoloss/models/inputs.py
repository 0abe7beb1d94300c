"""Turns a case's samples into ones that suit the user's model."""

import dataclasses
from collections.abc import Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Sample = dict[str, list[int]]

NO_TARGET = -100
_TOKENS = 36


@dataclasses.dataclass(frozen=True)
class Inputs:
    ids: list[int]  # by the case's token
    shifts: bool = True  # whether the logits at one position predict the label at the next
    decoder: list[int] | None = None  # a sequence-to-sequence model's start and padding ids

    def translate(self, sample: Sample) -> Sample:
        # A model that does not shift gets each label one place earlier. The sample keeps its number of targets, and
        # position 0 holds one, which a framework that shifts the labels to count them would miss.
        given = sample["labels"] if self.shifts else [*sample["labels"][1:], NO_TARGET]
        labels = [NO_TARGET if token == NO_TARGET else self.ids[token] for token in given]
        translated = sample | {"input_ids": [self.ids[token] for token in sample["input_ids"]], "labels": labels}
        if self.decoder:
            start, padding = self.decoder
            translated["decoder_input_ids"] = [start, *(padding if each == NO_TARGET else each for each in labels[:-1])]
        return translated


def safe_ids(vocab_size: int, special: Collection[int]) -> list[int]:
    """Ordinary tokens. Padding keeps the id 0, which is what a framework's own collator is told to pad with."""
    first = 1 if vocab_size < 3 * _TOKENS else min(1000, vocab_size // 4)
    ordinary = [each for each in range(first, min(vocab_size, first + 1000)) if each not in special]
    return [0, *(ordinary[token % len(ordinary)] for token in range(_TOKENS))]


def collate(samples: Sequence[Sample], further_padding: int = 0) -> dict[str, Tensor]:
    width = max(len(sample["input_ids"]) for sample in samples) + further_padding

    def padded(key: str, row: list[int]) -> Tensor:
        return F.pad(torch.tensor(row), (0, width - len(row)), value=NO_TARGET if key == "labels" else 0)

    return {key: torch.stack([padded(key, sample[key]) for sample in samples]) for key in samples[0]}
