"""An interpreter for workers that has torch imported already, which spares each test the seconds that this takes.

`warm_python.py serve SOCKET` imports torch and waits. `warm_python.py SOCKET ARGUMENTS...` stands in for `python
ARGUMENTS...`. For a worker it hands its descriptors, folder and environment to a fork of the server, and the two end
together. Tests of how processes start and end use a plain interpreter instead.
"""

import json
import os
import socket
import sys

DESCRIPTORS = range(4)  # the standard ones, and the protocol's


def stand_in(address, *arguments):
    if not arguments[0].endswith("worker/start.py"):
        os.execv(sys.executable, [sys.executable, *arguments])
    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    socket.send_fds(server, [b"\n"], DESCRIPTORS)
    server.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
    os._exit(int(server.recv(16) or 1))


def become_worker(descriptors, arguments, folder, environment):
    import runpy

    os.setsid()
    for target, descriptor in zip(DESCRIPTORS, descriptors, strict=True):
        os.dup2(descriptor, target)
        os.close(descriptor)
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", closefd=False) for descriptor in (1, 2))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["tempfile"].tempdir = None
    sys.argv = arguments
    sys.path[0] = os.path.dirname(arguments[0])
    runpy.run_path(arguments[0], run_name="__main__")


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


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1] == "serve" else stand_in(*sys.argv[1:])
