"""Keeps the probe out of the training's way: it never raises into it, and torch.compile never sees it."""

import functools
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Generator
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame

from .trace_file import TraceFile, shown_path

# An observer gets a call's arguments, and then, at its one `yield`, the call's result. It may return before that.
Observation = Generator[None, Any, None]

_PROBE = os.path.dirname(__file__)
_INSTALLED = (os.path.dirname(_PROBE), sysconfig.get_path("stdlib"), "<")


class State:
    is_on = True
    trace = TraceFile()


def safely(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not State.is_on:
        return None
    compiler = set_eval_frame(None)
    try:
        return function(*arguments, **keywords)
    except Exception as error:
        State.is_on = False
        frame = [each for each in traceback.extract_tb(error.__traceback__) if each.filename.startswith(_PROBE)][-1]
        cause = str(error).partition("\n")[0][:200]
        State.trace.give_up(f"{type(error).__name__} at {os.path.basename(frame.filename)}:{frame.lineno}: {cause}")
        return None
    finally:
        set_eval_frame(compiler)


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """As a hook for torch to call."""

    def hook(*arguments: Any) -> Any:
        return None if torch.compiler.is_compiling() else safely(function, *arguments)

    return hook


def _begin(observer: Callable[..., Observation], arguments: Any, keywords: Any) -> Observation | None:
    observation = observer(*arguments, **keywords)
    return observation if next(observation, "done") is None else None


def _end(observation: Observation, result: Any) -> None:
    try:
        observation.send(result)
    except StopIteration:
        return


def observed(original: Callable[..., Any], observer: Callable[..., Observation]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*arguments, **keywords)
        observation = safely(_begin, observer, arguments, keywords)
        try:
            result = original(*arguments, **keywords)
        except BaseException:
            if observation:
                safely(observation.close)
            raise
        if observation:
            safely(_end, observation, result)
        return result

    return call


def observe(owner: Any, name: str, observer: Callable[..., Observation]) -> None:
    if hasattr(owner, name):
        setattr(owner, name, observed(getattr(owner, name), observer))


def entry_points() -> list[CodeType]:
    """The code by which the training enters the probe. torch.compile must be told not to compile it."""
    return [each.__code__ for each in (safely, guarded(print), observed(print, print))]  # type: ignore[arg-type]


@functools.cache
def _is_users(file: str) -> bool:
    return not (file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file)


def users_line() -> str:
    """The innermost line of the user's own code that is running, or else that of the main script."""
    frame: Any = sys._getframe(1)
    main = None
    while frame and not _is_users(frame.f_code.co_filename):
        main = main or (frame if frame.f_globals.get("__name__") == "__main__" else None)
        frame = frame.f_back
    frame = frame or main
    return f"{_shown(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


_shown = functools.cache(shown_path)
