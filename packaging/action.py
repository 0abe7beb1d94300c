"""The steps of the GitHub Action. Its inputs come as variables, so that no shell ever reads them."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_SOURCES = ("bench", "cli", "cmake", "conformance", "engine", "kernels", "python", "reference", "reports", "subjects")


def _append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8") as file:
        file.write(text)


def _wheels() -> Path:
    return Path(os.environ["RUNNER_TEMP"], "isoloss-wheels")


def locate() -> int:
    digest = hashlib.sha256(str(platform.freedesktop_os_release()).encode() + platform.machine().encode())
    for file in sorted([*ROOT.glob("*.t*"), *(file for name in _SOURCES for file in (ROOT / name).rglob("*"))]):
        digest.update(file.read_bytes() if file.is_file() else b"")
    _append("GITHUB_OUTPUT", f"wheels={_wheels()}\nkey=isoloss-{digest.hexdigest()}\n")
    return 0


def _tool() -> str:
    """An `isoloss` that the job has, or else one in an environment of its own."""
    if found := shutil.which("isoloss"):
        return found
    subprocess.run(
        ["bash", "-c", 'source "$0"; lock setup; set_up_packages', ROOT / "scripts/lib/setup.sh"], check=True
    )
    home = Path(os.environ["RUNNER_TEMP"], "isoloss")
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    pip = str(home / "bin/pip")
    wheel = next(_wheels().glob("isoloss-*.whl"), None)
    # The third part of a wheel's name says which torch it is for.
    release = f"=={'.'.join(wheel.name.split('-')[2].removeprefix('1torch').split('.')[:3])}" if wheel else ""
    subprocess.run([pip, "install", "--quiet", f"torch{release}"], check=True)
    if wheel is None:
        subprocess.run(
            [pip, "wheel", "--no-deps", "-Ccmake.define.ISOLOSS_CUDA=OFF", "-w", _wheels(), ROOT], check=True
        )
    subprocess.run([pip, "install", "--quiet", *_wheels().glob("isoloss-*.whl")], check=True)
    return str(home / "bin/isoloss")


def check() -> int:
    tool, out = _tool(), Path(os.environ["INPUT_OUT"])
    out.mkdir(parents=True, exist_ok=True)
    baseline = os.environ["INPUT_BASELINE"]
    report, summary, changes = out / "report.json", out / "summary.md", out / "diff.md"
    if baseline and Path(baseline).resolve() == report.resolve() and report.exists():
        baseline = str(report.replace(out / "baseline.json"))
    for file in (report, summary, changes):
        file.unlink(missing_ok=True)
    files = {"json": report, "markdown": summary, "html": out / "report.html", "junit": out / "junit.xml", "out": out}
    flags = [f"--python={os.environ['INPUT_PYTHON']}", *(f"--{flag}={file}" for flag, file in files.items())]
    status = subprocess.run([tool, "check", *shlex.split(os.environ["INPUT_ARGUMENTS"]), *flags]).returncode
    if baseline and report.exists():
        regressed = subprocess.run([tool, "diff", f"--markdown={changes}", "--", baseline, report]).returncode
        status = status or regressed
    text = "\n".join(file.read_text() for file in (changes, summary) if file.exists())
    _append("GITHUB_STEP_SUMMARY", text or "## isoloss could not run\n\nThe step's log says why.\n")
    _append("GITHUB_OUTPUT", f"report={str(report).splitlines()[0]}\n")
    return status


if __name__ == "__main__":
    sys.exit({"locate": locate, "check": check}[sys.argv[1]]())
