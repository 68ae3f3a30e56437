"""Attention as exporters spell it, on every schedule."""

import numpy as np
import pytest
from support import drivers
from support.configs import with_config
from support.onnx_graphs import check, graph, random, reference, single
from support.plans import fixed_model
from support.shaped import run_shaped

from texelc.runtime.opencl import description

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


on_each_schedule = pytest.mark.parametrize(
    ("shape", "schedule"),
    [
        ("cpu16", "attention-lanes"),
        ("cpu8", "attention-decode"),
        ("mobile", "attention-tiled"),
        ("mobile", "attention-decode"),
        ("desktop", "attention-tiled"),
        ("desktop", "attention-decode"),
    ],
)


@on_each_schedule
def test_a_guarded_query_that_sees_no_key_gives_zeros(device, shape, schedule):
    feeds = {"q": random(2, 3, 5, 8), "k": random(2, 3, 8, 37), "v": random(6, 37, 12), "bias": random(3, 1, 37)}
    feeds["visible"] = np.tri(5, 37, -1, dtype=bool)[:, ::-1].copy()
    numbers = {"half": np.float32(0.5), "hidden": np.float32(-np.inf), "zero": np.float32(0)}
    model = graph(EXPORTED, feeds, rows=[6, 5, 37], **numbers)
    (actual,) = run_shaped(device, model, feeds, shape, schedule=schedule)
    assert not actual[:, 0].any()
    np.testing.assert_allclose(actual, reference(model, feeds)[0], atol=1e-5)


SELECTED = "s = MatMul(q, k)  t = Where(visible, s, hidden)  p = Softmax(t)  y = MatMul(p, v)"


@on_each_schedule
def test_a_mask_that_selects_hides_keys_that_are_not_finite(device, shape, schedule):
    """The first query sees no key, and takes the mean of the values. Only the last sees a NaN."""
    feeds = {"q": random(2, 5, 8), "k": random(2, 8, 37), "v": random(2, 37, 12)}
    feeds["visible"] = np.arange(37) < np.reshape([0, 9, 20, 30, 31], (5, 1))
    feeds["k"][:, 0, 30:33] = np.nan, np.inf, -np.inf
    model = graph(SELECTED, feeds, hidden=np.finfo(np.float32).min)
    (actual,) = run_shaped(device, model, feeds, shape, schedule=schedule)
    assert np.isfinite(actual[:, :4]).all() and np.isnan(actual[:, 4]).all()
    np.testing.assert_allclose(actual[:, :4], reference(model, feeds)[0][:, :4], atol=1e-5)


def test_the_unfilled_keys_of_a_fixed_cache_may_hold_anything():
    q, k, v = random(2, 2, 1, 8), random(2, 2, 6, 8), random(2, 2, 6, 8, seed=1)
    expected = reference(*single("Attention", q, k, v, None, None, None, np.int64([4, 2]), opset=24))
    k[0, :, 4:], k[1, :, 2:] = np.nan, np.inf
    check(*single("Attention", q, k, v, None, None, None, np.int64([4, 2]), opset=24, fed=7), expected)


CAPPED = """
    s = MatMul(q, k)  t = Div(s, cap)  u = Tanh(t)  w = Mul(u, cap)  b = Add(w, bias)  p = Softmax(b)  y = MatMul(p, v)
"""
SPELLINGS = {
    "a cap alone": CAPPED.replace("b = Add(w, bias)", "b = Identity(w)").replace("Div(s, cap)", "Identity(s)"),
    "a scale for each head": "s = MatMul(q, k)  t = Mul(scales, s)  b = Add(t, bias)  p = Softmax(b)  y = MatMul(p, v)",
    "a mask of zeros": "s = MatMul(q, k)  b = Add(s, zeros)  p = Softmax(b)  y = MatMul(p, v)",
    "the values first": """s = MatMul(q, k)  p = Softmax(s)  t = Transpose<perm = [0, 2, 1]>(p)
        u = Transpose<perm = [0, 2, 1]>(v)  y = MatMul(u, t)""",
}


def check_fused(device, body, shape, schedule):
    feeds = {"q": random(2, 5, 8), "k": random(2, 8, 37), "v": random(2, 37, 12)}
    constants = {"bias": random(5, 37), "cap": np.float32(1.5), "scales": random(2, 1, 1), "zeros": np.float32(0)}
    model = graph(body, feeds, **constants)
    (actual,) = run_shaped(device, model, feeds, shape, schedule=schedule)
    np.testing.assert_allclose(actual, reference(model, feeds)[0], atol=1e-5)


@on_each_schedule
def test_capped_scores(device, shape, schedule):
    check_fused(device, CAPPED, shape, schedule)


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_are_fused_too(device, name):
    check_fused(device, SPELLINGS[name], "desktop", "attention-tiled")


PADDED = """
    visible = And(stored, kept)
    bias = Where(visible, zero, hidden)
    scores = MatMul(q, k)
    biased = Add(scores, bias)
    weights = Softmax(biased)
    y = MatMul(weights, v)
"""


@pytest.mark.parametrize("last_row_differs", [False, True])
def test_a_mask_is_read_as_one_row_only_if_all_its_rows_are_the_same(device, last_row_differs):
    feeds = {"q": random(2, 3, 5, 8), "k": random(2, 3, 8, 37), "v": random(2, 3, 37, 12)}
    feeds["kept"] = np.arange(37) < np.reshape([20, 31], (2, 1, 1, 1))
    stored = np.ones((2, 1, 5, 37), bool)
    stored[1, 0, -1, 3] = not last_row_differs
    model = graph(PADDED, feeds, stored=stored, hidden=np.float32(-1e38), zero=np.float32(0))
    (actual,) = run_shaped(device, model, feeds, "desktop")
    np.testing.assert_allclose(actual, reference(model, feeds)[0], atol=1e-5)


@pytest.mark.parametrize(("depth", "keys"), [(32, 32), (40, 48), (64, 64), (80, 80), (128, 128), (256, 32)])
@pytest.mark.parametrize("overlap", [False, True])
def test_on_wgmma_with_heads_of_any_depth(device, depth, keys, overlap):
    """NVIDIA's assembler gave the weights the registers of the queries, where keys and depth were equal."""
    drivers.needs(device, "ptx_wgmma")
    feeds = {name: random(1, 2, 300, depth, seed=ord(name), dtype="float16") for name in "qkv"}
    config = {"team": 128, "teams": 1, "queries": 64, "keys": keys, "buffers": 2, "overlap": overlap}
    source, shapes = graph("y = Attention(q, k, v)", feeds, opset=23), {name: x.shape for name, x in feeds.items()}
    program = with_config(
        source, shapes, -1, config | {"schedule": "attention-tiled-wgmma"}, description.describe(device)
    )
    q, k, v = (x.astype(np.float32) for x in feeds.values())
    weights = np.exp(q @ k.mT / depth**0.5)
    expected = weights / weights.sum(-1, keepdims=True) @ v
    np.testing.assert_allclose(fixed_model(device, program).run(feeds)["y"], expected, rtol=0, atol=2e-3)
