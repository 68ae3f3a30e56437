"""Resize by a given scale, along an axis whose size is open."""

import numpy as np
from support.counting import counting
from support.onnx_graphs import parsed, random, reference

import texelc

VOCODER = """g (float[1, n] x) => (pitch, phase) {
    pitch = Resize<mode = "nearest", nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(x, , up)
    frames = Resize<mode = "linear">(pitch, , down)
    phase = Resize<mode = "linear">(frames, , up)
}"""


def assert_right(model, source, *shape):
    feeds = {"x": random(*shape)}
    for actual, expected in zip(model.run(feeds).values(), reference(source, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, strict=True)


def test_a_large_scale_has_one_plan_although_float32_cannot_count_its_longest_result(device, tmp_path):
    source = parsed(VOCODER, up=np.float32([1, 300]), down=np.float32([1, 1 / 300]))
    texelc.compile(source, device, shapes={"x": (1, range(1, 1 << 20))}).save(tmp_path / "m.texelc")
    assert (tmp_path / "m.texelc").stat().st_size < 20 << 20
    with texelc.load(tmp_path / "m.texelc", device) as model:
        for length in 1, 7, 130:
            assert_right(model, source, 1, length)


def test_a_scale_that_float32_rounds_down_at_one_size_keeps_the_smaller_ones_open(device):
    """The rates are those of audio. At 2,880 samples the result is one shorter than their ratio says."""
    source = parsed("g (float[n] x) => (y) { y = Resize(x, , scale) }", scale=np.float32([22050 / 16000]))
    with texelc.compile(source, device) as model:
        for length in 2100, 2500:
            assert_right(model, source, length)
        with counting() as calls:
            assert_right(model, source, 2879)
        assert not calls.builds
        assert_right(model, source, 2880)
