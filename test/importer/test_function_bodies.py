"""The ops that the standard defines by a function body, at the sizes and in the types that such bodies overlook."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.onnx_graphs import check, parsed, random, reference, run, single

import texelc


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [(1, 3, 4, 5), (2, 1, 1, 3), (1, 1, 2, 1, 3)], ids=str)
def test_an_affine_grid_with_axes_of_one_element(size, align_corners):
    theta = random(size[0], len(size) - 2, len(size) - 1)
    model, feeds = single("AffineGrid", theta, np.int64(size), align_corners=align_corners)
    with np.errstate(divide="ignore"):
        check(model, feeds, ReferenceEvaluator(model).run(None, feeds))


def test_one_plan_warps_and_crops_pictures_of_every_size(device, tmp_path):
    source = parsed(
        """g (float[n, 2, 3] theta, float[n, 1, h, w] x) => (grid, cut) {
            size = Shape(x)  grid = AffineGrid(theta, size)  cut = CenterCropPad<axes = [2, 3]>(x, wanted)
        }""",
        wanted=np.int64([4, 3]),
    )
    batch, side = range(1, 4), range(1, 9)
    texelc.compile(source, device, shapes={"theta": (batch, 2, 3), "x": (batch, 1, side, side)}).save(tmp_path / "m")
    with texelc.load(tmp_path / "m", device) as model:
        for n, h, w in (1, 1, 8), (3, 7, 2), (2, 4, 1):
            feeds = {"theta": random(n, 2, 3), "x": random(n, 1, h, w)}
            for actual, expected in zip(model.run(feeds).values(), reference(source, feeds), strict=True):
                np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


def test_a_crop_takes_a_shape_of_int32():
    x = random(7, 2)
    check(*single("CenterCropPad", x, np.int32([4, 5])), reference(*single("CenterCropPad", x, np.int64([4, 5]))))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_variance_survives_a_large_mean(dtype):
    x = (random(4, 2, 5, 5) + 1000).astype(dtype)
    centred = x - x.mean((0, 2, 3), float, keepdims=True)
    expected = centred / centred.std((0, 2, 3), keepdims=True)
    check(*single("MeanVarianceNormalization", x, opset=13), [expected.astype(dtype)], tolerance=1e-3)


@pytest.mark.parametrize("loss", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_a_mean_loss_in_float16_over_more_pixels_than_that_can_count(loss):
    scores, labels, weights = -np.abs(random(1, 2, 300, 300)), np.zeros((1, 300, 300), "int64"), np.float32([1, 2])
    (expected,) = reference(*single(loss, scores, labels, weights, opset=13))
    made = single(loss, np.float16(scores), labels, np.float16(weights), opset=13, fed=2)
    check(*made, [expected.astype("float16")], tolerance=2e-3)


@pytest.mark.parametrize(
    ("op_type", "operands", "keywords"),
    [
        ("SoftmaxCrossEntropyLoss", (random(3, 5), np.int64([4, 0, 1])), {"opset": 13}),
        (
            "LinearAttention",
            random(3, 1, 2, 8),
            {"opset": 27, "q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"},
        ),
    ],
)
def test_bfloat16_stays_bfloat16(op_type, operands, keywords):
    narrow = [each.astype(ml_dtypes.bfloat16) if each.dtype.kind == "f" else each for each in operands]
    expected = ReferenceEvaluator((made := single(op_type, *operands, outputs=2, **keywords))[0]).run(None, made[1])
    for actual, wanted in zip(run(*single(op_type, *narrow, outputs=2, **keywords)), expected, strict=True):
        assert actual.dtype == ml_dtypes.bfloat16
        np.testing.assert_allclose(actual.astype("float32"), wanted, rtol=0, atol=2**-6 * np.abs(wanted).max())


def test_a_body_that_needs_a_fixed_size_says_so():
    source = parsed("g (float[1, c, 6] x, float[c, 1, 3] w) => (y) { y, last = CausalConvWithState(x, w) }", opset=27)
    with pytest.raises(texelc.UnsupportedError, match="more of its sizes are fixed"):
        texelc.compile(source, shapes={"x": (1, range(1, 5), 6), "w": (range(1, 5), 1, 3)})
