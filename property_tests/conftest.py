import dataclasses
import json
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run sweeps in full, not a sample of them")


@pytest.fixture(scope="session")
def long(request):
    return request.config.getoption("--long")


@pytest.fixture(scope="session")
def root():
    return ROOT


@dataclasses.dataclass
class Run:
    status: int
    out: str
    err: str
    report: dict | None

    def results(self, verdict=None, variant=None):
        return {
            result["property"]: result
            for result in self.report["results"]
            if verdict in (None, result["verdict"]) and variant in (None, result["variant"])
        }

    def verdicts(self, variant=None):
        return {result["verdict"] for result in self.report["results"] if variant in (None, result["variant"])}


@pytest.fixture
def isoloss(tmp_path):
    """Runs the real command in the test's folder."""

    def run(*arguments):
        report = tmp_path / "report.json"
        report.unlink(missing_ok=True)
        if arguments[:1] == ("check",) and "--json" not in arguments:
            arguments = (*arguments, "--json", report)
        command = [ROOT / ".venv/bin/isoloss", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=3600)
        print(done.stdout, done.stderr)
        return Run(
            done.returncode, done.stdout, done.stderr, json.loads(report.read_text()) if report.exists() else None
        )

    return run


@pytest.fixture(scope="session")
def environment():
    """Makes an environment with other releases of the frameworks, and without isoloss."""

    def make(name, *requirements):
        return Path(subprocess.check_output([ROOT / "scripts/make-env", name, *requirements], text=True).strip())

    return make
