"""The steps of the GitHub Action. Its inputs come as variables, so that no shell ever reads them."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import action_settings

ROOT = Path(__file__).resolve().parents[1]
_SOURCES = ("bench", "cli", "cmake", "conformance", "engine", "kernels", "python", "reference", "reports", "subjects")
# GitHub drops a step's whole summary if it is larger than 1 MiB.
_MOST_SUMMARY_BYTES = 1_000_000


def _append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8") as file:
        file.write(text)


def _wheels() -> Path:
    return Path(os.environ["RUNNER_TEMP"], "isoloss-wheels")


def locate() -> int:
    digest = hashlib.sha256(str(platform.freedesktop_os_release()).encode() + platform.machine().encode())
    sources = (file for name in _SOURCES for file in (ROOT / name).rglob("*"))
    for file in sorted([*ROOT.glob("*.t*"), *ROOT.glob("packaging/*.py"), *sources]):
        if file.is_file() and file.suffix != ".pyc":
            digest.update(file.read_bytes())
    _append("GITHUB_OUTPUT", f"wheels={_wheels()}\nkey=isoloss-{digest.hexdigest()}\n")
    return 0


def _own_programs() -> Path:
    return Path(os.environ["RUNNER_TEMP"], "isoloss", "bin")


def _install_in_own_environment() -> bool:
    """Returns whether the wheel had to be built."""
    subprocess.run([sys.executable, "-m", "venv", _own_programs().parent], check=True)
    pip = _own_programs() / "pip"
    wheel = next(_wheels().glob("isoloss-*.whl"), None)
    # The third part of a wheel's name says which torch it is for.
    release = f"=={'.'.join(wheel.name.split('-')[2].removeprefix('1torch').split('.')[:3])}" if wheel else ""
    subprocess.run([pip, "install", "--quiet", f"torch{release}"], check=True)
    if wheel is None:
        subprocess.run(
            [pip, "wheel", "--no-deps", "-Ccmake.define.ISOLOSS_CUDA=OFF", "-w", _wheels(), ROOT], check=True
        )
    subprocess.run([pip, "install", "--quiet", *_wheels().glob("isoloss-*.whl")], check=True)
    return wheel is None


def install() -> int:
    """Does nothing in a job that has an `isoloss`."""
    built = False
    if not shutil.which("isoloss"):
        # A manylinux wheel brings its libraries.
        if not any(_wheels().glob("isoloss-*manylinux*.whl")):
            setup = 'source "$0"; lock setup; set_up_packages'
            subprocess.run(["bash", "-c", setup, ROOT / "scripts/lib/setup.sh"], check=True)
        built = _install_in_own_environment()
    _append("GITHUB_OUTPUT", f"built={str(built).lower()}\n")
    return 0


def _capped(text: str, most_bytes: int, file: Path) -> str:
    """Whole lines from its start, with no code block left open."""
    if len(text.encode()) <= most_bytes:
        return text
    note = f"\n**Cut short here.** `{file}` has all of it.\n"
    room, kept, fence = most_bytes - len(note.encode()), [], ""
    for line in text.split("\n"):
        ticks = line[: len(line) - len(line.lstrip("`"))]
        then = ("" if line == fence else fence) if fence else ticks if len(ticks) >= 3 else ""
        room -= len(line.encode()) + 1
        if room <= len(then):
            break
        kept.append(line)
        fence = then
    return "\n".join([*kept, fence]) + "\n" + note


def _written_at(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_ino, file.stat().st_mtime_ns) if file.is_file() else None


def check() -> int:
    tool = shutil.which("isoloss") or _own_programs() / "isoloss"
    arguments = shlex.split(os.environ["INPUT_ARGUMENTS"])
    command = shlex.split(os.environ.get("INPUT_COMMAND", ""))
    inputs = ("out",) if command else ("python", "out")  # A watched command names its own Python.
    arguments += [f"--{key}={value}" for key in inputs if (value := os.environ[f"INPUT_{key.upper()}"])]
    chosen = action_settings.chosen(arguments, is_watch=bool(command))
    out = Path(chosen.get("out", "isoloss-out"))
    out.mkdir(parents=True, exist_ok=True)
    defaults: dict[str, object] = {
        "out": out,
        "json": out / "report.json",
        "html": out / "report.html",
        "junit": out / "junit.xml",
    }
    defaults |= {} if command else {"python": "python"}
    arguments += [f"--{key}={value}" for key, value in defaults.items() if key not in chosen]
    report = Path(chosen.get("json", out / "report.json"))

    baseline = os.environ["INPUT_BASELINE"]
    if baseline and report.is_file() and Path(baseline).resolve() == report.resolve():
        baseline = str(shutil.copy(report, out / "baseline.json"))
    summary, changes = out / "summary.md", out / "diff.md"
    for file in (summary, changes):
        file.unlink(missing_ok=True)
    earlier = _written_at(report)
    status = subprocess.run(
        [tool, "watch", *arguments, "--", *command] if command else [tool, "check", *arguments]
    ).returncode
    if _written_at(report) not in (None, earlier):
        subprocess.run([tool, "render", f"--markdown={summary}", "--", report], stdout=subprocess.DEVNULL)
        _append("GITHUB_OUTPUT", f"report={str(report).splitlines()[0]}\n")
        if baseline:
            regressed = subprocess.run([tool, "diff", f"--markdown={changes}", "--", baseline, report]).returncode
            status = status or regressed
    elif status == 0 and baseline:
        print(f"isoloss: there is nothing to compare with the baseline: no report is at {report}", file=sys.stderr)
        status = 3
    # The parts share the room, so that a long list of changes leaves the verdict in sight.
    parts = [file for file in (changes, summary) if file.exists()]
    text = "\n".join(_capped(part.read_text("utf-8"), _MOST_SUMMARY_BYTES // len(parts), part) for part in parts)
    _append("GITHUB_STEP_SUMMARY", text or "## isoloss wrote no report\n\nThe step's log says why.\n")
    return status


if __name__ == "__main__":
    sys.exit({"locate": locate, "install": install, "check": check}[sys.argv[1]]())
