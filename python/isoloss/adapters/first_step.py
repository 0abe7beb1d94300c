"""Tells a user's class that wants other data, or another model, from one that is wrong.

Nothing has been split or accumulated when a class gets its first micro-batch. If it raises there, that is no finding.
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import isoloss

OTHER_DATA = (
    "it gets only input_ids, attention_mask and labels, for a next-token loss; give it samples of your own with "
    "--data FILE.py:FUNCTION"
)

_MISMATCHES = (LookupError, AttributeError, TypeError, ValueError)


def described(error: Exception, users_class: type) -> str:
    """The same line for every case, so that the report gives it once. The subject's log gets the traceback."""
    traceback.print_exception(error)
    text = str(error).strip().partition("\n")[0]
    has_sizes = not isinstance(error, KeyError | AttributeError | TypeError) and any(map(str.isdigit, text))
    file = getattr(inspect.getmodule(users_class), "__file__", None)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    place = f" at {Path(file).name}:{lines[-1]}" if file and lines else ""
    return f"{type(error).__name__}{place}" + (f" ({text})" if text and not has_sizes else "")


def _has_targets(arguments: tuple[Any, ...]) -> bool:
    batches = [each for each in arguments if isinstance(each, Mapping) and "labels" in each]
    return all(batch["labels"].dim() != 2 or (batch["labels"][:, 1:] != -100).any() for batch in batches)


def expect_first_step(owner: Any, method: str, users_class: type, remedy: Callable[[Exception], str]) -> None:
    """Stops the case with an `error` if the first call of this method raises."""
    step = getattr(owner, method)
    is_first = True

    @functools.wraps(step)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        nonlocal is_first
        if not is_first:
            return step(*arguments, **keywords)
        is_first = False
        # Failing on a micro-batch without a target is a fault of the split.
        excused = Exception if _has_targets(arguments) else _MISMATCHES
        try:
            return step(*arguments, **keywords)
        except (isoloss.SetupError, isoloss.Unsupported):
            raise
        except excused as error:
            cause = described(error, users_class)
            raise isoloss.SetupError(
                f"{users_class.__name__} raised {cause} on its first micro-batch: {remedy(error)}"
            ) from None

    setattr(owner, method, guarded)
