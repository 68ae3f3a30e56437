"""A GPU's work-items go along the axis on which a transposed input is contiguous."""

import numpy as np
import pytest
from support.onnx_graphs import graph, random
from support.shaped import run_shaped


@pytest.mark.parametrize("shape", ["desktop", "mobile"])
@pytest.mark.parametrize(
    ("sizes", "order", "dtype"),
    [
        ((2, 24, 37), [0, 2, 1], "float16"),
        ((19, 3, 33), [2, 1, 0], "float32"),
        ((21, 2, 5, 16), [1, 3, 2, 0], "float16"),
    ],
)
def test_each_element_reaches_its_place(device, shape, sizes, order, dtype):
    feeds = {"x": random(*sizes, dtype=dtype)}
    (actual,) = run_shaped(device, graph(f"t = Transpose<perm = {order}>(x)  y = Neg(t)", feeds), feeds, shape)
    np.testing.assert_array_equal(actual, -feeds["x"].transpose(order))
