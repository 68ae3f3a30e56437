"""Attention as exporters spell it, on every schedule."""

import numpy as np
import pytest
from support.onnx_graphs import graph, random, reference
from support.shaped import run_shaped

EXPORTED = """
    scores = MatMul(q, k)
    biased = Add(scores, bias)
    flat = Reshape(biased, rows)
    scaled = Mul(flat, half)
    masked = Where(visible, scaled, hidden)
    weights = Softmax(masked)
    broken = IsNaN(weights)
    guarded = Where(broken, zero, weights)
    y = MatMul(guarded, v)
"""


@pytest.mark.parametrize(
    ("shape", "schedule"),
    [
        ("cpu16", "attention-lanes"),
        ("cpu8", "attention-decode"),
        ("mobile", "attention-items"),
        ("mobile", "attention-decode"),
        ("desktop", "attention-tiled"),
        ("desktop", "attention-decode"),
    ],
)
def test_a_guarded_query_that_sees_no_key_gives_zeros(device, shape, schedule):
    feeds = {"q": random(2, 3, 5, 8), "k": random(2, 3, 8, 37), "v": random(6, 37, 12), "bias": random(3, 1, 37)}
    feeds["visible"] = np.tri(5, 37, -1, dtype=bool)[:, ::-1].copy()
    numbers = {"half": np.float32(0.5), "hidden": np.float32(-np.inf), "zero": np.float32(0)}
    model = graph(EXPORTED, feeds, rows=[6, 5, 37], **numbers)
    (actual,) = run_shaped(device, model, feeds, shape, schedule=schedule)
    assert not actual[:, 0].any()
    np.testing.assert_allclose(actual, reference(model, feeds)[0], atol=1e-5)
