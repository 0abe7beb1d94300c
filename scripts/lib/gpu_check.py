"""Builds the CUDA ops, checks them against float64, runs the benchmarks and compute-sanitizer, and writes a report.

A GPU is often lent for minutes, so no step can cost another its result. Each runs in a process of its own, since a
fault ends a process's use of the device, and the report is written after each.
"""

import argparse
import contextlib
import importlib
import importlib.util
import json
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from isoloss import messages
from isoloss.bench import peers

ROOT = Path(__file__).resolve().parents[2]
CHECKS = Path(__file__).with_name("op_checks.py")
STEPS = (
    "float64",
    "graph",
    "sharded",
    "benchmarks",
    "launch-shapes",
    "memcheck",
    "racecheck",
    "engine-step",
    "check-engine",
    "watch",
)


def say(text: str) -> None:
    print(f"gpu-check: {text}", file=sys.stderr, flush=True)


class Report:
    """Its file says that it is partial until `finish`, so that it is true whenever this process is killed."""

    def __init__(self, file: Path, gpus: list[str], notes: list[str]) -> None:
        self.file = file
        self.results: list[dict[str, Any]] = []
        self.benchmarks: list[dict[str, Any]] = []
        self.gaps: list[str] = []
        self.heading = {
            "schema": "isoloss.report/1",
            "seed": 0,
            "command": ["scripts/gpu-check", *sys.argv[1:]],
            "environment": {"system": platform.platform(), "gpu": ", ".join(gpus) or "none"},
            "subjects": [{"name": "isoloss.ops", "versions": {"torch": metadata.version("torch")}, "notes": notes}],
        }

    def add(self, step: str, verdict: str, message: str = "", details: str = "") -> None:
        fields = {"property": f"gpu-check/{step}", "verdict": verdict, "cases": int(verdict in ("pass", "fail"))}
        self.results.append(
            {"subject": "isoloss.ops", **fields, "message": message or None, "details": details or None}
        )
        self._write([*self.gaps, f"the run got no further than {step}"])
        say(f"{verdict:<11} {step} {message}")

    def verdict(self, step: str) -> str | None:
        return next((each["verdict"] for each in self.results if each["property"] == f"gpu-check/{step}"), None)

    def finish(self) -> None:
        # A run that found out nothing must not replace an earlier report.
        if self.results:
            self._write(self.gaps)
            say(f"the report is {self.file}" + (f"; it is partial: {'; '.join(self.gaps)}" if self.gaps else ""))

    def _write(self, gaps: list[str]) -> None:
        report = self.heading | {"results": self.results, "benchmarks": self.benchmarks}
        report |= {"partial": True, "partial_reason": "; ".join(gaps)} if gaps else {}
        temporary = self.file.with_name(f".{self.file.name}.{os.getpid()}")
        temporary.write_text(json.dumps(report, indent=1) + "\n")
        if self.file.exists():
            shutil.copymode(self.file, temporary)
        temporary.replace(self.file)


@contextlib.contextmanager
def started(command: list[Any], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Ends all that the command started: what stayed on the GPU would spoil the next step's times."""
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def outcome(command: list[Any], seconds: float) -> tuple[str, str, str]:
    """A verdict, a message and the end of the output."""
    with tempfile.TemporaryFile() as log:
        try:
            with started(command, stdout=log, stderr=log) as process:
                status: int | None = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        except OSError as error:
            return "error", f"cannot start {command[0]}: {error.strerror}", ""
        log.seek(0)
        output = log.read().decode(errors="replace").strip()[-4000:]
    if status is None:
        return "error", f"no result within {seconds:g} s", output
    if status == 0:
        return "pass", "", output
    return "fail", (output.splitlines() or [f"exit status {status}"])[-1], output


def build(folder: Path, architectures: str, target: str) -> tuple[str, str]:
    defines = {"ISOLOSS_GPU_CHECK": "ON", "ISOLOSS_CUDA": "ON", "Python_EXECUTABLE": sys.executable}
    defines["CMAKE_CUDA_ARCHITECTURES"] = architectures
    generator = []
    # CMake refuses to change a folder's generator.
    if not (folder / "CMakeCache.txt").exists():
        if ninja := shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent):
            generator, defines["CMAKE_MAKE_PROGRAM"] = ["-G", "Ninja"], ninja
        else:
            say("building with make, which takes longer; `pip install ninja` spares that")
    configure = ["cmake", "-S", str(ROOT), "-B", str(folder), *generator]
    configure += [f"-D{name}={each}" for name, each in defines.items()]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    jobs = os.environ.get("ISOLOSS_JOBS") or str(max(1, min(len(os.sched_getaffinity(0)), memory >> 31)))
    commands = (configure, ["cmake", "--build", str(folder), "--target", target, "-j", jobs])
    built = all(subprocess.run(command, stdout=sys.stderr).returncode == 0 for command in commands)
    return ("pass", "") if built else ("error", f"{target} did not build; see the messages above")


