"""Every schedule keeps a long sum near its float64 value. The terms are nearly equal, which is a serial sum's worst."""

from dataclasses import replace

import numpy as np
import pytest
from support.onnx_graphs import graph, parsed, random, single
from support.shaped import SHAPES, run_shaped

import texelc
from texelc.runtime.opencl import description

TERMS = 200_003
TOLERANCE = 4e-6


def positive(*shape):
    return np.random.default_rng(shape).uniform(0.7, 0.7001, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "schedule"), [("cpu8", "direct"), ("mobile", "direct"), ("desktop", "direct"), ("desktop", "tiled")]
)
def test_a_matrix_product(device, shape, schedule):
    x, w = positive(3, TERMS), positive(TERMS, 5)
    (y,) = run_shaped(device, *single("MatMul", x, w), shape, schedule=schedule)
    np.testing.assert_allclose(y, x.astype(float) @ w, rtol=TOLERANCE)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("channels", "side", "groups"), [(3, 201, 1), (9001, 3, 1), (4, 301, 4)])
def test_a_convolution(device, shape, channels, side, groups):
    x, w = positive(1, channels, side, side), positive(4, channels // groups, side, side)
    (y,) = run_shaped(device, *single("Conv", x, w, group=groups), shape)
    expected = (x.astype(float).reshape(groups, -1) * w.reshape(4, -1)).sum(1)
    np.testing.assert_allclose(y.ravel(), expected, rtol=TOLERANCE)


@pytest.mark.parametrize("window", [(300, 301), (20_000, 3)])
def test_a_pool(device, window):
    x = positive(1, 2, window[0], window[1] + 1)
    (y,) = run_shaped(device, *single("AveragePool", x, kernel_shape=window), "mobile", schedule="window")
    np.testing.assert_allclose(y[0, :, 0, 0], x[0, :, :, :-1].mean((1, 2), float), rtol=TOLERANCE)


ATTENTION = "s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)"


@pytest.mark.parametrize("shape", SHAPES)
def test_attention(device, shape):
    rising = np.linspace(0, 1, TERMS, dtype=np.float32)
    feeds = {"q": positive(3, 4), "k": positive(4, TERMS) * rising, "v": positive(TERMS, 4) + rising[:, None]}
    (y,) = run_shaped(device, graph(ATTENTION, feeds), feeds, shape)
    weights = np.exp(feeds["q"].astype(float) @ feeds["k"])
    np.testing.assert_allclose(y, weights / weights.sum(1, keepdims=True) @ feeds["v"], rtol=TOLERANCE)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("keys", [13, 5001])
def test_attention_keeps_an_infinity_in_its_last_value(device, shape, keys):
    feeds = {"q": positive(3, 4), "k": positive(4, keys), "v": positive(keys, 4)}
    feeds["v"][-1, 0] = np.inf
    (y,) = run_shaped(device, graph(ATTENTION, feeds), feeds, shape)
    assert np.isposinf(y[:, 0]).all() and np.isfinite(y[:, 1:]).all()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_mean(device, shape, axis):
    x = np.moveaxis(positive(TERMS, 2, 3), 0, axis).copy()
    (y,) = run_shaped(device, *single("ReduceMean", x, [axis], keepdims=0), shape)
    np.testing.assert_allclose(y, x.mean(axis, float), rtol=TOLERANCE)


def normalised(name, x, axis):
    x = x.astype(float)
    if name == "Softmax":
        return np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    if name == "LogSoftmax":
        return np.log(normalised("Softmax", x, axis))
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def test_a_row_may_have_from_one_element_to_millions(device):
    target = replace(description.describe(device), kind="desktop", launch_us=1.0)
    source = parsed("g (float[n] x) => (y) { y = Softmax(x) }")
    model = texelc.compile(source, device, target, shapes={"x": (range(1, 400_000_000),)})
    for x in random(1), random(5), random(TERMS):
        np.testing.assert_allclose(model.run({"x": x})["y"], normalised("Softmax", x, 0), rtol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("name", "axis"), [("Softmax", 0), ("LogSoftmax", 1), ("LayerNormalization", 2)])
def test_a_long_row_is_normalised_in_two_stages(device, shape, name, axis):
    x = np.moveaxis(random(TERMS, 2, 1) + 3, 0, axis).copy()
    scale = [np.ones(TERMS, np.float32)] * (name == "LayerNormalization")
    (y,) = run_shaped(device, *single(name, x, *scale, axis=axis), shape, schedule="summarise")
    expected = normalised(name, x, axis)
    np.testing.assert_allclose(y, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("length", [766, TERMS])
def test_constant_rows_are_normalised_to_zeros_and_an_outlier_costs_no_bits(device, shape, length):
    """The last place of an inexact mean, over the root of BERT's epsilon, would give elements near 1."""
    x = np.concatenate([np.repeat(np.float32([[77.3], [0.1], [-1e4 / 3]]), length, 1), random(1, length)])
    x[3, 0] = 1e4
    (y,) = run_shaped(device, *single("LayerNormalization", x, np.ones(length, np.float32), epsilon=1e-12), shape)
    np.testing.assert_array_equal(y[:3], 0)
    others = normalised("norm", x[3], 0)[1:]
    np.testing.assert_allclose(y[3, 1:], others, rtol=0, atol=TOLERANCE * np.abs(others).max())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("memory", ["buffer", "texture"])
def test_a_group_norm_of_a_large_image(device, shape, memory):
    x, ones = random(2, 12, 67, 71) + 50, np.ones(12, np.float32)
    model, feeds = single("GroupNormalization", x, ones, 0 * ones, num_groups=3)
    (y,) = run_shaped(device, model, feeds, shape, memory=memory, schedule="merge-summaries")
    np.testing.assert_allclose(y, normalised("norm", x.reshape(2, 3, -1), 2).reshape(x.shape), atol=2e-5)


def test_a_norm_is_right_where_the_first_pixels_are_unlike_the_rest(device):
    """A GPU takes distances from the mean of those."""
    x, ones = random(1, 32, 500, 501) + 100, np.ones(32, np.float32)
    x.reshape(1, 32, -1)[..., np.arange(500 * 501) % 1024 < 32] += 30
    model, feeds = single("InstanceNormalization", x, ones, 0 * ones)
    actual = texelc.compile(model, device, target="desktop-gpu").run(feeds)
    expected = normalised("norm", x.reshape(1, 32, -1), 2).reshape(x.shape)
    np.testing.assert_allclose(*actual.values(), expected, atol=2e-5)


def test_a_part_that_is_all_masked_adds_nothing_to_a_softmax(device):
    x = random(1, TERMS)
    x[0, :-100] = -np.inf
    (y,) = run_shaped(device, *single("Softmax", x), "desktop", schedule="summarise")
    np.testing.assert_allclose(y, normalised("Softmax", x, 1), rtol=TOLERANCE)
