"""Turns a subject into one pytest test for each property. docs/ci.md shows both ways to ask for that."""

import functools
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

_KNOWN_FAILURES = "known-failures-are-current"


class _Check:
    """One run of `isoloss check`, made when its first test needs it."""

    def __init__(self, arguments: list[str], folder: Path) -> None:
        self.arguments = arguments
        self.folder = folder

    def _run(self, *more: str) -> "subprocess.CompletedProcess[str]":
        # Under torchrun, pytest's child must not take itself for a rank.
        environment = {name: value for name, value in os.environ.items() if name != "TORCHELASTIC_RUN_ID"}
        command = [sys.executable, "-m", "isoloss", "check", *self.arguments, *more]
        return subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True, errors="replace"
        )

    def names(self) -> list[str]:
        done = self._run("--dry-run")
        if done.returncode != 0:
            raise pytest.UsageError(done.stderr.strip())
        return [*done.stdout.split(), _KNOWN_FAILURES]

    @functools.cached_property
    def _outcome(self) -> tuple[dict[str, Any] | None, str]:
        if any(argument.partition("=")[0] == "--json" for argument in self.arguments):
            return None, "the plugin writes the report itself; leave out --json"
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "report.json")
            done = self._run("--json", str(file))
            return json.loads(file.read_bytes()) if file.exists() else None, done.stderr

    def judge(self, name: str) -> None:
        report, complaint = self._outcome
        if report is None or report["partial"]:
            pytest.fail(report["partial_reason"] if report else complaint, pytrace=False)
        if name == _KNOWN_FAILURES:
            if report["stale_known_failures"]:
                update = shlex.join(["isoloss", "check", *self.arguments, "--update-known-failures"])
                pytest.fail("\n".join([*report["stale_known_failures"], f"To update: {update}"]), pytrace=False)
            return
        if all(each["verdict"] == "unsupported" for each in report["results"]):
            pytest.fail("no property was exercised", pytrace=False)
        results = [each for each in report["results"] if each["property"] == name]
        if wrong := [each for each in results if each["verdict"] in ("fail", "hang", "error") and not each["known"]]:
            pytest.fail("\n\n".join(map(_described, wrong)), pytrace=False)
        if known := [each for each in results if each["known"]]:
            pytest.xfail(f"known failure: {known[0]['message']}")
        if not any(each["verdict"] == "pass" for each in results):
            pytest.skip(results[0]["message"] if results else "it is for another subject")


def _described(result: dict[str, Any]) -> str:
    variant = f" [{result['variant']}]" if result["variant"] else ""
    diagnosis = result["diagnosis"] or {}
    lines = [
        f"{result['verdict']}: {result['subject']}{variant} {result['property']}",
        (result["counterexample"] or {}).get("summary"),
        result["message"],
        result["details"],
        diagnosis.get("measurement"),
        *(f"Cause: {each['id']}. {each['explanation']}\nFix: {each['fix']}" for each in diagnosis.get("causes", [])),
        result["repro"] and f"Repro: python {shlex.quote(result['repro'])}",
    ]
    text = "\n".join(filter(None, lines))
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


_root: list[Path] = []


def conformance_tests(*arguments: str | os.PathLike[str]) -> Callable[[str], None]:
    """A test for each property of `isoloss check ARGUMENTS...`, which runs once, in pytest's root folder.

    Assign it to a name that starts with `test_`.
    """
    check = _Check([os.fspath(each) for each in arguments], _root[-1] if _root else Path.cwd())

    def test(name: str) -> None:
        check.judge(name)

    # With `--dist loadgroup`, pytest-xdist keeps these on one worker, which spares the others a run of their own.
    marked = pytest.mark.parametrize("name", check.names())(test)
    return pytest.mark.xdist_group(" ".join(check.arguments))(marked) if "xdist" in sys.modules else marked


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "test each property of `isoloss check ARGUMENTS`; may be repeated"
    parser.addoption("--isoloss", action="append", default=[], metavar="ARGUMENTS", help=text)


def pytest_configure(config: pytest.Config) -> None:
    _root.append(config.rootpath)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, config: pytest.Config, items: list[pytest.Item]) -> None:
    for text in config.getoption("--isoloss"):
        check = _Check(shlex.split(text), config.invocation_params.dir)
        for name in check.names():
            test = functools.partial(check.judge, name)
            items.append(pytest.Function.from_parent(session, name=f"isoloss[{text}][{name}]", callobj=test))
