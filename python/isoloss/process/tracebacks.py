"""A subject's exception, as text."""

import traceback
from pathlib import Path

# Frames in these folders are the harness's, and say nothing about a subject.
OWN_FOLDERS = tuple(str(Path(__file__).parents[1] / name) for name in ("process", "worker"))
_LONGEST = 8000


def clipped(text: str) -> str:
    return text if len(text) <= _LONGEST else text[: _LONGEST // 2] + "\n[...]\n" + text[-_LONGEST // 2 :]


def one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    text = f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
    cause = error.__cause__
    return f"{text} (from {one_line(cause)})" if cause and not cause.__cause__ else text


def subject_traceback(error: BaseException) -> str:
    """The traceback from the subject's first frame on."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(OWN_FOLDERS):
        frames = frames.tb_next
    return clipped("".join(traceback.format_exception(type(error), error, frames)))
