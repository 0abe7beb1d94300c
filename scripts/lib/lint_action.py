"""Runs actionlint on action.yml. It reads only workflows, so the action's steps are given to it as one."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "isoloss"
# Debian does not package it.
PACKAGE = "https://conda.anaconda.org/conda-forge/linux-64/actionlint-1.7.12-h8bc977c_0.conda"
SHA256 = "1fff5ee0d83045ef90104ca83f52b4c44feb4ab2036fc7903fe9733f50721209"


def actionlint() -> Path:
    program = Path(shutil.which("actionlint") or CACHE / SHA256 / "bin/actionlint")
    if program.exists():
        return program
    if platform.machine() != "x86_64":
        raise SystemExit("install actionlint, and put it on the PATH")
    with urllib.request.urlopen(PACKAGE, timeout=300) as reply, tempfile.TemporaryFile() as file:
        package = reply.read()
        if hashlib.sha256(package).hexdigest() != SHA256:
            raise SystemExit(f"{PACKAGE} does not have the pinned checksum")
        file.write(package)
        archive = zipfile.ZipFile(file)
        files = archive.read(next(name for name in archive.namelist() if name.startswith("pkg-")))
    program.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "--zstd", "-x", "-C", program.parents[1], "bin/actionlint"], input=files, check=True)
    return program


def main() -> int:
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    inputs = {name: {"type": "string", **details} for name, details in action["inputs"].items()}
    outputs = {name: details["value"] for name, details in action["outputs"].items()}
    # The last step uses the action itself, which makes actionlint check its metadata.
    job = {"runs-on": "ubuntu-latest", "outputs": outputs, "steps": [*action["runs"]["steps"], {"uses": "./"}]}
    workflow = yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"action": job}})
    with tempfile.TemporaryDirectory() as folder:
        for name in (".git", ".github/workflows"):
            Path(folder, name).mkdir(parents=True)
        shutil.copy(ROOT / "action.yml", folder)
        Path(folder, ".github/workflows/action.yml").write_text(workflow)
        return subprocess.run([actionlint()], cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main())
