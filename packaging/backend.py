"""scikit-build-core, told which torch to compile against: the one that the environment already has, if any.

An isolated build would otherwise fetch the newest torch, and give a wheel that does not fit the user's.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import manylinux
from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

__all__ = ["build_sdist", "build_wheel", "get_requires_for_build_sdist", "get_requires_for_build_wheel"]

_FIND_TORCH = """
import importlib.metadata, json
found = importlib.metadata.distribution("torch")
print(json.dumps([str(found.locate_file("torch")), found.version]))
"""


def _torch(without: tuple[str, ...]) -> list[str] | None:
    """Its folder and its version."""
    environment = {name: value for name, value in os.environ.items() if name not in without}
    done = subprocess.run([sys.executable, "-c", _FIND_TORCH], env=environment, capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else None


def _users_torch() -> list[str] | None:
    # pip hides the environment's packages from a build by these variables.
    return _torch(without=("PYTHONPATH", "PYTHONNOUSERSITE"))


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    torch = [] if _users_torch() else ["torch>=2.11"]
    return [*build.get_requires_for_build_wheel(config_settings), *manylinux.REQUIREMENTS, *torch]


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    found = _users_torch() or _torch(without=())
    if found is None:
        raise SystemExit(f"isoloss is compiled against torch, but {sys.executable} has none; install it first")
    folder, version = found
    settings = {
        "cmake.define.ISOLOSS_WHEEL_TORCH_DIR": folder,
        "cmake.define.ISOLOSS_WHEEL_TORCH_VERSION": version,
        "wheel.build-tag": f"1torch{version.replace('+', '.')}",
    }
    name: str = build.build_wheel(wheel_directory, settings | (config_settings or {}), metadata_directory)
    return manylinux.repaired(Path(wheel_directory, name), Path(folder)).name
