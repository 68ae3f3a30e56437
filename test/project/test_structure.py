"""The rules of the source tree."""

import ast
import sys
import tomllib
from pathlib import Path

import pytest

from texelc.compiler.pipeline import PIPELINE

ROOT = Path(__file__).parents[2]
FOLDERS = ("compiler", "dialects", "runtime", "tools")
MAY_IMPORT = {
    "runtime": {"runtime"},
    "dialects": {"dialects"},
    "compiler": {"compiler", "dialects", "runtime"},
}


def imports_in(folder):
    """Each file with each name that it imports, also inside a function."""
    for file in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((str(file.relative_to(ROOT)), f"{prefix}{alias.name}".split(".")) for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    ours = [(file, name) for file, name in imports_in(folder) if name[0] == "texelc"]
    assert ours
    assert [(file, name) for file, name in ours if not MAY_IMPORT[folder].intersection(name[1:2])] == []


def test_the_runtime_needs_only_numpy_and_pyopencl():
    assert {name[0] for _, name in imports_in("runtime")} - sys.stdlib_module_names == {"numpy", "pyopencl", "texelc"}


def test_one_file_imports_the_mlir_bindings():
    files = {file for folder in FOLDERS for file, name in imports_in(folder) if name[0] == "torch_mlir"}
    assert files == {"dialects/bindings.py"}


def test_every_package_is_listed():
    """One that is not would work in an editable install, and be missing from the wheel."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {file.parent.relative_to(ROOT) for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
    assert set(listed) == {"texelc", *(".".join(["texelc", *folder.parts]) for folder in folders)}


def test_every_pass_is_in_the_pipeline_and_has_a_lit_test():
    passes = {file.stem.replace("_", "-") for file in (ROOT / "compiler/passes").glob("[!_]*.py")}
    assert passes - {step.name for step in PIPELINE} == set()
    tests = [file for file in (ROOT / "test/lit").rglob("*") if file.suffix in (".mlir", ".onnxtxt")]
    commands = [line for file in tests for line in file.read_text().splitlines() if "RUN:" in line]
    assert passes - {word.removeprefix("--") for command in commands for word in command.split()} == set()
