"""run_scripts.py SEED PATTERN[,PATTERN...] [STEPS] trains with each script that matches, as if started alone."""

import fnmatch
import hashlib
import multiprocessing
import os
import sys
import tempfile
import warnings

import torch._dynamo
import torch.distributed as dist
from styles import STYLES
from watched_faults import FAULTS


def train(name, script, rank, seed, folder):
    sys.argv[0] = name
    if script.ranks > 1:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=script.ranks)
    loop = script(rank, seed)
    loop.steps = int(sys.argv[3]) if sys.argv[3:] else loop.steps
    loop.train()
    state = [getattr(each, "_local_tensor", each).float() for each in loop.model.parameters()]
    bits = b"".join(each.detach().numpy().tobytes() for each in [*state, torch.get_rng_state()])
    os.write(1, f"weights of {name} {rank} {hashlib.sha256(bits).hexdigest()}\n".encode())
    if script.ranks > 1:
        dist.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    for name, script in (STYLES | FAULTS).items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in sys.argv[2].split(",")):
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
