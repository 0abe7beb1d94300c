"""Runs clang-tidy in parallel on the translation units that hold the given files, and remembers the clean ones."""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
GCC_ONLY = ("-Winvalid-pch", "-fpch-preprocess", "--param=asan-stack", "-fsched")
CONFIG = ROOT / ".clang-tidy"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "isoloss" / "clang-tidy"
# A macro may name a header too, as Highway's HWY_TARGET_INCLUDE does.
INCLUDE = re.compile(rb'^\s*#\s*(?:include|define\s+\w*INCLUDE\w*)\s*["<]([^">\n]+)[">]', re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    source: Path
    flags: tuple[str, ...]
    files: frozenset[Path]  # The source and the project's headers that it reaches.


def clang_flags(command: str, source: str) -> tuple[str, ...]:
    """The flags of a compile command, less its input, its output and the precompiled header, which is GCC's."""
    flags = []
    words = iter(shlex.split(command)[1:])
    for word in words:
        if word == "-o":
            next(words)
        elif word == "-include":
            header = next(words)
            flags += [] if "cmake_pch" in header else [word, header]
        elif word not in ("-c", source) and not word.startswith(GCC_ONLY):
            flags.append(word)
    return (*flags, "-Wno-unknown-warning-option")


def reached_files(source: Path, flags: tuple[str, ...]) -> frozenset[Path]:
    """Follows every #include, whatever #if guards it. Libraries come through -isystem or by default, and stay out."""
    folders = [BUILD / flag[2:] for flag in flags if flag.startswith("-I")]
    reached, pending = {source}, [source]
    while pending:
        file = pending.pop()
        for name in INCLUDE.findall(file.read_bytes()):
            candidates = (folder / name.decode() for folder in (file.parent, *folders))
            header = next((path.resolve() for path in candidates if path.is_file()), None)
            if header is not None and header not in reached:
                reached.add(header)
                pending.append(header)
    return frozenset(reached)


def read_units() -> list[Unit]:
    units: dict[Path, Unit] = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        # The CUDA sources are checked as the SIMT shim compiles them.
        is_ours = not source.is_relative_to(BUILD) or source.parent == BUILD / "property_tests" / "simt"
        if source.suffix == ".cpp" and source.is_relative_to(ROOT) and is_ours:
            flags = clang_flags(entry["command"], entry["file"])
            units.setdefault(source, Unit(source, flags, reached_files(source, flags)))
    return list(units.values())


def clean_marker(unit: Unit, tools: list[str]) -> Path:
    """The file that exists once this content has passed. Its name is the same in a checkout at any path."""
    contents = [f"{file} {hashlib.sha256(file.read_bytes()).hexdigest()}" for file in sorted(unit.files)]
    key = "\0".join([*tools, str(unit.source), *unit.flags, *contents]).replace(str(ROOT), "")
    return CACHE / hashlib.sha256(key.encode()).hexdigest()


def tidy(unit: Unit, command: list[str], tools: list[str]) -> tuple[bool, str]:
    """Whether the unit is clean, and what to print."""
    marker = clean_marker(unit, tools)
    start = time.monotonic()
    run = subprocess.run([*command, unit.source, "--", *unit.flags], cwd=BUILD, capture_output=True, text=True)
    line = f"{unit.source.relative_to(ROOT)} ({time.monotonic() - start:.0f} s)"
    if run.returncode != 0:
        return False, f"{line}\n{run.stdout}{run.stderr}"
    # A file that was edited meanwhile may not be the one that passed.
    if marker == clean_marker(unit, tools):
        marker.touch()
    return True, line


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", required=True)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()

    release = re.findall(r"version ([\d.]+)", subprocess.check_output([arguments.program, "--version"], text=True))[0]
    command = [arguments.program, "--quiet", f"--config-file={CONFIG}"]
    if int(release.split(".")[0]) >= 19:
        command.append("--exclude-header-filter=/_deps/")
    tools = [release, version("torch"), CONFIG.read_text(), *command]

    chosen = {file.resolve() for file in arguments.files}
    units = [unit for unit in read_units() if unit.files & chosen]
    for file in sorted(chosen.difference(*(unit.files for unit in units))):
        print(f"clang-tidy: no target compiles {os.path.relpath(file, ROOT)}, so it is not checked")
    stale = [unit for unit in units if not clean_marker(unit, tools).exists()]
    CACHE.mkdir(parents=True, exist_ok=True)

    failures = 0
    pool = ThreadPoolExecutor(arguments.jobs)
    try:
        runs = [pool.submit(tidy, unit, command, tools) for unit in stale]
        for done, run in enumerate(as_completed(runs), 1):
            clean, output = run.result()
            failures += not clean
            print(f"[{done}/{len(runs)}] {output}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"clang-tidy: {len(units)} files, {len(units) - len(stale)} known to be clean, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
