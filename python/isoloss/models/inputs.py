"""Turns a case's samples into ones that suit the user's model."""

import dataclasses
import zlib
from collections.abc import Collection, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Sample = dict[str, Any]
# A label for each token; or for each sample one class, numbers to regress on, a flag for each class, or two positions.
Task = Literal["tokens", "token-classes", "class", "scores", "tags", "span"]

NO_TARGET = -100
_TOKENS = 36
_SPAN_WIDTH = 24


@dataclasses.dataclass(frozen=True)
class Inputs:
    ids: list[int]  # by the case's token
    shifts: bool = True  # whether the logits at one position predict the label at the next
    decoder: list[int] | None = None  # a sequence-to-sequence model's start and padding ids
    task: Task = "tokens"
    classes: int = 0
    name: str = "input_ids"  # of the main input
    shape: list[int] = dataclasses.field(default_factory=list)  # of that, if it is an image or a sound
    end: int | None = None  # the token at which a classifier reads its result

    @property
    def is_per_token(self) -> bool:
        return self.task in ("tokens", "token-classes")

    @property
    def has_one_shape(self) -> bool:
        return bool(self.shape) or self.task == "span"

    def translate(self, sample: Sample) -> Sample:
        tokens = {
            key: [self.ids[token] for token in sample[key]] for key in ("input_ids", "other_ids") if key in sample
        }
        has_answers = "other_ids" in sample
        if not self.is_per_token and not has_answers:
            return self._with_one_label(tokens["input_ids"], sample["attention_mask"])
        # A model that does not shift gets each label one place earlier. The sample keeps its number of targets, and
        # position 0 holds one, which a framework that shifts the labels to count them would miss.
        given = sample["labels"] if self.shifts or has_answers else [*sample["labels"][1:], NO_TARGET]
        values = [token % self.classes for token in range(len(self.ids))] if self.task == "token-classes" else self.ids
        labels = [NO_TARGET if token == NO_TARGET else values[token] for token in given]
        translated = sample | tokens | {"labels": labels}
        if self.decoder:
            start, padding = self.decoder
            translated["decoder_input_ids"] = [start, *(padding if each == NO_TARGET else each for each in labels[:-1])]
        return translated

    def _with_one_label(self, ids: list[int], mask: list[int]) -> Sample:
        """All that is drawn follows from the tokens, so a sample is the same wherever the split puts it."""
        ids = [token for token, is_kept in zip(ids, mask, strict=True) if is_kept]
        generator = torch.Generator().manual_seed(zlib.crc32(repr(ids).encode()))
        ids += [] if self.end is None else [self.end]
        if self.task == "span":
            # The softmax runs over the padding too, so question answering pads to one length.
            ids = ids[:_SPAN_WIDTH]
            start, end = sorted(torch.randint(len(ids), (2,), generator=generator).tolist())
            padding = [0] * (_SPAN_WIDTH - len(ids))
            positions = {"start_positions": start, "end_positions": end}
            return {"input_ids": ids + padding, "attention_mask": [1] * len(ids) + padding} | positions
        scores = torch.randn(self.classes, generator=generator)
        labels = {"class": scores.argmax(), "scores": scores.squeeze(), "tags": (scores > 0).float()}[
            self.task
        ].tolist()
        if self.shape:
            return {self.name: torch.randn(self.shape, generator=generator), "labels": labels}
        return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}


def safe_ids(vocab_size: int, special: Collection[int]) -> list[int]:
    """Ordinary tokens. Padding keeps the id 0, which is what a framework's own collator is told to pad with."""
    first = 1 if vocab_size < 3 * _TOKENS else min(1000, vocab_size // 4)
    ordinary = [each for each in range(first, min(vocab_size, first + 1000)) if each not in special]
    return [0, *(ordinary[token % len(ordinary)] for token in range(_TOKENS))]


def collate(samples: Sequence[Sample], further_padding: int = 0) -> dict[str, Tensor]:
    """Rows of whole numbers are tokens, which are padded."""

    def stacked(key: str) -> Tensor:
        rows = [torch.as_tensor(sample[key]) for sample in samples]
        if rows[0].dim() != 1 or rows[0].is_floating_point():
            return torch.stack(rows)
        width = max(map(len, rows)) + further_padding
        return torch.stack([F.pad(row, (0, width - len(row)), value=NO_TARGET * (key == "labels")) for row in rows])

    return {key: stacked(key) for key in samples[0]}
