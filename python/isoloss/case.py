"""One case, as a training loop on one rank sees it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isoloss import weights
from isoloss.declaration import Declaration
from isoloss.errors import SetupError
from isoloss.model import CaseModel, Config

Sample = dict[str, list[int]]
Batch = dict[str, Tensor]

_PADDING = {"input_ids": 0, "labels": -100, "attention_mask": 0}


class Case:
    """The model, the data and the split to train with. docs/your-loop.md describes each member."""

    def __init__(self, request: Mapping[str, Any], declaration: Declaration, rank: int, folder: Path) -> None:
        self._case = request["case"]
        self._weights = request["weights"]
        self._declaration = declaration
        self._reported: list[dict[str, Any]] = []
        self.variant = declaration.variant
        self.rank = rank
        self.world_size: int = self._case["world_size"]
        self.accumulation_steps: int = self._case["accumulation_steps"]
        self.lr: float = self._case["lr"]
        self.device = torch.device("cpu")
        self.dtype = torch.float32
        self.folder = folder

    def model(self) -> nn.Module:
        """A new model with the case's initial weights."""
        config = Config(**{field.name: self._case["model"][field.name] for field in dataclasses.fields(Config)})
        if self._declaration.model == "hf":
            from isoloss.hf_model import llama

            model = llama(config)
        else:
            model = CaseModel(config)
        weights.load(model, self._weights)
        return model.to(self.device)

    def windows(self) -> list[list[Batch]]:
        """One list of this rank's micro-batches for each step."""
        return [[self.collate(samples) for samples in step[self.rank]] for step in self._case["steps"]]

    def samples(self) -> list[Sample]:
        """The samples of all ranks, for a framework that splits them itself and gives micro-batch k to rank k mod W."""
        return [
            {key: list(values) for key, values in sample.items()}
            for step in self._case["steps"]
            for turn in zip(*step, strict=True)
            for micro_batch in turn
            for sample in micro_batch
        ]

    @property
    def micro_batch_size(self) -> int:
        if not self._declaration.uniform_rows:
            raise SetupError(
                "case.micro_batch_size: sizes differ unless you declare @isoloss.subject(uniform_rows=True)"
            )
        return len(self._case["steps"][0][0][0])

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """Pads samples on the right and stacks them."""
        width = max(len(sample["input_ids"]) for sample in samples)
        batch = {
            key: torch.tensor(
                [sample[key] + [pad] * (width - len(sample[key])) for sample in samples], device=self.device
            )
            for key, pad in _PADDING.items()
        }
        batch["attention_mask"] = batch["attention_mask"].bool()
        return batch

    def expect_inputs(self, model: nn.Module) -> None:
        """Stops the case with an `error` if a framework's loader feeds `model` other micro-batches than `windows()`."""
        due = iter([batch["input_ids"] for window in self.windows() for batch in window])

        def compare(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not module.training:
                return
            given, wanted = args[0] if args else kwargs["input_ids"], next(due, None)
            # A loader may pad further.
            if wanted is None or not torch.equal(given[:, : wanted.shape[1]], wanted):
                raise SetupError("the framework's loader did not give this rank the case's micro-batches in order")

        model.register_forward_pre_hook(compare, with_kwargs=True)

    def report(self, loss: float | Tensor | None, model: nn.Module) -> None:
        """Ends a step, with the loss that the user would see. Every rank calls it; only rank 0's loss is judged."""
        self._reported.append({"loss": _number(loss), "weights": weights.read(model)})


def _number(value: float | Tensor | None) -> float | str | None:
    if value is None:
        return None
    try:
        number = float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        kind = f"tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise SetupError(f"case.report: the loss must be a float or a 0-d tensor, but is a {kind}") from None
    return number if math.isfinite(number) else str(number)
