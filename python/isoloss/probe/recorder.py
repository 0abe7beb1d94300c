"""Follows a run from window to window, and writes the steps that matter.

Ranks never talk, so which steps are watched depends only on what all of them know. The first steps are watched whole,
and so are a few round numbers, at which scripts log. In every other step the probe only glances at one loss and one
parameter, and keeps that if the window turns out to have a new length.
"""

import collections
import contextlib
import dataclasses
import gc
import io
import os
import sys
import time
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .backward_pass import BackwardPass
from .guard import State, users_line
from .sketches import local, size_of
from .trace_file import IS_VARIED, is_watched, number
from .update import Update

_FIRST_STEPS = 21
_ROUND_STEPS = {base * 10**power + after for base in (5, 10, 20) for power in range(1, 5) for after in (0, 1)}
_SKETCH_ENTRIES = 32768 if IS_VARIED else 4096
_GLANCE_ENTRIES = 256
_MOST_PASSES = 2048  # that are kept of one window
_MOST_EVENTS = 4096  # likewise
_MOST_ODD_STEPS = 16


def is_watched_step(step: int) -> bool:
    return step <= _FIRST_STEPS or step in _ROUND_STEPS


@dataclasses.dataclass
class Window:
    step: int  # from 1
    length: int = 0
    passes: list[BackwardPass] = dataclasses.field(default_factory=list)
    events: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    stepped: set[int] = dataclasses.field(default_factory=set)  # the ids of the optimizers
    is_written: bool | None = None  # undecided until its first optimizer steps


