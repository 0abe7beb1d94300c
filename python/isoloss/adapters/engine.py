"""isoloss's own engine, which is C++, as a rank of the group that torch.distributed has made."""

import json

import torch
import torch.distributed as dist

import isoloss
from isoloss.declaration import DTYPES, FEATURES, LOSSES
from isoloss.native import native_file

torch.ops.load_library(str(native_file("libisoloss_engine_worker.so")))


@isoloss.subject(variant="distributed", dtypes=DTYPES, losses=LOSSES, features=FEATURES, empty_step=True, cases=3)
def train(case: isoloss.Case) -> None:
    assert dist.group.WORLD is not None
    steps = torch.ops.isoloss_engine.run(
        json.dumps(case._request), dist.group.WORLD.group_name, str(case.folder), case.device
    )
    case._reported.extend(json.loads(steps))
