"""An argument of the wrong kind is a `texelc.Error` that names it."""

import numpy as np
import pytest
from support.onnx_graphs import graph, random

import texelc

X = random(2, 2)
MODEL = graph("y = Neg(x)", {"x": X})


@pytest.mark.parametrize("function", [texelc.compile, texelc.tune])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": 7}, "target must be"),
        ({"tuning": 7}, "expected the path"),
        ({"tuning": "a\0b"}, "expected the path"),
        ({"progress": True}, "progress must be a function"),
        ({"shapes": [(2, 2)]}, "expected a dict"),
    ],
)
def test_compile_and_tune(function, arguments, message, tmp_path):
    with pytest.raises(texelc.Error, match=message):
        function(MODEL, **{"tuning": tmp_path / "records"} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"), [({"inputs": X}, "expected a dict"), ({"precison": "fp16"}, 'no option "precison"')]
)
def test_tune(arguments, message, tmp_path):
    with pytest.raises(texelc.Error, match=message):
        texelc.tune(MODEL, tmp_path / "records", **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"a": [[1.0], [1.0, 2.0]]}, "must be arrays"),
        ({"out": np.broadcast_to(X, X.shape)}, "read-only"),
        ({"tuning": 7}, "expected the path"),
    ],
)
def test_matmul(arguments, message):
    with pytest.raises(texelc.Error, match=message):
        texelc.matmul(**{"a": X, "b": X} | arguments)
