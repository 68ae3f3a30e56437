"""Which ONNX ops count as ones that the Arm Compute Library has."""

import numpy as np
import pytest
from support.onnx_graphs import random, single

import texelc

X, INTEGERS = random(1, 4, 6, 6), random(1, 4, 6, 6, dtype="int32")
SCATTER = X, np.array([[0, 1]]), random(1, 6, 6)
RESIZE = X, None, np.float32([1, 1, 2, 2])


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "is_in_acl"),
    [
        ("ScatterND", SCATTER, {}, True),
        ("ScatterND", SCATTER, {"reduction": "max"}, True),
        ("ScatterND", SCATTER, {"reduction": "mul"}, False),
        ("Add", (INTEGERS, INTEGERS), {}, True),
        ("Greater", (INTEGERS, INTEGERS), {}, True),
        ("Greater", (INTEGERS.astype("int64"),) * 2, {}, False),
        ("Gelu", (X,), {}, True),
        ("Erf", (X,), {}, False),
        ("Mod", (X, X), {"fmod": 1}, False),
        ("Mod", (INTEGERS, INTEGERS), {}, False),
        ("GridSample", (X, random(1, 3, 3, 2)), {}, False),
        ("GridSample", (X, random(1, 3, 3, 2)), {"mode": "nearest"}, False),
        ("Resize", RESIZE, {}, True),
        ("Resize", RESIZE, {"mode": "linear"}, True),
        ("Resize", RESIZE, {"mode": "cubic"}, False),
    ],
)
def test_an_op_forms_a_region_if_acl_has_it(op, operands, attributes, is_in_acl):
    model, _ = single(op, *operands, **attributes)
    assert texelc.compile(model, target="mali-g610").stats()["regions"] == is_in_acl
