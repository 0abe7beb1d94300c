"""The package's parts depend on each other one way. CMake enforces the same for the C++."""

import ast
import graphlib

import pytest


def parts_used_by(file, package):
    """Imports within functions count too."""
    parts = {path.stem for path in package.iterdir()}
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                top, *below = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if top == "isoloss" and below and below[0] in parts:
                    yield below[0]


def dependencies(package):
    graph = {}
    for file in package.rglob("*.py"):
        part = file.relative_to(package).parts[0].removesuffix(".py")
        graph.setdefault(part, set()).update(set(parts_used_by(file, package)) - {part})
    return graph


def test_no_two_parts_depend_on_each_other_and_none_on_the_worker(root):
    graph = dependencies(root / "python/isoloss")
    graphlib.TopologicalSorter(graph).prepare()
    assert "process" in graph["worker"]
    assert [part for part, used in graph.items() if "worker" in used] == []


def test_a_circle_through_a_late_import_is_seen(tmp_path):
    (tmp_path / "one.py").write_text("from isoloss import other")
    (tmp_path / "other.py").write_text("def late():\n    import isoloss.one")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(dependencies(tmp_path)).prepare()
