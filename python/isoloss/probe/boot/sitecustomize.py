"""Every Python process of a watched command starts here, since this folder leads its PYTHONPATH."""

import importlib
import os
import sys
import types


def _start_probe(folder: str) -> None:
    package = sys.modules["_isoloss"] = types.ModuleType("_isoloss")
    package.__path__ = [os.path.dirname(os.path.dirname(folder))]
    after_import = importlib.import_module("_isoloss.probe.imports").after_import
    after_import("torch", lambda _: importlib.import_module("_isoloss.probe.hooks").install())


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    if sys.version_info >= (3, 10) and os.environ.get("ISOLOSS_WATCH"):
        _start_probe(folder)
    # This module hides one of the same name that the user or the distribution may have.
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_start()
