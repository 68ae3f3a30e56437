"""On a CPU, large computed operands of products and attention are copied into an order that suits the caches."""

import numpy as np
import pytest
from support import drivers
from support.memory import dirty_memory
from support.onnx_graphs import graph, parsed, random, reference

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


HEADS = """
    both = Reshape(x, split)  k0, v0 = Split<axis = 2, num_outputs = 2>(both)
    k = Transpose<perm = [0, 2, 3, 1]>(k0)  v = Transpose<perm = [0, 2, 1, 3]>(v0)
    s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)
"""


@pytest.mark.parametrize(("queries", "launches"), [(259, 3), (40, 1)])
def test_the_heads_of_long_attention_are_set_apart(device, queries, launches):
    feeds = {"x": random(1, 261, 32), "q": random(1, 2, queries, 8)}
    source = graph(HEADS, feeds, split=[1, 261, 4, 8])
    with texelc.compile(source, device, drivers.aligned("cpu", device)) as model:
        np.testing.assert_allclose(model.run(feeds)["y"], reference(source, feeds)[0], atol=1e-5)
        assert model.stats()["launches"] == launches
