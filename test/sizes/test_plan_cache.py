"""A model that was compiled once is not compiled again, and never gets the plan of another."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.onnx_graphs import random

import texelc
from texelc.compiler.driver import Compiler


def product(weight):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]> g (float[n, 200] x) => (float[n, 100] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


WEIGHT = random(200, 100)


@pytest.fixture
def compiled(plan_cache, monkeypatch):
    """A list that grows with each compilation."""
    requests, original = [], Compiler._compile
    monkeypatch.setattr(Compiler, "_compile", lambda *arguments: requests.append(1) or original(*arguments))
    return requests


def check(source, weight, rows=(3,), tolerance=1e-4, **options):
    with texelc.compile(source, **options) as model:
        for x in (random(count, 200) for count in rows):
            np.testing.assert_allclose(model.run({"x": x})["y"], x @ weight, atol=tolerance)


def test_a_restart_compiles_nothing_even_for_new_sizes(compiled):
    check(product(WEIGHT), WEIGHT, (3, 5, 8))
    assert len(compiled) == 2
    check(product(WEIGHT), WEIGHT, (40, 3, 6))
    assert len(compiled) == 2


def test_a_new_process_does_not_import_the_compiler(plan_cache, tmp_path):
    onnx.save(product(WEIGHT), tmp_path / "m.onnx")
    script = f"""
import sys, numpy, texelc
y = texelc.compile({str(tmp_path / "m.onnx")!r}).run({{"x": numpy.ones((2, 200), "float32")}})["y"]
print(round(float(y.sum()), 1), "torch_mlir" in sys.modules)
"""
    runs = [subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True) for _ in "12"]
    total = round(2 * float(WEIGHT.sum()), 1)
    assert [each.stdout.split() for each in runs] == [[str(total), "True"], [str(total), "False"]]


@pytest.mark.parametrize("external", [False, True])
def test_a_changed_file_gets_a_new_plan(compiled, tmp_path, external):
    for weight in WEIGHT, -WEIGHT:
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(product(weight), tmp_path / "m.onnx", save_as_external_data=external, location="data")
        check(tmp_path / "m.onnx", weight)
        check(tmp_path / "m.onnx", weight)
    assert len(compiled) == 2


def test_options_and_targets_have_their_own_plans(compiled):
    check(product(WEIGHT), WEIGHT, precision="fp16", tolerance=0.1)
    check(product(WEIGHT), WEIGHT)
    check(product(WEIGHT), WEIGHT, target="mali-g610")
    assert len(compiled) == 3


def test_a_model_outlives_its_file(compiled, tmp_path):
    onnx.save(product(WEIGHT), path := tmp_path / "m.onnx")
    check(path, WEIGHT)
    with texelc.compile(path) as model:
        onnx.save(product(-WEIGHT), path)
        np.testing.assert_allclose(model.run({"x": (x := random(9, 200))})["y"], x @ WEIGHT, atol=1e-4)


def test_any_damaged_entry_is_rebuilt(compiled, plan_cache):
    check(product(WEIGHT), WEIGHT, (3, 5))
    entries = sorted(plan_cache.iterdir())
    assert len(entries) >= 4
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
        check(product(WEIGHT), WEIGHT, (3, 5))
    count = len(compiled)
    check(product(WEIGHT), WEIGHT, (3, 5))
    assert 2 < count == len(compiled)
