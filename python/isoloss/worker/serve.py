"""The worker's end of the protocol."""

import importlib
import json
import os
import shutil
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

from isoloss.worker import loading
from isoloss.worker.group import Groups, RunnerGone

PROTOCOL = 1


def _prepare_environment(scratch: Path) -> None:
    # A launcher's variables describe some other job.
    for name in list(os.environ):
        if name.startswith(("TORCHELASTIC_", "ACCELERATE_", "SLURM_", "OMPI_", "PMI_")):
            del os.environ[name]
    os.environ.update(
        # One thread a rank: the ranks share the cores, and a thread pool would not survive the fork.
        OMP_NUM_THREADS="1",
        MKL_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
        TOKENIZERS_PARALLELISM="false",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        TMPDIR=str(scratch),
    )
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]


def _repro(subject: loading.Subject, request: dict[str, Any]) -> dict[str, Any]:
    script = importlib.import_module("isoloss.repro.script")
    try:
        return {"status": "ok", "script": script.script_for(subject, request)}
    except script.NoScript as reason:
        return {"status": "unsupported", "message": str(reason)}
    except Exception as error:  # The finding stands, with a script that calls `isoloss replay`.
        traceback.print_exc()
        return {"status": "error", "message": repr(error)}


def _answer_requests(runner: socket.socket, scratch: Path) -> None:
    groups: Groups | None = None
    for line in runner.makefile("rb"):
        request = json.loads(line)
        reply: dict[str, Any]
        try:
            if request["protocol"] != PROTOCOL:
                raise loading.LoadError("error", f"the runner speaks protocol {request['protocol']}, not {PROTOCOL}")
            if request["op"] == "list":
                reply = {"status": "ok", "subjects": loading.catalogue()}
            elif request["op"] == "load":
                subject = loading.load(request)
                groups = Groups(subject, scratch, runner)
                reply = {"status": "ok", **subject.description()}
            elif request["op"] == "repro":
                assert groups is not None
                reply = _repro(groups.subject, request)
            else:
                assert groups is not None
                reply = groups.run(request)
        except loading.LoadError as error:
            reply = {"status": error.status, "message": error.message, "details": error.details}
        # Lone surrogates, which a subject's messages may hold, are not valid JSON text.
        runner.sendall(json.dumps({"protocol": PROTOCOL, **reply}, ensure_ascii=False).encode(errors="replace") + b"\n")


def serve() -> None:
    runner = socket.socket(fileno=int(os.environ.pop("ISOLOSS_FD")))
    runner.set_inheritable(False)
    scratch = Path(os.environ.pop("ISOLOSS_SCRATCH"))
    _prepare_environment(scratch)
    try:
        _answer_requests(runner, scratch)
    except (RunnerGone, ConnectionError):
        pass
    except Exception:
        traceback.print_exc()
        os._exit(1)
    # A runner that is alive ends its workers itself, so this one has been killed and nobody else will tidy up.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)
