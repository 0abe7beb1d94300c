"""What each process that torchrun starts does. Rank 0 runs the program; the others keep workers for it."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from isoloss.messages import PROTOCOL, pack
from isoloss.native import PACKAGE
from isoloss.process.cluster import VARIABLE, Cluster, MessageStore, NodeLost
from isoloss.process.lifetime import die_with_parent

_TICK_SECONDS = 0.2


def _new_sessions(messages: MessageStore, started: int) -> Iterator[int]:
    while messages.has(f"session/{started + 1}"):
        started += 1
        yield started


def _lead(messages: MessageStore, command: list[str], environment: dict[str, str]) -> int:
    program = subprocess.Popen(command, env=environment, preexec_fn=lambda: die_with_parent(signal.SIGTERM))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: program.send_signal(received))
    # If the store is lost, the program's worker finds that out too, and the program must still write its report.
    with contextlib.suppress(dist.DistError):
        leaders: dict[int, int] = {}
        while program.poll() is None:
            messages.beat()
            leaders |= {each: messages.get(f"session/{each}")["pid"] for each in _new_sessions(messages, len(leaders))}
            for session, pid in leaders.items():
                if pid and not Path(f"/proc/{pid}").exists():
                    messages.put(f"{session}/over", True)
                    leaders[session] = 0
            time.sleep(_TICK_SECONDS)
        messages.put("status", program.returncode)
        # The store may end with this node.
        deadline = time.monotonic() + 5
        while messages.count("left") < len(messages.cluster.nodes) - 1 and time.monotonic() < deadline:
            time.sleep(0.05)
    status = program.wait()
    return status if status >= 0 else 3


class _Follower:
    """A worker for one session of rank 0's. It tidies up and ends once its socket is closed."""

    def __init__(self, session: int, start: dict[str, Any], environment: dict[str, str]) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [start["python"], PACKAGE / "worker" / "start.py", *start["arguments"]],
                env=environment
                | {"ISOLOSS_FD": str(theirs.fileno()), "ISOLOSS_SCRATCH": tempfile.mkdtemp("", "isoloss-")},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self.socket.sendall(pack({"protocol": PROTOCOL, "op": "follow", "session": session}))

    def end(self) -> None:
        self.socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(3)


def _follow(messages: MessageStore, environment: dict[str, str]) -> int:
    followers: dict[int, _Follower] = {}
    started = 0
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(3))
    try:
        while not messages.has("status"):
            messages.beat()
            messages.require_alive([0])
            for started in _new_sessions(messages, started):  # noqa: B020
                followers[started] = _Follower(started, messages.get(f"session/{started}"), environment)
            for session, follower in list(followers.items()):
                if messages.has(f"{session}/over") or follower.process.poll() is not None:
                    messages.put(f"{session}/gone/{messages.cluster.rank}", True)
                    followers.pop(session).end()
            time.sleep(_TICK_SECONDS)
        status = int(messages.get("status"))
        messages.count("left", 1)
        return status if status >= 0 else 3
    except (NodeLost, dist.DistError, OSError) as error:
        print(f"isoloss: rank {messages.cluster.rank} gives up: {str(error).splitlines()[0]}", file=sys.stderr)
        return 3
    finally:
        for follower in followers.values():
            follower.end()


def main(command: list[str], program_environment: dict[str, str]) -> int:
    """Every rank returns the program's exit status."""
    env = os.environ
    store, rank, world_size = next(rendezvous("env://"))
    prefix = f"isoloss/{env.get('TORCHELASTIC_RESTART_COUNT', 0)}/"
    store.set(f"{prefix}node/{rank}", env["GROUP_RANK"])
    nodes = [int(store.get(f"{prefix}node/{each}")) for each in range(world_size)]
    cluster = Cluster(env["MASTER_ADDR"], int(env["MASTER_PORT"]), prefix, rank, nodes)
    told = {VARIABLE: json.dumps(dataclasses.asdict(cluster))}
    messages = MessageStore(cluster)
    return _lead(messages, command, program_environment | told) if rank == 0 else _follow(messages, {**env, **told})
