"""The case model, cut into pipeline stages that read and write named values."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isoloss.mesh import Mesh
from isoloss.model import Backbone, CaseModel


def pack(kind: str, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Splits the hidden state into two values, the second of the given kind. Only both, intact, give it back."""
    sign = hidden.detach()[..., :1] > 0
    power = (hidden.detach()[..., :1].abs() * 8).long() % 3
    if kind == "bool":
        return torch.where(sign, hidden, -hidden), sign
    if kind == "integer":
        return hidden * 2**power, power
    if kind == "float":
        return hidden * 2**power, (2**power).to(hidden.dtype)
    if kind == "scalar":
        return hidden * 2 ** power.sum().remainder(3), power.sum().remainder(3)
    if kind == "empty":
        return hidden, hidden[..., :0].contiguous()
    first, second = (half.contiguous() for half in hidden.chunk(2, -1))
    return first, second.transpose(1, 2).contiguous().transpose(1, 2) if kind == "strided" else second


def unpack(kind: str, hidden: Tensor, cargo: Tensor) -> Tensor:
    if kind == "bool":
        return torch.where(cargo, hidden, -hidden)
    if kind in ("integer", "scalar"):
        return hidden / 2**cargo
    if kind == "gradient":
        # The gradients of `cat` are strided views, and strides are another kind's matter.
        return F.pad(hidden, (0, cargo.shape[-1])) + F.pad(cargo, (hidden.shape[-1], 0))
    return hidden / cargo if kind == "float" else torch.cat((hidden, cargo), -1)


class Stage(nn.Module):
    """Takes the values that `reads` names, by position or by name, and gives a tuple of those that `writes` names.

    As in Hugging Face models, a stage that is given no `attention_mask` attends to everything.
    """

    def __init__(self, model: CaseModel, pipeline: "Pipeline", index: int, relay: tuple[str, ...]) -> None:
        super().__init__()
        assert isinstance(model.model, Backbone)
        self.index = index
        self.cargo = pipeline.cargo
        self.skip = model.case_config.skip
        self.count_forward = pipeline._count_forward
        self.is_first, self.is_last = index == 0, index == pipeline.stages - 1
        bounds = [0, *pipeline.cuts, len(model.model.layers)]
        self.layers = model.model.layers[bounds[index] : bounds[index + 1]]
        if self.is_first:
            self.embed_tokens = model.model.embed_tokens
        if self.is_last:
            self.norm, self.lm_head = model.model.norm, model.lm_head

        def boundary(after: int, passing: tuple[str, ...]) -> tuple[str, ...]:
            return (f"hidden_{after}", *passing, *([f"cargo_{after}"] if self.cargo else []))

        relayed = tuple(name for name in relay if name != "embedded" or self.skip)
        embedded = ("embedded",) if self.skip and "embedded" not in relayed else ()
        if self.is_first:
            self.reads = ("input_ids", *(name for name in relayed if name != "embedded"))
        else:
            self.reads = boundary(index - 1, relayed + (embedded if self.is_last else ()))
        if self.layers and "attention_mask" not in self.reads:
            self.reads += ("attention_mask",)
        self.writes = ("logits",) if self.is_last else boundary(index, relayed + (embedded if self.is_first else ()))

    def forward(self, *given: Tensor, **named: Tensor) -> tuple[Tensor, ...]:
        self.count_forward()
        values = dict(zip(self.reads, given, strict=False)) | named
        if self.is_first:
            hidden = values["embedded"] = self.embed_tokens(values["input_ids"])
        else:
            hidden = values[f"hidden_{self.index - 1}"]
            if self.cargo:
                hidden = unpack(self.cargo, hidden, values[f"cargo_{self.index - 1}"])
        for layer in self.layers:
            mask = values.get("attention_mask")
            hidden = layer(hidden, torch.ones_like(hidden[..., 0]) if mask is None else mask)
        if self.is_last:
            values["logits"] = self.lm_head(self.norm(hidden + values["embedded"] if self.skip else hidden))
        elif self.cargo:
            values[f"hidden_{self.index}"], values[f"cargo_{self.index}"] = pack(self.cargo, hidden)
        else:
            # With no layer between them these would be one tensor, which is a case of its own.
            values[f"hidden_{self.index}"] = hidden.clone() if self.skip else hidden
        return tuple(values[name] for name in self.writes)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """How a case is spread over stages. docs/your-loop.md describes each member."""

    _mesh: Mesh
    cuts: list[int]
    schedule: str
    cargo: str | None
    labels_at: str
    mask_at: str
    checkpoint: bool
    class_name: str | None
    _count_forward: Callable[[], None]

    @property
    def stages(self) -> int:
        return len(self.cuts) + 1

    @property
    def stage(self) -> int:
        return self._mesh.index("stage")

    @property
    def replica(self) -> int:
        return self._mesh.index("replica")

    @property
    def replicas(self) -> int:
        return self._mesh.size("replica")

    def rank_of(self, stage: int, replica: int | None = None) -> int:
        return self._mesh.rank_of(stage=stage, replica=self.replica if replica is None else replica)

    def split(self, model: nn.Module, relay: tuple[str, ...] = ()) -> list[Stage]:
        """All stages of `model`, which share its parameters.

        For a framework in which values go to the next stage only, every stage passes on the values named in `relay`:
        any of `attention_mask`, `labels` and `embedded`, the value that the first stage may write for the last.
        """
        assert isinstance(model, CaseModel)
        return [self.renamed(Stage)(model, self, index, relay) for index in range(self.stages)]

    def chunked(self, model: nn.Module, chunks: int) -> "Pipeline":
        """The same with `chunks` times as many stages, which share the layers evenly, for an interleaved schedule."""
        assert isinstance(model, CaseModel)
        count, layers = chunks * self.stages, model.case_config.layers
        return dataclasses.replace(self, cuts=[index * layers // count for index in range(1, count)])

    def renamed(self, base: type[Any]) -> type[Any]:
        """`base`, or a subclass that differs from it in nothing but the case's class name."""
        return type(self.class_name, (base,), {}) if self.class_name else base
