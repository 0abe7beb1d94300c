"""Imports a function or a class from a user's file."""

import functools
import importlib.util
import re
import sys
import tokenize
from pathlib import Path
from types import ModuleType
from typing import Any

from isoloss.errors import UsageError


def _source(file: str) -> str:
    try:
        with tokenize.open(file) as stream:
            return stream.read()
    except (OSError, SyntaxError, UnicodeError) as error:
        raise UsageError(f"cannot read '{file}' as Python source: {error}") from None


@functools.cache
def _module(file: str) -> ModuleType:
    path = Path(file).resolve()
    try:
        code = compile(_source(file), str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"'{file}' is not valid Python: {error}") from None
    # As for a script, its neighbours and the current folder can be imported. It must not take the name of a package.
    is_free = path.stem.isidentifier() and path.stem not in sys.modules and importlib.util.find_spec(path.stem) is None
    module = ModuleType(path.stem if is_free else f"isoloss_subject_{len(sys.modules)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))
    sys.path.append(str(Path.cwd()))
    sys.argv = [file]
    exec(code, vars(module))
    return module


def load(name: str) -> Any:
    """The function or class that `FILE.py:NAME` names. Each file is imported once."""
    file, _, member = name.rpartition(":")
    if not file:
        raise UsageError(f"'{name}' names nothing in a file; write FILE.py:NAME")
    source = _source(file)
    defined = ", ".join(re.findall(r"^(?:def|class) (\w+)", source, re.MULTILINE)) or "none"
    absent = UsageError(f"'{file}' has no function '{member}'; it defines: {defined}")
    # Importing a framework takes seconds, which a misspelt name need not wait for.
    if not re.search(rf"\b{re.escape(member)}\b|import \*|globals\(\)|__getattr__", source):
        raise absent
    found = getattr(_module(file), member, None)
    if not callable(found):
        raise absent
    return found
