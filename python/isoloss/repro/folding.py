"""Cuts source down to what one case runs. It edits text, so that the layout and the comments survive."""

import ast
import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

Edit = tuple[int, int, str]

_UNKNOWN = object()
_PURE = (ast.Name, ast.Attribute, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Subscript, ast.Tuple)
# Calls and exceptions by which an adapter makes sure that a case ran as asked.
# A confirmed failure got past all of them, so its script leaves them out.
_GUARDS = re.compile(r"(expect|require)_\w+|setting_up")
_VERDICTS = ("SetupError", "Unsupported")


class Text:
    def __init__(self, source: str) -> None:
        self.source = source
        self.lines = source.splitlines(keepends=True)

    def offset(self, line: int, column: int = 0) -> int:
        before = sum(map(len, self.lines[: line - 1]))
        return before + len(self.lines[line - 1].encode()[:column].decode()) if column else before

    def span(self, node: Any) -> tuple[int, int]:
        return self.offset(node.lineno, node.col_offset), self.offset(node.end_lineno, node.end_col_offset)

    def of(self, node: ast.AST) -> str:
        return self.source[slice(*self.span(node))]

    def rows(self, first: Any, last: Any) -> tuple[int, int]:
        """The whole lines of these statements, with their decorators and the comments above them."""
        line = min(each.lineno for each in (first, *getattr(first, "decorator_list", ())))
        while line > 1 and self.lines[line - 2].lstrip().startswith("#"):
            line -= 1
        return self.offset(line), self.offset(last.end_lineno + 1)

    def block(self, statements: list[ast.stmt], indent: int = 0) -> str:
        rows = self.source[slice(*self.rows(statements[0], statements[-1]))]
        return textwrap.indent(textwrap.dedent(rows), " " * indent)

    def edited(self, *edits: Edit) -> str:
        source = self.source
        for start, end, new in sorted(edits, reverse=True):
            source = source[:start] + new + source[end:]
        return source


def _called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _gives_verdict(body: list[ast.stmt]) -> bool:
    return isinstance(body[-1], ast.Raise) and body[-1].exc is not None and _called(body[-1].exc) in _VERDICTS


class _Folder:
    def __init__(self, source: str, known: Mapping[str, object], idle: tuple[str, ...]) -> None:
        self.text = Text(source)
        self.known = known
        self.idle = idle

    def value(self, node: ast.expr) -> Any:
        if not all(isinstance(each, _PURE) for each in ast.walk(node) if isinstance(each, ast.expr)):
            return _UNKNOWN
        try:
            return eval(compile(ast.Expression(node), "<repro>", "eval"), {"__builtins__": {}}, self.known)
        except (NameError, AttributeError, LookupError, TypeError):
            return _UNKNOWN

    def simpler_test(self, test: ast.expr) -> Iterator[Edit]:
        if not isinstance(test, ast.BoolOp):
            return
        decisive = isinstance(test.op, ast.Or)
        values = [self.value(each) for each in test.values]
        if any(value is not _UNKNOWN and bool(value) is decisive for value in values):
            yield *self.text.span(test), repr(decisive)
        elif any(value is not _UNKNOWN for value in values):
            rest = [each for each, value in zip(test.values, values, strict=True) if value is _UNKNOWN]
            yield *self.text.span(test), ast.unparse(ast.BoolOp(test.op, rest))

    def expression(self, node: ast.AST) -> Iterator[Edit]:
        if isinstance(node, ast.Compare | ast.BoolOp) or isinstance(getattr(node, "op", None), ast.Not):
            value = self.value(node)  # type: ignore[arg-type]
            if isinstance(value, bool | int | float | None):
                yield *self.text.span(node), repr(value)
        if isinstance(node, ast.IfExp) and (value := self.value(node.test)) is not _UNKNOWN:
            yield *self.text.span(node), self.text.of(node.body if value else node.orelse)
        if isinstance(node, ast.If | ast.IfExp):
            yield from self.simpler_test(node.test)

    def annotation(self, node: ast.AST) -> Iterator[Edit]:
        source = self.text.source
        if isinstance(node, ast.arg) and node.annotation:
            start, end = self.text.span(node)
            yield (start, end + 3, f"{node.arg}=") if source.startswith(" = ", end) else (start, end, node.arg)
        if isinstance(node, ast.FunctionDef) and node.returns:
            start, end = self.text.span(node.returns)
            yield source.rindex(" ->", 0, start), end, ""

    def what_runs(self, node: ast.stmt) -> list[ast.stmt] | None:
        """The statements to put in this one's place, if it can go."""
        if isinstance(node, ast.If):
            if (value := self.value(node.test)) is not _UNKNOWN:
                return node.body if value else node.orelse
            if not node.orelse and (_gives_verdict(node.body) or isinstance(node.body[0], ast.Pass)):
                return []
        if isinstance(node, ast.Try) and node.handlers and all(_gives_verdict(each.body) for each in node.handlers):
            return node.body
        if isinstance(node, ast.With) and _GUARDS.fullmatch(_called(node.items[0].context_expr)):
            return node.body
        if isinstance(node, ast.Expr) and (_GUARDS.fullmatch(_called(node.value)) or _called(node.value) in self.idle):
            return []
        return [] if isinstance(node, ast.Assert) else None

    def is_elif(self, node: ast.stmt) -> bool:
        return self.text.of(node).startswith("elif ")

    def statement(self, node: ast.stmt, kept: list[ast.stmt], is_alone: bool) -> Edit:
        start, end = self.text.rows(node, node)
        indent = " " * node.col_offset
        if kept and self.is_elif(kept[0]):
            return self.text.span(node)[0], self.text.span(kept[0])[0] + 4, "elif" if self.is_elif(node) else "if"
        if self.is_elif(node):
            return start, end, f"{indent}else:\n{self.text.block(kept, node.col_offset + 4)}" if kept else ""
        return start, end, self.text.block(kept, node.col_offset) if kept else f"{indent}pass\n" if is_alone else ""

    def block(self, owner: ast.AST, body: list[ast.stmt]) -> Iterator[Edit]:
        for index, node in enumerate(body):
            if (kept := self.what_runs(node)) is not None:
                yield self.statement(node, kept, is_alone=len(body) == 1)
            if isinstance(node, ast.Return | ast.Raise) and body[index + 1 :]:
                yield self.text.rows(node, node)[1], self.text.rows(node, body[-1])[1], ""
            if isinstance(node, ast.AnnAssign) and node.value and not isinstance(owner, ast.ClassDef):
                yield self.text.span(node.target)[1], self.text.span(node.annotation)[1], ""

    def edits(self) -> Iterator[Edit]:
        for node in ast.walk(ast.parse(self.text.source)):
            for field in ("body", "orelse"):
                if isinstance(body := getattr(node, field, None), list):
                    yield from self.block(node, body)
            yield from self.expression(node)
            yield from self.annotation(node)


def specialised(source: str, known: Mapping[str, object], idle: tuple[str, ...] = ()) -> str:
    """Decides each test that reads only the `known` names. Drops annotations, guards and calls of `idle` methods."""
    source = re.sub(r" +# type: ignore\S*", "", source)
    while edit := next((folder := _Folder(source, known, idle)).edits(), None):
        source = folder.text.edited(edit)
    return source
