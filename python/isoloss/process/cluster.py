"""The launcher's store, as the place where isoloss's processes leave messages for each other."""

import dataclasses
import datetime
import json
import os
import time
from typing import Any

from isoloss.messages import pack, unpack

VARIABLE = "ISOLOSS_CLUSTER"
SILENT_SECONDS = 15.0


class NodeLost(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Cluster:
    host: str
    port: int
    prefix: str
    rank: int  # of this process's launcher rank
    nodes: list[int]  # the node of each rank

    @staticmethod
    def from_environment() -> "Cluster | None":
        return Cluster(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def store(self, name: str = "") -> Any:
        import torch.distributed as dist  # Not earlier, for a worker that only lists subjects.

        timeout = datetime.timedelta(seconds=60)
        store = dist.TCPStore(self.host, self.port, is_master=False, timeout=timeout)  # type: ignore[attr-defined]
        return dist.PrefixStore(self.prefix + name, store)  # type: ignore[attr-defined]


class MessageStore:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.store = cluster.store()
        self._beats: dict[int, tuple[int, float]] = {}
        self._next_look = 0.0

    def put(self, key: str, value: Any) -> None:
        self.store.set(key, pack({"value": value}))

    def has(self, key: str) -> bool:
        return bool(self.store.check([key]))

    def get(self, key: str) -> Any:
        return unpack(self.store.get(key))["value"]

    def take(self, key: str) -> Any:
        value = self.get(key)
        self.store.delete_key(key)
        return value

    def count(self, key: str, more: int = 0) -> int:
        return int(self.store.add(key, more))

    def beat(self) -> None:
        self.count(f"beat/{self.cluster.rank}", 1)

    def require_alive(self, ranks: list[int]) -> None:
        """Raises NodeLost once one of these launcher ranks has been silent for too long."""
        now = time.monotonic()
        if now < self._next_look:
            return
        self._next_look = now + 1
        for rank in ranks:
            beats = self.count(f"beat/{rank}")
            if self._beats.get(rank, (-1, now))[0] != beats:
                self._beats[rank] = beats, now
            elif now - self._beats[rank][1] > SILENT_SECONDS:
                node = self.cluster.nodes[rank]
                raise NodeLost(f"node {node} is lost: its rank {rank} has been silent for {SILENT_SECONDS:g} s")
