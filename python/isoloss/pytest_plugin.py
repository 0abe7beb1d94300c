"""Turns a subject into one pytest test for each property. docs/ci.md shows both ways to ask for that."""

import fcntl
import functools
import hashlib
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

# The report, the standard error and the exit status.
_Outcome = tuple[dict[str, Any] | None, str, int]


class _Check:
    """One run of `isoloss check`, made when its first test needs it."""

    def __init__(self, arguments: list[str], folder: Path, config: pytest.Config | None) -> None:
        self.arguments = arguments
        self.folder = folder
        # A digest, since pytest-xdist ignores a group whose name holds a bracket.
        self.key = "isoloss-" + hashlib.sha256(json.dumps([str(folder), *arguments]).encode()).hexdigest()[:12]
        # With `--dist loadgroup`, this keeps the tests on one worker, so that no other waits for their run.
        self.marks = [pytest.mark.xdist_group(self.key)] if config and config.pluginmanager.hasplugin("xdist") else []
        # Each of its workers has a temporary folder inside the session's.
        own = config.getoption("basetemp", None) if config and hasattr(config, "workerinput") else None
        self._shared = Path(own).parent / self.key if own else None

    def _run(self, *more: str) -> "subprocess.CompletedProcess[str]":
        # Under torchrun, pytest's child must not take itself for a rank.
        environment = {name: value for name, value in os.environ.items() if name != "TORCHELASTIC_RUN_ID"}
        command = [sys.executable, "-m", "isoloss", "check", *self.arguments, *more]
        return subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True, errors="replace"
        )

    @functools.cached_property
    def names(self) -> list[str]:
        done = self._run("--dry-run")
        if done.returncode != 0:
            raise pytest.UsageError(done.stderr.strip())
        return [*done.stdout.split(), _KNOWN_FAILURES]

    def _perform(self) -> _Outcome:
        if any(argument.partition("=")[0] == "--json" for argument in self.arguments):
            return None, "the plugin writes the report itself; leave out --json", 2
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "report.json")
            done = self._run("--json", str(file))
            return json.loads(file.read_bytes()) if file.exists() else None, done.stderr, done.returncode

    @functools.cached_property
    def _outcome(self) -> _Outcome:
        if self._shared is None:
            return self._perform()
        # However pytest-xdist deals out the tests, the first worker runs the check and the others read its outcome.
        with self._shared.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_size == 0:
                file.write(json.dumps(self._perform()))
            file.seek(0)
            report, complaint, status = json.load(file)
        return report, complaint, status

    def judge(self, name: str) -> None:
        report, complaint, status = self._outcome
        if report is None or report["partial"]:
            pytest.fail(report["partial_reason"] if report else complaint, pytrace=False)
        # The last test also answers for any result that the dry run did not foresee.
        results = [
            each
            for each in report["results"]
            if name == (each["property"] if each["property"] in self.names else _KNOWN_FAILURES)
        ]
        if wrong := [each for each in results if each["verdict"] in ("fail", "hang", "error") and not each["known"]]:
            pytest.fail("\n\n".join(map(_described, wrong)), pytrace=False)
        if name == _KNOWN_FAILURES:
            if report["stale_known_failures"]:
                update = shlex.join(["isoloss", "check", *self.arguments, "--update-known-failures"])
                pytest.fail("\n".join([*report["stale_known_failures"], f"To update: {update}"]), pytrace=False)
            return
        if all(each["verdict"] == "unsupported" for each in report["results"]):
            pytest.fail("no property was exercised", pytrace=False)
        if status not in (0, 1) and all(each["verdict"] != "error" for each in report["results"]):
            pytest.fail(complaint or f"isoloss check ended with the status {status}", pytrace=False)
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


_configs: list[pytest.Config] = []


def conformance_tests(*arguments: str | os.PathLike[str]) -> Callable[[str], None]:
    """A test for each property of `isoloss check ARGUMENTS...`, which runs once, in pytest's root folder.

    Assign it to a name that starts with `test_`.
    """
    config = _configs[-1] if _configs else None
    check = _Check([os.fspath(each) for each in arguments], config.rootpath if config else Path.cwd(), config)

    def test(name: str) -> None:
        check.judge(name)

    names = [pytest.param(name, marks=check.marks) for name in check.names]
    return pytest.mark.parametrize("name", names)(test)


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "test each property of `isoloss check ARGUMENTS`; may be repeated"
    parser.addoption("--isoloss", action="append", default=[], metavar="ARGUMENTS", help=text)


def pytest_configure(config: pytest.Config) -> None:
    _configs.append(config)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, config: pytest.Config, items: list[pytest.Item]) -> None:
    for text in config.getoption("--isoloss"):
        check = _Check(shlex.split(text), config.invocation_params.dir, config)
        for name in check.names:
            test = functools.partial(check.judge, name)
            items.append(pytest.Function.from_parent(session, name=f"isoloss[{text}][{name}]", callobj=test))
            for mark in check.marks:
                items[-1].add_marker(mark)
