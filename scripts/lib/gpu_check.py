"""Builds the CUDA ops, checks them against float64, runs compute-sanitizer and the benchmarks, and writes a report."""

import argparse
import importlib
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CHECKS = Path(__file__).with_name("op_checks.py")


def say(text: str) -> None:
    print(f"gpu-check: {text}", file=sys.stderr, flush=True)


def build(folder: Path, architectures: str) -> bool:
    defines = {"ISOLOSS_GPU_CHECK": "ON", "ISOLOSS_CUDA": "ON", "Python_EXECUTABLE": sys.executable}
    defines["CMAKE_CUDA_ARCHITECTURES"] = architectures
    configure = ["cmake", "-S", str(ROOT), "-B", str(folder), *(f"-D{name}={each}" for name, each in defines.items())]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    jobs = max(1, min(len(os.sched_getaffinity(0)), memory >> 31))
    commands = (configure, ["cmake", "--build", str(folder), "-j", str(jobs)])
    return all(subprocess.run(command, stdout=sys.stderr).returncode == 0 for command in commands)


def result(name: str, verdict: str, message: str = "", details: str = "") -> dict[str, Any]:
    say(f"{verdict:<11} {name} {message}")
    fields = {"property": f"gpu-check/{name}", "verdict": verdict, "cases": int(verdict in ("pass", "fail"))}
    return {"subject": "isoloss.ops", **fields, "message": message or None, "details": details or None}


def run_step(name: str, command: list[Any], seconds: float) -> dict[str, Any]:
    """In a process of its own, since a fault on a GPU ends a process's use of it."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=seconds)
    except subprocess.TimeoutExpired:
        return result(name, "error", f"no result within {seconds:g} s")
    output = (done.stdout + done.stderr).strip()[-4000:]
    if done.returncode == 0:
        return result(name, "pass")
    return result(name, "fail", (output.splitlines() or [f"exit status {done.returncode}"])[-1], output)


def check(device: str, programs: Path) -> list[dict[str, Any]]:
    results = [run_step("float64", [sys.executable, CHECKS, device], 100)]
    engine = [programs / "multi_gpu", device, *(["2"] if device == "cpu" else [])]
    results.append(run_step("engine-step", engine, 40))
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    for tool in ("memcheck", "racecheck"):
        if device == "cuda" and sanitizer:
            flags = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=isoloss"]
            # Without Torch's pool, each tensor is an allocation of its own, with ends that memcheck knows.
            command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, *flags, sys.executable, CHECKS, device]
            results.append(run_step(tool, [*command, "--small"], 60))
        else:
            results.append(result(tool, "unsupported", "this needs a GPU and compute-sanitizer"))
    return results


def measure(device: str, size: str, deadline: float, report: dict[str, Any]) -> None:
    for name, workload in importlib.import_module("isoloss.bench.workloads").workloads(device, size).items():
        if time.monotonic() > deadline:
            report |= {"partial": True, "partial_reason": f"the time ran out before {name}"}
            return
        for row in workload():
            report["benchmarks"].append(row)
            ratios = ", ".join(
                f"{key} {row[key]:.2f}" for key in ("ratio_to_best_peer", "ratio_to_limit") if key in row
            )
            figures = f"{1000 * row['seconds']:.3f} ms, {ratios}" if row.get("seconds") else row["message"]
            say(f"{name} {row['contender']}: {figures}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"), help="the report (default: %(default)s)")
    parser.add_argument("--build-dir", type=Path, default=ROOT / "build-gpu", help="(default: %(default)s)")
    parser.add_argument("--minutes", type=float, default=7, help="start no benchmark after this (default: %(default)s)")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries this script on build/")
    arguments = parser.parse_args()
    if not os.access(arguments.json.parent, os.W_OK):
        parser.error(f"--json: cannot write into '{arguments.json.parent}'")
    deadline = time.monotonic() + 60 * arguments.minutes
    if importlib.util.find_spec("torch") is None or shutil.which("cmake") is None:
        say(f"this needs cmake, and torch in {sys.executable}; PYTHON names another interpreter")
        return 3
    torch = importlib.import_module("torch")
    gpus = range(torch.cuda.device_count())
    environment = {"system": platform.platform(), "gpu": ", ".join(map(torch.cuda.get_device_name, gpus)) or "none"}
    report: dict[str, Any] = {"schema": "isoloss.report/1", "seed": 0, "command": ["scripts/gpu-check", *sys.argv[1:]]}
    report |= {
        "environment": environment,
        "subjects": [{"name": "isoloss.ops", "versions": {"torch": torch.__version__}}],
    }
    report |= {"results": [], "benchmarks": []}
    results = report["results"]

    programs = ROOT / "build/bin"
    if arguments.device == "cuda":
        programs = arguments.build_dir.resolve() / "bin"
        present = {"{}{}-real".format(*torch.cuda.get_device_capability(gpu)) for gpu in gpus}
        built = build(arguments.build_dir, ";".join(sorted(present)))
        results.append(result("build", "pass") if built else result("build", "error", "see the messages above"))
        if built and not gpus:
            results.append(result("float64", "error", "everything is built, but this machine has no GPU to run it on"))
    os.environ["ISOLOSS_NATIVE_DIR"] = str(programs)
    try:
        if all(each["verdict"] == "pass" for each in results):
            results += check(arguments.device, programs)
            if all(each["verdict"] != "fail" for each in results):
                measure(arguments.device, "usual" if arguments.device == "cuda" else "quick", deadline, report)
    except (Exception, KeyboardInterrupt) as error:
        report |= {"partial": True, "partial_reason": repr(error)}

    temporary = arguments.json.with_name(f".{arguments.json.name}.{os.getpid()}")
    temporary.write_text(json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: "nan"), indent=1) + "\n")
    temporary.replace(arguments.json)
    say(
        f"the report is {arguments.json}"
        + (f"; it is partial: {report['partial_reason']}" if "partial" in report else "")
    )
    verdicts = {each["verdict"] for each in results}
    if "fail" in verdicts or any(row["role"] == "ours" and not row["correct"] for row in report["benchmarks"]):
        return 1
    return 3 if "error" in verdicts or "partial" in report else 0


if __name__ == "__main__":
    sys.exit(main())
