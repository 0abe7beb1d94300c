"""The model that the oracle leaves in a folder, from which each rank of a subject builds the very same one."""

import dataclasses
import gc
import importlib
import json
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isoloss import files, weights
from isoloss.models import building, router
from isoloss.models.inputs import Inputs


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}


@dataclasses.dataclass(frozen=True)
class Prepared:
    folder: str
    style: str
    inputs: Inputs
    sample_size: int | None  # how many values of each tensor are reported, if not all
    has_float64: bool
    has_remote_code: bool
    router_weights: dict[str, float]  # none if the router loss is off
    is_coupled: bool  # a sample's loss depends on the others in its batch

    def save(self, builder: building.Builder, model: nn.Module) -> None:
        folder = Path(self.folder)
        (folder / "builder.pickle").write_bytes(pickle.dumps(builder))
        torch.save(_tensors(model), folder / "tensors.pt")
        (folder / "model.json").write_text(json.dumps(dataclasses.asdict(self)))

    def builder(self) -> building.Builder:
        """Imports what the model needs."""
        modules = len(sys.modules)
        if self.has_remote_code:
            importlib.import_module("transformers.dynamic_module_utils").init_hf_modules()
        builder = pickle.loads((Path(self.folder) / "builder.pickle").read_bytes())
        if builder.func is building.from_file:
            files.load(*builder.args)
        if len(sys.modules) > modules:
            # Frameworks collect garbage often, and would walk every class of a sweep each time.
            gc.collect()
            gc.freeze()
        result: building.Builder = builder
        return result

    def model(self) -> nn.Module:
        model = building.adapted(building.as_given(self.builder()), self.style)
        router.switch(model, self.router_weights)
        saved = torch.load(Path(self.folder) / "tensors.pt", mmap=True, weights_only=True)
        for name, tensor in _tensors(model).items():
            tensor.copy_(saved[name])
        weights.mark(model)
        return model

    def translate(self, steps: list[Any]) -> list[Any]:
        return [
            [[[self.inputs.translate(sample) for sample in batch] for batch in window] for window in step]
            for step in steps
        ]


def find(models: Mapping[str, Any]) -> Prepared | None:
    file = Path(models["folder"]) / "model.json"
    if not file.exists():
        return None
    fields = json.loads(file.read_text())
    return Prepared(**fields | {"inputs": Inputs(**fields["inputs"])})


def drop(models: Mapping[str, Any]) -> None:
    for name in ("model.json", "builder.pickle", "tensors.pt"):
        (Path(models["folder"]) / name).unlink(missing_ok=True)
