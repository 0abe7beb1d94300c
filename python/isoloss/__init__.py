"""The same loss however you split the batch.

A training loop under test needs nothing from this package; it is handed a `Case`. Importing it loads neither torch nor
any compiled code.
"""

import importlib
from typing import TYPE_CHECKING

from isoloss.declaration import subject
from isoloss.errors import SetupError, Unsupported, UsageError
from isoloss.files import load

if TYPE_CHECKING:
    from isoloss.case import Case

__all__ = ["Case", "SetupError", "Unsupported", "UsageError", "load", "subject"]


def __getattr__(name: str) -> object:
    if name == "Case":
        from isoloss.case import Case

        return Case
    if name == "ops":
        return importlib.import_module("isoloss.ops")
    raise AttributeError(f"module 'isoloss' has no attribute {name!r}")
