"""A run of layers in one kernel gives what its layers give apart."""

import numpy as np
import pytest
from support.comparison import planned
from support.generator.settings import RandomCompiler, Settings
from support.memory import dirty_memory
from support.networks import Network
from support.onnx_graphs import graph, random, reference
from support.shaped import SHAPES, run_shaped

from texelc.compiler.driver import Compiler
from texelc.compiler.passes.regions import fuse_layers
from texelc.compiler.settings.targets import BUILT_IN
from texelc.plans.catalogue import Catalogue
from texelc.runtime.format import steps
from texelc.runtime.format.request import Request
from texelc.runtime.model import Model
from texelc.runtime.statistics import statistics


@pytest.fixture
def always(monkeypatch):
    """Joins every run that can be, whatever it would cost."""
    for name in "MARGIN", "MARGIN_FOR_MEMORY":
        monkeypatch.setattr(fuse_layers, name, 1e3)
    monkeypatch.setattr(fuse_layers, "COSTLY_MATH", set())


def block(net, x, wide=22, kernel=3, stride=1, **window):
    """The Sigmoid turns a zero into a half, so padding that went through it would show."""
    y = net.node("Sigmoid", [net.conv(x, wide, 1)])
    y = net.node("Relu", [net.conv(y, None, kernel, stride, group=wide, **window)])
    return net.conv(y, net.shapes[x][1], 1)


RUNS = {
    "residual block": lambda net: net.add(block(net, "x"), "x"),
    "strided": lambda net: block(net, "x", 40, 5, 2),
    "dilated, with uneven pads": lambda net: block(net, "x", dilation=2, pads=(3, 0)),
    "convolution and max pool": lambda net: net.pool(net.node("Neg", [net.node("Exp", [net.conv("x", 9, stride=2)])])),
    "convolution and mean pool": lambda net: net.pool(net.conv("x", 17), "AveragePool", 3, 1),
    "depthwise and pointwise": lambda net: net.conv(net.conv("x", group=6), 19, 1),
    "two products": lambda net: net.conv(net.node("Exp", [net.conv("x", 21)]), 5, 1),
}


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def check_joined(device, name, shape, tolerance=1e-5, **settings):
    net = Network((2, 6, 13, 11))
    model = net.model(RUNS[name](net))
    with dirty_memory():
        (actual,) = run_shaped(device, model, net.feeds, shape, schedule="layers", **settings)
    assert_close(actual, reference(model, net.feeds)[0], tolerance)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", RUNS)
def test_each_kind_of_run_with_a_random_config(always, device, name, shape):
    check_joined(device, name, shape, configs=len(name))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_default_config_on_each_driver(always, each_device, shape):
    check_joined(each_device, "residual block", shape)


@pytest.mark.parametrize("memory", ["buffer", "texture"])
def test_in_half_on_a_mobile_gpu(always, device, memory):
    check_joined(device, "residual block", "mali", 5e-3, precision="fp16", memory=memory)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_small_mlp(always, device, shape):
    feeds = {"x": random(3, 23, 10)}
    body = "a = MatMul(x, u)  b = Add(a, bias)  c = Softplus(b)  d = MatMul(c, v)  y = Add(d, x)"
    model = graph(body, feeds, u=random(10, 37), bias=random(37), v=random(37, 10))
    assert_close(run_shaped(device, model, feeds, shape, schedule="layers")[0], reference(model, feeds)[0])


@pytest.mark.parametrize("shape", SHAPES)
def test_runs_work_in_stripes(always, device, shape):
    net = Network((1, 3, 61, 9))
    x = net.conv(net.conv("x", 16), 16)
    model = net.model(net.conv(block(net, net.add(block(net, x), x), stride=2), 2))
    compiler = RandomCompiler(model, device, Settings(shape, optimize="size"))
    with dirty_memory(), Model(Catalogue(compiler.signature, compiler), device) as compiled:
        assert_close(*compiled.run(net.feeds).values(), reference(model, net.feeds)[0])
    plan = compiler.program.plan
    names = [plan.kernels[launch.kernel].name for launch in steps.launches(plan)]
    assert names.count("layers") > sum(kernel.name == "layers" for kernel in plan.kernels)


@pytest.mark.parametrize("shape", SHAPES)
def test_an_infinity_reaches_only_the_pixels_that_read_it(always, device, shape):
    net = Network((1, 4, 12, 12))
    model = net.model(net.conv(net.conv(net.conv("x", 10, 1), group=10), 3, 1))
    net.feeds["x"][0, 1, 0, 11] = np.inf
    (actual,) = run_shaped(device, model, net.feeds, shape, schedule="layers")
    assert np.argwhere(~np.isfinite(actual).all(1)[0]).tolist() == [[0, 10], [0, 11], [1, 10], [1, 11]]


def test_a_tensor_that_is_an_output_too_leaves_the_kernel(always):
    net = Network((1, 6, 8, 8))
    inner = net.conv("x", 12, 1)
    model = net.model(net.conv(net.conv(inner, group=12), 4, 1), inner)
    plan = Compiler(model, BUILT_IN["cpu"]).specialise(Request({"x": net.shapes["x"]})).plan
    assert [plan.kernels[launch.kernel].name for launch in plan.steps] == ["conv", "layers"]


@pytest.mark.parametrize(("target", "launches"), [("cpu", 26), ("mali-g610", 30), ("adreno-650", 30)])
def test_mobilenetv2_takes_few_launches(target, launches):
    stats = statistics(planned("mobilenetv2", BUILT_IN[target]))
    assert stats["launches"] <= launches
    assert target != "cpu" or stats["activation_bytes"] <= 1_400_000


def test_the_smallest_plan_of_mobilenetv2_takes_few_launches():
    stats = statistics(planned("mobilenetv2", BUILT_IN["cpu"], optimize="size"))
    assert stats["activation_bytes"] <= 600_000 and stats["launches"] <= 150


@pytest.mark.parametrize(("target", "launches"), [("cpu", 1), ("mali-g610", 2)])
def test_an_exponential_keeps_layers_apart_on_a_mobile_gpu(monkeypatch, target, launches):
    monkeypatch.setattr(fuse_layers, "MARGIN", 1e3)
    net = Network((2, 6, 13, 11))
    compiler = Compiler(net.model(RUNS["two products"](net)), BUILT_IN[target])
    assert statistics(compiler.specialise(Request({"x": net.shapes["x"]})).plan)["launches"] == launches
