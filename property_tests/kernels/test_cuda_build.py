"""What can be shown of the CUDA build without a GPU."""

import functools
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

# Triton, which a CUDA build of torch brings, has the tools that a small toolkit lacks.
TOOLS = Path(sysconfig.get_path("purelib"), "triton/backends/nvidia/bin")
HOT = r"cross_entropy_kernel|unscale_kernel|scale_kernel|copy_kernelI5uint4"
HAS_CUDA = (Path(__file__).parents[2] / "build/kernels/libisoloss_cuda_kernels.a").exists()
with_cuda = pytest.mark.skipif(not HAS_CUDA, reason="this build found no CUDA toolkit, which is optional")


@functools.cache
def dump(root, *flags):
    command = [TOOLS / "cuobjdump", *flags, root / "build/bin/libisoloss_ops.so"]
    done = subprocess.run(command, env={"PATH": str(TOOLS)}, capture_output=True, text=True)
    return done.stdout


@with_cuda
def test_the_hot_kernels_use_no_local_memory_and_16_byte_accesses(root):
    architectures = set(re.findall(r"\.(sm_\d+)\.cubin", dump(root, "-lelf")))
    assert {"sm_80", "sm_90"} < architectures
    assert "sm_90.ptx" in dump(root, "-lptx")
    usage = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", dump(root, "-res-usage"))
    hot = [(name, stack, local) for name, stack, local in usage if re.search(HOT, name)]
    assert len(hot) == 39 * len(architectures)
    assert [each for each in hot if each[1:] != ("0", "0")] == []

    kernels = [
        each for each in dump(root, "-sass", "-arch", "sm_90").split("Function : ") if re.search(HOT, each[:400])
    ]
    assert len(kernels) == 39
    for code in kernels:
        name = code.split()[0]
        assert re.search(r"LDG\.E[.\w]*\.128", code), name
        assert re.search(r"STG\.E[.\w]*\.128", code), name
        assert not re.search(r"\b(ATOM|ATOMG|RED)\.", code), name


def loops_of(code):
    """The instructions from the target of each backward branch to the branch."""
    lines = [(int(place, 16), text) for place, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", code)]
    branches = ((re.search(r"BRA .*0x([0-9a-f]+)", text), place) for place, text in lines)
    spans = [(int(found[1], 16), end) for found, end in branches if found and int(found[1], 16) < end]
    return [[text for place, text in lines if start <= place <= end] for start, end in spans]


@with_cuda
@pytest.mark.parametrize("dtype", ["8Bfloat16", "7Float16"])
def test_the_plain_one_pass_kernel_takes_at_most_18_instructions_for_a_logit(root, dtype):
    functions = dump(root, "-sass", "-arch", "sm_90").split("Function : ")
    (code,) = [each for each in functions if re.match(rf"\S*cross_entropy_kernel\S*{dtype}ELb0ELb0E\S*PassE2E", each)]
    assert "UCGABAR_WAIT" in code  # the cluster's barrier
    accesses = {
        tuple(re.findall(r"\b(LDGSTS|LDS|LDG|STG)\.(?:[.\w]*(128))?", " ".join(loop))): len(loop)
        for loop in loops_of(code)
    }
    # A turn of each loop takes one vector of 8 logits: to fetch it, to add it up, and to write its gradient.
    fetch, add, write = [("LDGSTS", "128")], [("LDS", "128")], [("LDS", "128"), ("STG", "128")]
    assert sum(accesses[tuple(loop)] for loop in (fetch, add, write)) / 8 <= 18


@with_cuda
def test_registers_leave_room_for_four_blocks_of_256_threads(root):
    registers = re.findall(r"Function \S*cross_entropy_kernel\S*:\s+REG:(\d+)", dump(root, "-res-usage"))
    assert 4 * 256 * max(map(int, registers)) <= 65536


@pytest.mark.cold
def test_asking_for_a_gpu_that_is_not_there_is_a_clear_error(isoloss, root):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    for command in (("check", "ddp"), ("check-loss",), ("bench",)):
        run = isoloss(*command, "--device", "cuda", **hidden)
        assert run.status == 3
        assert "torch sees no GPU" in run.err
    step = subprocess.run([root / "build/bin/multi_gpu", "cuda"], env=hidden, capture_output=True, text=True)
    assert step.returncode == 1
    assert ("this machine has no GPU" if HAS_CUDA else "this build has no NCCL") in step.stderr


def test_bench_writes_its_rows_into_the_report(isoloss):
    run = isoloss("bench", "--size", "quick", "--only", "unscale", "--threads", 1)
    ours, peer, copy = run.report["benchmarks"]
    assert run.status == 0
    assert (ours["role"], peer["role"], copy["role"], ours["threads"]) == ("ours", "peer", "limit", 1)
    assert (ours["ratio_to_best_peer"] > 1) == (ours["seconds"] < peer["seconds"])
    assert (ours["ratio_to_limit"] > 1) == (ours["seconds"] > copy["seconds"])
    assert ours["error"] < 1e-12
