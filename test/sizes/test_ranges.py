"""One plan for a range of sizes, through the public API."""

import logging
import warnings

import numpy as np
import onnx
import pyopencl.array as cl_array
import pytest
from support import drivers
from support.counting import counting
from support.onnx_graphs import parsed, random, reference

import texelc
from texelc.runtime.format.files import artifact
from texelc.runtime.opencl import description
from texelc.tools.cli import main

TEXT = parsed(
    """g (float[batch, length, 16] x) => (float[batch, 16] y) {
        q = MatMul(x, w)
        k = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(q, k)
        weights = Softmax(scores)
        mixed = MatMul(weights, x)
        normed = LayerNormalization(mixed, gain)
        y = ReduceMean<keepdims = 0>(normed, axis)
    }""",
    w=random(16, 16) / 8,
    gain=random(16),
    axis=[1],
)
PICTURE = parsed(
    """g (float[n, 3, h, w] x) => (float[n, 8, ?, ?] y, float[n, 8, 1, 1] mean) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, filters)
        b = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a)
        y = Resize(b, , scales)
        mean = GlobalAveragePool(b)
    }""",
    filters=random(8, 3, 3, 3),
    scales=np.float32([1, 1, 2, 2]),
)
SENTENCES = {"x": (range(1, 5), range(1, 71), 16)}


