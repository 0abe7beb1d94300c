"""isoloss's own engine, which is C++, as a rank of the group that torch.distributed has made."""

import functools
import json
from typing import Any

import torch
import torch.distributed as dist

import isoloss
from isoloss.declaration import DTYPES, FEATURES, LOSSES, SCHEDULES
from isoloss.native import native_file

torch.ops.load_library(str(native_file("libisoloss_engine_worker.so")))


@functools.cache
def groups(stages: int, replicas: int) -> tuple[str, ...]:
    """The names of this rank's group along the replicas and of its group along the stages."""
    grid = torch.arange(stages * replicas).view(stages, replicas)
    own: list[Any] = [dist.new_subgroups_by_enumeration(ranks.tolist())[0] for ranks in (grid, grid.T)]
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
    names = groups(case.pipeline.stages, case.pipeline.replicas)
    steps = torch.ops.isoloss_engine.run(json.dumps(case._request), *names, str(case.folder), case.device)
    case._reported.extend(json.loads(steps))
