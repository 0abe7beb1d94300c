"""An interpreter for workers that has torch imported already, which spares each test the seconds that this takes.

`warm_python.py serve SOCKET` imports torch and waits. `warm_python.py SOCKET ARGUMENTS...` stands in for `python
ARGUMENTS...`. For a worker, or a script under the probe, it hands its descriptors, folder and environment to a fork of
the server, and the two end together.
Tests of how processes start and end use a plain interpreter instead.
"""

import contextlib
import json
import os
import socket
import sys

DESCRIPTORS = range(4)  # the standard ones, and the protocol's


def stand_in(address, *arguments):
    is_worker = arguments[0].endswith("worker/start.py")
    if not is_worker and "ISOLOSS_WATCH" not in os.environ:
        os.execv(sys.executable, [sys.executable, *arguments])
    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    socket.send_fds(server, [b"\n"], DESCRIPTORS if is_worker else DESCRIPTORS[:3])
    server.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
    os._exit(int(server.recv(16) or 1))


def become_worker(descriptors, arguments, folder, environment):
    import runpy

    os.setsid()
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", closefd=False) for descriptor in (1, 2))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["tempfile"].tempdir = None
    sys.argv = arguments
    sys.path[0] = os.path.dirname(arguments[0])
    if "ISOLOSS_WATCH" not in os.environ:
        return runpy.run_path(arguments[0], run_name="__main__")
    os.environ.pop("ISOLOSS_SHIELD_LIBRARY", None)  # Only a new process could load it.
    runpy.run_path(os.environ["PYTHONPATH"].partition(":")[0] + "/sitecustomize.py", run_name="sitecustomize")
    os._exit(run_script(arguments[0]))


def run_script(path):
    import atexit
    import runpy

    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as ending:
        return int(ending.code or 0)
    except Exception:
        sys.excepthook(*sys.exc_info())
        return 1
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def keep_worker(connection):
    import select
    import signal

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    descriptors = socket.recv_fds(connection, 1, len(DESCRIPTORS))[1]
    request = json.loads(connection.makefile().readline())
    alive, held_by_worker = os.pipe()
    if (worker := os.fork()) == 0:
        connection.close()
        become_worker(descriptors, *request)
    for descriptor in (*descriptors, held_by_worker):
        os.close(descriptor)
    from isoloss.process.lifetime import kill_descendants

    select.select([connection, alive], [], [])
    kill_descendants(os.getpid())
    connection.send(str(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])).encode())


def serve(address):
    import gc
    import select
    import signal

    listener = socket.create_server(address, family=socket.AF_UNIX)  # It is descriptor 3, which a worker replaces.
    print("listening", flush=True)
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    import torch._dynamo  # noqa: F401

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    keep_worker(connection)
                except BrokenPipeError:
                    pass  # The stand-in was killed, as a worker usually is.
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                finally:
                    os._exit(0)
    os._exit(0)


@contextlib.contextmanager
def serving():
    """Gives the path of the interpreter."""
    import shlex
    import subprocess
    import tempfile
    from pathlib import Path

    with tempfile.TemporaryDirectory() as folder:
        address, python = os.path.join(folder, "socket"), Path(folder, "python")
        python.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, __file__, address])} "$@"\n')
        python.chmod(0o700)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, __file__, "serve", address], **pipes) as server:
            server.stdout.readline()
            yield python


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1] == "serve" else stand_in(*sys.argv[1:])
