"""Writes a short script that shows a failure without isoloss, from the subject's template in templates/.

A script has the counterexample's data and split, but a smaller model. So the worker tries it, and keeps it only if it
shows the failure too. Otherwise the runner writes one that calls `isoloss replay`.
"""

import contextlib
import inspect
import io
import os
import re
from pathlib import Path
from typing import Any
from unittest import mock

import jinja2
import torch.distributed as dist

from isoloss import objectives
from isoloss.case import Case
from isoloss.loaded import Subject
from isoloss.objectives import means
from isoloss.repro.users_code import model_facts, users_source

_QUANTITIES = ("loss", "update", "replicas", "finite", "steps", "scale")


class _NoScript(Exception):
    pass


def _require(holds: object) -> str:
    """For a template to say which cases it can show."""
    if not holds:
        raise _NoScript
    return ""


def _functions(*roots: Any) -> str:
    """The source of these functions, after that of the others of isoloss that they call."""
    found: dict[Any, str] = {}

    def add(function: Any) -> None:
        source = inspect.getsource(function)
        for name in re.findall(r"(?<![.\w])\w+(?=\()", source):
            called = function.__globals__.get(name)
            if inspect.isfunction(called) and called is not function:
                add(called)
        found.setdefault(function, source)

    for root in roots:
        add(root)
    return "\n\n".join(found.values())


def _template(name: str) -> str | None:
    file = Path(__file__).with_name("templates") / name
    # Jinja would drop the empty lines that follow a statement.
    return re.sub(r"(?m)^\n", '{{ "" }}\n', file.read_text()) if file.exists() else None


_templates = jinja2.Environment(
    loader=jinja2.FunctionLoader(_template),
    line_statement_prefix="%",
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_templates.filters["py"] = ascii
_templates.globals |= {"require": _require, "absolute": os.path.abspath, "functions": _functions}


def script_for(subject: Subject, request: dict[str, Any]) -> str:
    """All of the script but its opening comment. It is empty if no template covers the failure."""
    declaration, failure = subject.variants[request["variant"]], request["failure"]
    # With equal shapes, the script needs no code for padding.
    request = request | {"models": subject.models, "case": request["case"] | {"uniform_shapes": True}}
    case = Case(request, declaration, 0, Path(), "cpu")
    steps = [[[case.collate(samples) for samples in window] for window in step] for step in case._steps]
    template = subject.loop.__module__.rpartition(".")[2] if subject.is_adapter else "loop"
    has_users_code = not subject.is_adapter or case.options.get("trainer") or case.options.get("module")
    try:
        _require(subject.device == "cpu" and failure["quantity"] in _QUANTITIES and request["case"]["master_weights"])
        script = _templates.get_template(f"{template}.jinja").render(
            subject=subject,
            adapter=inspect.getmodule(subject.loop),
            declared=declaration,
            case=case,
            spelt=request["case"],
            failure=failure,
            steps=steps,
            samples=[case.collate([sample]) for sample in case.samples()],
            own=model_facts(case),
            source=users_source(subject) if has_users_code else "",
            objective=objectives.named(case.objective) if case.objective in objectives.NAMES else None,
            means=means,
        )
    except (_NoScript, jinja2.TemplateNotFound):
        return ""
    return re.sub(r"\n{3,}", "\n\n", script).lstrip()


def run(script: str, folder: Path) -> list[dict[str, Any]]:
    """Tries a script on a rank whose process group is ready. The one step of the reply has its exit status."""
    # The rank must outlive the script. A patch of os._exit would also reach the processes that the script forks.
    script = re.sub(r"\nos\._exit(\(.*\n)\Z", r"\nraise SystemExit\1", script)
    with (
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch("tempfile.tempdir", str(folder)),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        try:
            exec(script, {"__name__": "__main__"})
        except SystemExit as ending:
            return [{"exit": ending.code}]
    return []


def shows_failure(failure: dict[str, Any], trial: dict[str, Any]) -> bool:
    if not failure["ending"]:
        return any(steps == [{"exit": 1}] for steps in trial.get("ranks", []))
    raised = re.findall(r"(?: raised|\(from) \w+", failure["ending"])
    return trial["status"] in ("failed", "hang") and all(each in trial["message"] for each in raised)
