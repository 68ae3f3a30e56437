"""`texelc.backend` and `texelc.InferenceSession`."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support.onnx_graphs import random

import texelc

MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
    g (float[batch, 3] x, float[3] gain) => (float[batch, 3] y, int64[2] size) <float[3] gain = {1, 2, 3}>
    { y = Mul(x, gain) size = Shape(x) }""")
X = random(2, 3)


@pytest.fixture(scope="module")
def session():
    return texelc.InferenceSession(MODEL.SerializeToString(), providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("method", ["get_inputs", "get_outputs", "get_overridable_initializers"])
def test_a_session_describes_its_ports_as_onnxruntime_does(session, method):
    sessions = session, onnxruntime.InferenceSession(MODEL.SerializeToString())
    ours, theirs = ([(p.name, p.type, p.shape) for p in getattr(each, method)()] for each in sessions)
    assert ours == theirs


def test_a_session_returns_the_outputs_asked_for(session):
    y, size = session.run(None, {"x": X})
    np.testing.assert_array_equal(y, X * np.float32([1, 2, 3]))
    assert [each.tolist() for each in session.run(["size", "y"], {"x": X})] == [size.tolist(), y.tolist()]
    with pytest.raises(texelc.InputError, match='no output "z"'):
        session.run(["z"], {"x": X})


def test_a_session_opens_an_artifact(session, tmp_path):
    expected = session.run(["y"], {"x": X})
    session.model.save(tmp_path / "model.texelc")
    np.testing.assert_array_equal(texelc.InferenceSession(tmp_path / "model.texelc").run(["y"], {"x": X}), expected)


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
