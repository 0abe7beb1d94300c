"""Ties a process, and all that it starts, to whoever started it."""

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, by)


def adopt_orphans() -> None:
    """So that what a subject leaves behind, even in a session of its own, stays below this process."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants(pid: int) -> None:
    with contextlib.suppress(OSError):
        for file in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, file.read_text().split()):
                with contextlib.suppress(OSError):
                    os.kill(child, signal.SIGSTOP)
                    kill_descendants(child)
                    os.kill(child, signal.SIGKILL)


@contextlib.contextmanager
def watching(runner: socket.socket, leave: Callable[[], None]) -> Iterator[None]:
    """Calls `leave` if the runner goes away while this process runs code that does not look for that."""

    def on_signal(*_: object) -> None:
        if select.select([runner], [], [], 0)[0]:
            leave()

    flags = fcntl.fcntl(runner, fcntl.F_GETFL)
    signal.signal(signal.SIGIO, on_signal)
    fcntl.fcntl(runner, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(runner, fcntl.F_SETFL, flags | os.O_ASYNC)
    try:
        on_signal()
        yield
    finally:
        fcntl.fcntl(runner, fcntl.F_SETFL, flags)
        signal.signal(signal.SIGIO, signal.SIG_IGN)
