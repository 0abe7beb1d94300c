"""One case, as a training loop on one rank sees it."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from isoloss import outputs, own, weights
from isoloss.declaration import Declaration
from isoloss.errors import SetupError, Unsupported
from isoloss.mesh import Mesh
from isoloss.model import CaseModel, Config
from isoloss.models import prepared
from isoloss.objectives import means as right_means
from isoloss.stages import Pipeline

Sample = dict[str, Any]
Batch = dict[str, Tensor]

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ONE_STAGE: dict[str, Any] = {
    "cuts": [],
    "cargo": None,
    "labels_at": "usual",
    "mask_at": "usual",
    "checkpoint": False,
    "class_name": None,
}


class Case:
    """The model, the data and the split to train with. docs/your-loop.md describes each member."""

    def __init__(
        self, request: Mapping[str, Any], declaration: Declaration, rank: int, folder: Path, device: str
    ) -> None:
        self._request = request
        self._case = request["case"]
        self._own_model = prepared.find(request["models"]) if request.get("models") and "task" not in request else None
        self._steps = self._own_model.translate(self._case["steps"]) if self._own_model else self._case["steps"]
        self._data = own.data_of(request["data"]) if request.get("data") else None
        self._steps = self._data.translate(self._steps) if self._data else self._steps
        self.is_own_reference = declaration.objective == "own"
        self.has_own_data = self._data is not None
        self._layers: int = self._case["model"]["layers"]
        self._declaration = declaration
        self._reported: list[dict[str, Any]] = []
        self._gradient: dict[int, Tensor] = {}
        self.variant = declaration.variant
        self.options = declaration.options
        self.rank = rank
        self.world_size: int = self._case["world_size"]
        self.accumulation_steps: int = self._case["accumulation_steps"]
        self.lr: float = self._case["lr"]
        self.device = torch.device(device)
        self.dtype = _DTYPES[self._case["dtype"]]
        self.folder = folder

        self.objective: str = self._case["objective"]
        self.terms: dict[str, float] = self._case["terms"]
        self.shifts_labels: bool = self._own_model.inputs.shifts if self._own_model else True
        self.input_name: str = self._own_model.inputs.name if self._own_model else "input_ids"
        self.ordinary_token: int = self._own_model.inputs.ids[1] if self._own_model else 1
        self.updates_per_rollout: int = min(self._case.get("updates_per_rollout", 0), len(self._steps))
        self.label_smoothing: float = self._case["label_smoothing"]
        self.momentum: float = self._case["momentum"]
        self.lr_decay: float = self._case["lr_decay"]
        self.max_grad_norm: float | None = self._case["max_grad_norm"]
        scaler = self._case["scaler"] or {}
        self.loss_scale: float | None = scaler.get("initial")
        self.growth_interval: int | None = scaler.get("growth_interval") or None
        self.resume_after: int | None = self._case["resume_after"] or None
        self.evaluating: bool = self._case["evaluate"]

        model = self._case["model"]
        self.has_unused_parameters: bool = model["rare_parameter"] or (model["value_head"] and len(self.terms) == 1)
        self.has_unused_parameters |= self._own_model is not None or self.is_own_reference
        self._watches_outputs = model["returns"] != "logits" or self.objective == "two-heads"
        self._values: dict[str, list[float | str | None]] = {}
        self._texts: dict[str, str] = {}
        self.uniform_shapes: bool = self._case["uniform_shapes"]
        samples = self.samples() if self.uniform_shapes and not self._data else []
        self._widths = {
            key: max(len(each[key]) for each in samples)
            for key, first in (samples[0] if samples else {}).items()
            if isinstance(first, list)
        }

        plan = self._case["pipeline"] or _ONE_STAGE | {"schedule": declaration.schedules[0]}
        context, tensor = self._case.get("context", 1), self._case.get("tensor", 1)
        self.mesh = Mesh(rank, (len(plan["cuts"]) + 1, len(self._steps[0]), context, tensor), self.device.type)
        self.pipeline = Pipeline(self.mesh, **plan, _count_forward=self._count_forward)
        self._length_unit: int = tensor * (2 * context if context > 1 else 1)
        self._shapes: dict[str, torch.Size] = {}

    def model(self) -> nn.Module:
        """A new model with the case's initial weights."""
        if self._data and self._data.model:
            with torch.random.fork_rng([]):
                torch.manual_seed(self._case["model"]["seed"])
                return self._data.model().to(self.device)
        if self._own_model:
            if self._own_model.sample_size and self.max_grad_norm:
                raise Unsupported("the model is too large to send its whole gradient, whose norm clipping needs")
            return self._own_model.model().to(self.device)
        config = Config(**{field.name: self._case["model"][field.name] for field in dataclasses.fields(Config)})
        if self._declaration.model == "hf":
            from isoloss.hf_model import llama

            model = llama(config)
        else:
            model = CaseModel(config)
        weights.load(model, self._request["weights"])
        self._shapes = {name: each.shape for name, each in model.named_parameters()}
        if self._watches_outputs:
            model.register_forward_hook(lambda _module, _inputs, output: self._note_output("returned", output))
        return model.to(self.device)

    def windows(self) -> list[list[Batch]]:
        """One list of this rank's micro-batches for each step."""
        return [[self.collate(samples) for samples in step[self.pipeline.replica]] for step in self._steps]

    def supplied(self, batch: Batch) -> Batch:
        """The part of a micro-batch that the case hands to this stage of a pipeline."""
        pipeline = self.pipeline
        bounds = [0, *pipeline.cuts, self._layers]
        is_first = pipeline.stage == 0
        reads = {
            "labels": pipeline.stage == pipeline.stages - 1,
            "attention_mask": bounds[pipeline.stage] < bounds[pipeline.stage + 1],
        }
        places = {"labels": pipeline.labels_at, "attention_mask": pipeline.mask_at}
        here = {name: {"first": is_first, "readers": reads[name]}.get(place, True) for name, place in places.items()}
        return {name: value for name, value in batch.items() if here.get(name, is_first)}

    def samples(self) -> list[Sample]:
        """The samples of all ranks, for a framework that splits them itself and gives micro-batch k to rank k mod W."""
        return [
            copy.deepcopy(sample) if self._data else {key: copy.copy(values) for key, values in sample.items()}
            for step in self._steps
            for turn in itertools.zip_longest(*step, fillvalue=[])
            for micro_batch in turn
            for sample in micro_batch
        ]

    @property
    def micro_batch_size(self) -> int:
        if not (self._declaration.uniform_rows or self._case["uniform_shapes"]):
            raise SetupError(
                "case.micro_batch_size: sizes differ unless you declare @isoloss.subject(uniform_rows=True)"
            )
        return len(self._steps[0][0][0])

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """Pads samples on the right and stacks them."""
        batch: Batch = {}
        if self._data and self._data.collate:
            batch = self._data.collate(copy.deepcopy(list(samples)))
            return tree_map_only(Tensor, lambda each: each.to(self.device), batch)  # type: ignore[no-any-return]
        for key in samples[0]:
            rows = [torch.as_tensor(sample[key]) for sample in samples]
            if rows[0].dim() != 1:
                batch[key] = torch.stack(rows).to(self.device)
                continue
            width = self._widths.get(key) or max(map(len, rows))
            width += -width % self._length_unit
            padded = torch.stack(
                [F.pad(row, (0, width - len(row)), value=-100 if key == "labels" else 0) for row in rows]
            )
            # A user's model expects a tokenizer's mask, of integers.
            batch[key] = (padded.bool() if key.endswith("_mask") and not self._own_model else padded).to(self.device)
        return batch

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        """What each term's mean divides by in this micro-batch."""
        return right_means.counts(batch)

    def losses(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """Each term's fp32 mean over this micro-batch, for the causal-LM and the two-headed objective."""
        return right_means.losses(output, batch)

    def total(self, means: Mapping[str, Tensor]) -> Tensor:
        """The weighted sum of the terms."""
        return torch.stack([weight * means[name] for name, weight in self.terms.items()]).sum()

    def expect_inputs(self, model: nn.Module) -> None:
        """Stops the case with an `error` if a framework's loader feeds `model` other micro-batches than `windows()`."""
        if self._data:
            return
        due = iter([batch[self.input_name] for window in self.windows() for batch in window])

        def compare(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not module.training:
                return
            given, wanted = args[0] if args else kwargs[self.input_name], next(due, None)
            # A loader may pad further.
            if wanted is None or not torch.equal(given[:, : wanted.shape[1]], wanted):
                raise SetupError("the framework's loader did not give this rank the case's micro-batches in order")

        model.register_forward_pre_hook(compare, with_kwargs=True)

    def report_forward(self, output: object) -> None:
        """What the framework's forward gave for a micro-batch."""
        if self._watches_outputs:
            self._note_output("received", output)

    def report_backward(self, scaled: float | Tensor, returned: float | Tensor) -> None:
        """What the framework's `scale_loss` and `backward` gave for a micro-batch."""
        self._values.setdefault("scale_loss", []).append(_number(scaled))
        self._values.setdefault("backward", []).append(_number(returned))

    def report(
        self,
        loss: float | Tensor | None,
        model: nn.Module | Mapping[str, Tensor],
        *,
        terms: Mapping[str, float | Tensor] | None = None,
        scale: float | Tensor | None = None,
    ) -> None:
        """Ends a step, with the loss that the user would see. Every rank calls it; only rank 0's loss is judged."""
        self._values |= {f"term/{name}": [_number(mean)] for name, mean in (terms or {}).items()}
        self._values["scale"] = [_number(scale)]
        values = {name: [each for each in numbers if each is not None] for name, numbers in self._values.items()}
        sample_size = self._own_model.sample_size if self._own_model else None
        tensors = weights.read(model, with_added=self.is_own_reference)
        if self.mesh.size("tensor") > 1:
            tensors = self.mesh._whole(dict(tensors), self._shapes).items()
        held = {name: weights.encode(each, sample_size) for name, each in tensors}
        gradient = weights.by_name(model, self._gradient, sample_size) if isinstance(model, nn.Module) else {}
        step = {"loss": _number(loss), "gradient": gradient, "weights": held, "values": values, "texts": self._texts}
        self._reported.append(step)
        self._values, self._texts, self._gradient = {}, {}, {}

    def _count_forward(self) -> None:
        self._values.setdefault("forwards", []).append(1)

    def _note_output(self, side: str, output: object) -> None:
        structure, sizes = outputs.summary(output)
        self._texts[side] = f"{self._texts[side]}; {structure}" if side in self._texts else structure
        self._values.setdefault(side, []).extend(map(_number, sizes))


def _number(value: float | Tensor | None) -> float | str | None:
    if value is None:
        return None
    try:
        number = float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        kind = f"tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise SetupError(f"case.report: the loss must be a float or a 0-d tensor, but is a {kind}") from None
    return number if math.isfinite(number) else str(number)
