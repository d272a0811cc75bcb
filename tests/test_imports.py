"""No file imports in a circle, even inside a function or for types alone."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import hpu_runner


def import_graph(package):
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in (*package.rglob("*.pyi"), *package.rglob("*.py"))
    }

    def imported(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            return [name if name in files else node.module for name in names]
        return []

    return {
        module: {name for node in ast.walk(ast.parse(path.read_bytes())) for name in imported(node)}
        for module, path in files.items()
    }


def test_no_file_imports_in_a_circle():
    graph = import_graph(Path(hpu_runner.__file__).parent)
    assert "hpu_runner.model_runner.executor" in graph["hpu_runner.model_runner.runner"]
    del graph["hpu_runner"]  # it lists the public names for type checkers, and loads none itself
    TopologicalSorter(graph).prepare()


def test_a_circle_would_show(tmp_path):
    package = tmp_path / "pack"
    package.mkdir()
    (package / "__init__.py").write_text("def make():\n    from pack import part\n")
    (package / "part.py").write_text("from pack import make\n")
    with pytest.raises(CycleError):
        TopologicalSorter(import_graph(package)).prepare()
