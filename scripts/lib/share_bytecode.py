"""share_bytecode.py FROM TO: hard-links bytecode from one site-packages to another, where the source is one file."""

import contextlib
import sys
from importlib.util import cache_from_source
from pathlib import Path


def share_bytecode(origin: Path, destination: Path) -> None:
    for source in destination.rglob("*.py"):
        twin = origin / source.relative_to(destination)
        # Whatever cannot be linked is compiled afterwards.
        with contextlib.suppress(OSError):
            if source.samefile(twin):
                bytecode = Path(cache_from_source(str(source)))
                bytecode.parent.mkdir(exist_ok=True)
                bytecode.hardlink_to(cache_from_source(str(twin)))


if __name__ == "__main__":
    share_bytecode(Path(sys.argv[1]), Path(sys.argv[2]))
