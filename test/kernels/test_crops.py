"""Products that store a crop of their result: transposed convolutions, and convolutions of enlarged pictures."""

import numpy as np
import pytest
from support import drivers
from support.onnx_graphs import graph, parsed, random, reference

import texelc


def run(device, source, feeds, **options):
    """Checks the model, and returns its statistics."""
    model = texelc.compile(source, device, drivers.unchained(device), **options)
    expected = reference(source, feeds)[0]
    np.testing.assert_allclose(model.run(feeds)["y"], expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    return model.stats()


@pytest.mark.parametrize("memory", ["buffer", "texture"])
@pytest.mark.parametrize(
    ("scales", "kernel", "pads"),
    [
        ((2, 2), (3, 3), [1, 1, 1, 1]),
        ((2, 1), (5, 2), [3, 0, 0, 1]),
        ((3, 2), (4, 3), [0, 2, 4, 1]),
        ((2,), (3,), [1, 1]),
    ],
)
def test_a_picture_is_convolved_before_its_pixels_are_repeated(device, scales, kernel, pads, memory):
    feeds = {"x": random(2, 5, *(35, 31) if len(kernel) == 2 else (143,))}
    body = f'u = Resize(x, "", s)  c = Conv<pads = {pads}>(u, w, b)  r = Relu(c)  y = Conv(r, v)'
    weights = {"w": random(8, 5, *kernel), "b": random(8), "v": random(3, 8, *[1] * len(kernel))}
    source = graph(body, feeds, s=np.float32([1, 1, *scales]), **weights)
    stats = run(device, source, feeds, memory=memory)
    plain = 2 * reference(source, feeds)[0].size // 3 * weights["w"].size
    assert stats["launches"] == 2 and stats["flops"] < 0.9 * plain


def test_a_padded_transposed_convolution_and_its_residual_are_one_launch(device):
    feeds = {"x": random(1, 6, 5, 7), "z": random(1, 10, 10, 14)}
    body = "c = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w, b)  a = Add(c, z)  y = Sigmoid(a)"
    assert run(device, graph(body, feeds, w=random(6, 10, 4, 4), b=random(10)), feeds)["launches"] == 1


def test_a_crop_along_the_transposed_columns_of_a_product(device):
    feeds = {"x": random(3, 9, 20)}
    body = "p = MatMul(x, w)  t = Transpose<perm = [0, 2, 1]>(p)  s = Slice(t, a, b, c)  y = Tanh(s)"
    ends = {"a": np.int64([1, 3]), "b": np.int64([3, 18]), "c": np.int64([0, 1])}
    assert run(device, graph(body, feeds, w=random(20, 21), **ends), feeds)["launches"] == 1


def test_one_plan_serves_enlarged_pictures_of_any_size(device):
    source = parsed(
        'g (float[1, 3, h, w] x) => (y) { u = Resize(x, "", s)  c = Conv<pads = [1, 1, 1, 1]>(u, k)  y = Relu(c) }',
        s=np.float32([1, 1, 2, 2]),
        k=random(8, 3, 3, 3),
    )
    model = texelc.compile(source, device, shapes={"x": (1, 3, range(1, 4000), range(1, 4000))})
    for height, width in (1, 1), (5, 18), (33, 2):
        feeds = {"x": random(1, 3, height, width)}
        np.testing.assert_allclose(model.run(feeds)["y"], reference(source, feeds)[0], atol=1e-5)
    assert sum(each.flops for each in model.profile(feeds)[0]) == 2 * (34 * 3) * (4 * 8) * (2 * 2 * 3)
