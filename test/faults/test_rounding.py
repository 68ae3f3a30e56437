"""What feeds a rounding or a comparison is correctly rounded, on a driver that is as inexact as OpenCL allows too."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from support.onnx_graphs import graph, run, single

import texelc
from texelc.runtime.build import programs
from texelc.runtime.model import contents_of

COUNT = 1 << 16
_SLOPPY = """
#pragma OPENCL FP_CONTRACT ON
#define sqrt(x) (sqrt(x) * 0x1.fffffep-1f)
#define log(x) (log(x) * 0x1.fffffep-1f)
#define pow(x, y) (pow(x, y) * (pow(x, y) == 1 ? 1 : 0x1.ffffep-1f))
"""


@pytest.fixture(params=["native", "sloppy"])
def driver(request, monkeypatch):
    """A sloppy driver multiplies by reciprocals, and has functions that are a little low."""

    def build(context, device, kernel, build=programs._build):
        source = re.sub(r"\b(v\d+|a) / (v\d+|b|\([-+.e\d]+f\))", r"\1 * (1.0f / \2) * 0x1.fffffep-1f", kernel.source)
        return build(context, device, replace(kernel, source=_SLOPPY + source))

    if request.param == "sloppy":
        monkeypatch.setattr(programs, "build", build)


def floats(seed, low, high):
    """Positive numbers with random bits, from 2^low to 2^high."""
    return np.exp2(np.random.default_rng(seed).uniform(low, high, COUNT)).astype(np.float32)


SIGNS = np.resize(np.float32([1, -1, 1]), COUNT)
EDGES = np.float32([0, -0.0, 1, -1, 2, 0.5, np.inf, -np.inf, np.nan, 3, -8])
CASES = {
    "q = Div(a, b)": (np.divide, floats(0, -40, 40) * SIGNS, floats(1, -40, 40) * SIGNS[::-1]),
    "q = Sqrt(a)": (lambda a, _: np.sqrt(a), floats(2, -80, 120), SIGNS),
    "q = Log(a)": (lambda a, _: np.log(a), np.r_[floats(3, -100, 100)[::2], floats(4, -0.1, 0.1)[::2]], SIGNS),
    "q = Pow(a, b)": (np.power, floats(5, -8, 8), floats(6, -3, 3) * SIGNS),
    "p = Mul(a, b) q = Sub(p, a)": (lambda a, b: np.float32(a * b) - a, floats(7, 0, 1), floats(8, 0, 0.01)),
}


@pytest.mark.parametrize("nodes", CASES)
def test_each_op_is_correctly_rounded(device, driver, nodes):
    function, a, b = CASES[nodes]
    a, b = np.r_[a, np.repeat(EDGES, EDGES.size)], np.r_[b, np.tile(EDGES, EDGES.size)]
    with np.errstate(all="ignore"):
        expected = function(a.astype(float), b.astype(float)).astype(np.float32)
    feeds = {"a": a, "b": b, "expected": expected}
    model = texelc.compile(graph(f"{nodes} y = Equal(q, expected) z = IsNaN(q)", feeds, "y z"), device)
    is_equal, is_nan = model.run(feeds).values()
    wrong = ~np.where(np.isnan(expected), is_nan, is_equal)
    assert list(zip(a[wrong], b[wrong], strict=True)) == []


@pytest.mark.parametrize(
    "use",
    [
        "y = Floor(q)",
        "whole = Cast<to = 6>(q) y = Cast<to = 1>(whole)",
        "reaches = GreaterOrEqual(q, k) y = Where(reaches, k, x)",
        "rows = Reshape(q, square) t = Transpose(rows) u = Transpose(t) f = Floor(u) y = Reshape(f, flat)",
        "all = Greater(x, minus) kept = Compress(q, all) y = Floor(kept)",
    ],
)
def test_a_whole_quotient_stays_whole(device, driver, use):
    k = np.arange(1024, dtype=np.float32)
    feeds, constants = {"x": k * 41, "k": k}, {"d": np.float32(41), "minus": np.float32(-1), "square": [32, 32]}
    source = graph(f"q = Div(x, d) {use}", feeds, **constants, flat=[-1])
    np.testing.assert_array_equal(texelc.compile(source, device).run(feeds)["y"], k)


def test_a_quotient_that_feeds_no_rounding_costs_nothing_more():
    feeds = {"x": np.ones((4, 64), np.float32)}
    source = graph("q = Div(x, x) p = MatMul(q, w) y = Floor(p)", feeds, w=np.ones((64, 8), np.float32))
    plan = contents_of(texelc.compile(source, target="cpu")).programs[0].plan
    assert not any("exact_" in kernel.source for kernel in plan.kernels)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_reductions_of_integers_are_exact_past_float32(dtype):
    rows = np.array([[2**24 + 1, 0], [3 * 700_000_001 // 2, 2 * 700_000_001], [0, 1], [46_341, 46_339], [0, 0]], dtype)
    (roots,) = run(*single("ReduceL2", rows, [1], keepdims=0))
    assert roots.tolist() == [math.isqrt(a * a + b * b) for a, b in rows.tolist()]
    (peaks,) = run(*single("ReduceLogSumExp", rows, [1], keepdims=0))
    assert peaks.tolist() == rows.max(axis=1).tolist()
    (logs,) = run(
        *single("ReduceLogSum", np.array([[485_165_195, 0], [485_165_195, 1], [1, 1]], dtype), [1], keepdims=0)
    )
    assert logs.tolist() == [19, 20, 0]  # e²⁰ is 485,165,195.4.


def test_integer_reductions_of_negative_numbers():
    rows = np.int32([[-3, -4], [-5, -5], [-(2**30), -7]])
    assert run(*single("ReduceL2", rows, [1], keepdims=0))[0].tolist() == [5, 7, 2**30]
    assert run(*single("ReduceLogSumExp", rows[:2], [1], keepdims=0))[0].tolist() == [-2, -4]


def test_gemm_of_integers_is_scaled_exactly():
    (y,) = run(*single("Gemm", np.int32([[2**25 + 2]]), np.int32([[1]]), alpha=0.5))
    assert y.tolist() == [[2**24 + 1]]
