"""isoloss's own engine, which is C++, as a rank of the group that torch.distributed has made."""

import functools
from typing import Any

import torch
import torch.distributed as dist

import isoloss
from isoloss import messages
from isoloss.declaration import DTYPES, FEATURES, LOSSES, SCHEDULES
from isoloss.native import native_file

torch.ops.load_library(str(native_file("libisoloss_engine_worker.so")))


@functools.cache
def groups(grid: tuple[tuple[int, ...], ...]) -> tuple[str, ...]:
    """The names of this rank's group along the replicas and along the stages. The grid has a row for each stage."""
    along = ([list(ranks) for ranks in lines] for lines in (grid, zip(*grid, strict=True)))
    own: list[Any] = [dist.new_subgroups_by_enumeration(lines)[0] for lines in along]
    return tuple(group.group_name for group in own)


@isoloss.subject(
    variant="distributed",
    dtypes=DTYPES,
    losses=LOSSES,
    features=FEATURES,
    stages=4,
    schedules=SCHEDULES,
    empty_step=True,
    cases=3,
)
def train(case: isoloss.Case) -> None:
    mesh = case.pipeline
    names = groups(tuple(tuple(mesh.rank_of(s, r) for r in range(mesh.replicas)) for s in range(mesh.stages)))
    request = torch.frombuffer(bytearray(messages.pack(dict(case._request))), dtype=torch.uint8)
    reply = torch.ops.isoloss_engine.run(request, *names, str(case.folder), case.device)
    case._reported.extend(messages.unpack(bytes(reply.tolist()))["steps"])
