"""The quantised ops that onnxruntime's tools write, against onnxruntime."""

import platform

import numpy as np
import pytest
from onnx import helper
from support.onnx_graphs import check, random, reference, run, single

import texelc


def codes(*shape, dtype="uint8", seed=0):
    """Weights keep to 7 bits, since onnxruntime's products may saturate with more."""
    low, high = (0, 256) if dtype == "uint8" else (-64, 64)
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


F, ZERO = np.float32, np.uint8(121)
X, Y = (codes(2, 6, 5, 7), F(0.0213), ZERO), (codes(6, 1, 7, seed=1), F(0.0371), np.uint8(90))
RESULT, COLUMNS = (F(0.0431), np.uint8(101)), np.linspace(0.002, 0.004, 9, dtype="f")
ROUNDED = {
    "QLinearAdd": ((*X, *Y, *RESULT), {}),
    "QLinearMul": ((*X, *Y, *RESULT), {}),
    "QLinearSigmoid": ((*X, F(1 / 256), np.uint8(0)), {}),
    "QLinearLeakyRelu": ((*X, *RESULT), {"alpha": 0.3}),
    "QLinearSoftmax": ((*X, F(1 / 256), np.uint8(0)), {"opset": 13, "axis": 1}),
    "QLinearGlobalAveragePool": ((*X, F(0.00431), ZERO), {"channels_last": 1}),
    "QLinearAveragePool": ((*X, *RESULT), {"kernel_shape": [3, 3], "pads": [1] * 4}),
    "QLinearAveragePool past its padding": (
        (*X, F(0.00431), ZERO),
        {"kernel_shape": [3, 3], "strides": [3, 3], "ceil_mode": 1, "count_include_pad": 1},
    ),
    "QLinearSoftmax with an uneven scale": ((*X, F(0.0337), np.uint8(3)), {"opset": 13, "axis": 0}),
    "QGemm": (
        (
            codes(4, 33),
            *X[1:],
            codes(9, 33, dtype="int8"),
            COLUMNS,
            np.zeros(9, "i1"),
            np.arange(9, dtype="i4") * 99,
            *RESULT,
        ),
        {"transB": 1, "alpha": 0.7},
    ),
}


def assert_same_codes(model, feeds, device):
    """A tie may round either way, since the two compute in different orders."""
    (actual,), (expected,) = run(model, feeds, device=device), reference(model, feeds)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.abs(actual.astype(int) - expected).max() <= 1 and (actual != expected).mean() < 0.01


@pytest.mark.parametrize("name", ROUNDED)
def test_an_op_with_a_quantised_result(device, name):
    operands, attributes = ROUNDED[name]
    model, feeds = single(f"com.microsoft.{name.split()[0]}", *operands)
    model.graph.node[0].attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    assert_same_codes(model, feeds, device)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="onnxruntime rounds otherwise on Arm")
def test_every_sum_of_two_codes_rounds_as_in_onnxruntime(device):
    """With these scales, half of the sums are ties but for rounding."""
    a, b = np.indices((256, 256), np.uint8)
    operands = a, F(0.1), ZERO, b, F(0.3), np.uint8(90), F(0.2), np.uint8(101)
    check(*single("com.microsoft.QLinearAdd", *operands), device=device)


def test_concat_and_where(device):
    assert_same_codes(*single("com.microsoft.QLinearConcat", *RESULT, *X, X[0], *Y[1:], fed=3, axis=-2), device)
    assert_same_codes(*single("com.microsoft.QLinearWhere", random(5, 7) > 0, *X, *Y, *RESULT, fed=2), device)


def test_products_with_a_float_result(device):
    weight, bias = codes(33, 9, dtype="int8"), random(9)
    operands = codes(2, 4, 33), weight, X[1], COLUMNS, ZERO, None, bias
    check(*single("com.microsoft.MatMulIntegerToFloat", *operands), device=device)
    check(*single("com.microsoft.DynamicQuantizeMatMul", random(2, 4, 33), weight, COLUMNS, None, bias), device=device)


@pytest.mark.parametrize("has_segments", [True, False])
def test_an_embedding_with_its_norm(device, has_segments):
    ids, mask = np.int32([[3, 0, 10, 7], [1, 1, 9, 2]]), np.int32([[1, 1, 1, 0], [1, 1, 0, 0]])
    tables = [codes(11, 40), codes(6, 40, seed=1), codes(2, 40, seed=2), codes(40, seed=3), codes(40, seed=4)]
    scales, zeros = list(F([0.02, 0.01, 0.005, 0.01, 0.003])), list(np.uint8([121, 90, 130, 7, 200]))
    for parts in () if has_segments else (tables, scales, zeros):
        parts[2] = None
    operands = ids, ids % 2 if has_segments else None, *tables, mask, *scales, *zeros
    check(*single("com.microsoft.QEmbedLayerNormalization", *operands, fed=2, outputs=2), device=device)


PRODUCT = codes(4, 33), codes(33, 9, dtype="int8")


@pytest.mark.parametrize(
    ("name", "operands", "message"),
    [
        ("MatMulIntegerToFloat", (*PRODUCT, np.ones((4, 1), "f"), COLUMNS, None, None, random(9)), "a bias is not"),
        ("DynamicQuantizeMatMul", (random(33), PRODUCT[1], COLUMNS[None]), r"scales of shape \[1, 9\]"),
        ("QGemm", (PRODUCT[0], *X[1:], PRODUCT[1], F(0.1), np.int8(0), None, F(0.1)), "only together"),
    ],
)
def test_a_form_that_onnxruntime_does_not_compute_as_defined_is_refused(name, operands, message):
    with pytest.raises(texelc.UnsupportedError, match=message):
        run(*single(f"com.microsoft.{name}", *operands))


@pytest.mark.parametrize("lengths", [None, np.int32([6, 0, 2])])
def test_an_lstm_is_within_the_rounding_that_onnxruntime_adds(device, lengths):
    weights = codes(2, 5, 32, dtype="int8"), codes(2, 8, 32, dtype="int8", seed=1)
    steps = F([0.01, 0.007]), np.zeros(2, "i1")
    operands = random(6, 3, 5), *weights, random(2, 64), lengths, *random(2, 2, 3, 8) / 2, None, *steps, *steps
    attributes = {"hidden_size": 8, "direction": "bidirectional"}
    model, feeds = single("com.microsoft.DynamicQuantizeLSTM", *operands, outputs=3, **attributes)
    check(model, feeds, tolerance=2e-2, device=device)
