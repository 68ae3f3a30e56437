"""What kernels for mobile GPUs do differently: half arithmetic, short formulas, borders and grids without division."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support import drivers
from support.generator.settings import RandomCompiler, Settings
from support.networks import Network
from support.onnx_graphs import graph, random, reference, run
from support.shaped import run_shaped

from texelc.compiler.builder.values import reciprocal
from texelc.compiler.driver import Compiler
from texelc.compiler.settings.targets import BUILT_IN
from texelc.plans.catalogue import Catalogue
from texelc.runtime.format.request import Request
from texelc.runtime.model import Model
from texelc.runtime.statistics import statistics


def sources(model, feeds, target, **options):
    request = Request({name: array.shape for name, array in feeds.items()})
    return [kernel.source for kernel in Compiler(model, target, **options).specialise(request).plan.kernels]


def three_convolutions():
    net = Network((1, 8, 9, 10))
    return net.model(net.conv(net.conv(net.conv("x", 24), 24), 8)), net.feeds


def test_only_a_target_with_the_extension_multiplies_in_half():
    mali = BUILT_IN["mali-g610"]
    without = replace(mali, features=tuple(each for each in mali.features if each != "fp16"))
    assert without != mali
    for target, precision, in_half in (mali, "fp16", True), (mali, "fp32", False), (without, "fp16", False):
        assert any("real4" in text for text in sources(*three_convolutions(), target, precision=precision)) == in_half


@pytest.mark.parametrize("board", ["mali-g610", "adreno-650"])
def test_half_arithmetic_runs_with_the_extension_and_without(each_device, board):
    model, feeds = three_convolutions()
    target = replace(BUILT_IN[board], features=("fp16",))
    compiler = Compiler(model, target, precision="fp16")
    with Model(Catalogue(compiler.signature, compiler), each_device) as compiled:
        (actual,), (expected,) = compiled.run(feeds).values(), reference(model, feeds)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=4e-3 * np.abs(expected).max())


def test_a_long_sum_of_halves_does_not_stall(device):
    """In half, a total of 2,048 would no longer notice a term of 1."""
    feeds = {"x": np.ones((8, 4096), np.float32)}
    model = graph(
        "a = Softmax<axis = 0>(x)  b = MatMul(a, w)  y = ReduceMax(b)", feeds, w=np.full((4096, 16), 8, np.float32)
    )
    assert "real4" in sources(model, feeds, BUILT_IN["mali-g610"], precision="fp16")[1].partition("__kernel")[2]
    np.testing.assert_array_equal(run(model, feeds, device=device, target="mali-g610", precision="fp16")[0], 4096)


@pytest.mark.parametrize("layer", [{}, {"group": 8}, {"dilation": 2, "pads": (3, 0)}])
def test_the_border_of_an_image_is_its_padding(device, layer):
    drivers.needs(device, "image_from_buffer")
    net = Network((1, 4, 7, 32))
    model = net.model(net.conv(net.node("Exp", [net.conv("x", 8)]), 8, **layer))
    compiler = RandomCompiler(model, device, Settings("mobile", "texture", image_from_buffer=True))
    compiler.without = ("layers",)
    with Model(Catalogue(compiler.signature, compiler), device) as compiled:
        (actual,), (expected,) = compiled.run(net.feeds).values(), reference(model, net.feeds)
    assert "bordered, (int2)" in compiler.program.plan.kernels[-1].source
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("divisor", [3, 7, 12, 49, 56, 1000, 1021])
@pytest.mark.parametrize("largest", [10, 3135, 30_000])
def test_a_reciprocal_divides_every_number_in_its_range(divisor, largest):
    (factor, shift), numbers = reciprocal(divisor, largest), np.arange(largest + 1, dtype=np.int32)
    np.testing.assert_array_equal(numbers * np.int32(factor) >> shift, numbers // divisor)


def test_there_is_no_reciprocal_where_the_product_would_overflow():
    assert reciprocal(7, 1 << 30) is None


def test_the_erf_of_a_gelu_in_fp32_keeps_its_stated_error(device):
    x = np.linspace(-8, 8, 4001, dtype=np.float32)
    model = graph("y = Gelu(x)", feeds := {"x": x})
    assert "erf(" not in sources(model, feeds, BUILT_IN["mali-g610"])[0]
    expected = x * (1 + np.vectorize(math.erf)(x.astype(float) / math.sqrt(2))) / 2
    assert (np.abs(run_shaped(device, model, feeds, "mali")[0] - expected) <= 2e-7 * np.abs(x)).all()


@pytest.mark.parametrize(("name", "function"), [("Exp", np.exp), ("Tanh", np.tanh)])
def test_a_short_formula_is_right_to_the_last_place_of_a_half(device, name, function):
    x = np.float32([-np.inf, -6e4, *np.linspace(-9, 9, 4001), *np.geomspace(1e-4, 0.1, 93)]).reshape(-1, 64)
    model = graph(f"a = {name}(x)  y = MatMul(a, eye)", feeds := {"x": x}, eye=np.eye(64, dtype=np.float32))
    assert f"{name.lower()}(" not in "".join(sources(model, feeds, BUILT_IN["mali-g610"], precision="fp16"))
    (actual,) = run_shaped(device, model, feeds, "mali", precision="fp16")
    np.testing.assert_allclose(actual, function(x.astype(float)), rtol=2.0**-10)


def test_an_unfolded_stem_keeps_its_weight_in_half():
    feeds = {"x": random(8, 3, 128, 128)}
    model = graph("a = Conv<strides = [2, 2]>(x, w)  y = GlobalMaxPool(a)", feeds, w=random(64, 3, 7, 7))
    desktop = BUILT_IN["desktop-gpu"]
    target = replace(desktop, features=(*desktop.features, "ptx_mma", "ptx_async_copy", "ptx_shuffle"))
    plan = Compiler(model, target, precision="fp16").specialise(Request({"x": feeds["x"].shape})).plan
    assert any("mma.sync" in kernel.source for kernel in plan.kernels)
    assert statistics(plan)["weight_bytes"] < 4 * 64 * 3 * 7 * 7
