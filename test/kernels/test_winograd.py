"""3×3 convolutions by Winograd's method give a direct convolution's results, wherever their tensors lie."""

import numpy as np
import pyopencl as cl
import pytest
from support import drivers
from support.generator.settings import RandomCompiler, Settings
from support.onnx_graphs import graph, random, reference
from support.shaped import run_shaped

import texelc
from texelc.compiler.driver import Compiler
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.kernels.selection import CONFIG
from texelc.compiler.pipeline import between, run_passes
from texelc.dialects.attributes import get
from texelc.dialects.context import mlir_context
from texelc.plans.catalogue import Catalogue
from texelc.runtime.format.request import Request
from texelc.runtime.model import Model

SHAPES = "cpu8", "cpu16", "desktop", "mobile"
CASES = {
    "odd sizes and channels": ((2, 19, 7, 9), 21, "pads = [1, 1, 1, 1]"),
    "uneven pads": ((1, 8, 6, 5), 8, "pads = [0, 2, 1, 0]"),
    "one pixel": ((3, 40, 3, 3), 5, "pads = [0, 0, 0, 0]"),
    "dilations": ((1, 12, 11, 13), 36, "pads = [2, 5, 2, 5], dilations = [2, 5]"),
}


def convolution(shape, outputs, attributes="pads = [1, 1, 1, 1]"):
    feeds = {"x": random(*shape)}
    body = f"c = Conv<{attributes}>(x, w, b)  y = LeakyRelu(c)"
    return graph(body, feeds, w=random(outputs, shape[1], 3, 3), b=random(outputs)), feeds


def needs_room(device, shape):
    if shape.startswith("cpu") and not device.type & cl.device_type.CPU:
        pytest.skip("a GPU has no room for a CPU's tiles in the private memory of all its work-items")


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.nanmax(np.abs(expected)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("case", CASES)
def test_it_matches_onnxruntime(device, shape, case):
    needs_room(device, shape)
    model, feeds = convolution(*CASES[case])
    (actual,) = run_shaped(device, model, feeds, shape, schedule="winograd", configs=len(case))
    assert_close(actual, reference(model, feeds)[0])


@pytest.mark.parametrize("shape", ["cpu16", "mobile"])
def test_a_nan_reaches_only_the_pixels_whose_window_holds_it(each_device, shape):
    model, feeds = convolution((1, 16, 8, 8), 16)
    feeds["x"][0, 3, 4, 1] = np.nan
    (actual,) = run_shaped(each_device, model, feeds, shape, schedule="winograd")
    assert np.isnan(actual).sum() == 16 * 9
    assert_close(actual, reference(model, feeds)[0])


def stack(height, width=20, dilation=1):
    feeds = {"x": random(1, 4, height, width)}
    attributes = f"pads = [{dilation}, 1, {dilation}, 1], dilations = [{dilation}, 1]"
    body = f"a = Conv<{attributes}>(x, u)  b = Conv<{attributes}>(a, v)  y = Conv<{attributes}>(b, w)"
    return graph(body, feeds, u=random(32, 4, 3, 3), v=random(32, 32, 3, 3), w=random(4, 32, 3, 3)), feeds


def test_in_textures(device):
    model, feeds = stack(9)
    (actual,) = run_shaped(device, model, feeds, "mobile", schedule="winograd", memory="texture")
    assert_close(actual, reference(model, feeds)[0])


@pytest.mark.parametrize(("shape", "dilation"), [("cpu16", 1), ("mobile", 2)])
def test_in_stripes(device, shape, dilation):
    needs_room(device, shape)
    model, feeds = stack(61, dilation=dilation)
    compiler = RandomCompiler(model, device, Settings(shape, schedule="winograd"), memory_budget=70_000)
    with Model(Catalogue(compiler.signature, compiler), device) as compiled:
        assert_close(compiled.run(feeds)["y"], reference(model, feeds)[0])
        assert compiled.stats()["launches"] > 6 and "winograd" in {each["schedule"] for each in compiler.chosen}


def test_one_plan_serves_all_picture_sizes():
    device = drivers.find("intel")
    weight = random(64, 64, 3, 3)

    def source(feeds):
        return graph("y = Conv<pads = [2, 1, 2, 1], dilations = [2, 1]>(x, w)", feeds, w=weight)

    open_source = source({"x": random(1, 64, 8, 8)})
    for port in (*open_source.graph.input, *open_source.graph.output):
        for dim, name in zip(port.type.tensor_type.shape.dim[2:], ("height", "width"), strict=False):
            dim.dim_param = name
    with texelc.compile(open_source, device=device, shapes={"x": (1, 64, range(1, 99), range(1, 99))}) as model:
        for size in (1, 1), (7, 12), (34, 5):
            feeds = {"x": random(1, 64, *size)}
            assert_close(model.run(feeds)["y"], reference(source(feeds), feeds)[0])
        assert model.stats()["weight_bytes"] == weight.nbytes * 16 // 9


def schedule_of(channels, size, target, **options):
    model, _ = convolution((1, channels, size, size), channels)
    with mlir_context():
        module, _ = Compiler(model, target, **options).import_model(Request({"x": (1, channels, size, size)}))
        run_passes(module, [*between(stop="configure"), between(start="configure")[0]])
        flow = Dataflow(module)
        return get(flow.dispatch(flow.calls[-1]).function, CONFIG)["schedule"]


@pytest.mark.parametrize("target", ["cpu", "mali-g610", "adreno-650"])
def test_it_is_chosen_by_cost(target):
    assert schedule_of(128, 56, target) == "winograd"
    assert schedule_of(4, 56, target) == "direct"


def test_a_weight_budget_keeps_the_smaller_weights():
    assert schedule_of(128, 56, "cpu", weight_budget=8 << 20) == "direct"
