"""What a subject promises, and which cases it can be given."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from isoloss import objectives

Loop = Callable[..., object]
LoopT = TypeVar("LoopT", bound=Loop)

DTYPES = ("fp32", "bf16", "fp16")
LOSSES = tuple(name for name in objectives.NAMES if name != "two-heads")  # which is declared as a feature
SCHEDULES = ("gpipe", "1f1b")
FEATURES = (
    "output-forms",
    "two-heads",
    "unused-output",
    "unused-parameter",
    "scale-loss",
    "static-scale",
    "dynamic-scale",
    "clipping",
    "momentum",
    "schedule",
    "resume",
    "evaluation",
    "tied-stages",
    "checkpointing",
    "rollouts",
)


@dataclasses.dataclass(frozen=True)
class Declaration:
    variant: str = ""
    default: bool = True
    focus: tuple[str, ...] = ()
    reduction: Literal["token-mean", "batch-mean"] = "token-mean"
    objective: Literal["own"] | None = None
    model: Literal["plain", "hf"] = "plain"
    max_world: int | None = None
    loss_resolution: float = 0.0
    uniform_rows: bool = False
    uniform_shapes: bool = False
    padding: Literal["any", "right"] = "any"
    short_windows: bool = True
    short_batches: bool = False
    on_policy: bool = False
    scores_answers: bool = False
    equal_counts: bool = False
    empty_step: bool = False
    stages: int | None = None
    chunks: int = 1
    tensor: int | None = None
    context: int | None = None
    schedules: tuple[str, ...] = ("gpipe",)
    cases: int | None = None
    dtypes: tuple[str, ...] = ("fp32",)
    master_weights: bool = True
    losses: tuple[str, ...] = ("causal-lm",)
    features: tuple[str, ...] = ()
    label_smoothing: float = 0.0
    notes: tuple[str, ...] = ()
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    configure: Callable[[dict[str, Any]], dict[str, Any] | None] | None = None
    lacks: dict[str, str] = dataclasses.field(default_factory=dict)
    fixes: dict[str, str] = dataclasses.field(default_factory=dict)
    averages_means: bool = False

    def __post_init__(self) -> None:
        _require_choice("reduction", self.reduction, ("token-mean", "batch-mean"))
        if self.objective is not None:
            _require_choice("objective", self.objective, ("own",))
        _require_choice("padding", self.padding, ("any", "right"))
        _require_choice("model", self.model, ("plain", "hf"))
        for name in ("dtypes", "losses", "features", "schedules", "focus"):
            given = getattr(self, name)
            object.__setattr__(self, name, tuple(given.replace(",", " ").split() if isinstance(given, str) else given))
        for name, choices in (("dtypes", DTYPES), ("losses", LOSSES), ("features", FEATURES), ("schedules", SCHEDULES)):
            for value in getattr(self, name):
                _require_choice(f"each of {name}", value, choices)
        if not (self.dtypes and self.losses and self.schedules):
            raise ValueError("isoloss.subject: dtypes, losses and schedules must not be empty")
        if {"static-scale", "dynamic-scale"} & set(self.features) and "fp16" not in self.dtypes:
            raise ValueError("isoloss.subject: static-scale and dynamic-scale need fp16 among the dtypes")
        for name in ("max_world", "stages", "chunks", "tensor", "context", "cases"):
            number = getattr(self, name)
            if number is not None and not (type(number) is int and number >= 1):
                raise ValueError(f"isoloss.subject: {name} must be a whole number from 1, but is {number!r}")
        for name in ("loss_resolution", "label_smoothing"):
            if not (isinstance(getattr(self, name), int | float) and 0 <= getattr(self, name) < 1):
                raise ValueError(f"isoloss.subject: {name} must be in [0, 1), but is {getattr(self, name)!r}")
        for field in dataclasses.fields(self):
            if field.type is bool and not isinstance(getattr(self, field.name), bool):
                raise ValueError(f"isoloss.subject: {field.name} must be True or False")


def _require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"isoloss.subject: {name} must be one of {', '.join(choices)}, but is {value!r}")


def subject(*bare: Loop, **declared: Any) -> Callable[[LoopT], LoopT]:
    """Declares what a training loop promises and supports. docs/your-loop.md lists the keywords.

    Stack the decorator, with a different `variant` each time, to check one loop in several ways.
    """
    if bare:
        raise TypeError("isoloss.subject: write @isoloss.subject(...), with parentheses and keywords only")
    known = [field.name for field in dataclasses.fields(Declaration)]
    for name in declared:
        if name not in known:
            raise TypeError(f"isoloss.subject: unknown keyword {name!r}; it takes {', '.join(known)}")
    declaration = Declaration(**declared)

    def declare(loop: LoopT) -> LoopT:
        others = getattr(loop, "__isoloss__", ())
        if any(other.variant == declaration.variant for other in others):
            raise ValueError(f"isoloss.subject: each use on one function needs its own variant={declaration.variant!r}")
        loop.__isoloss__ = (declaration, *others)  # type: ignore[attr-defined]
        return loop

    return declare


def declarations_of(loop: Loop) -> tuple[Declaration, ...]:
    return getattr(loop, "__isoloss__", (Declaration(),))
