"""This process's trace file. docs/watch.md describes its messages."""

import contextlib
import fcntl
import os
import socket
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from ..messages import pack

FOLDER = os.environ.get("ISOLOSS_WATCH", "")
IS_VARIED = "ISOLOSS_VARY_BATCH" in os.environ
_FORMAT = "isoloss.trace/1"
_START_FOLDER = os.getcwd()


def shown_path(file: str) -> str:
    """From the folder in which the command started, unless it lies elsewhere."""
    path = os.path.join(_START_FOLDER, file)
    relative = os.path.relpath(path, os.environ.get("ISOLOSS_WATCH_FROM", _START_FOLDER))
    return os.path.normpath(path) if relative.startswith("..") else relative


def _script() -> str:
    module = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None)
    return module or (shown_path(sys.argv[0]) if sys.argv[0] not in ("", "-", "-c") else "python")


def is_watched() -> bool:
    """isoloss holds this lock for as long as it lives."""
    try:
        with open(os.path.join(FOLDER, "lock")) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class TraceFile:
    def __init__(self) -> None:
        self._started = time.time()
        self._path = ""

    def write(self, kind: str, **fields: Any) -> None:
        if not is_watched():
            if IS_VARIED:  # A trial run is of no use to anyone else.
                os._exit(1)
            raise OSError("isoloss has ended")
        if not self._path:
            rank, size = (
                (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
            )
            self._path = os.path.join(FOLDER, f"rank-{rank}-{socket.gethostname()}-{os.getpid()}.trace")
            frameworks = ("torch", "transformers", "trl", "accelerate", "peft", "lightning", "deepspeed")
            self._append(
                format=_FORMAT,
                script=_script(),
                rank=rank,
                world_size=size,
                meeting=os.environ.get("MASTER_PORT", "") if size > 1 else "",
                started=self._started,
                versions={
                    name: str(getattr(sys.modules[name], "__version__", ""))
                    for name in frameworks
                    if name in sys.modules
                },
            )
        self._append(kind=kind, time=time.time(), **fields)

    def _append(self, **message: Any) -> None:
        # No descriptor stays open, for the script to close or for a child to inherit.
        with open(self._path, "ab") as file:
            file.write(pack(message))

    def give_up(self, reason: str) -> None:
        with contextlib.suppress(Exception):
            os.write(2, f"isoloss: the probe has switched itself off, and training goes on: {reason}\n".encode())
            try:
                self.write("fault", reason=reason)
            except OSError:  # A new name needs no room on a full disk.
                os.rename(self._path, self._path + ".unwritable")


def as_bytes(tensor: torch.Tensor) -> bytes:
    buffer = bytearray(4 * tensor.numel())
    if buffer:
        torch.frombuffer(buffer, dtype=torch.float32).copy_(tensor.flatten())
    return bytes(buffer)


def number(value: Any) -> float | str:
    """JSON cannot spell those that are not finite."""
    result = float(value)
    return result if abs(result) < float("inf") else str(result)
