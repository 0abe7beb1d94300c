"""Gathers definitions from isoloss's modules, with all that they use, into one namespace."""

import ast
import dataclasses
import functools
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from isoloss.native import PACKAGE
from isoloss.repro.folding import Edit, Text

STANDALONE = "isoloss.repro.standalone"
_OF_CASE = re.compile(r"(self\.)?case|Case")


class Key(NamedTuple):
    module: str
    name: str  # empty for the module itself; "Case.NAME" for a method of the case


_REPLACED = {Key("isoloss", "Case"): Key(STANDALONE, "Case"), Key("isoloss.files", "load"): Key(STANDALONE, "load")}


def _file(module: str) -> Path | None:
    stem = PACKAGE.joinpath(*module.split(".")[1:])
    return next((file for file in (stem / "__init__.py", stem.with_suffix(".py")) if file.is_file()), None)


class Module:
    def __init__(self, name: str) -> None:
        file = _file(name)
        assert file is not None
        self.text = Text(file.read_text())
        self.definitions: dict[str, ast.stmt] = {}
        self.ours: dict[str, Key] = {}
        self.imports: dict[str, str] = {}
        self.has_effects = False
        self.body = ast.parse(self.text.source).body[1:]  # without the docstring
        for node in self.body:
            self._bind(node)

    def _bind(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                self._bind_import(getattr(node, "module", None), alias)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            self.definitions[node.name] = node
            if node.name == "Case":
                self.definitions |= {f"Case.{each.name}": each for each in node.body if hasattr(each, "name")}
        elif isinstance(target := getattr(node, "targets", [getattr(node, "target", None)])[0], ast.Name):
            if not isinstance(node, ast.For):
                self.definitions[target.id] = node
        elif not re.search(r"\btrain\b", self.text.of(node)):  # which would be a declaration
            self.has_effects = True

    def _bind_import(self, origin: str | None, alias: ast.alias) -> None:
        name = alias.asname or alias.name.partition(".")[0]
        path = f"{origin}.{alias.name}" if origin else alias.name
        if path.partition(".")[0] != "isoloss":
            self.imports[name] = (f"from {origin} " if origin else "") + f"import {ast.unparse(alias)}"
        else:
            self.ours[name] = Key(path, "") if origin is None or _file(path) else Key(origin, alias.name)

    def source_of(self, name: str) -> str:
        node = self.definitions[name]
        source = self.text.block([node])
        return source[source.index("def train(") :] if name == "train" else source

    def whole(self) -> str:
        return re.sub(r"__all__ = .*\n\n", "", self.text.block(self.body))


module_named = functools.cache(Module)


def _free_names(node: ast.AST, bound: frozenset[str] = frozenset()) -> Iterator[tuple[Any, frozenset[str]]]:
    """Each use of a global name, with its first attribute if it has one, and the local names around it."""
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        inner = [each for each in ast.walk(node) if each is not node]
        bound |= {each.id for each in inner if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        bound |= {each.arg for each in inner if isinstance(each, ast.arg)}
    base = node.value if isinstance(node, ast.Attribute) else node
    if isinstance(base, ast.Name):
        if base.id not in bound:
            yield node, bound
        return
    for child in ast.iter_child_nodes(node):
        yield from _free_names(child, bound)


@dataclasses.dataclass
class _Piece:
    text: Text
    uses: list[tuple[int, int, Key]]


class Bundle:
    def __init__(self, specialise: Callable[[str, str], str], given: dict[Key, str], aliases: dict[Key, Key]) -> None:
        """`specialise(module, source)` cuts a definition down. The others replace some, by source or by name."""
        self._aliases = _REPLACED | aliases
        self._specialise = specialise
        self._given = given
        self._pieces: dict[Key, _Piece] = {}  # each after those that it uses
        self._started = {Key(STANDALONE, "Case")}
        self._shadowed: dict[Key, set[str]] = {}
        self._foreign: set[str] = set()
        self.imports: set[str] = set()
        self.members: set[str] = set()  # of the case, as far as they are used

    def _resolve(self, key: Key) -> Key | None:
        """Where a name is defined. Nothing for a built-in one, or for one that the script imports."""
        if key in self._aliases or not key.name:
            return self._aliases.get(key, key)
        module = module_named(key.module)
        if module.has_effects and key.module != "isoloss":
            return None  # The script has that module whole.
        if key.name in module.ours:
            return self._resolve(module.ours[key.name])
        if key.name in module.imports:
            self.imports.add(module.imports[key.name])
            self._foreign.add(key.name)
        return key if key.name in module.definitions else None

    def add_member(self, name: str) -> None:
        self.members.add(name)
        for module in (STANDALONE, "isoloss.case"):
            if f"Case.{name}" in module_named(module).definitions and name != "micro_batch_size":
                return self.add(Key(module, f"Case.{name}"))

    def add(self, key: Key) -> None:
        if key in self._started:
            return
        self._started.add(key)
        source = self._given.get(key) or module_named(key.module).source_of(key.name)
        piece = _Piece(Text(self._specialise(key.module, source)), [])
        tree = ast.parse(piece.text.source)
        for node, bound in _free_names(tree):
            name = node.value if isinstance(node, ast.Attribute) else node
            assert isinstance(name, ast.Name)
            used = self._resolve(Key(key.module, name.id))
            if used and not used.name:
                name, used = node, self._resolve(Key(used.module, node.attr))
            if used:
                piece.uses.append((*piece.text.span(name), used))
                self._shadowed.setdefault(used, set()).update(bound)
                self.add(used)
        self._pieces[key] = piece
        for node in ast.walk(tree):
            owner = ast.unparse(node.value) if isinstance(node, ast.Attribute) else ""
            if _OF_CASE.fullmatch(owner) or (owner == "self" and key.name.startswith("Case.")):
                self.add_member(node.attr)  # type: ignore[attr-defined]

    def _flat_names(self) -> dict[Key, str]:
        names = {Key(STANDALONE, "Case"): "Case"}
        for key in reversed(self._pieces):
            if "." not in key.name:
                taken = {*names.values(), *self._foreign, *self._shadowed.get(key, ())}
                name = key.name.lstrip("_")
                names[key] = f"{key.module.rpartition('.')[2]}_{name}" if name in taken else name
        return names

    def sources(self) -> dict[Key, str]:
        names = self._flat_names()
        sources = {}
        for key, piece in self._pieces.items():
            edits: list[Edit] = [(start, end, names[used]) for start, end, used in piece.uses]
            source = piece.text.edited(*edits)
            if key in names:
                sources[key] = re.sub(rf"^(def|class) {key.name}\b", rf"\1 {names[key]}", source, count=1, flags=re.M)
            else:
                sources[key] = textwrap.indent(source, "    ")
        return sources
