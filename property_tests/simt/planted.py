"""The properties must fail without any one of the CUDA kernels' barriers, and with a row's last element left out."""

import os
import re
import subprocess
import sys
from pathlib import Path


def fails(program, tests, **variables):
    command = [program, "--gtest_fail_fast", f"--gtest_filter={tests}"]
    environment = {**os.environ, "RC_PARAMS": "seed=1 noshrink=1", **variables}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    return done.returncode != 0 and ("[  FAILED  ]" in done.stdout or "AddressSanitizer" in done.stderr)


def main(sources, intact, short_tail):
    barriers = [
        f"{file.name}:{number}"
        for file in sorted(Path(sources).iterdir())
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if re.search(r"__syncthreads\(|cluster\.(barrier_wait|sync)\(|__pipeline_wait_prior\(", line)
    ]
    assert barriers
    quick = "*Rlhf*:*MultiTensor*"
    assert not fails(intact, quick, SIMT_SKIP_BARRIER="nowhere:1")
    for barrier in barriers:
        likeliest = "*RowShapes*" if barrier.startswith(("cluster", "row_slice")) else quick
        caught = fails(intact, likeliest, SIMT_SKIP_BARRIER=barrier) or fails(intact, "*", SIMT_SKIP_BARRIER=barrier)
        assert caught, f"no test needs the barrier at {barrier}"
    assert fails(short_tail, "*CrossEntropy.OnePass*"), "no test sees a row's last element"


if __name__ == "__main__":
    main(*sys.argv[1:])
