"""A subject once it has been imported."""

import dataclasses
from typing import Any

from isoloss.declaration import Declaration, Loop


@dataclasses.dataclass(frozen=True)
class Subject:
    name: str
    entry_point: str | None  # MODULE:FUNCTION, for a subject that another package adds
    loop: Loop
    variants: dict[str, Declaration]
    versions: dict[str, str]
    is_adapter: bool
    models: dict[str, Any] | None  # where the user's own models are, under --model
    data: str = ""  # the function of --data
    device: str = "cpu"
    is_loss: bool = False  # `loop` is a loss function
    default_world: int | None = None
