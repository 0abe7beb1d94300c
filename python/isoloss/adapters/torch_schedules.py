"""The schedules of torch.distributed.pipelining that give each rank two stages."""

from typing import Any

from torch.distributed import pipelining

import isoloss

# By variant: the class, and whether a rank's second stage lies on the way back, so that the first rank has the loss.
SCHEDULES = {
    "interleaved": ("ScheduleInterleaved1F1B", False),
    "looped": ("ScheduleLoopedBFS", False),
    "zero-bubble": ("ScheduleInterleavedZeroBubble", False),
    "zero-bubble-v": ("ScheduleZBVZeroBubble", True),
    "dual-pipe-v": ("ScheduleDualPipeV", True),
}


def own_stages(case: isoloss.Case) -> tuple[int, int]:
    rank, ranks = case.pipeline.stage, case.pipeline.stages
    return rank, 2 * ranks - 1 - rank if SCHEDULES[case.variant][1] else rank + ranks


def schedule_class(case: isoloss.Case) -> Any:
    name, ranks = SCHEDULES[case.variant][0], case.pipeline.stages
    if not hasattr(pipelining, name):
        raise isoloss.Unsupported(f"this release of torch has no {name}")
    if ranks == 1:
        raise isoloss.Unsupported(f"{name} needs two ranks")
    for length in map(len, case.windows()):
        is_ragged = "Interleaved" in name and length % max(1, length // ranks)
        if is_ragged or length < ranks * (2 if "Dual" in name else 1):
            raise isoloss.Unsupported(f"{name} cannot run {length} micro-batches on {ranks} ranks")
    return getattr(pipelining, name)
