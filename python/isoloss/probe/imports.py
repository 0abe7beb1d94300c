"""Runs a function once a module has been imported, so that the probe itself imports no framework."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_waiting: dict[str, Callable[[ModuleType], object]] = {}


def _notify(module: ModuleType) -> None:
    try:
        if callback := _waiting.pop(module.__name__, None):
            callback(module)
    except Exception as error:
        print(f"isoloss: the probe cannot observe {module.__name__}: {error!r}", file=sys.stderr)


class _Finder:
    """Finds nothing itself. It has the loader that the other finders give tell when it is done."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _notify(module)

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Finder())


def after_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    _waiting[name] = callback
    if name in sys.modules:
        _notify(sys.modules[name])
