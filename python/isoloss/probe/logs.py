"""The numbers that a script logs under a name with "loss" in it. No other text leaves the process."""

import collections
import decimal
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .guard import State, users_line
from .recorder import Recorder, is_watched_step
from .trace_file import number

_LABELLED = re.compile(
    r"""(?P<name>(?:\b(?:val|eval|test|local|micro|last|scaled|summed)\w{0,12}[ ])?[\w/.-]{0,40}loss[\w/]{0,40})
    ['"]?\s*[:=]?\s*['"]?(?:tensor\(\[?)?(?P<value>-?\d+\.\d+(?:e[-+]?\d+)?|-?\d+e[-+]?\d+|nan\b)""",
    re.IGNORECASE | re.VERBOSE,
)
_COLOURS = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]")
_LONGEST_LINE = 4096
_MOST_VALUES = 256  # for one step


class Logs:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.lines: dict[str, str] = {}  # by a metric's name: where it was made, if that is not where it is sent
        self._unfinished: dict[str, str] = collections.defaultdict(str)
        self._last: dict[tuple[str, str], float] = {}
        self._step = self._count = 0

    def _step_if_wanted(self) -> int | None:
        """How many steps have ended, if a log may now be about one that is watched."""
        window = self.recorder.window
        ended = window.step - (not window.stepped)
        if ended != self._step:
            self._step, self._count = ended, 0
        is_near = any(is_watched_step(ended + offset) for offset in (-1, 0, 1))
        return ended if window.length and is_near and self._count < _MOST_VALUES else None

    def _write(self, source: str, name: str, value: float, resolution: float) -> None:
        step = self._step_if_wanted()
        # A progress bar repeats its last value until it has a new one.
        if step is None or (source == "progress bar" and self._last.get((source, name)) == value):
            return
        self._count += 1
        if len(self._last) < _MOST_VALUES:
            self._last[source, name] = value
        line = self.lines.get(name.removesuffix("_step")) or users_line()
        State.trace.write(
            "log", step=step, source=source, name=name, line=line, value=number(value), resolution=resolution
        )

    def note_values(self, source: str, values: Any, prefix: str = "") -> None:
        if not isinstance(values, Mapping) or self._step_if_wanted() is None:
            return
        for name, value in values.items():
            is_number = isinstance(value, float) or (
                isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()
            )
            if isinstance(value, Mapping):
                self.note_values(source, value, f"{prefix}{name}/")
            elif "loss" in f"{prefix}{name}".lower() and (is_number or type(value).__name__ in ("float32", "float16")):
                exact = float(value.detach() if isinstance(value, Tensor) else value)
                # A value that was rounded for the log has few digits.
                self._write(source, f"{prefix}{name}"[:80], exact, min(_resolution(repr(exact)), 1e-2))

    def note_text(self, stream: str, text: str) -> None:
        *lines, rest = re.split(r"[\r\n]", self._unfinished[stream] + text[-_LONGEST_LINE * 4 :])
        is_bar = text.startswith("\r")
        self._unfinished[stream] = "" if is_bar else rest[-_LONGEST_LINE:]
        if self._step_if_wanted() is None:
            return
        for line in [*lines, rest] if is_bar else lines:
            for found in _LABELLED.finditer(_COLOURS.sub("", line[:_LONGEST_LINE])) if "loss" in line.lower() else ():
                value = found["value"]
                self._write("progress bar" if is_bar else "console", found["name"], float(value), _resolution(value))


def _resolution(text: str) -> float:
    exponent = decimal.Decimal(text).as_tuple().exponent
    return float(10.0 ** min(exponent, 30)) if isinstance(exponent, int) else 0.0
