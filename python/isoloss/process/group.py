"""Forks a group of ranks for each world size, and watches over each case."""

import contextlib
import dataclasses
import gc
import importlib
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection, wait
from pathlib import Path

from isoloss.process import lifetime, stalls
from isoloss.process.outcome import Reply, outcome
from isoloss.process.place import RankPlace, local_places

START_SECONDS = 60.0
_POLL_SECONDS = 0.05
# How long all remaining ranks must sleep in communication before that counts as a deadlock, and the same once the
# case is lost anyway because a rank has raised.
_DEADLOCK_SECONDS = 1.0
_STRANDED_SECONDS = 0.3
# Nothing shows what a rank on another machine is waiting for, so the others get this long once one has failed.
_ELSEWHERE_SECONDS = 3.0
_MOST_IDLE_RANKS = 16


class RunnerGone(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Job:
    """What the ranks do."""

    main: Callable[[RankPlace, Path, Connection], None]  # gets the group's folder, and the pipe for cases and replies
    packages: Collection[str]  # whose modules are worth importing before a fork
    before_fork: Callable[[], object]


class Group:
    """The ranks of a group that lie on this machine, numbered from 0."""

    def __init__(self, job: Job, places: list[RankPlace], scratch: Path, runner: socket.socket) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self.runner = runner
        self.pids: list[int] = []
        self.pipes: list[Connection] = []
        self.places = places
        job.before_fork()
        for place in places:
            ours, theirs = multiprocessing.Pipe()
            pid = os.fork()
            if pid == 0:
                try:
                    os.close(runner.fileno())
                    job.main(place, self.folder, theirs)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
            theirs.close()
            self.pids.append(pid)
            self.pipes.append(ours)

    def close(self) -> None:
        for pid in self.pids:
            lifetime.kill_descendants(pid)
            os.kill(pid, signal.SIGKILL)
        for pid, pipe in zip(self.pids, self.pipes, strict=True):
            os.waitpid(pid, 0)
            pipe.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(
        self, request: Reply, has_failed_elsewhere: Callable[[], bool] | None = None
    ) -> tuple[dict[int, Reply], bool]:
        shutil.rmtree(self.folder / "case", ignore_errors=True)
        (self.folder / "case").mkdir(exist_ok=True)
        for pipe in self.pipes:
            with contextlib.suppress(OSError):  # A rank that has died is noticed below.
                pipe.send(request)
        return self.collect(request["timeout"], has_failed_elsewhere)

    def stack(self, rank: int) -> list[str]:
        return stalls.stack(self.pids[rank], self.folder, self.places[rank].rank)

    def _death(self, rank: int) -> Reply | None:
        # The rank is left unreaped, so that close() cannot kill a stranger with the same id.
        ended = os.waitid(os.P_PID, self.pids[rank], os.WEXITED | os.WNOWAIT | os.WNOHANG)
        if ended is None:
            return None
        if ended.si_code == os.CLD_EXITED:
            return {"status": "failed", "message": f"exited with status {ended.si_status}", "died": True}
        cause = f"signal {ended.si_status} ({signal.strsignal(ended.si_status)})"
        return {"status": "failed", "message": f"was killed by {cause}", "died": True}

    def _poll(self, rank: int) -> Reply | None:
        with contextlib.suppress(EOFError, OSError):
            if self.pipes[rank].poll():
                reply: Reply = self.pipes[rank].recv()
                return reply
        return self._death(rank)

    def collect(
        self, timeout: float, has_failed_elsewhere: Callable[[], bool] | None = None
    ) -> tuple[dict[int, Reply], bool]:
        """The replies in the order of their coming, and whether the ranks that gave none are deadlocked."""
        replies: dict[int, Reply] = {}
        deadline = time.monotonic() + timeout
        sleep = stalls.Sleep()
        while waiting := [rank for rank in range(len(self.pids)) if rank not in replies]:
            ready = wait([self.runner, *(self.pipes[rank] for rank in waiting)], _POLL_SECONDS)
            if self.runner in ready:
                raise RunnerGone
            arrived = {rank: reply for rank in waiting if (reply := self._poll(rank)) is not None}
            replies |= arrived
            now = time.monotonic()
            if arrived:
                continue
            if now > deadline:
                break
            if has_failed_elsewhere:
                deadline = min(deadline, now + _ELSEWHERE_SECONDS) if has_failed_elsewhere() else deadline
                continue
            asleep = sleep.seconds([self.pids[rank] for rank in waiting])
            is_lost = any(reply["status"] != "ok" for reply in replies.values())
            if is_lost and asleep > _STRANDED_SECONDS:
                return replies, True
            if asleep > _DEADLOCK_SECONDS and all(stalls.is_communicating(self.stack(rank)) for rank in waiting):
                return replies, True
        return replies, False


def preload(job: Job, modules: list[str]) -> None:
    """Frameworks import much of themselves on first use. Doing that here saves every later rank the seconds."""
    for name in modules:
        if name.partition(".")[0] in job.packages and name not in sys.modules:
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    if modules:
        gc.freeze()


class Groups:
    """The live groups of one variant, by world size. Variants share none, since frameworks keep global state."""

    def __init__(self, job: Job, scratch: Path, runner: socket.socket) -> None:
        self.job = job
        self.scratch = scratch
        self.runner = runner
        self.variant = ""
        self.groups: dict[int, Group] = {}

    def run(self, request: Reply) -> Reply:
        world_size = request["case"]["world_size"]
        for size in list(self.groups):
            is_crowded = world_size not in self.groups and sum(self.groups) + world_size > _MOST_IDLE_RANKS
            if request["variant"] != self.variant or is_crowded or (request["fresh"] and size == world_size):
                self.groups.pop(size).close()
        self.variant = request["variant"]

        group = self.groups.pop(world_size, None) or self._start(world_size)
        if group is None:
            return {"status": "error", "message": f"could not start {world_size} ranks; see the worker's log"}
        replies, deadlocked = group.run(request)
        result = outcome(world_size, replies, group.stack, deadlocked, request["timeout"])
        if result["status"] == "ok" and not any(reply["spent"] for reply in replies.values()):
            self.groups[world_size] = group
        else:
            group.close()
        preload(self.job, replies.get(0, {}).get("imported", []))
        return result

    def _start(self, world_size: int) -> Group | None:
        group = Group(self.job, local_places(world_size), self.scratch, self.runner)
        replies, _ = group.collect(START_SECONDS)
        if [reply["status"] for reply in replies.values()] == ["ok"] * world_size:
            return group
        group.close()
        return None