def check_with_program(step: str, device: str, seconds: float) -> tuple[str, str, str]:
    """The program needs libraries that this script does not build, so it is one that was built or installed before."""
    if (ROOT / "build/bin/isoloss").exists():
        program = [sys.executable, "-m", "isoloss"]
    elif installed := shutil.which("isoloss"):
        program = ["env", "-u", "PYTHONPATH", installed]
    else:
        return "unsupported", "this needs the isoloss program, in build/bin or on the PATH", ""
    with tempfile.TemporaryDirectory() as folder:
        command = ["env", "-C", folder, "-u", "ISOLOSS_NATIVE_DIR"]
        if step == "watch":
            return outcome([*command, sys.executable, CHECKS.with_name("watch_check.py"), device, *program], seconds)
        flags = ["--device", device, "--python", sys.executable, "--cases", "2"]
        return outcome([*command, *program, "check", "engine", *flags], seconds)


def check(step: str, device: str, programs: Path, seconds: float) -> tuple[str, str, str]:
    if step == "engine-step":
        return outcome([programs / "multi_gpu", device, *(["2"] if device == "cpu" else [])], seconds)
    if step == "launch-shapes":
        result = outcome([sys.executable, CHECKS.with_name("launch_shapes.py"), device], seconds)
        print(result[2], file=sys.stderr)
        return result
    if step in ("check-engine", "watch"):
        return check_with_program(step, device, seconds)
    if device == "cpu" and step in ("graph", "memcheck", "racecheck"):
        return "unsupported", "this needs a GPU", ""
    if step in ("float64", "graph", "sharded"):
        return outcome([sys.executable, CHECKS, device, step], seconds)
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    if sanitizer is None:
        return "unsupported", "compute-sanitizer is not on the PATH", ""
    # Libraries probe the driver with calls that are meant to fail, and the ops raise if one of their own does.
    flags = ["--tool", step, "--error-exitcode", "1", "--kernel-name", "kns=isoloss", "--report-api-errors", "no"]
    # Without Torch's pool, each tensor is an allocation of its own, with ends that memcheck knows.
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, *flags, sys.executable, CHECKS, device, "small"]
    return outcome(command, seconds)


class Bench(contextlib.ExitStack):
    """The process behind `isoloss bench`. One that dies or hangs is replaced for the next workload."""

    def __init__(self, device: str, seconds: float) -> None:
        super().__init__()
        self.request = {"device": device, "size": "usual" if device == "cuda" else "quick", "threads": 0}
        self.seconds = seconds
        self.channel: socket.socket | None = None

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, str(ROOT / "python/isoloss/worker/start.py")]
            environment = os.environ | {"ISOLOSS_FD": str(theirs.fileno()), "ISOLOSS_SCRATCH": tempfile.mkdtemp()}
            self.enter_context(started(command, env=environment, pass_fds=[theirs.fileno()], stdout=sys.stderr))
        ours.settimeout(self.seconds)
        return self.enter_context(ours)

    def ask(self, **request: str) -> dict[str, Any]:
        self.channel = self.channel or self._start()
        problem = "the benchmarks' process died; see the messages above"
        try:
            self.channel.sendall(
                messages.pack({"protocol": messages.PROTOCOL, "op": "bench", **self.request, **request})
            )
            with self.channel.makefile("rb") as replies:
                if line := replies.readline():
                    return dict(json.loads(line))
        except TimeoutError:
            problem = f"no result within {self.seconds:g} s"
        except ConnectionError:
            pass
        self.close()
        self.channel = None
        return {"message": problem}


