"""The worker's end of the protocol."""

import json
import os
import shutil
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

from isoloss.errors import LoadError
from isoloss.loaded import Subject
from isoloss.process import lifetime
from isoloss.process.cluster import Cluster, NodeLost
from isoloss.process.group import Groups, Job, RunnerGone
from isoloss.process.outcome import Reply
from isoloss.worker import loading

PROTOCOL = 1


def _prepare_environment(scratch: Path, is_local: bool) -> None:
    # A launcher's variables describe some other job, or another group than those of the cases.
    for name in list(os.environ):
        if name.startswith(("TORCHELASTIC_", "ACCELERATE_", "SLURM_", "OMPI_", "PMI_", "GROUP_", "ROLE_")):
            del os.environ[name]
    os.environ.update(
        # One thread a rank: the ranks share the cores, and a thread pool would not survive the fork.
        OMP_NUM_THREADS="1",
        MKL_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
        TOKENIZERS_PARALLELISM="false",
        TMPDIR=str(scratch),
    )
    if is_local:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]


def _repro(subject: Subject, request: Reply) -> Reply:
    from isoloss.losses import subject as losses
    from isoloss.repro import facts, script

    if subject.is_loss:
        return {"status": "ok", "script": losses.script(subject.name, subject.device, request)}
    try:
        return {"status": "ok", "script": script.script_for(subject, request)}
    except facts.NoScript as reason:
        return {"status": "unsupported", "message": str(reason)}
    except Exception as error:  # The finding stands, with a script that calls `isoloss replay`.
        traceback.print_exc()
        return {"status": "error", "message": repr(error)}


class _Worker:
    def __init__(self) -> None:
        self.runner = socket.socket(fileno=int(os.environ.pop("ISOLOSS_FD")))
        self.runner.set_inheritable(False)
        self.scratch = Path(os.environ.pop("ISOLOSS_SCRATCH"))
        self.cluster = Cluster.from_environment()
        self.groups: Any = None
        self.subject: Subject

    def leave(self) -> None:
        """A runner that is alive ends its workers itself, so this one has been killed and nobody else will tidy up."""
        lifetime.kill_descendants(os.getpid())
        shutil.rmtree(self.scratch, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)

    def load(self, request: Reply) -> Job:
        with lifetime.watching(self.runner, self.leave):
            subject = loading.load(request, is_local=self.cluster is None)
            from isoloss.worker import rank

        self.subject = loading.across_machines(subject, self.cluster.nodes) if self.cluster else subject
        return rank.job_of(self.subject)

    def answer(self, request: Reply) -> Reply:
        if request["protocol"] != PROTOCOL:
            raise LoadError("error", f"the runner speaks protocol {request['protocol']}, not {PROTOCOL}")
        if request["op"] == "list":
            return {"status": "ok", "subjects": loading.catalogue()}
        if request["op"] == "repro":
            return _repro(self.subject, request)
        if request["op"] == "run":
            reply: Reply = self.groups.run(request)
            return reply
        if self.cluster is None:
            self.groups = Groups(self.load(request), self.scratch, self.runner)
        else:
            from isoloss.process import cluster_groups

            if request["op"] == "follow":
                cluster_groups.follow(self.cluster, request["session"], self.scratch, self.runner, self.load)
            self.groups = cluster_groups.ClusterGroups(self.cluster, request, self.scratch, self.runner, self.load)
        return {"status": "ok", **loading.description(self.subject)}

    def answer_all(self) -> None:
        for line in self.runner.makefile("rb"):
            try:
                reply = self.answer(json.loads(line))
            except LoadError as error:
                reply = {"status": error.status, "message": error.message, "details": error.details}
            except NodeLost as error:
                reply = {"status": "lost", "message": str(error)}
            # Lone surrogates, which a subject's messages may hold, are not valid JSON text.
            text = json.dumps({"protocol": PROTOCOL, **reply}, ensure_ascii=False)
            self.runner.sendall(text.encode(errors="replace") + b"\n")


def serve() -> None:
    worker = _Worker()
    _prepare_environment(worker.scratch, is_local=worker.cluster is None)
    lifetime.adopt_orphans()
    try:
        worker.answer_all()
    except (RunnerGone, ConnectionError):
        pass
    except Exception:
        traceback.print_exc()
        lifetime.kill_descendants(os.getpid())
        shutil.rmtree(worker.scratch, ignore_errors=True)
        os._exit(1)
    worker.leave()
