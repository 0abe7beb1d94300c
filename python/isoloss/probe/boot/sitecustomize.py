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


def _require_shield(library: str) -> None:
    """Without it, a trial run of `isoloss vary` could write over the user's files. A script may have set LD_PRELOAD."""
    with open("/proc/self/maps") as maps:
        if "isoloss_shield" in maps.read():
            return
    if library not in (others := os.environ.get("LD_PRELOAD", "")):
        os.execve(sys.executable, sys.orig_argv, os.environ | {"LD_PRELOAD": f"{library} {others}"})
    os.write(2, b"isoloss: this Python cannot load the library that protects your files, so it does not run\n")
    os._exit(1)


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    if sys.version_info >= (3, 10) and os.environ.get("ISOLOSS_WATCH"):
        if library := os.environ.get("ISOLOSS_SHIELD_LIBRARY"):
            _require_shield(library)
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
