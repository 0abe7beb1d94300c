"""The worker's end of the protocol."""

import os
import shutil
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

from isoloss import messages
from isoloss.errors import LoadError
from isoloss.loaded import Subject
from isoloss.messages import PROTOCOL
from isoloss.process import lifetime
from isoloss.process.cluster import Cluster, NodeLost
from isoloss.process.group import Groups, Job, RunnerGone
from isoloss.process.outcome import Reply
from isoloss.worker import loading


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
        # TRL would report each case's trainer, with the model's architecture and the hardware, to Hugging Face.
        HF_HUB_DISABLE_TELEMETRY="1",
    )
    if is_local:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]


class _Worker:
    def __init__(self) -> None:
        self.runner = socket.socket(fileno=int(os.environ.pop("ISOLOSS_FD")))
        self.runner.set_inheritable(False)
        self.scratch = Path(os.environ.pop("ISOLOSS_SCRATCH"))
        self.cluster = Cluster.from_environment()
        self.groups: Any = None
        self.subject: Subject
        self.shown: dict[str, bool] = {}  # whether each repro script has shown its failure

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

    def script(self, request: Reply) -> Reply:
        from isoloss import repro
        from isoloss.losses import subject as losses

        if self.subject.is_loss:
            return {"status": "ok", "script": losses.script(self.subject.name, self.subject.device, request)}
        try:
            script = repro.script_for(self.subject, request)
        except Exception:  # The finding stands, with a script that calls `isoloss replay`.
            traceback.print_exc()
            return {"status": "error"}
        if script and script not in self.shown:
            trial = {"script": script, "timeout": request["failure"]["seconds"], "fresh": True}
            self.shown[script] = repro.shows_failure(request["failure"], self.groups.run(request | trial))
        return {"status": "ok", "script": script} if self.shown.get(script) else {"status": "unsupported"}

    def answer(self, request: Reply) -> Reply:
        if request["protocol"] != PROTOCOL:
            raise LoadError("error", f"the runner speaks protocol {request['protocol']}, and this worker {PROTOCOL}")
        if request["op"] == "list":
            return {"status": "ok", "subjects": loading.catalogue()}
        if request["op"] == "bench":
            from isoloss.bench import workloads

            with lifetime.watching(self.runner, self.leave):
                return {"status": "ok", **workloads.answer(request)}
        if request["op"] == "repro":
            return self.script(request)
        if request["op"] == "run":
            reply: Reply = self.groups.run(request)
            return reply
        _prepare_environment(self.scratch, is_local=self.cluster is None)
        if self.cluster is None:
            self.groups = Groups(self.load(request), self.scratch, self.runner)
        else:
            from isoloss.process import cluster_groups

            if request["op"] == "follow":
                cluster_groups.follow(self.cluster, request["session"], self.scratch, self.runner, self.load)
            self.groups = cluster_groups.ClusterGroups(self.cluster, request, self.scratch, self.runner, self.load)
        return {"status": "ok", **loading.description(self.subject)}

    def answer_all(self) -> None:
        stream = self.runner.makefile("rb")
        while request := messages.read(stream):
            try:
                reply = self.answer(request)
            except LoadError as error:
                reply = {"status": error.status, "message": error.message, "details": error.details}
            except NodeLost as error:
                reply = {"status": "lost", "message": str(error)}
            self.runner.sendall(messages.pack({"protocol": PROTOCOL, **reply}))


def serve() -> None:
    worker = _Worker()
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
