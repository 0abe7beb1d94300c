"""Finds a subject by its name and imports it. Listing the subjects must not import torch, so some imports wait."""

import dataclasses
import gc
import importlib
import importlib.metadata
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Iterable
from typing import Any

from isoloss import files
from isoloss.adapters import ADAPTERS, Adapter
from isoloss.declaration import Declaration, Loop, declarations_of
from isoloss.errors import LoadError, UsageError
from isoloss.loaded import Subject
from isoloss.native import BuildMismatch
from isoloss.process.tracebacks import one_line, subject_traceback

# Reported for a user's loop that imports them.
FRAMEWORKS = ("torch", "transformers", "accelerate", "trl", "lightning", "deepspeed")
_DISTRIBUTIONS = {"megatron": "megatron-core"}


def description(subject: Subject) -> dict[str, Any]:
    private = ("options", "configure", "notes")
    variants = [
        {key: value for key, value in vars(each).items() if key not in private}
        | {"default_world": subject.default_world, "is_adapter": subject.is_adapter, "has_own_data": bool(subject.data)}
        for each in subject.variants.values()
    ]
    notes = dict.fromkeys(note for each in subject.variants.values() for note in each.notes)
    described = {"versions": subject.versions, "notes": list(notes), "variants": variants}
    if not subject.is_loss:
        return described
    from isoloss.losses import subject as losses

    return described | losses.description(subject.name, subject.loop)


def _versions(packages: Iterable[str]) -> dict[str, str]:
    """Of those packages that can be imported, without importing them."""
    versions = {}
    for package in packages:
        if importlib.util.find_spec(package) is not None:
            try:
                versions[package] = importlib.metadata.version(_DISTRIBUTIONS.get(package, package))
            except importlib.metadata.PackageNotFoundError:
                versions[package] = "unknown"
    return versions


def _missing(packages: Iterable[str], name: str = "") -> str:
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    if not missing:
        return ""
    if name in ADAPTERS and ADAPTERS[name].is_apart:
        return (
            f"{sys.executable} has no {' and no '.join(missing)}; give --python an environment with "
            f"{_DISTRIBUTIONS.get(name, name)}, which in a checkout `scripts/make-env {name}` makes"
        )
    return (
        f"{sys.executable} has no {' and no '.join(missing)}; "
        f"run `pip install {' '.join(missing)}` there, or give --python another environment"
    )


def _require(packages: Iterable[str]) -> None:
    if problem := _missing(packages):
        raise LoadError("error", problem)


def _plugins() -> dict[str, importlib.metadata.EntryPoint]:
    return {
        each.name: each
        for each in importlib.metadata.entry_points(group="isoloss.subjects")
        if each.name not in ADAPTERS
    }


def _plugin_version(name: str) -> dict[str, str]:
    plugin = _plugins().get(name)
    return {plugin.dist.name: plugin.dist.version} if plugin and plugin.dist else {}


def catalogue() -> list[dict[str, Any]]:
    entries = []
    for name, adapter in ADAPTERS.items():
        packages = ("torch", *adapter.packages)
        entries.append(
            {
                "name": name,
                "summary": adapter.summary,
                "versions": _versions(packages),
                "problem": _missing(packages, name),
            }
            | {"is_adapter": True}
        )
    for name, plugin in _plugins().items():
        versions = _plugin_version(name)
        entries.append({"name": name, "summary": plugin.value, "versions": versions, "problem": _missing(["torch"])})
    return entries


