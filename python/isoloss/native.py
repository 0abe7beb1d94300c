"""Where the compiled parts of isoloss are."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def native_file(name: str) -> Path:
    return PACKAGE.parents[1] / "build" / "bin" / name
