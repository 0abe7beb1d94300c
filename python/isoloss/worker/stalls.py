"""Looks at ranks from outside: where they are, and whether they can ever go on."""

import os
import re
import signal
import time
from pathlib import Path

STACK_SIGNAL = signal.SIGUSR2

_COMMUNICATION = re.compile(r'File "[^"]*/torch/(distributed|autograd|nn/parallel)/')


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
    return [frame for frame in frames if str(Path(__file__).parent) not in frame]


def is_communicating(frames: list[str]) -> bool:
    return bool(frames) and _COMMUNICATION.search(frames[0]) is not None


def sleep_mark(pid: int) -> str | None:
    """A value that stays the same for as long as the process sleeps without waking, or None if it is at work."""
    try:
        threads = [
            (task / "stat").read_text().rpartition(")")[2].split() for task in Path(f"/proc/{pid}/task").iterdir()
        ]
        switches = re.findall(r"ctxt_switches:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return None
    # Gloo's own threads wake now and then to poll, so only the main thread's switches count.
    return " ".join(switches) if switches and all(thread[0] == "S" for thread in threads) else None
