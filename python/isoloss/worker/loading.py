"""Finds a subject by its name and imports it."""

import dataclasses
import gc
import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import re
import sys
import tokenize
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from isoloss.adapters import ADAPTERS
from isoloss.declaration import Declaration, Loop, declarations_of
from isoloss.worker.tracebacks import one_line, subject_traceback

# Reported for a user's loop that imports them.
_FRAMEWORKS = ("torch", "transformers", "accelerate", "trl", "lightning", "deepspeed")


@dataclasses.dataclass
class LoadError(Exception):
    status: str  # "usage" if the command line is wrong, "error" if the environment or the file is
    message: str
    details: str = ""


@dataclasses.dataclass(frozen=True)
class Subject:
    loop: Loop
    variants: dict[str, Declaration]
    versions: dict[str, str]
    is_adapter: bool
    device: str = "cpu"

    def description(self) -> dict[str, Any]:
        return {"versions": self.versions, "variants": [dataclasses.asdict(each) for each in self.variants.values()]}


def _versions(packages: Iterable[str]) -> dict[str, str]:
    """Of those packages that can be imported, without importing them."""
    versions = {}
    for package in packages:
        if importlib.util.find_spec(package) is not None:
            try:
                versions[package] = importlib.metadata.version(package)
            except importlib.metadata.PackageNotFoundError:
                versions[package] = "unknown"
    return versions


def _missing(packages: Iterable[str]) -> str:
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    if not missing:
        return ""
    return (
        f"{sys.executable} has no {' and no '.join(missing)}; "
        f"run `pip install {' '.join(missing)}` there, or give --python another environment"
    )


def _require(packages: Iterable[str]) -> None:
    if problem := _missing(packages):
        raise LoadError("error", problem)


def catalogue() -> list[dict[str, Any]]:
    entries = []
    for name, adapter in ADAPTERS.items():
        packages = ("torch", *adapter.packages)
        entries.append(
            {"name": name, "summary": adapter.summary, "versions": _versions(packages), "problem": _missing(packages)}
        )
    return entries


def _import_function(name: str) -> Loop:
    file, _, function = name.rpartition(":")
    path = Path(file).resolve()
    try:
        with tokenize.open(path) as stream:
            source = stream.read()
    except (OSError, SyntaxError, UnicodeError) as error:
        raise LoadError("usage", f"cannot read '{file}' as Python source: {error}") from None
    defined = ", ".join(re.findall(r"^def (\w+)", source, re.MULTILINE)) or "none"
    absent = LoadError("usage", f"'{file}' has no function '{function}'; it defines: {defined}")
    # Importing a framework takes seconds, which a misspelt name need not wait for.
    if not re.search(rf"\b{re.escape(function)}\b|import \*|globals\(\)|__getattr__", source):
        raise absent
    try:
        code = compile(source, str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise LoadError("usage", f"'{file}' is not valid Python: {error}") from None
    _require(["torch"])

    # As for a script, its neighbours and the current folder can be imported. It must not take the name of a package.
    is_free = path.stem.isidentifier() and importlib.util.find_spec(path.stem) is None
    module = type(sys)(path.stem if is_free else "isoloss_subject")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))
    sys.path.append(str(Path.cwd()))
    sys.argv = [file]
    exec(code, vars(module))

    loop: Loop | None = getattr(module, function, None)
    if not callable(loop):
        raise absent
    try:
        inspect.signature(loop).bind("case")
    except TypeError:
        raise LoadError("usage", f"'{name}' must take the case as its one argument: def {function}(case)") from None
    return loop


def _import(name: str) -> Subject:
    adapter = ADAPTERS.get(name)
    if adapter is None:
        loop = _import_function(name)
    else:
        _require(("torch", *adapter.packages))
        loop = importlib.import_module(f"isoloss.adapters.{adapter.module}").train
    variants = {declaration.variant: declaration for declaration in declarations_of(loop)}
    if any(declaration.model == "hf" for declaration in variants.values()):
        _require(["transformers"])
        importlib.import_module("isoloss.hf_model")
    importlib.import_module("isoloss.worker.rank")
    if name != "engine":
        importlib.import_module("torch._dynamo")  # Every rank's first optimizer would spend seconds on this.
    packages = ("torch", *adapter.packages) if adapter else [each for each in _FRAMEWORKS if each in sys.modules]
    return Subject(loop, variants, _versions(packages), is_adapter=adapter is not None)


def _on_gpus(subject: Subject, max_world: int) -> Subject:
    # This counts through NVML. Starting CUDA here would make it unusable in the forked ranks.
    gpus = importlib.import_module("torch.cuda").device_count()
    if gpus == 0:
        raise LoadError("error", "--device cuda: torch sees no GPU; leave the flag out to check on the CPU")
    if max_world > gpus:
        raise LoadError("usage", f"--max-world {max_world}: NCCL needs a GPU for each rank, and there are {gpus}")
    variants = {
        name: dataclasses.replace(declaration, max_world=min(gpus, declaration.max_world or gpus))
        for name, declaration in subject.variants.items()
    }
    return dataclasses.replace(subject, variants=variants, device="cuda")


def load(request: dict[str, Any]) -> Subject:
    gc.disable()
    try:
        if request["device"] == "cuda":
            os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
            return _on_gpus(_import(request["subject"]), request["max_world"])
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return _import(request["subject"])
    except LoadError:
        raise
    except ModuleNotFoundError as error:
        remedy = f"install it for {sys.executable}, or give --python another environment"
        raise LoadError("error", f"{error}; {remedy}") from None
    except BaseException as error:
        raise LoadError("error", f"importing it raised {one_line(error)}", subject_traceback(error)) from None
    finally:
        # Frameworks collect garbage often, and each time would walk every object that they have imported.
        gc.freeze()
        gc.enable()
