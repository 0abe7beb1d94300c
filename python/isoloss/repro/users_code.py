"""What a repro script must know about the user's own loop and model."""

import functools
import inspect
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

from isoloss.case import Case
from isoloss.loaded import Subject
from isoloss.models import building
from isoloss.native import PACKAGE


def users_source(subject: Subject) -> str:
    """Of the loop's own module, and of all that are not installed. A script offers the members that it names."""
    installed = (*(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib")), str(PACKAGE))
    files = {vars(module).get("__file__") or "" for module in list(sys.modules.values()) if inspect.ismodule(module)}
    own = {file for file in files if not file.startswith(installed) and "site-packages" not in file}
    own.add(getattr(inspect.getmodule(subject.loop), "__file__", None) or "")
    return "\n".join(
        Path(each).read_text(errors="replace") for each in own if each.endswith(".py") and os.path.isfile(each)
    )


def model_facts(case: Case) -> dict[str, Any] | None:
    """How to build the model of --model: from a `file`, from a `checkpoint`, or from the `settings` of a `config`."""
    if case._own_model is None:
        return None
    builder, model = case._own_model.builder(), case._own_model.model()
    assert isinstance(builder, functools.partial)
    inner: Any = model.model if isinstance(model, building.LogitsOnly) else model
    facts = {"class": type(inner).__name__, "wrapped": inner is not model, "remote": case._own_model.has_remote_code}
    # Only a script that spells out the configuration has these changes.
    facts["has_changed_settings"] = bool(case._own_model.router_weights)
    if builder.func is building.from_file:
        return facts | {"file": builder.args[0]}
    if isinstance(origin := builder.args[1], str):
        return facts | {"checkpoint": os.path.abspath(origin) if os.path.isdir(origin) else origin}
    defaults = {} if getattr(origin, "has_no_defaults_at_init", False) else type(origin)().to_dict()
    settings = {
        name: value
        for name, value in inner.config.to_dict().items()
        if re.fullmatch(r"[a-zA-Z]\w*", name, re.ASCII) and (name not in defaults or defaults[name] != value)
    }
    return facts | {"config": type(origin).__name__, "settings": settings}