def measure(report: Report, arguments: argparse.Namespace, deadline: float) -> None:
    if report.verdict("float64") == "fail":
        return report.add("benchmarks", "error", "not run, since the ops differ from float64")
    with Bench(arguments.device, arguments.timeout) as bench:
        known = bench.ask()
        names = [name for name in known.get("names", []) if arguments.only in name]
        if not names:
            unknown = f"--only: '{arguments.only}' is in none of {', '.join(known.get('names', []))}"
            report.add("benchmarks", "error", known.get("message", unknown))
        for name in names:
            if time.monotonic() > deadline:
                report.gaps.append(f"the time ran out before {name}")
                return
            answer = bench.ask(name=name)
            rows = answer.get("benchmarks", [])
            report.benchmarks += rows
            for row in rows:
                ratios = [f"{key} {row[key]:.2f}" for key in ("ratio_to_best_peer", "ratio_to_limit") if key in row]
                figures = [f"{1000 * row['seconds']:.3f} ms", *ratios] if row.get("seconds") else [row["message"]]
                say(f"{name} {row['contender']}: {', '.join(figures)}")
            wrong = "; ".join(
                f"{row['contender']}: {row['message']}" for row in rows if row["role"] == "ours" and not row["correct"]
            )
            verdict = "error" if "message" in answer else "fail" if wrong else "pass"
            report.add(f"benchmarks/{name}", verdict, answer.get("message", wrong))


def run(report: Report, arguments: argparse.Namespace, architectures: str, deadline: float) -> None:
    device, folder = arguments.device, arguments.build_dir.resolve()
    os.environ["ISOLOSS_NATIVE_DIR"] = str(folder / "bin")
    if device == "cuda":
        report.add("build", *build(folder, architectures, "isoloss_ops"))
    if report.verdict("build") == "error":
        return
    for step in dict.fromkeys(arguments.steps or STEPS):
        # The engine takes most of the build's time, and no other step needs it.
        if device == "cuda" and step == "engine-step":
            report.add("build-engine", *build(folder, architectures, "multi_gpu"))
            if report.verdict("build-engine") == "error":
                continue
        if device == "cuda" and not architectures:
            report.add(step, "error", "it is built, but this machine has no GPU to run it on")
        elif step == "benchmarks":
            measure(report, arguments, deadline)
        else:
            report.add(step, *check(step, device, folder / "bin", arguments.timeout))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help=f"run only these, in this order (default: {' '.join(STEPS)})")
    add("--only", default="", metavar="TEXT", help="measure only the workloads whose names hold this")
    add("--json", type=Path, default=Path("gpu-check.json"), metavar="FILE", help="the report (default: %(default)s)")
    add("--build-dir", type=Path, metavar="DIR", help="(default: build-gpu, or build for the CPU)")
    add("--minutes", type=float, default=7, help="start no benchmark after this (default: %(default)s)")
    add("--timeout", type=float, default=240, metavar="SECONDS", help="for a step or workload (default: %(default)s)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries this script on a finished build")
    arguments = parser.parse_intermixed_args()
    if unknown := [step for step in arguments.steps if step not in STEPS]:
        parser.error(f"unknown step '{unknown[0]}'; give some of {', '.join(STEPS)}")
    if not (0 < arguments.timeout <= 1e6 and arguments.minutes > 0):
        parser.error("--minutes must be positive, and --timeout between 0 and 1000000")
    arguments.build_dir = arguments.build_dir or ROOT / ("build-gpu" if arguments.device == "cuda" else "build")
    file = arguments.json = arguments.json.resolve()
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)) or (file.exists() and not file.is_file()):
        parser.error(f"--json: cannot write a file at '{file}'")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    deadline = time.monotonic() + 60 * arguments.minutes
    if importlib.util.find_spec("torch") is None or shutil.which("cmake") is None:
        say(f"this needs cmake, and torch in {sys.executable}; PYTHON names another interpreter")
        return 3
    gpus = []
    if arguments.device == "cuda":
        cuda = importlib.import_module("torch").cuda
        gpus = [cuda.get_device_properties(index) for index in range(cuda.device_count())]
    notes = []
    if "benchmarks" in (arguments.steps or STEPS):
        notes = [f"the peer {peer} is {why}" for peer in peers.GPU_PEERS if (why := peers.why_missing(peer))]
    for note in notes:
        say(note)

    report = Report(arguments.json, [gpu.name for gpu in gpus], notes)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        run(report, arguments, ";".join(sorted({f"{gpu.major}{gpu.minor}-real" for gpu in gpus})), deadline)
    except KeyboardInterrupt:
        report.gaps.append("the run was interrupted")
    report.finish()
    verdicts = {each["verdict"] for each in report.results}
    if "fail" in verdicts:
        return 1
    named_in_vain = any(report.verdict(step) == "unsupported" for step in arguments.steps)
    return 3 if "error" in verdicts or report.gaps or named_in_vain else 0


if __name__ == "__main__":
    sys.exit(main())
