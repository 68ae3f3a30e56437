"""Kinds of fault that compilers have shipped, each in buffer and in texture mode."""

import numpy as np
import pytest
from support.onnx_graphs import check, graph, random, single

pytestmark = pytest.mark.parametrize("memory", ["buffer", "texture"])
NAN, INF = np.nan, np.inf


def between_convolutions(body, shape, **constants):
    """Puts `body`, from `a` to `b`, where its tensors may be textures: between two convolutions."""
    feeds, identity = {"x": random(*shape)}, np.eye(shape[1], dtype="float32")[..., None, None]
    mixing = identity + random(*identity.shape) / 4
    return graph(f"a = Conv(x, mix) {body} y = Conv(b, mix)", feeds, mix=mixing, **constants), feeds


def test_both_operands_broadcast(memory):
    feeds = {"p": random(2, 1, 5, 1), "q": random(6, 1, 3)}
    check(graph("d = Sub(p, q) y = Conv(d, w)", feeds, w=random(5, 6, 1, 1)), feeds, memory=memory)


def test_results_of_convolutions_broadcast_against_each_other(memory):
    body = """r = MaxPool<kernel_shape=[1, 7]>(a) c = MaxPool<kernel_shape=[5, 1]>(a) b = Sub(r, c)"""
    check(*between_convolutions(body, (1, 6, 5, 7)), memory=memory)


def test_an_output_also_feeds_a_fusable_op(memory):
    feeds = {"x": random(1, 3, 5, 5)}
    model = graph("c = Conv(x, w) r = Relu(c) y = Add(r, c)", feeds, "c r y", w=random(6, 3, 3, 3))
    check(model, feeds, memory=memory)


def test_inputs_constants_and_repeats_are_outputs(memory):
    feeds, weight = {"x": random(1, 3, 4, 4)}, random(3, 3, 1, 1)
    model = graph("y = Conv(x, w) again = Identity(y) same = Identity(x)", feeds, "x y again same w", w=weight)
    y = np.einsum("nchw,oc->nohw", feeds["x"], weight[..., 0, 0])
    check(model, feeds, [feeds["x"], y, y, feeds["x"], weight], memory=memory)


@pytest.mark.parametrize("padding", ["pads=[0, 2, 1, 0]", 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"'])
def test_uneven_padding(memory, padding):
    body = f"""c = Conv<{padding}, strides=[2, 1]>(a, w)
               b = MaxPool<{padding}, kernel_shape=[2, 3], strides=[1, 2]>(c)"""
    check(*between_convolutions(body, (1, 5, 8, 8), w=random(5, 5, 3, 4)), memory=memory)


@pytest.mark.parametrize(("include_pad", "divisors"), [(0, [2, 3, 3, 1]), (1, [3, 3, 3, 2])])
def test_average_pool_divides_a_ragged_edge_by_what_it_covers(memory, include_pad, divisors):
    x = random(1, 5, 6, 6)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 2), (1, 2)])
    sums = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2].sum((4, 5))
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    model, feeds = single("AveragePool", x, count_include_pad=include_pad, **window)
    check(model, feeds, [sums / np.outer(divisors, divisors).astype("float32")], memory=memory)


@pytest.mark.parametrize(
    ("rounding", "picked"),
    [("round_prefer_floor", [0, 1, 3, 4]), ("round_prefer_ceil", [0, 2, 3, 5]), ("ceil", [0, 2, 3, 5])],
)
def test_resize_breaks_ties_as_told(memory, rounding, picked):
    x = random(1, 4, 2, 6)
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    check(*single("Resize", x, None, None, [1, 4, 2, 4], **attributes), [x[..., picked]], memory=memory)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_by_fractional_scales(memory, mode):
    scales = np.array([1, 1, 0.7, 1.6], "float32")
    body = f'b = Resize<mode="{mode}">(a, "", scales)'
    check(*between_convolutions(body, (1, 5, 10, 7), scales=scales), memory=memory)


def test_conv_transpose_with_groups_dilation_and_output_padding(memory):
    body = "b = ConvTranspose<group=2, dilations=[2, 3], strides=[3, 2], output_padding=[2, 1], pads=[1, 0, 2, 3]>"
    constants = {"w": random(6, 3, 3, 2), "bias": random(6)}
    check(*between_convolutions(body + "(a, w, bias)", (2, 6, 4, 5), **constants), memory=memory)


