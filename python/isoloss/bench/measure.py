"""Checks and times the contenders of one workload, in turn, so that a change in the machine's load moves all alike."""

import contextlib
import ctypes
import dataclasses
import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch

from isoloss.process.tracebacks import one_line

Row = dict[str, Any]

_MOST_ROUNDS = 15
_SECONDS_FOR_A_CONTENDER = 3.0


@dataclasses.dataclass
class Contender:
    name: str
    role: Literal["ours", "peer", "limit"]
    run: Callable[[], Any]
    # From what `run` returned: its relative error against float64, and whether that is within its bound.
    check: Callable[[Any], tuple[float, bool]] | None = None
    prepare: Callable[[], object] = lambda: None  # before each run, and not timed
    bytes_moved: int | None = None  # that it must read and write
    is_alike: bool = True  # it does the same work as the peers
    warms_up: bool = False  # its first run compiles
    declined: str = ""  # why it is not run


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def timed(contender: Contender, device: str) -> tuple[Any, float]:
    if device == "cpu":
        began = time.perf_counter()
        return contender.run(), time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    result = contender.run()
    end.record()
    end.synchronize()
    return result, start.elapsed_time(end) / 1000


def _watched(contender: Contender, device: str) -> tuple[Any, float, int | None]:
    """One run, with the most memory that it needed beyond its inputs."""
    contender.prepare()
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return *timed(contender, device), torch.cuda.max_memory_allocated() - before
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak of the resident set.
    except OSError:
        return *timed(contender, device), None
    before = _status("VmRSS")
    return *timed(contender, device), max(0, _status("VmHWM") - before)


def _first_run(contender: Contender, device: str) -> Row:
    if contender.declined:
        return {"message": contender.declined}
    try:
        if contender.warms_up:
            _watched(contender, device)
        result, seconds, peak = _watched(contender, device)
    except Exception as error:
        return {"correct": contender.role != "ours", "message": f"raised {one_line(error)}"}
    row: Row = {"seconds": seconds, "peak_bytes": peak}
    if contender.check:
        row["error"], row["correct"] = contender.check(result)
        if not row["correct"]:
            row |= {"seconds": None, "message": "its result is wrong, so it was not timed"}
    return row


def with_ratios(rows: list[Row]) -> list[Row]:
    """Adds the best peer's time over each row's, and each row's time over the limit's."""

    def best(role: str) -> float | None:
        return min((row["seconds"] for row in rows if row["role"] == role and row.get("seconds")), default=None)

    peer, limit = best("peer"), best("limit")
    for row in rows:
        is_alike = row.pop("is_alike", True)
        if row.get("seconds") and peer and is_alike and row["role"] != "limit":
            row["ratio_to_best_peer"] = peer / row["seconds"]
        if row.get("seconds") and limit:
            row["ratio_to_limit"] = row["seconds"] / limit
    return rows


def summary(times: list[float]) -> Row:
    """The median, and as its noise the times' relative spread: half the distance between their quartiles."""
    median = statistics.median(times)
    quartiles = statistics.quantiles(times, n=4) if len(times) > 1 else None
    return {"seconds": median, "noise": (quartiles[2] - quartiles[0]) / 2 / median if quartiles else None}


def measure(name: str, contenders: list[Contender], device: str) -> list[Row]:
    rows = [
        {"name": name, "contender": each.name, "role": each.role, "device": device, "threads": torch.get_num_threads()}
        | {"correct": True, "is_alike": each.is_alike}
        | _first_run(each, device)
        for each in contenders
    ]
    running: list[tuple[Contender, Row, list[float]]] = [
        (each, row, []) for each, row in zip(contenders, rows, strict=True) if row.get("seconds")
    ]
    for _ in range(_MOST_ROUNDS):
        for contender, row, times in running:
            is_quick = row["seconds"] < _SECONDS_FOR_A_CONTENDER
            if is_quick and (len(times) < 3 or sum(times) < _SECONDS_FOR_A_CONTENDER):
                contender.prepare()
                times.append(timed(contender, device)[1])
    for contender, row, times in running:
        row |= summary(times or [row["seconds"]])
        if contender.bytes_moved:
            row["bytes_per_second"] = contender.bytes_moved / row["seconds"]
    return with_ratios(rows)
