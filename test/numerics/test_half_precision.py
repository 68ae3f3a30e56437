"""`precision="fp16"` rounds only what can bear it, and all readers of a tensor see one value."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from support.onnx_graphs import check, graph, random, reference, run, single
from support.shaped import run_shaped

import texelc
from texelc.compiler.ir.diagnostics import collecting_remarks
from texelc.compiler.passes.spaces import cheapen_erf
from texelc.runtime.model import contents_of

FREQUENCIES = (1e4 ** (-np.arange(32) / 32)).astype(np.float32)


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_rotary_angles_far_into_a_text(dtype):
    feeds = {"position": np.arange(3000, 3016).reshape(1, 1, 16).astype(dtype)}
    body = """p = Cast<to = 1>(position)  f = MatMul(w, p)  t = Transpose<perm = [0, 2, 1]>(f)
              e = Concat<axis = -1>(t, t)  c = Cos(e)  s = Sin(e)"""
    check(graph(body, feeds, "c s", w=FREQUENCIES.reshape(1, 32, 1)), feeds, tolerance=1e-3, precision="fp16")


def test_differences_of_positions():
    feeds = {"position": np.arange(5001, 5017).reshape(16, 1)}
    body = "p = Cast<to = 1>(position)  t = Transpose(p)  d = Sub(p, t)  y = Softmax(d)  z = Neg(p)"
    check(graph(body, feeds, "y z"), feeds, tolerance=1e-3, precision="fp16")


@pytest.mark.parametrize("use", ["Floor(t)", "Cast<to = 6>(t)", "ArgMax<axis = 1>(t)", "Greater(t, x)", "Tan(t)"])
def test_a_stored_value_that_decides_something(use):
    feeds = {"x": np.random.default_rng(0).uniform(2000, 2004, (40, 50)).astype(np.float32)}
    body = f"t = Abs(x)  y = {use}  other = Neg(t)"
    check(graph(body, feeds, "y other"), feeds, tolerance=1e-3, precision="fp16")


@pytest.mark.parametrize("k", [1, 5])
def test_the_kth_largest_passes_its_own_threshold(k):
    feeds = {"x": random(200, 50)}
    body = "v, i = TopK(x, k)  kth = Slice(v, last, k, axis)  y = GreaterOrEqual(x, kth)"
    (kept,) = run(graph(body, feeds, k=[k], last=[k - 1], axis=[1]), feeds, precision="fp16")
    assert (kept.sum(1) == k).all()


def test_a_mean_of_large_squares():
    feeds = {"x": random(4, 64) * 1000}
    body = "p = Mul(x, x)  m = ReduceMean(p, axis)  y = Div(p, m)"
    check(graph(body, feeds, axis=[1]), feeds, tolerance=1e-3, precision="fp16")


@pytest.mark.parametrize(("activation", "size"), [("Relu", 2), ("Identity", 4)])
def test_only_the_square_of_a_relu_is_stored_in_half(layers_apart, activation, size):
    feeds = {"x": random(64, 64)}
    model = graph(f"a = MatMul(x, w)  r = {activation}(a)  s = Mul(r, r)  y = MatMul(s, w)", feeds, w=random(64, 64))
    assert texelc.compile(model, target="cpu", precision="fp16").stats()["activation_bytes"] == 64 * 64 * size


@pytest.mark.parametrize(
    ("computed", "is_halved"),
    [
        ("n = ReduceL2(a, last)  c = Max(n, eps)  s = Div(a, c)", True),
        ("n = ReduceL2(a, last)  s = Mul(a, n)", False),
        ("n = ReduceSum(a, last)  s = Div(a, n)", False),
        ("n = ReduceSum(a, short)  s = Mul(a, n)", True),
    ],
)
def test_what_is_computed_from_a_sum_is_halved_only_if_its_size_is_usual(layers_apart, computed, is_halved):
    feeds = {"x": random(16, 2, 64) * 300}
    constants = {"w": random(64, 64), "last": [-1], "short": [1], "eps": np.float32(1e-12)}
    model = graph(f"a = Tanh(x)  {computed}  p = MatMul(s, w)  q = Softmax(s)  y = Mul(p, q)", feeds, **constants)
    with collecting_remarks() as remarks:
        texelc.compile(model, target="cpu", precision="fp16")
    stays = [each for each in remarks if "stays in fp32" in each.message and "Reduce" not in str(each)]
    assert (not stays) == is_halved, stays


def test_the_layers_before_the_last_product_of_a_classifier_are_still_halved(layers_apart):
    feeds = {"x": random(64, 64)}
    body = "a = MatMul(x, w)  b = LeakyRelu(a)  c = MatMul(b, w)  y = ArgMax<axis = 1>(c)"
    model, sizes = graph(body, feeds, w=random(64, 64)), {}
    for precision in ("fp32", "fp16"):
        with texelc.compile(model, target="cpu", precision=precision) as compiled:
            sizes[precision] = compiled.stats()
    assert sizes["fp16"]["weight_bytes"] == sizes["fp32"]["weight_bytes"] // 2
    assert sizes["fp16"]["activation_bytes"] < sizes["fp32"]["activation_bytes"]


@pytest.mark.parametrize("first", ["Add(x, b)", "Sigmoid(x)"])
def test_two_readers_of_a_float16_tensor_see_one_value(first):
    feeds = {"x": random(200, 1, dtype="float16")}
    body = f"h = {first}  m = ReduceMean(h, axis)  y = Sub(h, m)"
    (y,) = run(graph(body, feeds, b=np.float16([[0.433]]), axis=[1]), feeds)
    assert not y.any()


def test_quantising_divides_in_the_type_of_the_scale():
    x, scale = random(4096, dtype="float16") * 4, np.float16(0.1)
    expected = np.clip(np.rint(x / scale), -128, 127).astype(np.int8)
    check(*single("QuantizeLinear", x, scale, np.int8(0), opset=23), [expected])


@pytest.mark.parametrize(("source", "division"), [(np.int32, np.float16), (np.float32, ml_dtypes.bfloat16)])
def test_quantising_rounds_its_input_to_that_type_too(source, division):
    x, scale = np.arange(2000, 6000).astype(source), np.array(41.3, division)
    check(*single("QuantizeLinear", x, scale, opset=23), [np.rint(x.astype(division) / scale).astype(np.uint8)])


@pytest.mark.parametrize(
    ("to", "x", "expected"),
    [
        ("FLOAT16", np.int64([2049, 2051, -30001, 70000]), [2048, 2052, -30000, np.inf]),
        ("FLOAT16", np.uint16([2049, 4099]), [2048, 4100]),
        # Each of the rest lies so near a tie that it would become one as a float32.
        ("FLOAT16", np.float64([1 + 2**-11 + 2**-40, 65519.999999, np.nan]), [1 + 2**-10, 65504, np.nan]),
        ("BFLOAT16", np.float64([-1 - 2**-8 - 2**-40, 1 + 3 * 2**-8 - 2**-40]), [-1 - 2**-7, 1 + 2**-7]),
        ("BFLOAT16", np.int32([2**30 + 2**22 + 1, -(2**25) - 3 * 2**17 + 1]), [2**30 + 2**23, -(2**25) - 2**18]),
        ("BFLOAT16", np.uint64([2**63 + 2**55 + 1, 2**40 + 2**32 + 1]), [2**63 + 2**56, 2**40 + 2**33]),
    ],
)
def test_a_cast_to_16_bits_rounds_exactly_once(to, x, expected):
    model = graph(f"h = Cast<to = {getattr(TensorProto, to)}>(x)  y = Cast<to = 1>(h)", {"x": x})
    np.testing.assert_array_equal(run(model, {"x": x})[0], np.float32(expected))


def test_statistics_that_are_no_norm_stay_wide_in_a_float16_file():
    feeds = {"x": random(3, 64, dtype="float16") * 300}
    body = "q = Mul(x, x)  s = ReduceSum(q, last)  r = Sqrt(s)  t = Add(r, r)  y = Div(x, t)"
    wide = feeds["x"].astype(float)
    expected = wide / np.linalg.norm(wide, axis=1, keepdims=True) / 2
    check(graph(body, feeds, last=[1]), feeds, [expected.astype(np.float16)], tolerance=2e-3)


def test_the_short_erf_keeps_its_stated_error():
    (a, b, c), y = cheapen_erf._COEFFICIENTS, np.linspace(-12, 12, 100_001)
    square = np.minimum(y * y, cheapen_erf._LAST_SQUARE)
    assert np.abs(2 / (np.exp2(y * (a + b * square + c * square**2)) + 1) - 1 - np.vectorize(math.erf)(y)).max() < 7e-5


def test_a_gelu_in_half_on_a_gpu(device):
    feeds = {"x": np.float32([[-np.inf, -1e4, -3, -0.5, 0, 1e-3, 0.7, 2, 50]]).repeat(9, 0)}
    source = graph("a = Erf(x) s = Softmax(x) b = Add(a, s) y = MatMul(b, b)", feeds)
    (y,) = run_shaped(device, source, feeds, "desktop", precision="fp16")
    np.testing.assert_allclose(y, reference(source, feeds)[0], atol=5e-3)


def test_the_short_sine_keeps_its_stated_error():
    turns = np.linspace(-0.5, 0.5, 100_001)
    sines = np.polyval(cheapen_erf._SINE_OF_TURNS, turns**2) * turns * (0.25 - turns**2)
    assert np.abs(sines - np.sin(math.tau * turns)).max() < 1e-6


def test_the_sine_of_a_product_in_half_on_a_gpu(device, layers_apart):
    feeds = {"x": np.float32([0, 2**-10, -0.5, 3.125, -7, 100, 1000, np.inf])[:, None].repeat(16, 1)}
    source = graph("a = MatMul(x, w)  s = Sin(a)  y = MatMul(s, w)", feeds, w=np.eye(16, dtype=np.float32))
    (program,) = contents_of(texelc.compile(source, target="desktop-gpu", precision="fp16")).programs
    assert not any("sin(" in kernel.source for kernel in program.plan.kernels)
    (y,) = run_shaped(device, source, feeds, "desktop", precision="fp16")
    np.testing.assert_allclose(y, reference(source, feeds)[0], rtol=1e-3, atol=1e-6)
