"""Stripes and runs of layers with open sizes are right at every size, and save what they do with fixed ones."""

import numpy as np
import pytest
from support.comparison import model_path
from support.memory import dirty_memory
from support.onnx_graphs import parsed, random, reference
from zoo import upscaling

import texelc
from texelc.compiler.passes.regions import fuse_layers
from texelc.compiler.settings.targets import BUILT_IN
from texelc.runtime.format import general, steps
from texelc.runtime.model import contents_of
from texelc.runtime.statistics import statistics

NUMBERS = {"axis": [2], "pads": [0, 0, 3, 0, 0, 0, 2, 0], "twice": np.float32([1, 1, 2, 2])}
NUMBERS |= {"last": [-1], "first": [-(2**31)], "two": [2], "end": [2**31]}
WEIGHTS = {
    "w": random(4, 4, 3, 3) / 6,
    "more": random(16, 4, 1, 1),
    "each": random(16, 1, 3, 3),
    "less": random(4, 16, 1, 1),
}


def assert_right(model, source, x):
    (expected,), (actual,) = reference(source, {"x": x}), model.run({"x": x}).values()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("middle", "rolls"),
    [
        ("b = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(a)", True),
        ('b = Resize<mode = "linear">(a, , twice)', True),
        ('b = Pad<mode = "edge">(a, pads)', True),
        ("wide = Conv(a, more)  b = DepthToSpace<blocksize = 2>(wide)", True),
        ("b = ConvTranspose<strides = [2, 2]>(a, w)", True),
        ('b = Pad<mode = "reflect">(a, pads)', False),
        ("b = Slice(a, last, first, axis, last)", False),
        ("b = Concat<axis = 2>(x, a)", False),
    ],
)
def test_stripes_of_an_open_axis(layers_apart, device, middle, rolls):
    body = f"a = Conv<pads = [1, 1, 1, 1]>(x, w)  {middle}  y = Conv<pads = [1, 1, 1, 1]>(b, w)"
    source = parsed(f"g (float[1, 4, h, 6] x) => (y) {{ {body} }}", **NUMBERS, **WEIGHTS)
    with (
        dirty_memory(),
        texelc.compile(source, device, shapes={"x": (1, 4, range(4, 41), 6)}, optimize="size") as model,
    ):
        for height in range(4, 41):
            assert_right(model, source, random(1, 4, height, 6))
        most = model.stats()
        assert not rolls or most["activation_bytes"] < 4 * 40 * 6 * 4
        assert_right(model, source, random(1, 4, 4, 6))
        assert not rolls or model.stats()["launches"] < most["launches"] / 4


def test_stripes_made_unasked_give_way_to_a_plan_for_more_rows(layers_apart, device):
    body = "a = Conv<pads = [1, 1, 1, 1]>(x, w)  y = Conv<pads = [1, 1, 1, 1]>(a, w)"
    source = parsed(f"g (float[1, 4, h, 6] x) => (y) {{ {body} }}", **WEIGHTS)
    with dirty_memory(), texelc.compile(source, device, optimize="size") as model:
        for height in 20, 21, 42, 3, 43, 80:
            assert_right(model, source, random(1, 4, height, 6))
        assert model.stats()["ranges"] and model.stats()["activation_bytes"] < 4 * 20 * 6 * 4


@pytest.mark.parametrize("target", [None, "mali-g610", "desktop-gpu"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_run_of_layers_on_a_picture_of_any_size(monkeypatch, device, target, stride):
    monkeypatch.setattr(fuse_layers, "MARGIN", 1e3)
    monkeypatch.setattr(fuse_layers, "COSTLY_MATH", set())
    window = f"group = 16, pads = [1, 1, 1, 1], strides = [{stride}, {stride}]"
    body = f"a = Conv(x, more)  b = Sigmoid(a)  c = Conv<{window}>(b, each)  y = Conv(c, less)"
    source = parsed(f"g (float[n, 4, h, w] x) => (y) {{ {body} }}", **WEIGHTS)
    shapes = {"x": (range(1, 3), 4, range(1, 20), range(1, 20))}
    with dirty_memory(), texelc.compile(source, device, target, shapes, memory="buffer") as model:
        for batch, height, width in (1, 1, 1), (2, 19, 19), (1, 2, 18), (2, 17, 3), (1, 8, 8), (1, 9, 15):
            assert_right(model, source, random(batch, 4, height, width))
            assert model.stats()["launches"] == 1


def planned(source, shape, target, **options):
    return contents_of(texelc.compile(source, target=target, shapes={"input": shape}, **options)).programs[0].plan


def at_its_largest(plan):
    return statistics(general.exact_at(plan, {each.name: each.high for each in general.symbols_of(plan)}))


@pytest.mark.slow
def test_mobilenet_for_two_batch_sizes_is_nearly_as_lean_as_for_one():
    file, ranged = model_path("mobilenetv2"), (range(1, 3), 3, 224, 224)
    exact = statistics(planned(file, (1, 3, 224, 224), "cpu"))
    assert at_its_largest(planned(file, ranged, "cpu"))["launches"] <= exact["launches"] + 4
    assert at_its_largest(planned(file, ranged, "cpu", optimize="size"))["activation_bytes"] < 1e6


def test_an_upscaler_for_any_picture_up_to_1080p_fits_in_48_mib():
    shape = 1, 1, range(1, 1081), range(1, 1921)
    plan = planned(upscaling.espcn(), shape, BUILT_IN["mali-g610"], memory_budget=48 << 20)
    assert at_its_largest(plan)["activation_bytes"] <= 48 << 20
    assert not any(leaf.guards for leaf in steps.leaves_of(plan))