class Recorder:
    def __init__(self) -> None:
        self.window = Window(1)
        self.current: BackwardPass | None = None  # while it runs
        self.inputs: collections.deque[Tensor] = collections.deque(maxlen=16)  # token ids since the last pass
        self.causal_modules: list[bool] = []
        self.handed_over: list[tuple[int, Any]] = []  # gradients that a fused op made, by their memory
        self.scale: Any = 1.0
        self.most_parameters = 0
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._kinds: collections.Counter[tuple[int, bool]] = collections.Counter()
        self._odd_steps = self._applied = self._entries = 0
        self._may_be_soft, self._label_share = True, 1.0
        self._pilot: tuple[Any, Any] | None = None  # the parameter that is glanced at, and its leaf
        self._stop_after = int(os.environ.get("ISOLOSS_WATCH_STEPS") or 0)

    @property
    def is_watching(self) -> bool:
        """Whether the next backward pass will be watched whole."""
        window = self.window
        return (
            is_watched_step(window.step + 1)
            if window.stepped
            else is_watched_step(window.step) and window.length < _MOST_PASSES
        )

    def begin_pass(self, roots: Sequence[Tensor], gradients: Sequence[Any]) -> BackwardPass:
        if self.window.stepped:
            if 0 < self._stop_after <= self._applied:
                self._wait_to_be_ended()
            self.window = Window(self.window.step + 1)
        if self.window.step == 1 and not self.window.length:
            State.trace.write("start")
            self._entries = max(8, _SKETCH_ENTRIES >> (max(1, self.most_parameters or 64) - 1).bit_length())
        is_whole = self.is_watching
        current = self.current = BackwardPass(users_line(), self._entries if is_whole else _GLANCE_ENTRIES)
        self.window.length += 1
        if self.window.length <= _MOST_PASSES:
            self.window.passes.append(current)
        if is_whole:
            current.watch(roots, self._may_be_soft)
            current.inputs = list(self.inputs)
            for is_causal in self.causal_modules:
                current.causality.note(is_causal)
            memory = {each.data_ptr() for each in gradients if type(each) is Tensor}
            current.boundaries += [reading for address, reading in self.handed_over if address in memory]
        elif self._pilot:
            current.glance(roots, self._label_share)
            current.watch_leaf(self._pilot[1])
        if len(roots) == 1 and roots[0].numel() == 1 and not any(each is not None for each in gradients):
            current.total = local(roots[0]).detach().clone() if is_whole else None
        current.scale = self.scale
        self.inputs.clear()
        self.causal_modules, self.handed_over = [], []
        return current

    def end_pass(self) -> None:
        if self.current:
            self.current.end()
        self.current = None

    def note(self, name: str, **details: Any) -> None:
        """An event. It belongs to the open window, or else follows the last step."""
        window = self.window
        if len(window.events) < _MOST_EVENTS:
            window.events.append({"name": name, "after": window.length, **details})
            if window.stepped and window.is_written and name == "schedule":
                State.trace.write("event", step=window.step, event=window.events[-1] | {"name": "schedule-after-step"})

    def _is_worth_writing(self, is_skipped: bool) -> bool:
        window = self.window
        if window.is_written is None:
            kind = window.length, is_skipped
            is_new = self._kinds[kind] < 2 and self._odd_steps < _MOST_ODD_STEPS
            window.is_written = is_watched_step(window.step) or is_new
            self._odd_steps += window.is_written and not is_watched_step(window.step)
            if window.is_written:
                self._kinds[kind] += 1
            self._applied += not is_skipped
        return window.is_written

    def begin_update(self, optimizer: Any, parameters: Any, is_skipped: bool = False) -> Update | None:
        """Nothing if this step of the optimizer is not written. `parameters` gives those that it trains."""
        window = self.window
        if self.current or not window.length or id(optimizer) in window.stepped:
            return None
        window.stepped.add(id(optimizer))
        self._optimizers.setdefault(optimizer, len(self._optimizers))
        if not self._is_worth_writing(is_skipped):
            return None
        trained = [each for each in parameters() if each.requires_grad or each.grad is not None]
        is_whole = is_watched_step(window.step) and window.length <= _MOST_PASSES
        glanced = [each for each in trained if self._pilot and each is self._pilot[0] and window.length <= _MOST_PASSES]
        return Update(trained if is_whole else glanced, window.passes, is_whole)

    def end_update(self, optimizer: Any, update: Update, is_skipped: bool = False) -> None:
        window, events = self.window, []
        for event in window.events:
            events.append(
                {name: number(each) if name == "factor" else each for name, each in event.items() if name != "of"}
            )
            if event["name"] == "clip" and event["after"] == window.length:
                update.undo_clipping(event["of"], event["factor"], event.get("bound", float("inf")))
        summary = update.summary()
        if is_watched_step(window.step):
            self._learn(update, [loss for each in summary["passes"] for loss in each["losses"] if loss["targets"]])
        rate = next((group.get("lr") for group in getattr(optimizer, "param_groups", [])), None)
        details = {"optimizer": self._optimizers[optimizer], "length": window.length, "is_skipped": is_skipped}
        State.trace.write("update", step=window.step, lr=number(rate or 0), events=events, **details, **summary)

    def _learn(self, update: Update, losses: list[dict[str, Any]]) -> None:
        """What makes later steps cheaper to read."""
        if losses:
            self._label_share = losses[0]["label_share"]
            self._may_be_soft = any(each["label_share"] < 0.999 for each in losses)
        if len(losses) > len(update.passes):
            self._pilot = None  # A glance would see only one of a pass's losses.
            return
        for parameter, leaf in zip(update.parameters, update.leaves, strict=True):
            if size_of(parameter) >= 16 and id(leaf) in update.passes[-1].sketches:
                self._pilot = parameter, leaf

    def finish(self) -> None:
        """At the process's end."""
        window = self.window
        if window.length and not hasattr(sys, "last_value"):
            left = [] if window.stepped else [each.line for each in window.passes]
            State.trace.write("end", steps=window.step - (not window.stepped), left_over=left)
        self.window = Window(window.step)

    def _wait_to_be_ended(self) -> None:
        """For --steps. The step's logs and checkpoints are behind us, and the next one has changed nothing yet."""
        for each in gc.get_objects():
            if type(each) in (io.TextIOWrapper, io.BufferedWriter):
                with contextlib.suppress(OSError, ValueError, RuntimeError):
                    each.flush()
        State.trace.write("end", steps=self.window.step, left_over=[], is_waiting=True)
        while is_watched():
            time.sleep(0.1)
