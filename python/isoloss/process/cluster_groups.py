"""Groups whose ranks lie on several machines. Each launcher rank has a worker, which forks its one rank of a group."""

import dataclasses
import os
import select
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from isoloss.errors import LoadError
from isoloss.process.cluster import Cluster, MessageStore, NodeLost
from isoloss.process.group import START_SECONDS, Group, Job, RunnerGone, preload
from isoloss.process.outcome import Reply, outcome
from isoloss.process.place import RankPlace

_MOST_GROUPS = 6


class _Session:
    """One worker's part in the checking of one subject."""

    def __init__(self, cluster: Cluster, number: int | None, scratch: Path, runner: socket.socket) -> None:
        self.messages = MessageStore(cluster)
        self.number = number or self.messages.count("sessions", 1)
        self.scratch = scratch
        self.runner = runner
        self.groups: dict[str, Group] = {}

    def wait_for(self, key: str, meanwhile: Callable[[], object] = lambda: None) -> Any:
        pause = 0.001
        while not self.messages.has(f"{self.number}/{key}"):
            meanwhile()
            if select.select([self.runner], [], [], pause := min(0.05, 1.5 * pause))[0]:
                raise RunnerGone
        return self.messages.take(f"{self.number}/{key}")

    def obey(self, job: Job, order: Reply, meanwhile: Callable[[], object] = lambda: None) -> Reply:
        """Starts this worker's rank of a group, runs a case on it, or ends it."""
        name = order["group"]
        if order["do"] == "close":
            self.groups.pop(name).close()
            return {}

        def has_failed_elsewhere() -> bool:
            meanwhile()
            return self.messages.has(f"{name}/failed")

        if order["do"] == "start":
            self.groups[name] = Group(job, [RankPlace(**order["place"])], self.scratch, self.runner)
            replies, _ = self.groups[name].collect(START_SECONDS, has_failed_elsewhere)
        else:
            replies, _ = self.groups[name].run(order["request"], has_failed_elsewhere)
        if not replies:
            return {"stack": self.groups[name].stack(0)}
        if replies[0]["status"] != "ok":
            self.messages.put(f"{name}/failed", True)
        preload(job, replies[0].pop("imported", []))
        return {"reply": replies[0]}


def follow(cluster: Cluster, number: int, scratch: Path, runner: socket.socket, load: Callable[[Reply], Job]) -> None:
    session = _Session(cluster, number, scratch, runner)
    job = None
    for count in range(1, sys.maxsize):
        order = session.wait_for(f"to/{cluster.rank}/{count}")
        answer: Reply = {}
        try:
            if order["do"] == "load":
                job = load(order["request"])
            else:
                assert job is not None
                answer = session.obey(job, order)
        except LoadError as error:
            answer = {"problem": error.message, "details": error.details}
        session.messages.put(f"{number}/from/{cluster.rank}/{count}", answer)


class ClusterGroups:
    """The worker of launcher rank 0, which answers the runner."""

    def __init__(
        self, cluster: Cluster, request: Reply, scratch: Path, runner: socket.socket, load: Callable[[Reply], Job]
    ) -> None:
        self.nodes = cluster.nodes
        size = len(self.nodes)
        if request.get("models"):
            raise LoadError("usage", "--model works on one machine; leave it out under torchrun")
        if request["max_world"] > size:
            raise LoadError("usage", f"--max-world {request['max_world']}: torchrun has started {size} ranks")
        self.session = _Session(cluster, None, scratch, runner)
        start = {"python": sys.executable, "arguments": sys.argv[1:], "pid": os.getpid()}
        self.session.messages.put(f"session/{self.session.number}", start)
        self.sent: Counter[int] = Counter()
        self.live: dict[tuple[str, int], str] = {}  # each group's name, by variant and world size
        self.started = 0

        for rank in range(1, size):
            self._send(rank, {"do": "load", "request": request})
        self.job = load(request)
        for rank in range(1, size):
            if "problem" in (answer := self._answer_of(rank)):
                message = f"on node {self.nodes[rank]}: {answer['problem']}"
                raise LoadError("error", message, answer["details"])

    def _send(self, rank: int, order: Reply) -> None:
        self.sent[rank] += 1
        self.session.messages.put(f"{self.session.number}/to/{rank}/{self.sent[rank]}", order)

    def _require_all(self) -> None:
        self.session.messages.require_alive(list(range(1, len(self.nodes))))

    def _answer_of(self, rank: int) -> Reply:
        def require_worker() -> None:
            self._require_all()
            if self.session.messages.has(f"{self.session.number}/gone/{rank}"):
                raise NodeLost(f"node {self.nodes[rank]} is lost: the worker of its rank {rank} has died")

        answer: Reply = self.session.wait_for(f"from/{rank}/{self.sent[rank]}", require_worker)
        return answer

    def _members(self, world_size: int) -> list[int]:
        """Launcher ranks from each node in turn, so that even two ranks lie on two machines."""
        ranks = sorted(range(len(self.nodes)), key=lambda rank: self.nodes[:rank].count(self.nodes[rank]))
        return sorted(ranks[:world_size])

    def _order(self, name: str, do: str, world_size: int, request: Reply | None = None) -> list[Reply]:
        members = self._members(world_size)
        nodes = [self.nodes[member] for member in members]
        places = [
            RankPlace(r, world_size, nodes[:r].count(node), nodes.count(node), name) for r, node in enumerate(nodes)
        ]
        orders = [{"do": do, "group": name, "place": dataclasses.asdict(place), "request": request} for place in places]
        for member, order in zip(members[1:], orders[1:], strict=True):
            self._send(member, order)
        return [self.session.obey(self.job, orders[0], self._require_all), *map(self._answer_of, members[1:])]

    def _run(self, request: Reply) -> Reply:
        world_size = request["case"]["world_size"]
        key = request["variant"], world_size
        for other in list(self.live):
            if other[0] != key[0] or (request["fresh"] if other == key else len(self.live) > _MOST_GROUPS):
                self._order(self.live.pop(other), "close", other[1])
        if key not in self.live:
            self.started += 1
            self.live[key] = f"{self.session.number}/group/{self.started}"
            answers = self._order(self.live[key], "start", world_size)
            if any(answer.get("reply", {}).get("status") != "ok" for answer in answers):
                raise NodeLost(f"{world_size} ranks could not reach each other; set GLOO_SOCKET_IFNAME on each node")

        began = time.monotonic()
        answers = self._order(self.live[key], "run", world_size, request)
        replies = {rank: answer["reply"] for rank, answer in enumerate(answers) if "reply" in answer}
        waited = min(request["timeout"], round(time.monotonic() - began))
        result = outcome(world_size, replies, lambda rank: answers[rank]["stack"], False, waited)
        if result["status"] != "ok" or any(reply["spent"] for reply in replies.values()):
            self._order(self.live.pop(key), "close", world_size)
        return result

    def run(self, request: Reply) -> Reply:
        try:
            return self._run(request)
        except dist.DistError as error:
            raise NodeLost(f"the launcher's store is lost: {str(error).splitlines()[0]}") from None
