"""isoloss's own engine, which is C++, as a rank of the group that torch.distributed has made."""

import torch

import isoloss
from isoloss import messages
from isoloss.declaration import DTYPES, FEATURES, LOSSES, SCHEDULES
from isoloss.mesh import AXES
from isoloss.native import native_file

torch.ops.load_library(str(native_file("libisoloss_engine_worker.so")))


@isoloss.subject(
    variant="distributed",
    dtypes=DTYPES,
    losses=LOSSES,
    features=FEATURES,
    stages=4,
    tensor=4,
    context=4,
    schedules=SCHEDULES,
    empty_step=True,
    cases=3,
)
def train(case: isoloss.Case) -> None:
    names = [case.mesh.group(axis).group_name for axis in AXES]
    request = torch.frombuffer(bytearray(messages.pack(dict(case._request))), dtype=torch.uint8)
    reply = torch.ops.isoloss_engine.run(request, names, str(case.folder), case.device)
    case._reported.extend(messages.unpack(bytes(reply.tolist()))["steps"])
