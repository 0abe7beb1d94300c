"""Lays out the repro script of one failure."""

import ast
import inspect
import json
import re
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from isoloss import objectives
from isoloss.loaded import Subject
from isoloss.native import PACKAGE
from isoloss.repro.bundling import STANDALONE, Bundle, Key, module_named
from isoloss.repro.facts import CHECKS, NoScript, facts_of, own_model_source
from isoloss.repro.folding import specialised

# A user's loop may come to use any of these while it is being mended.
_PROMISED = ("model", "windows", "report", "lr", "world_size", "accumulation_steps", "dtype")
_MODEL_MODULES = ("isoloss.model", "isoloss.hf_model", "isoloss.stages", "isoloss.models.building")


def _known(facts: dict[str, Any], module: str) -> dict[str, object]:
    """The names whose values the source of this module can count on."""
    pipeline = SimpleNamespace(**facts["plan"], stages=len(facts["plan"]["cuts"]) + 1, replicas=facts["replicas"])
    case = SimpleNamespace(**facts, pipeline=pipeline)
    known = {"case": case, "Case": case, "pipeline": pipeline, "torch": torch, "self": SimpleNamespace(case=case)}
    if module in (STANDALONE, "isoloss.case"):
        known["self"] = case
    if module in _MODEL_MODULES:
        known |= {"config": case.config, "self": SimpleNamespace(skip=case.config.skip, **facts["plan"])}
    if module == "isoloss.objectives.means":
        known["batch"] = frozenset(facts["_steps"][0][0][0][0])
    if module == "isoloss.shards":
        known["sys"] = sys
    return known


def _users_sources(subject: Subject) -> str:
    """Of the loop's own module, and of all that are not installed."""
    installed = (*(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib")), str(PACKAGE))
    files = {vars(module).get("__file__") or "" for module in list(sys.modules.values()) if inspect.ismodule(module)}
    own = {file for file in files if not file.startswith(installed) and "site-packages" not in file}
    own.add(getattr(inspect.getmodule(subject.loop), "__file__", None) or "")
    text = "\n".join(
        Path(file).read_text(errors="replace") for file in sorted(own) if file.endswith(".py") and Path(file).is_file()
    )
    # A module of ours that they import reads the case for them.
    for package, names in re.findall(r"^\s*from (isoloss[\w.]*) import (.*)", text, re.MULTILINE):
        for name in (package, *(f"{package}.{each}" for each in re.findall(r"\w+", names))):
            text += inspect.getsource(sys.modules[name]) if name in sys.modules and "." in name else ""
    return text


def _literal(name: str, value: Any, source: str) -> str:
    if name == "_steps":
        text = "[  # step, replica, micro-batch, sample\n"
        for step in value:
            windows = ["".join(f"\n                {json.dumps(batch)}," for batch in window) for window in step]
            text += (
                "        [\n" + "".join(f"            [{each}\n            ],\n" for each in windows) + "        ],\n"
            )
        return text + "    ]"
    if name == "config":
        used = [f"{field}={each!r}" for field, each in vars(value).items() if f"config.{field}" in source]
        return f"types.SimpleNamespace({', '.join(used)})"
    if name == "tolerance":
        return f"{value:.3g}"
    if name != "dtype":
        try:
            ast.literal_eval(repr(value))
        except (ValueError, SyntaxError):
            raise NoScript(f"case.{name} cannot be written down") from None
    return repr(value)


def _imports(lines: set[str]) -> str:
    merged: dict[str, list[str]] = {}
    for line in sorted(lines):
        start, _, name = line.rpartition("import ")
        merged.setdefault(start or line, []).append(name)
    lines = {
        f"{start}import {', '.join(names)}" if start.startswith("from") else start for start, names in merged.items()
    }
    standard = {line for line in lines if re.split(r"[ .]", line)[1] in sys.stdlib_module_names}
    return "\n\n".join(
        "\n".join(sorted(part, key=lambda line: (line[0] == "f", line))) for part in (standard, lines - standard)
    )


def _start_of_loop(subject: Subject, needs_stand_in: bool) -> str:
    stand_in = "    stand_in_for_isoloss()\n" if needs_stand_in else ""
    if subject.entry_point is None:
        return f"def train(case):\n{stand_in}    load({subject.name!r})(case)\n"
    module, _, function = subject.entry_point.partition(":")
    return f"def train(case):\n{stand_in}    getattr(importlib.import_module({module!r}), {function!r})(case)\n"


def script_for(subject: Subject, request: dict[str, Any]) -> str:
    """All of the script but its opening comment. Raises NoScript."""
    if subject.name == "engine":
        raise NoScript("the engine is part of isoloss")
    facts = facts_of(subject, request)
    users = "" if subject.is_adapter else _users_sources(subject)
    idle = () if facts["keeps_values"] else ("report_forward", "report_backward")
    given = {Key(STANDALONE, "train"): _start_of_loop(subject, "isoloss" in users)}
    if facts["_own_model"]:
        given[Key(STANDALONE, "own_model")] = own_model_source(subject, request)
    check = Key(STANDALONE, f"check_{facts['quantity'] if facts['quantity'] in CHECKS else 'value'}")
    aliases = {Key(STANDALONE, "check"): check}
    for name, function in objectives.named(facts["objective"])._asdict().items():
        aliases[Key(STANDALONE, name)] = Key(function.__module__, name)
    if subject.is_adapter:
        aliases[Key(STANDALONE, "train")] = Key(subject.loop.__module__, "train")
    bundle = Bundle(lambda module, source: specialised(source, _known(facts, module), idle), given, aliases)
    bundle.add(Key(STANDALONE, "main"))
    for member in ("__init__", *(sorted({*_PROMISED, *re.findall(r"\bcase\.(\w+)", users)}) if users else ())):
        bundle.add_member(member)

    sources = bundle.sources()
    methods = [sources.pop(key) for key in sorted(sources) if key.name.startswith("Case.")]
    loop = [
        sources.pop(key) for key in list(sources) if key.module.startswith("isoloss.adapters") or key.name == "train"
    ]
    model = [sources.pop(key) for key in list(sources) if key.module in _MODEL_MODULES or key.name == "own_model"]
    code = "".join((*model, *methods, *sources.values()))
    constants = [
        f"    {name} = {_literal(name, facts[name], code)}\n" for name in sorted(bundle.members & facts.keys())
    ]
    if "config" in bundle.members:
        bundle.imports.add("import types")

    adapters = [module_named(name) for name in sorted(sys.modules) if name.startswith("isoloss.adapters.")]
    setup = [module.whole() for module in adapters if module.has_effects]
    hidden = "" if facts["on_gpus"] else ', CUDA_VISIBLE_DEVICES=""'
    parts = [
        "\n".join(
            [
                f'import os\n\nos.environ.update(OMP_NUM_THREADS="1"{hidden})\n',
                *(each.replace("import os\n\n", "") for each in setup),
            ]
        )
        + f"\n{_imports((bundle.imports | {'import sys'}) - {'import os'})}\n",
        "# The training loop\n",
        *loop,
        "# The data, and how it is split\n",
        "\n".join(["class Case:\n" + "".join(constants), *sorted(methods, key=lambda each: "__init__" not in each)]),
        "# The model\n",
        *model,
        "# The ranks, and the right answer\n",
        *sources.values(),
        'if __name__ == "__main__":\n    sys.exit(main())\n',
    ]
    return "\n\n".join(parts)
