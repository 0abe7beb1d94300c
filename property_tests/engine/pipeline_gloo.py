"""Runs pipeline_gloo_rank.cpp on four Gloo processes, as 4 stages and as 2 stages of 2 replicas."""

import ctypes
import os
import sys
import tempfile
from datetime import timedelta

import torch.distributed as dist
import torch.multiprocessing as mp

RANKS = 4


def rank_main(rank, module, folder):
    store = dist.FileStore(f"{folder}/store", RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=60))
    for stages in (4, 2):
        row, _ = dist.new_subgroups_by_enumeration([list(range(r, r + stages)) for r in range(0, RANKS, stages)])
        column, _ = dist.new_subgroups_by_enumeration([list(range(s, RANKS, stages)) for s in range(stages)])
        assert ctypes.CDLL(module).run_rank(row.group_name.encode(), column.group_name.encode()) == 0
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(rank_main, (sys.argv[1], folder), RANKS, start_method="fork")