def _parse_options(texts: list[str]) -> dict[str, Any]:
    options = {}
    for text in texts:
        key, _, value = text.partition("=")
        try:
            options[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        except ValueError:
            options[key] = value
    return options


def _adapter_of_class(found: type, name: str, options: dict[str, Any]) -> Adapter:
    for base in found.__mro__:
        for adapter in ADAPTERS.values():
            for class_name, option in adapter.subclasses:
                if base.__name__ == class_name and base.__module__.partition(".")[0] in adapter.packages:
                    if options.setdefault(option, name) != name:
                        raise UsageError(f"--option {option}: the subject '{name}' is that already; give only one")
                    return adapter
    known = ", ".join(class_name for adapter in ADAPTERS.values() for class_name, _ in adapter.subclasses)
    raise UsageError(f"'{name}' is a class; give a function, or a subclass of one of {known}")


def _find(name: str, options: dict[str, Any]) -> tuple[Loop, Adapter | None]:
    adapter = ADAPTERS.get(name)
    if name == "oracle":
        from isoloss.worker import oracle

        return oracle.answer, None
    if adapter is None:
        _require(["torch"])
        found = files.load(name) if ":" in name else _plugins()[name].load()
        if ":" not in name and (isinstance(found, type) or not callable(found)):
            raise LoadError("error", f"its entry point must name a function, but names {_plugins()[name].value}")
        if isinstance(found, type):
            adapter = _adapter_of_class(found, name, options)
        else:
            try:
                inspect.signature(found).bind("case")
            except TypeError:
                function = name.rpartition(":")[2]
                raise UsageError(f"'{name}' must take the case as its one argument: def {function}(case)") from None
            return found, None
    _require(("torch", *adapter.packages))
    return importlib.import_module(f"isoloss.adapters.{adapter.module}").train, adapter


def _configured(declaration: Declaration, options: dict[str, Any]) -> Declaration | None:
    declaration = dataclasses.replace(declaration, options=declaration.options | options)
    changes = declaration.configure(dict(declaration.options)) if declaration.configure else {}
    return None if changes is None else dataclasses.replace(declaration, **changes)


def _import_loss(name: str) -> Subject:
    _require(["torch"])
    from isoloss.losses import subject as losses

    try:
        function = losses.find(name)
    except BuildMismatch as error:
        raise LoadError("error", str(error)) from None
    versions = _versions(each for each in FRAMEWORKS if each in sys.modules)
    return Subject(name, None, function, {"": Declaration()}, versions, is_adapter=False, models=None, is_loss=True)


def _import(request: dict[str, Any]) -> Subject:
    if request.get("loss"):
        return _import_loss(request["subject"])
    name, options = request["subject"], _parse_options(request.get("options", []))
    loop, adapter = _find(name, options)
    declarations = declarations_of(loop)
    if options and adapter and not any(each.configure for each in declarations):
        raise UsageError(f"--option: {name} takes none")
    configured = (_configured(each, options) for each in declarations)
    from isoloss import own

    is_own, data = request.get("objective") == "own", request.get("data", "")
    # The reference of --model knows only the model's own loss.
    has_model = bool(adapter and request.get("models"))
    variants = {
        each.variant: own.declared(each, is_own or (has_model and "causal-lm" not in each.losses), data)
        for each in configured
        if each is not None
    }
    if not variants:
        raise UsageError(f"--option: no variant of {name} fits these options")

    if any(declaration.model == "hf" for declaration in variants.values()):
        _require(["transformers"])
        import isoloss.hf_model  # noqa: F401
    if any(declaration.options.get("peft") is not None for declaration in variants.values()) and adapter:
        _require(["peft"])
        import peft  # noqa: F401
    if name != "engine":
        # Every rank's first optimizer would spend seconds on this.
        import torch._dynamo  # noqa: F401
    packages = ("torch", *adapter.packages) if adapter else [each for each in FRAMEWORKS if each in sys.modules]
    versions = _versions(packages) | ({} if adapter or ":" in name else _plugin_version(name))
    entry_point = _plugins()[name].value if ":" not in name and name in _plugins() else None
    return Subject(
        name,
        entry_point,
        loop,
        variants,
        versions,
        is_adapter=adapter is not None,
        models=request.get("models"),
        data=data,
    )


def _on_gpus(subject: Subject, max_world: int, is_local: bool) -> Subject:
    import torch

    # This counts through NVML. Starting CUDA here would make it unusable in the forked ranks.
    gpus = torch.cuda.device_count()
    if gpus == 0:
        raise LoadError("error", "--device cuda: torch sees no GPU; leave the flag out to check on the CPU")
    if not is_local:
        return dataclasses.replace(subject, device="cuda")
    if max_world > gpus:
        raise LoadError("usage", f"--max-world {max_world}: NCCL needs a GPU for each rank, and there are {gpus}")
    variants = {
        name: dataclasses.replace(declaration, max_world=min(gpus, declaration.max_world or gpus))
        for name, declaration in subject.variants.items()
    }
    return dataclasses.replace(subject, variants=variants, device="cuda")


def load(request: dict[str, Any], is_local: bool) -> Subject:
    gc.disable()
    try:
        if request["device"] == "cuda":
            os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
            return _on_gpus(_import(request), request["max_world"], is_local)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return _import(request)
    except LoadError:
        raise
    except UsageError as error:
        raise LoadError("usage", str(error)) from None
    except ModuleNotFoundError as error:
        remedy = f"install it for {sys.executable}, or give --python another environment"
        raise LoadError("error", f"{error}; {remedy}") from None
    except BaseException as error:
        message = f"importing it raised {one_line(error)}"
        if adapter := ADAPTERS.get(request["subject"]):  # Most likely its framework's API has changed.
            versions = _versions(("torch", *adapter.packages))
            message += f" (with {', '.join(f'{package} {version}' for package, version in versions.items())})"
        raise LoadError("error", message, subject_traceback(error)) from None
    finally:
        # Frameworks collect garbage often, and each time would walk every object that they have imported.
        gc.freeze()
        gc.enable()


def across_machines(subject: Subject, nodes: list[int]) -> Subject:
    """The subject as it can run on a launcher's ranks, of which `nodes` gives each one's node."""
    size = len(nodes)
    variants = {
        name: dataclasses.replace(
            each,
            max_world=min(size, each.max_world or size),
            features=tuple(feature for feature in each.features if feature != "resume"),
            lacks=each.lacks | {"resume": "ranks on several machines share no folder for a checkpoint"},
            notes=(*each.notes, f"The ranks are torchrun's: {size}, on {len(set(nodes))} nodes."),
        )
        for name, each in subject.variants.items()
    }
    return dataclasses.replace(subject, variants=variants, default_world=size)
