"""Tells a framework's own failure from one that only shows a gap in our shims, or another release's interface."""

import contextlib
import re
from collections.abc import Iterator

import isoloss
from isoloss.adapters.option_rules import is_on_cpu


@contextlib.contextmanager
def running(framework: str) -> Iterator[None]:
    try:
        yield
    except (isoloss.SetupError, isoloss.Unsupported):
        raise
    except Exception as error:
        needs_gpu = is_on_cpu() and re.search(r"(?i)cuda|nvidia|gloo does not|'CPU'", str(error))
        if not (needs_gpu or isinstance(error, TypeError | AttributeError | KeyError)):
            raise
        raise isoloss.SetupError(
            f"this release of {framework} cannot be run here ({type(error).__name__}: {error}); "
            f"`scripts/make-env {framework}` gives one that can"
        ) from error
