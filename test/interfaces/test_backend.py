"""`texelc.backend`, ONNX's standard interface."""

import numpy as np
import onnx
import pytest
from support.onnx_graphs import random

import texelc

MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
    g (float[batch, 3] x, float[3] gain) => (float[batch, 3] y, int64[2] size) <float[3] gain = {1, 2, 3}>
    { y = Mul(x, gain) size = Shape(x) }""")
X = random(2, 3)


@pytest.mark.parametrize("inputs", [X, [X], {"x": X}, [X, np.float32([1, 2, 3])]])
def test_the_backend_takes_inputs_by_place_or_name(inputs):
    outputs = texelc.backend.run_model(MODEL, inputs)
    np.testing.assert_array_equal(outputs["y"], X * np.float32([1, 2, 3]))
    assert outputs[1].tolist() == [2, 3]


def test_the_backend_runs_one_node():
    node = onnx.helper.make_node("Clip", ["x"], ["y"], max=0.0)
    np.testing.assert_array_equal(texelc.backend.run_node(node, [X], opset_version=7), [np.minimum(X, 0)])


def test_the_backend_refuses_what_does_not_fit():
    assert texelc.backend.supports_device("CPU") and not texelc.backend.supports_device("CUDA")
    with pytest.raises(texelc.OptionError, match="CUDA"):
        texelc.backend.prepare(MODEL, "CUDA")
    with pytest.raises(texelc.InputError, match="takes 1 inputs, not 3"):
        texelc.backend.run_model(MODEL, [X] * 3)
