"""The rules of the layout that import-linter cannot hold."""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def nodes(path, kinds):
    return [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, kinds)]


def imported(path):
    for node in nodes(path, ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from (prefix + alias.name for alias in node.names)


def test_no_two_classes_share_a_name():
    names = Counter(node.name.lstrip("_") for path in ROOT.glob("detrt/**/*.py") for node in nodes(path, ast.ClassDef))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("folder", ["tests", "benchmarks"])
def test_helpers_are_shared_only_through_support_and_doubles(folder):
    def is_forbidden(path, module):
        own_folder = ".".join(path.relative_to(ROOT).parts[: 1 if folder == "benchmarks" else 2])
        allowed = ("tests.support", "tests.doubles", f"{own_folder}.")
        return module.startswith(("tests", "benchmarks")) and not module.startswith(allowed)

    files = list(ROOT.glob(f"{folder}/**/*.py"))
    assert [(path.name, module) for path in files for module in imported(path) if is_forbidden(path, module)] == []


def test_the_tests_mirror_the_package():
    packages = {path.parent.name for path in ROOT.glob("detrt/*/__init__.py")}
    folders = {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}
    assert folders - packages == {"formats"}
