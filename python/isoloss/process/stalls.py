"""Looks at ranks from outside: where they are, and whether they can ever go on."""

import dataclasses
import os
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from isoloss.process.tracebacks import OWN_FOLDERS

STACK_SIGNAL = signal.SIGUSR2

_COMMUNICATION = re.compile(r'File "[^"]*/torch/(distributed|autograd|nn/parallel)/')
_POLLER = "gloo_tcp_loop"
_COLLECTIVES = "pt_gloo_runloop"
# Polling alone takes a few milliseconds a second, and the kernel counts in tens of them.
_POLLING_SECONDS = 0.025
# A message takes three: its receiver says that it is ready, its sender writes, and its receiver reads.
_LEAST_TURNS = 5


def stack_file(folder: Path, rank: int) -> Path:
    return folder / f"stack-{rank}"


def stack(pid: int, folder: Path, rank: int) -> list[str]:
    """The frames of the rank's main thread, innermost first and without the worker's own."""
    file = stack_file(folder, rank)
    if not file.exists():
        return []
    start = file.stat().st_size
    os.kill(pid, STACK_SIGNAL)
    text = ""
    deadline = time.monotonic() + 1
    while "start.py" not in text and time.monotonic() < deadline:
        time.sleep(0.005)
        text = file.read_bytes()[start:].decode(errors="replace")
    frames = [line for line in text.splitlines() if line.startswith("  File ")]
    return [frame for frame in frames if not any(folder in frame for folder in OWN_FOLDERS)]


def is_communicating(frames: list[str]) -> bool:
    return bool(frames) and _COMMUNICATION.search(frames[0]) is not None


@dataclasses.dataclass(frozen=True)
class _Thread:
    name: str
    is_main: bool
    is_asleep: bool
    sleeps: int  # how often it has gone to sleep
    seconds: float  # on a core


def _threads(pid: int) -> Iterator[tuple[int, _Thread]]:
    for task in Path(f"/proc/{pid}/task").iterdir():
        name, _, rest = (task / "stat").read_text(errors="replace").partition("(")[2].rpartition(")")
        fields = rest.split()
        sleeps = re.findall(r"\nvoluntary_ctxt_switches:\s*(\d+)", (task / "status").read_text(errors="replace"))
        if not sleeps:
            raise OSError("this kernel does not count a thread's sleeps")
        seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        yield int(task.name), _Thread(name, task.name == str(pid), fields[0] == "S", int(sleeps[0]), seconds)


def _is_idle(before: _Thread, now: _Thread) -> bool:
    if now.name == _POLLER:
        return now.seconds - before.seconds < _POLLING_SECONDS
    # Any other thread may be a timer, such as a progress bar's.
    may_wake = not now.is_main and now.name != _COLLECTIVES
    return now.is_asleep and (may_wake or now.sleeps == before.sleeps)


class Sleep:
    """Measures how long some processes have all slept.

    Each Gloo group has a thread that wakes every 10 ms to poll, and on a busy machine one of these is nearly always
    queueing for a core. So they need not be asleep. They must do next to no work, and all have enough turns on a core
    to deliver a message that is on its way.
    """

    def __init__(self) -> None:
        self._restart({})

    def _restart(self, threads: dict[int, _Thread]) -> None:
        self._since = time.monotonic()
        self._start = self._last_turn = threads
        self._turns = 0

    def seconds(self, pids: list[int]) -> float:
        try:
            threads = {number: thread for pid in pids for number, thread in _threads(pid)}
        except OSError:
            return 0.0
        if threads.keys() != self._start.keys() or not all(_is_idle(self._start[n], threads[n]) for n in threads):
            self._restart(threads)
        elif all(now.is_asleep or now.sleeps > self._last_turn[number].sleeps for number, now in threads.items()):
            self._last_turn = threads
            self._turns += 1
        return time.monotonic() - self._since if self._turns >= _LEAST_TURNS else 0.0
