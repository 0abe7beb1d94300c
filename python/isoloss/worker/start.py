"""Starts the worker as a script, under any interpreter, whether or not isoloss is installed for it.

Its argument, if it has one, is the folder to work in.
"""

import importlib
import importlib.util
import os
import sys
from pathlib import Path


def main() -> None:
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    # The package is loaded by its path. Its parent folder may hold another torch, which must stay out of sight.
    spec = importlib.util.spec_from_file_location("isoloss", here.parent / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["isoloss"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    if sys.argv[1:]:
        os.chdir(sys.argv[1])
    importlib.import_module("isoloss.worker.serve").serve()


if __name__ == "__main__":
    main()
