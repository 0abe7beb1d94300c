"""Every workload, by name."""

import functools
import itertools
import json
import subprocess
from collections.abc import Callable

import torch
import torch.compiler.config

from isoloss.bench import cross_entropy, linear_cross_entropy, linear_log_probs, measure, multi_tensor
from isoloss.bench.measure import Row
from isoloss.errors import LoadError
from isoloss.native import native_file


def _raw_kernels(name: str) -> list[Row]:
    """The Google Benchmark program: the kernels without Torch, on one thread. It checks each before it times it."""
    flags = ["--benchmark_format=json", "--benchmark_repetitions=5", "--benchmark_enable_random_interleaving=true"]
    output = subprocess.run([native_file("kernels_bench"), *flags], stdout=subprocess.PIPE, check=False).stdout
    runs = [run for run in json.loads(output)["benchmarks"] if run["run_type"] == "iteration"]
    rows = []
    for _, group in itertools.groupby(sorted(runs, key=lambda run: run["family_index"]), lambda run: run["name"]):
        repeats = list(group)
        first = repeats[0]
        contender = first["name"].split("/")[1]
        row = {"name": name, "contender": contender, "role": "limit" if contender == "copy" else "ours"}
        row |= {"device": "cpu", "threads": 1, "correct": not any(run.get("error_occurred") for run in repeats)}
        if row["correct"]:
            row |= measure.summary([run["real_time"] / 1000 for run in repeats])
            row |= {"bytes_per_second": first["bytes"] / row["seconds"], "error": first.get("error")}
        rows.append(row | {"message": first.get("error_message")})
    return measure.with_ratios(rows)


def workloads(device: str, size: str) -> dict[str, Callable[[], list[Row]]]:
    """`size` is "quick", for a first look, "usual" or "full", which adds a linear head of a real model's size."""
    found: dict[str, Callable[[], list[Row]]] = {}

    def add(kind: str, contenders: Callable[..., list[measure.Contender]], *shape: int) -> None:
        name = f"{kind}/{'x'.join(map(str, shape))}"
        found[name] = lambda: measure.measure(name, contenders(*shape, device), device)

    if device == "cuda" and not torch.cuda.is_available():
        raise LoadError("error", "--device cuda: torch sees no GPU; leave the flag out to measure the CPU")
    if size == "quick":
        shapes, heads, layers = [(128, 32000)], [(256, 64, 8192)], 1
    elif device == "cuda":
        shapes, layers = [(8192, vocab) for vocab in (32000, 50257, 128256, 151936, 262144)], 48
        heads = [(4096, 1024, 128256)]
    else:
        shapes, layers = [(2048, 32000), (1280, 50257), (512, 128256)], 6
        heads = [(1024, 256, 32000), *([(4096, 1024, 128256)] if size == "full" else [])]
    for shape in shapes:
        add("cross-entropy", cross_entropy.contenders, *shape)
    for head in heads:
        add("linear-cross-entropy", linear_cross_entropy.contenders, *head)
    half_ignored = functools.partial(linear_cross_entropy.contenders, is_half_ignored=True)
    add("linear-half-ignored", half_ignored, *heads[0])
    add("linear-log-probs", linear_log_probs.contenders, *heads[0])
    add("unscale-check-norm", multi_tensor.contenders, layers, 768)
    if device == "cpu":
        found["raw-kernels/1024x50257"] = functools.partial(_raw_kernels, "raw-kernels/1024x50257")
    return found


def answer(request: Row) -> Row:
    """The rows of the workload that the request names, or else the names of all."""
    if request["threads"]:
        torch.set_num_threads(request["threads"])
    # Otherwise torch.compile's cache serves code of another instruction set, which crashes.
    torch.compiler.config.cache_key_tag = torch.backends.cpu.get_cpu_capability()
    known = workloads(request["device"], request["size"])
    if "name" in request:
        # JSON has no spelling for the error of a wrong result that is not finite.
        return {"benchmarks": json.loads(json.dumps(known[request["name"]]()), parse_constant=lambda _: "nan")}
    facts = {"torch": torch.__version__, "cpu_capability": torch.backends.cpu.get_cpu_capability()}
    gpu = {"gpu": torch.cuda.get_device_name()} if request["device"] == "cuda" else {}
    return {"names": list(known), "environment": facts | gpu}
