"""The rules of the source tree."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from texelc.compiler.pipeline import PIPELINE
from texelc.compiler.verification import RULES

ROOT = Path(__file__).parents[2]
FOLDERS = ("compiler", "dialects", "runtime", "tools")
INTERFACES, PLANS = "src/texelc/interfaces", "src/texelc/plans"
PHASES = ("split", "simplify", "fuse", "regions", "spaces", "schedule", "lifetimes", "kernels")
LAYERS = (
    *(f"runtime/{name}" for name in ("common", "sizes", "format", "format/files", "opencl", "build", "execute")),
    "runtime",
    "dialects",
    *(f"compiler/{name}" for name in ("settings", "builder", "ir")),
    *(f"compiler/importer/{name}" for name in ("reading", "lowering", "ops")),
    "compiler/importer",
    *(f"compiler/kernels/{name}" for name in ("views", "base", "tiles", "contraction", "contraction/tiled")),
    *(f"compiler/kernels/{name}" for name in ("attention", "layers")),
    *(f"compiler/{name}" for name in ("kernels", "regions", "memory", "cascade", "chains", "batching")),
    *(f"compiler/passes/simplify/{name}" for name in ("quantised", "decoding", "attention", "convolution")),
    *(f"compiler/passes/{name}" for name in PHASES),
    *(f"compiler/{name}" for name in ("passes", "emit/printing", "emit", "tuning")),
    "compiler",
    *(f"tools/{name}" for name in ("common", "diagnosis", "export", "export/harness", "commands")),
    "tools",
)
"""Every folder, lowest first. A file may import from its own folder and from those before it."""


def imports_in(folder):
    """Each file with each name that it imports, also inside a function."""
    for file in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((str(file.relative_to(ROOT)), f"{prefix}{alias.name}".split(".")) for alias in node.names)


def folder_of(name):
    """The folder that holds what an import names, or None for the package's own top level."""
    paths = ("/".join(name[1:length]) for length in range(len(name), 1, -1))
    return next((path for path in paths if (ROOT / path).is_dir()), None)


def source_folders():
    return Counter(str(file.parent.relative_to(ROOT)) for top in FOLDERS for file in (ROOT / top).rglob("*.py"))


def test_every_folder_has_a_place_among_the_layers():
    assert set(source_folders()) == set(LAYERS)


@pytest.mark.parametrize("top", FOLDERS)
def test_imports_run_one_way(top):
    ours = [(file, folder_of(name)) for file, name in imports_in(top) if name[0] == "texelc"]
    assert ours
    for file, imported in ours:
        if imported is None:
            assert top == "tools", f"{file} imports the public API"
        else:
            assert LAYERS.index(imported) <= LAYERS.index(str(Path(file).parent)), f"{file} imports {imported}"


def test_no_pass_imports_another():
    assert [file for file, name in imports_in("compiler/passes") if name[:3] == ["texelc", "compiler", "passes"]] == []


@pytest.mark.parametrize("folder", ["runtime/common", "runtime/sizes", "runtime/format", "dialects"])
def test_formats_need_no_opencl(folder):
    for file, name in imports_in(folder):
        assert name[0] != "pyopencl", file
        assert name[:2] != ["texelc", "runtime"] or name[2] in ("common", "sizes", "format"), file


def test_a_folder_fits_on_one_screen():
    assert {folder for folder, files in source_folders().items() if files > 16} <= {"compiler/importer/ops"}


def test_the_runtime_needs_only_numpy_and_pyopencl():
    assert {name[0] for _, name in imports_in("runtime")} - sys.stdlib_module_names == {"numpy", "pyopencl", "texelc"}


def test_importing_texelc_loads_no_other_runtime():
    script = "import sys, texelc.provider; print({'onnx', 'onnxruntime', 'torch', 'torch_mlir'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_one_file_imports_the_mlir_bindings():
    files = {file for folder in FOLDERS for file, name in imports_in(folder) if name[0] == "torch_mlir"}
    assert files == {"dialects/bindings.py"}


def test_every_package_is_listed():
    """One that is not would work in an editable install, and be missing from the wheel."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {file.parent.relative_to(ROOT) for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
    folders |= {
        file.parent.relative_to(ROOT / "src/texelc")
        for file in (*(ROOT / PLANS).rglob("*.py"), *(ROOT / INTERFACES).rglob("*.py"))
    }
    assert set(listed) == {"texelc", *(".".join(["texelc", *folder.parts]) for folder in folders)}


def test_every_pass_is_in_the_pipeline_and_has_a_lit_test():
    passes = {file.stem.replace("_", "-") for file in (ROOT / "compiler/passes").rglob("[!_]*.py")}
    assert passes - {step.name for step in PIPELINE} == set()
    tests = [file for file in (ROOT / "test/lit").rglob("*") if file.suffix in (".mlir", ".onnxtxt")]
    commands = [line for file in tests for line in file.read_text().splitlines() if "RUN:" in line]
    assert passes - {word.removeprefix("--") for command in commands for word in command.split()} == set()


def test_every_attribute_has_a_failing_case():
    cases = (ROOT / "test/lit/dialects/attributes.mlir").read_text()
    assert [name for name in RULES if not re.search(rf"{{{re.escape(name)} = ", cases)] == []
