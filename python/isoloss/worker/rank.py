"""The life of one forked rank: join the group, then run cases until told to stop."""

import contextlib
import datetime
import faulthandler
import functools
import os
import random
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from isoloss import own, repro, weights
from isoloss.case import Case
from isoloss.errors import SetupError, Unsupported
from isoloss.loaded import Subject
from isoloss.losses import subject as losses
from isoloss.models import prepared
from isoloss.native import PACKAGE
from isoloss.process.cluster import Cluster
from isoloss.process.group import Job
from isoloss.process.lifetime import die_with_parent
from isoloss.process.place import RankPlace
from isoloss.process.stalls import STACK_SIGNAL, stack_file
from isoloss.process.tracebacks import one_line, subject_traceback
from isoloss.worker.loading import FRAMEWORKS

# Some frameworks leak groups, with their sockets and threads, in every case.
_MOST_DESCRIPTORS = 400
_MOST_THREADS = 48
_MOST_CASES = 1000


def _join(place: RankPlace, folder: Path, device: str) -> str:
    """Returns this rank's device."""
    rank, world_size = place.rank, place.world_size
    die_with_parent()
    # With more ranks than cores, Gloo's polling thread would preempt the holder of a lock and then spin on that lock.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, os.open(stack_file(folder, rank), os.O_WRONLY | os.O_CREAT), all_threads=False)
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(place.local_rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(place.local_world_size),
        # Frameworks look for these, though nothing listens there: the group is ready before they start.
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
    )
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(place.local_rank)
        # TF32 has fewer digits than the fp32 that the tolerances assume.
        torch.backends.cudnn.allow_tf32 = False
    cluster = Cluster.from_environment()
    meeting = {"store": cluster.store(f"{place.meeting}/")} if cluster else {"init_method": f"file://{folder}/store"}
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(days=30),
        **meeting,
    )
    return f"cuda:{place.local_rank}" if device == "cuda" else "cpu"


def _is_setup_problem(error: BaseException) -> bool:
    if isinstance(error, SetupError | ImportError):
        return True
    # An adapter that calls what its framework no longer has is no finding about the framework.
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename).parent
    is_misuse = isinstance(error, TypeError | AttributeError | KeyError)
    return is_misuse and raised_in == PACKAGE / "adapters"


def _steps(subject: Subject, request: dict[str, Any], rank: int, folder: Path, device: str) -> Callable[[], Any]:
    """What runs the subject and gives its steps."""
    if "script" in request:
        return functools.partial(repro.run, request["script"], folder / "case")
    if subject.is_loss:
        return functools.partial(losses.run, subject.loop, request, rank, device)
    case = Case(
        request | {"models": subject.models, "data": subject.data},
        subject.variants[request["variant"]],
        rank,
        folder / "case",
        device,
    )

    def run() -> Any:
        with register_optimizer_step_pre_hook(note_gradient), contextlib.ExitStack() as stack:
            if case.is_own_reference:
                stack.enter_context(own.without_dropout())
            # An adapter brings plain SGD, and a case with momentum is about the subject's own optimizer.
            if case.is_own_reference and not subject.is_adapter and not case.momentum:
                note_rate = lambda rate: case._values.setdefault("lr", []).append(rate)  # noqa: E731
                stack.enter_context(own.plain_steps(case.lr if case.lr_decay == 1 else None, note_rate))
            subject.loop(case)
        return case._reported

    def note_gradient(optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not (arguments[1:] or keywords.get("closure")):  # With a closure, the last backward is yet to come.
            case._gradient |= weights.gradient_at(optimizer)

    return run


def _run(subject: Subject, steps: Callable[[], Any]) -> dict[str, Any]:
    random.seed(0)
    torch.default_generator.manual_seed(0)
    try:
        return {"status": "ok", "steps": steps()}
    except Unsupported as reason:
        return {"status": "unsupported", "message": str(reason)}
    except BaseException as error:
        details = subject_traceback(error)
        if not _is_setup_problem(error):
            return {"status": "failed", "message": f"raised {one_line(error)}", "details": details}
        versions = ", ".join(f"{package} {version}" for package, version in subject.versions.items())
        message = str(error) if isinstance(error, SetupError) else f"{one_line(error)} (with {versions})"
        says_it_all = isinstance(error, SetupError) and error.__cause__ is None
        return {"status": "error", "message": message, "details": "" if says_it_all else details}


def _main(subject: Subject, place: RankPlace, folder: Path, supervisor: Connection) -> None:
    known = set(sys.modules)
    device = _join(place, folder, subject.device)
    supervisor.send({"status": "ok"})
    for number in range(1, _MOST_CASES + 1):
        request = supervisor.recv()
        reply = _run(subject, _steps(subject, request, place.rank, folder, device))
        is_leaking = len(os.listdir("/proc/self/fd")) > _MOST_DESCRIPTORS
        is_leaking |= len(os.listdir("/proc/self/task")) > _MOST_THREADS
        reply["spent"] = number == _MOST_CASES or is_leaking or "script" in request or not dist.is_initialized()
        reply["imported"] = [name for name in sys.modules.copy() if name not in known]
        known.update(reply["imported"])
        sys.stdout.flush()
        supervisor.send(reply)
    supervisor.recv()  # Leaving now would break the other ranks' last collective.


def job_of(subject: Subject) -> Job:
    def import_model_class() -> None:
        if subject.models and (model := prepared.find(subject.models)):
            model.builder()

    # One framework may import another on first use, as Accelerate does DeepSpeed and Datasets where they are installed.
    packages = {*subject.versions, *FRAMEWORKS, "datasets"}
    return Job(functools.partial(_main, subject), packages, import_model_class)
