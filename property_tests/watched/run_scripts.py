"""run_scripts.py SEED PATTERN trains with each right and wrong script whose name matches, as if each were started alone."""

import fnmatch
import multiprocessing
import os
import sys
import tempfile
import warnings

import torch._dynamo  # noqa: F401
import torch.distributed as dist
from styles import STYLES
from watched_faults import FAULTS


def train(name, script, rank, seed, folder):
    sys.argv[0] = name
    if script.ranks > 1:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=script.ranks)
    script(rank, seed).train()
    if script.ranks > 1:
        dist.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    for name, script in (STYLES | FAULTS).items():
        if not fnmatch.fnmatch(name, sys.argv[2]):
            continue
        with tempfile.TemporaryDirectory() as folder:
            fork = multiprocessing.get_context("fork").Process
            ranks = [
                fork(target=train, args=(name, script, rank, int(sys.argv[1]), folder)) for rank in range(script.ranks)
            ]
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join()
        if any(rank.exitcode for rank in ranks):
            sys.exit(f"{name} has failed")
