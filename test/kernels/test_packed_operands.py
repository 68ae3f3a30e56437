"""On a CPU, the second operand of a large product of two computed matrices lies in panels."""

import numpy as np
import pytest
from support.memory import dirty_memory
from support.onnx_graphs import parsed, random

import texelc

SOURCE = """g (float[2, m, 9] q, float[2, n, 9] x) => (y) {
    k = MatMul(x, w)  t = Transpose<perm = [0, 2, 1]>(k)  u = Transpose<perm = [0, 2, 1]>(x)
    first = MatMul(q, t)  second = MatMul(q, u)  y = Mul(first, second)
}"""


@pytest.mark.parametrize(
    ("options", "tolerance"), [({}, 1e-5), ({"precision": "fp16"}, 1e-2), ({"memory": "texture"}, 1e-5)]
)
def test_a_ragged_last_panel_at_any_size(device, options, tolerance):
    weight, shapes = random(9, 9), {"q": (2, range(128, 300), 9), "x": (2, range(40, 100), 9)}
    with dirty_memory(), texelc.compile(parsed(SOURCE, w=weight), device, "cpu", shapes, **options) as model:
        for rows, columns in (131, 99), (299, 41), (128, 48):
            q, x = random(2, rows, 9), random(2, columns, 9)
            expected = (q @ (x @ weight).mT) * (q @ x.mT)
            actual = model.run({"q": q, "x": x})["y"]
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
        assert model.stats()["launches"] == 4  # The first product stores its own panels, and x is copied.
