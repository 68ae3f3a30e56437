"""What ONNX's own cases leave out: old opsets, rare attributes, constant operands and long axes."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, int4
from support.onnx_graphs import check, graph, random, reference, run, single

X = random(2, 4, 5, 6)
F32 = np.float32


def case(op_type, *operands, **keywords):
    return pytest.param(*single(op_type, *operands, **keywords), id=f"{op_type}-{keywords.get('opset', 21)}")


def layer(gates, directions, states):
    weights = [random(directions, gates * 3, width) for width in (4, 3)]
    starts = [random(directions, 2, 3, seed=seed) for seed in range(states)]
    return random(3, 2, 4), *weights, random(directions, gates * 6), np.int32([3, 2]), *starts


def quantized(*shape, dtype="uint8"):
    return (random(*shape) * 60).astype("int64").astype(dtype)


OLD_OPSETS = [
    case("Softmax", X, opset=7),
    case("LogSoftmax", X, opset=11, axis=2),
    case("Hardmax", X, opset=11, axis=-2),
    case("Clip", X, opset=7, min=-0.5),
    case("Pad", X, opset=7, pads=[0, 0, 1, -1, 0, 0, -2, 2], value=3.0),
    case("Slice", X, opset=9, starts=[1, -4], ends=[9, -1], axes=[1, 3]),
    case("Split", X, opset=11, outputs=2, axis=-1, split=[1, 5]),
    case("Squeeze", X[:1, :, :1], opset=11, axes=[-2]),
    case("TopK", X, opset=9, outputs=2, k=2),
    case("ReduceSum", X, opset=11, axes=[0, -1], keepdims=0),
    case("Upsample", X, opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
    case("Resize", X, F32([1, 1, 0.6, 0.75]), opset=10),
    case("Resize", X, F32([1, 1, 0.6, 1.7]), opset=10),
    case("Resize", X, F32([]), F32([]), [2, 4, 7, 3], opset=11, coordinate_transformation_mode="tf_half_pixel_for_nn"),
    case("BatchNormalization", X, *np.abs(random(4, 4, 5, 6)), opset=7, spatial=0),
]
RARE = [
    case("Conv", random(2, 6, 11), random(4, 3, 3), random(4), group=2, dilations=[2], pads=[3, 1]),
    case("Conv", random(1, 2, 4, 5, 4), random(3, 2, 2, 3, 2), fed=2, strides=[2, 1, 2], auto_pad="SAME_LOWER"),
    case("ConvTranspose", X, random(4, 2, 1, 2), strides=[3, 3]),
    case("ConvTranspose", X, random(4, 1, 3, 3), fed=2, group=4, dilations=[2, 1], pads=[5, 0, 0, 3]),
    case("ConvTranspose", X, random(4, 2, 3, 4), strides=[2, 2], auto_pad="SAME_LOWER"),
    case("ConvTranspose", X, random(4, 2, 3, 4), strides=[2, 2], output_shape=[10, 11]),
    case("MaxPool", X, outputs=2, kernel_shape=[2, 3], pads=[1, 0, 0, 2], dilations=[2, 1]),
    case("MaxPool", quantized(1, 2, 5, 5), kernel_shape=[2, 2], pads=[1] * 4),
    case("Pad", X, [0, 0, 3, -2, 0, 0, 4, 3], mode="reflect"),
    case("Slice", X, [-1, 9], [-99, 1], [3, 2], [-2, -1]),
    case("Gather", X, [[-1, 0], [2, -5]], fed=2, axis=2),
    case("ScatterElements", quantized(3, 4), [[0, 2, 2, 0]] * 2, quantized(2, 4), fed=3, reduction="max"),
    case("CumSum", random(2, 1100, dtype="int32"), 1, exclusive=1, reverse=1),
    case("TopK", random(2, 700, dtype="int32"), [40], outputs=2),
    case("TopK", random(300, 2), [300], outputs=2, axis=0, largest=0),
    case("ArgMin", random(3, 500, dtype="int32"), axis=1, select_last_index=1),
    case("Einsum", random(2, 3, 4), random(4, 5), random(1, 5, 3), fed=3, equation="...ij,jk,...ki->k..."),
    case("Einsum", random(3, 3, 2), random(4), fed=2, equation="iib,a"),
    case("Pow", np.int64([3, -2, 7]), np.int64([30, 5, 0]), fed=2),
    case("Pow", F32([-1, -1, -2, -2, 0]), np.int64([2**24 + 1, 2**24 + 2, 3, -1, 0]), fed=2),
    case("Attention", X, X, X, fed=3, opset=23, softcap=-1.0),
    case("LSTM", *layer(4, 2, 2), random(2, 9), fed=5, outputs=3, hidden_size=3, direction="bidirectional", clip=0.9),
    case("LSTM", *layer(4, 1, 2), outputs=3, hidden_size=3, input_forget=1),
    case("GRU", *layer(3, 1, 1), outputs=2, hidden_size=3, direction="reverse", linear_before_reset=1),
    case("RNN", *layer(1, 1, 1), outputs=2, hidden_size=3, activations=["LeakyRelu"], activation_alpha=[0.3]),
    case("MatMul", random(4, 5), random(2, 5, 3)),
    case("MatMulInteger", quantized(2, 5, 33), quantized(33, 7), np.uint8(200), quantized(7)),
    case(
        "ConvInteger", quantized(1, 4, 5, 5), quantized(6, 2, 3, 3), np.uint8(131), np.uint8(7), group=2, pads=[1] * 4
    ),
    case("QuantizeLinear", X * 9, np.abs(random(2, 4, 5, 2)), quantized(2, 4, 5, 2), axis=3, block_size=4),
    case("MatMul", random(3, 0), random(0, 2), fed=2),
    case("Concat", random(2, 0), random(2, 3), random(2, 0), fed=3, axis=1),
]


@pytest.mark.parametrize(("model", "feeds"), OLD_OPSETS + RARE)
def test_matches_onnxruntime(model, feeds):
    check(model, feeds)


def test_unsigned_integers_keep_their_order():
    feeds = {"a": np.uint64([2**64 - 1, 3, 2**63]), "b": np.uint64([2, 2**63 + 1, 5])}
    model = graph("q = Div(a, b) g = Greater(a, b) m = ReduceMax(a) f = Cast<to=1>(a)", feeds, "q g m f")
    a, b = feeds.values()
    check(model, feeds, [a // b, a > b, a.max(keepdims=True), a.astype("float32")])


def test_nan_is_the_largest_for_top_k_and_arg_max():
    feeds = {"x": F32([1, np.nan, np.inf, np.nan])}
    model = graph("v, i = TopK(x, k) a = ArgMax(x)", feeds, "i a", k=[3])
    check(model, feeds, [np.int64([1, 3, 2]), np.int64([1])])


def test_a_batched_scan_of_opset_8_runs_backwards():
    feeds = {"s": random(2, 3), "x": random(2, 4, 3)}
    body = """last, y = Scan<num_scan_inputs=1, directions=[1], body=step (float[3] a, float[3] b)
              => (float[3] c, float[3] d) { c = Add(a, b) d = Neg(c) }>("", s, x)"""
    check(graph(body, feeds, "last y", opset=8), feeds)


def test_constants_of_types_that_kernels_lack_are_decoded_on_the_host():
    feeds, codes = {"x": random(3, 4)}, random(4, 2, dtype="int8").clip(-8, 7)
    constants = {"q": codes.astype(int4), "scale": F32([0.5, 2]), "b": np.array([1.5, -2], bfloat16)}
    model = graph("w = DequantizeLinear(q, scale) p = MatMul(x, w) c = Cast<to=1>(b) y = Add(p, c)", feeds, **constants)
    check(model, feeds, [feeds["x"] @ (codes * F32([0.5, 2])) + F32([1.5, -2])])


def test_the_result_is_the_same_whether_it_folds_or_not():
    body = "d = Div(a, b) m = Mod(a, b) c = CumSum(d, axis) g = Gather(c, m) y = Where(keep, g, a)"
    operands = {"a": np.int64([-7, 7, -9, 4]), "b": np.int64([2, -3, 4, 3]), "keep": np.array([1, 1, 1, 0], bool)}
    on_device = graph(body, operands, axis=0)
    expected = reference(on_device, operands)
    np.testing.assert_array_equal(run(on_device, operands), expected)
    np.testing.assert_array_equal(run(graph(body, {}, axis=0, **operands), {}), expected)


def test_a_crop_of_everything_to_the_same_size_changes_nothing():
    x, attributes = random(2, 42), {"coordinate_transformation_mode": "tf_crop_and_resize", "nearest_mode": "floor"}
    check(*single("Resize", x, F32([0, 0, 1, 1]), None, [2, 42], **attributes), [x])


@pytest.mark.parametrize(("opset", "visible"), [(23, 5), (24, 1)])
def test_an_attention_mask_of_one_key_broadcasts_until_opset_24_pads_it(opset, visible):
    q, k, v = random(1, 2, 3, 4), random(1, 2, 5, 4), random(1, 2, 5, 4, seed=1)
    (expected,) = reference(*single("Attention", q, k[:, :, :visible], v[:, :, :visible], fed=3, opset=23))
    expected[:, :, 1] = 0
    check(*single("Attention", q, k, v, [[True], [False], [True]], fed=4, opset=opset), [expected])


def test_one_hot_takes_no_unsigned_index_for_a_negative_one():
    check(*single("OneHot", np.uint64([2**64 - 1, 2]), 3, F32([0, 1])), [F32([[0, 0, 0], [0, 0, 1]])])


@pytest.mark.parametrize("condition", ["d = Less(i, four)", "d = Less(next, four)", "d = Not(c)"])
def test_a_loop_without_a_trip_count_ends_by_its_condition(condition):
    feeds, signature = {"x": F32([1, 2])}, "(int64 i, bool c, int64 n, float[2] s) => (bool d, int64 next, float[2] t)"
    body = f'm, y = Loop<body = turn {signature} {{ next = Add(n, one) t = Add(s, s) {condition} }}>("", go, one, x)'
    check(graph(body, feeds, "m y", go=True, one=1, four=4), feeds)
