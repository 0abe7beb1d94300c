"""Where the compiled parts of isoloss are, and whether they fit the installed torch."""

import os
import sys
from importlib import metadata
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


class BuildMismatch(ImportError):
    """The compiled parts are missing, or were built for another torch. The message gives the remedy."""


def _folder() -> Path:
    if chosen := os.environ.get("ISOLOSS_NATIVE_DIR"):
        return Path(chosen)
    installed = PACKAGE / "bin"
    return installed if installed.is_dir() else PACKAGE.parents[1] / "build" / "bin"


def native_file(name: str) -> Path:
    """Torch's C++ interface changes with each release, so this checks the release before anything is loaded."""
    file = _folder() / name
    if not file.exists():
        raise BuildMismatch(f"{file} is missing; in a checkout, scripts/run builds it")
    built_for = (file.parent / "built-for-torch").read_text().strip()
    try:
        installed = metadata.version("torch")
    except metadata.PackageNotFoundError:
        raise BuildMismatch(f"{sys.prefix} has no torch; run `pip install torch=={built_for}` there") from None
    if installed != built_for:
        raise BuildMismatch(
            f"this isoloss was built for torch {built_for}, but {sys.prefix} has torch {installed}. Either build it "
            "for yours, with `pip install --force-reinstall --no-deps --no-cache-dir git+URL`, or give it an "
            f"environment of its own with torch=={built_for}, and check yours through --python"
        )
    return file
