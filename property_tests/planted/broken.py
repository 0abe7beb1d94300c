"""Subjects that do not get as far as a result."""

import os
import signal
import time

import torch
import torch.distributed as dist

import isoloss


def raises(case):
    if case.rank == case.world_size - 1:
        raise ValueError("no \x1b[2J luck")
    dist.barrier()


def exits(case):
    os._exit(0)


def segfaults(case):
    os.kill(os.getpid(), signal.SIGSEGV)


def sleeps(case):
    time.sleep(1000)


def deadlocks(case):
    dist.recv(torch.zeros(1), (case.rank + 1) % case.world_size)


def reports_nothing(case):
    print("so much to say")


def reports_another_model(case):
    case.report(1.0, torch.nn.Linear(1, 1))


WAYS = {
    way.__name__: way for way in (raises, exits, segfaults, sleeps, deadlocks, reports_nothing, reports_another_model)
}


def train(case):
    WAYS[case.variant](case)


for name in WAYS:
    isoloss.subject(variant=name)(train)