def assert_right(model, source, *shape, tolerance=2e-5):
    feeds = {"x": random(*shape)}
    for actual, expected in zip(model.run(feeds).values(), reference(source, feeds), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def plans(model, folder):
    model.save(folder / "counted.texelc")
    return len(artifact.read(folder / "counted.texelc").programs)


@pytest.mark.parametrize("target", [None, "desktop-gpu", "mali-g610", "adreno-650"])
def test_one_artifact_serves_its_whole_range(device, target, tmp_path):
    if target == "adreno-650":
        drivers.needs(device, "image_from_buffer")
    assert plans(texelc.compile(TEXT, device, target, SENTENCES), tmp_path) == 1
    with texelc.load(tmp_path / "counted.texelc", device) as model:
        assert_right(model, TEXT, 2, 9, 16)
        for batch, length in (1, 1), (4, 70), (3, 17), (1, 64), (4, 1):
            assert_right(model, TEXT, batch, length, 16)
        with counting() as calls:  # Each tier has now been built.
            for batch, length in (4, 69), (2, 5), (1, 2), (3, 30):
                assert_right(model, TEXT, batch, length, 16)
        assert not calls.builds


@pytest.mark.parametrize("memory", ["buffer", "texture"])
def test_heights_and_widths(device, memory):
    shapes = {"x": (range(1, 3), 3, range(1, 40), range(1, 40))}
    with texelc.compile(PICTURE, device, shapes=shapes, memory=memory) as model:
        for n, h, w in (1, 1, 1), (2, 39, 39), (1, 8, 31), (2, 17, 2):
            assert_right(model, PICTURE, n, 3, h, w)


def test_a_size_outside_the_range_gets_a_short_error(device, tmp_path):
    texelc.compile(TEXT, device, shapes=SENTENCES).save(tmp_path / "m.texelc")
    with texelc.load(tmp_path / "m.texelc", device) as model:
        with pytest.raises(texelc.InputError, match=r"x=\[1, 71, 16\][^=]*x=\[1\.\.4, 1\.\.70, 16\]$"):
            model.run({"x": random(1, 71, 16)})
        assert_right(model, TEXT, 1, 70, 16)


def test_a_range_with_a_step_serves_only_its_members(device, tmp_path):
    texelc.compile(TEXT, device, shapes={"x": (1, range(8, 33, 8), 16)}).save(tmp_path / "m.texelc")
    with texelc.load(tmp_path / "m.texelc", device) as model:
        assert_right(model, TEXT, 1, 24, 16)
        with pytest.raises(texelc.InputError, match="in steps of 8"):
            model.run({"x": random(1, 25, 16)})


@pytest.mark.parametrize("size", [range(0), range(5, 1, -1), range(-1, 4)])
def test_a_range_without_sizes_is_refused(device, size):
    with pytest.raises(texelc.InputError, match='axis 1 of "x"'):
        texelc.compile(TEXT, device, shapes={"x": (1, size, 16)})


def test_a_second_shape_makes_a_general_plan_whose_bounds_grow(device, tmp_path):
    with texelc.compile(TEXT, device) as model:
        assert_right(model, TEXT, 1, 5, 16)
        assert model.stats()["ranges"] == {}
        assert_right(model, TEXT, 1, 9, 16)
        bound = model.stats()["ranges"]["x"][1][-1]
        for batch, length in (1, 1), (3, 33), (2, bound):
            assert_right(model, TEXT, batch, length, 16)
            assert model.stats()["ranges"]["x"][1][-1] == bound
        assert_right(model, TEXT, 1, bound + 1, 16)
        assert model.stats()["ranges"]["x"][1][-1] >= 4 * bound
        assert plans(model, tmp_path) <= 3
        model.specialise({}, shapes={"x": (2, 7, 16)})
        assert_right(model, TEXT, 2, 7, 16)
        assert model.stats()["ranges"] == {}


def test_memory_follows_the_size_and_not_the_bound(device):
    with texelc.compile(TEXT, device, shapes={"x": (1, range(1, 40_001), 16)}) as model, counting() as calls:
        assert_right(model, TEXT, 1, 10, 16)
        assert model.stats()["inputs"] == {"x": (1, 10, 16)}
        alignment = description.describe(device).alignment  # An arena grows in steps of so many rows.
        assert 0 < model.stats()["activation_bytes"] < 150 * alignment
    assert calls.allocated(constant=False) < 390 * alignment


def test_what_cannot_be_general_falls_back_or_is_refused(device, caplog):
    source = parsed(
        'g (float[1, 1, h, 6] x) => (y) { y = Resize<antialias = 1, mode = "linear">(x, , , sizes) }',
        sizes=[1, 1, 3, 3],
    )
    with texelc.compile(source, device) as model, caplog.at_level(logging.INFO, "texelc"):
        assert_right(model, source, 1, 1, 20, 6)
        with pytest.warns(UserWarning, match="compiled again for each new shape: .*antialias") as caught:
            for height in 30, 31:
                assert_right(model, source, 1, 1, height, 6)
        assert len(caught) == 1 and model.stats()["ranges"] == {}
    assert "no general plan" in caplog.text
    with pytest.raises(texelc.UnsupportedError, match="fixed scale"):
        texelc.compile(source, device, shapes={"x": (1, 1, range(8, 40), 6)})


def test_a_branch_on_a_size_gets_a_plan_for_each_side(device):
    source = parsed(
        """g (float[n] x) => (float[n] y) {
            count = Size(x)
            is_long = Greater(count, limit)
            y = If(is_long) <then_branch = a () => (float[] p) { p = Neg(x) },
                             else_branch = b () => (float[] q) { q = Abs(x) }>
        }""",
        limit=10,
    )
    with texelc.compile(source, device, shapes={"x": (range(1, 30),)}) as model:
        for size in 1, 10, 11, 29:
            assert_right(model, source, size)


def test_a_past_may_be_empty_and_joins_the_new_rows(device):
    source = parsed(
        """g (float[past, 4] before, float[new, 4] x) => (float[?, 4] y) {
            all = Concat<axis = 0>(before, x)
            y = Softmax<axis = 0>(all)
        }"""
    )
    with texelc.compile(source, device, shapes={"before": (range(40), 4), "x": (range(1, 9), 4)}) as model:
        for past, new in (0, 1), (39, 8), (5, 1):
            feeds = {"before": random(past, 4), "x": random(new, 4)}
            np.testing.assert_allclose(model.run(feeds)["y"], reference(source, feeds)[0], atol=1e-6)


def test_bindings_of_several_sizes_share_one_plan(device, tmp_path):
    with texelc.compile(TEXT, device, shapes=SENTENCES) as model:
        arrays = [random(2, 30, 16), random(4, 70, 16), random(1, 3, 16)]
        results = [cl_array.empty(model.queue, (len(x), 16), np.float32) for x in arrays]
        pairs = list(zip(arrays, results, strict=True))
        bindings = [model.bind({"x": cl_array.to_device(model.queue, x)}, {"y": y}) for x, y in pairs]
        for binding, (x, y) in zip(bindings, pairs, strict=True):
            binding.run().wait()
            np.testing.assert_allclose(y.get(), reference(TEXT, {"x": x})[0], atol=1e-5)
        assert plans(model, tmp_path) == 1


@pytest.mark.parametrize(
    "op",
    [
        texelc.PointwiseOp("Twice", "2 * x", domain="mine"),
        texelc.PythonOp("Twice", lambda x: 2 * x, domain="mine"),
    ],
    ids=["pointwise", "python"],
)
def test_custom_ops(device, op):
    source = parsed("g (float[n, 3] x) => (float[n, 3] y) { a = Neg(x) b = mine.Twice(a) y = Relu(b) }")
    with texelc.compile(source, device, shapes={"x": (range(1, 50), 3)}, custom_ops=[op]) as model:
        for x in random(1, 3), random(49, 3), random(7, 3):
            np.testing.assert_array_equal(model.run({"x": x})["y"], np.maximum(-2 * x, 0))
        assert model.stats()["ranges"]


def test_the_tuner_takes_ranges(device, tmp_path):
    shapes, records = {"x": (1, range(1, 30), 16)}, tmp_path / "m.tuning"
    assert texelc.tune(TEXT, records, 4, device=device, shapes=shapes)["problems"]
    with texelc.compile(TEXT, device, shapes=shapes, tuning=records) as model:
        assert_right(model, TEXT, 1, 23, 16)


def test_the_command_line_takes_ranges(device, tmp_path, capsys):
    onnx.save(TEXT, source := str(tmp_path / "m.onnx"))
    saved = str(tmp_path / "m.texelc")
    assert main(["compile", source, "--shape", "x=1..4x2..70:2x16", "-o", saved]) == 0
    with texelc.load(saved, device) as model:
        assert model.stats()["ranges"] == {"x": (range(1, 5), range(2, 71, 2), 16)}
    assert main(["run", saved, "--shape", "x=3x40x16"]) == 0
    assert main(["run", source, "--shape", "x=1..4x1..70x16", "--check"]) == 0
    assert main(["run", saved, "--shape", "x=5x40x16"]) == 1
    assert "1..4" in capsys.readouterr().err


@pytest.mark.parametrize("open_axis", ["depth", "width"])
def test_attention_whose_heads_have_an_open_depth(device, open_axis):
    source = parsed(
        """g (float[5, depth] q, float[depth, 7] k, float[7, width] v) => (float[5, width] y) {
            scores = MatMul(q, k)
            weights = Softmax(scores)
            y = MatMul(weights, v)
        }"""
    )

    def shapes(size):
        depth, width = (size, 4) if open_axis == "depth" else (4, size)
        return {"q": (5, depth), "k": (depth, 7), "v": (7, width)}

    model = texelc.compile(source, device, shapes=shapes(range(2, 20)))
    for size in 2, 11, 19:
        feeds = {name: random(*shape) for name, shape in shapes(size).items()}
        np.testing.assert_allclose(model.run(feeds)["y"], reference(source, feeds)[0], atol=2e-5)


def test_the_pixels_of_a_strided_layer_may_be_flattened_at_any_size(device):
    """The smallest pictures leave no pixel. The product of both sides is in doubt only until those are cut off."""
    body = "c = Conv<strides = [4, 4], pads = [2, 2, 2, 2]>(x, w)  f = Reshape(c, flat)  y = Softmax(f)"
    source = parsed(f"g (float[1, 3, h, w_] x) => (y) {{ {body} }}", w=random(4, 3, 7, 7), flat=[1, 4, -1])
    with warnings.catch_warnings(action="error"), texelc.compile(source, device) as model:
        for sides in (20, 24), (33, 9), (3, 3), (50, 41):
            feeds = {"x": random(1, 3, *sides)}
            np.testing.assert_allclose(model.run(feeds)["y"], reference(source, feeds)[0], atol=1e-5)
