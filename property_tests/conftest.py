import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from warm_python import serving

ROOT = Path(__file__).resolve().parents[1]

# Tests run side by side, and OpenMP's threads spin while they wait for a core.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run sweeps in full, not a sample of them")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.fixture(scope="session")
def validate():
    """Against the published schema. Here a field that it does not describe is a mistake."""

    def closed(node):
        return node | {"additionalProperties": False} if "properties" in node else node

    schema = json.loads((ROOT / "python/isoloss/report.schema.json").read_text(), object_hook=closed)
    return jsonschema.Draft202012Validator(schema).validate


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
            if verdict in (None, result["verdict"]) and variant in (None, result["variant"] or "")
        }

    def causes(self, variant=None):
        """The failed properties by the first fault that each is put down to."""
        causes = {}
        for name, result in self.results("fail", variant).items():
            causes.setdefault(result["diagnosis"]["fault"], set()).add(name)
        return causes

    def faults(self):
        return {cause["id"] for each in self.report["results"] for cause in (each["diagnosis"] or {}).get("causes", [])}

    def verdicts(self, variant=None):
        return {result["verdict"] for result in self.report["results"] if variant in (None, result["variant"] or "")}


@pytest.fixture(scope="session")
def warm_python():
    with serving() as python:
        yield python


@pytest.fixture(scope="session")
def warm_isoloss(warm_python):
    """The command, with workers that are forked from a process which has imported torch."""
    launch = "import sys, isoloss.__main__ as it; sys.executable = sys.argv.pop(1); sys.exit(it.main())"
    return [sys.executable, "-I", "-c", launch, warm_python]


@pytest.fixture
def isoloss(tmp_path, validate, request):
    """Runs the real command in the test's folder, with these further variables."""
    is_cold = request.node.get_closest_marker("cold") or request.config.getoption("--long")
    program = [ROOT / ".venv/bin/isoloss"] if is_cold else request.getfixturevalue("warm_isoloss")

    def run(*arguments, **variables):
        file = tmp_path / "report.json"
        file.unlink(missing_ok=True)
        if arguments[:1] in (("check",), ("check-loss",), ("bench",)) and "--json" not in arguments:
            arguments = (*arguments, "--json", file)
        if arguments[:1] in (("watch",), ("vary",)) and "--json" not in arguments:
            arguments = (arguments[0], "--json", file, *arguments[1:])
        command = [*program, *map(str, arguments)]
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=3600)
        print(done.stdout, done.stderr)
        report = json.loads(file.read_text()) if file.exists() else None
        if report:
            validate(report)
        return Run(done.returncode, done.stdout, done.stderr, report)

    return run


@pytest.fixture
def watch(isoloss):
    """Watches a command, with .venv first on the PATH."""

    def run(*command, flags=(), **variables):
        path = f"{ROOT}/.venv/bin:{os.environ['PATH']}"
        return isoloss("watch", *flags, "--", *command, PATH=path, GLOO_SOCKET_IFNAME="lo", **variables)

    return run


@pytest.fixture(scope="session")
def environment():
    """Makes an environment with other releases of the frameworks, and without isoloss."""

    def make(name, *requirements):
        return Path(subprocess.check_output([ROOT / "scripts/make-env", name, *requirements], text=True).strip())

    return make
