"""Subjects that do not get as far as a result, or that get there badly."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import isoloss

right_loop = isoloss.load(f"{Path(__file__).parents[2]}/examples/right_loop.py:train")


def raises(case):
    if case.rank == case.world_size - 1:
        raise ValueError("no \x1b[2J luck")
    dist.barrier()


def exits(case):
    os._exit(0)


def segfaults(case):
    os.kill(os.getpid(), signal.SIGSEGV)


def dies_on_one_rank(case):
    if case.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    right_loop(case)


def sleeps(case):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sh", "-c", "sleep 1000 &"], start_new_session=True)
    with open("asleep", "a") as file:
        print("once more", file=file)
    time.sleep(1000)


def deadlocks(case):
    dist.recv(torch.zeros(1), (case.rank + 1) % case.world_size)


@contextlib.contextmanager
def _crowded_groups(count, policy, seconds):
    """New groups whose threads share one core with processes that spin for so long."""
    earlier = set(os.listdir("/proc/self/task"))
    groups = [dist.new_group() for _ in range(count)]
    threads = [int(thread) for thread in set(os.listdir("/proc/self/task")) - earlier]
    core = min(os.sched_getaffinity(0))
    spin = ["timeout", str(seconds), "taskset", "-c", str(core), "sh", "-c", "while :; do :; done"]
    spinners = [subprocess.Popen(spin) for _ in range(2)]
    for thread in threads:
        os.sched_setaffinity(thread, {core})
        os.sched_setscheduler(thread, policy, os.sched_param(0))
    yield groups
    for spinner in spinners:
        spinner.terminate()
        spinner.wait()


def deadlocks_on_a_busy_machine(case):
    with _crowded_groups(6, os.SCHED_BATCH, seconds=100):
        deadlocks(case)


def waits_for_a_core(case):
    with _crowded_groups(1, os.SCHED_IDLE, seconds=3) as (group,):
        (dist.recv if case.rank else dist.send)(torch.zeros(2**20), 1 - case.rank, group)
    right_loop(case)


def waits_for_a_slow_rank(case):
    time.sleep(1.5 * case.rank)
    right_loop(case)


def reports_nothing(case):
    print("so much to say")


def reports_too_much(case):
    right_loop(case)
    case.report(1.0, case.model())


def reports_nonsense(case):
    case.report("high", case.model())


def reports_another_model(case):
    case.report(1.0, torch.nn.Linear(1, 1))


def reads_input(case):
    input()


def floods(case):
    sys.stdout.write("chatter\n" * 1_000_000)
    right_loop(case)


def is_erratic(case):
    report = case.report
    case.report = lambda loss, model: report(loss + 1 + os.urandom(2)[0] + time.time() % 1, model)
    right_loop(case)


def looks_at_its_sockets(case):
    right_loop(case)
    links = {os.readlink(file) for file in Path("/proc/self/fd").iterdir() if file.exists()}
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()]
    listening = {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links}
    assert listening == {"0100007F"}, listening


WAYS = {
    name: way
    for name, way in list(globals().items())
    if getattr(way, "__module__", None) == __name__ and not name.startswith("_")
}


def train(case):
    WAYS[case.variant](case)


for name in WAYS:
    isoloss.subject(variant=name)(train)
