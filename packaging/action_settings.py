"""What the Action's user has set, on the command line or in [tool.isoloss], so that its defaults replace none of it."""

import importlib
import importlib.util
import itertools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

_KEYS = ("python", "out", "json", "html", "junit")


def _toml() -> Any:
    if sys.version_info >= (3, 11):
        return importlib.import_module("tomllib")
    if importlib.util.find_spec("tomli") is None:
        folder = str(Path(os.environ["RUNNER_TEMP"], "isoloss-tomli"))
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, "tomli"], check=True)
        sys.path.append(folder)
    return importlib.import_module("tomli")


def _from_pyproject(is_watch: bool) -> dict[str, str]:
    """From the nearest file that has the table. Its paths start at its own folder."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        file = folder / "pyproject.toml"
        try:
            if not file.is_file() or b"isoloss" not in (text := file.read_bytes()):
                continue
            table = _toml().loads(text.decode("utf-8-sig")).get("tool", {}).get("isoloss")
            if table is not None:
                table = table.get("watch", {}) if is_watch else table
                return {key: os.path.relpath(folder / table[key]) for key in _KEYS if key in table}
        except (OSError, ValueError, TypeError, AttributeError, RecursionError):
            break  # `isoloss check` reads the file too, and says what is wrong with it.
    return {}


def chosen(arguments: list[str], is_watch: bool) -> dict[str, str]:
    settings = _from_pyproject(is_watch)
    for word, following in itertools.pairwise([*arguments, ""]):
        flag, joined, value = word.partition("=")
        if flag.startswith("--") and flag[2:] in _KEYS:
            settings[flag[2:]] = value if joined else following
    return settings