def test_float16_sums_pass_65504(memory):
    feeds = {"x": (random(1, 4, 16, 16) * 100 + 1000).astype("float16")}
    body = "g = GlobalAveragePool(x) p = AveragePool<kernel_shape=[16, 16]>(x) m = ReduceMean(x) n = ReduceL2(x)"
    x = feeds["x"].astype("float64")
    expected = [*[x.mean((2, 3), keepdims=True)] * 2, x.mean(keepdims=True), np.sqrt((x * x).sum(keepdims=True))]
    check(graph(body, feeds, "g p m n"), feeds, [e.astype("float16") for e in expected], 1e-3, memory=memory)


def test_float16_variances_pass_65504(memory):
    feeds, ones = {"x": (random(1, 4, 6, 6) * 2000).astype("float16")}, np.ones(4, "float16")
    body = "i = InstanceNormalization(x, ones, zeros) l = LayerNormalization<axis=2>(x, one)"
    x = feeds["x"].astype("float64")
    normal = ((x - x.mean((2, 3), keepdims=True)) / x.std((2, 3), keepdims=True)).astype("float16")
    model = graph(body, feeds, "i l", ones=ones, zeros=ones * 0, one=np.ones((6, 6), "float16"))
    check(model, feeds, [normal, normal], 1e-3, memory=memory)


def test_nan_and_infinity_pass_through_max_and_clip(memory):
    x = np.resize(np.array([NAN, INF, -INF, 1, -7], "float32"), (1, 4, 3, 5))
    feeds = {"x": x, "z": x.swapaxes(2, 3).reshape(x.shape).copy()}
    body = "hi = Max(x, z) lo = Min(x, z) c = Clip(x, low, high) r = Relu(x) m = ReduceMax<axes=[1]>(z)"
    model = graph(body, feeds, "hi lo c r m", opset=17, low=np.float32(-2), high=np.float32(6))
    z = feeds["z"]
    expected = [np.maximum(x, z), np.minimum(x, z), x.clip(-2, 6), np.maximum(x, 0), z.max(1, keepdims=True)]
    check(model, feeds, expected, memory=memory)


def test_nan_and_infinity_pass_through_softmax(memory):
    x = np.array([[0, -INF, 0], [1, NAN, 2], [1, INF, 2], [-INF] * 3, [3e38, -3e38, 0]], "float32")
    expected = np.array([[0.5, 0, 0.5], *[[NAN] * 3] * 3, [1, 0, 0]], "float32")
    check(*single("Softmax", x[None, None]), [expected[None, None]], memory=memory)


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_integer_division_and_modulo_of_negatives(memory, dtype):
    feeds = {"a": np.array([7, -7, 7, -7, -6, 0], dtype), "b": np.array([2, 2, -2, -2, 3, -5], dtype)}
    model = graph("q = Div(a, b) m = Mod(a, b) f = Mod<fmod=1>(a, b)", feeds, "q m f")
    expected = [[3, -3, -3, 3, -2, 0], [1, 1, -1, -1, 0, 0], [1, -1, 1, -1, 0, 0]]
    check(model, feeds, list(np.array(expected, dtype)), memory=memory)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("terms", "fed"), [(258, 1), (258, 2), (259, 1), (259, 2), (1001, 1)])
def test_integer_products_are_exact_on_both_sides_of_what_float32_holds(memory, precision, terms, fed):
    """258 products of 255 by 255 are the most that stay below 2²⁴."""
    a, b = np.full((3, terms), 255, np.uint8), np.full((terms, 5), 255, np.uint8)
    a[1, ::2], b[::3, 2] = 254, 1
    expected = a.astype(np.int32) @ b
    check(*single("MatMulInteger", a, b, fed=fed), [expected], memory=memory, precision=precision)
    convolution = single("ConvInteger", a[:, :, None, None], b.T[:, :, None, None], fed=fed)
    check(*convolution, [expected[:, :, None, None]], memory=memory, precision=precision)


def test_halves_are_rounded_to_nearest(layers_apart, memory):
    """OpenCL lets `write_imagef` round towards zero."""
    feeds, identity = {"x": random(1, 4, 16, 16)}, np.eye(4, dtype="float32")[..., None, None]
    rounded = feeds["x"].astype("float16").astype("float32")
    check(
        graph("a = Conv(x, w) y = Conv(a, w)", feeds, w=identity), feeds, [rounded], 0, memory=memory, precision="fp16"
    )
