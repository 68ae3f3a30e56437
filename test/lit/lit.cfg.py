"""Run with `lit test/lit`, or through pytest."""

import os
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]
tests = Path(__file__).resolve().parent

config.name = "texelc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".onnxtxt"]
config.test_source_root = str(tests)
config.test_exec_root = str(tests.parents[1] / ".pytest_cache" / "lit")
if "PYTHONPATH" in os.environ:  # The tools must come from the checkout that the other tests import.
    config.environment["PYTHONPATH"] = os.environ["PYTHONPATH"]
config.substitutions += [
    ("%opt", "texelc-opt --split-input-file --verify-diagnostics --mlir-print-debuginfo=false %s"),
    ("%import", "texelc-translate --import-onnx %s"),
    *((f"texelc-{tool} ", f"{sys.executable} -m texelc.tools.{tool} ") for tool in ("opt", "translate")),
    ("FileCheck", f"{sys.executable} -m filecheck"),
]
