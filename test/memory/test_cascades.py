from dataclasses import replace

import numpy as np
import pyopencl.array
import pytest
from support.counting import counting
from support.memory import needed_bytes, planned_bytes, run_dirty
from support.networks import Network
from support.onnx_graphs import graph, random, reference

import texelc
from texelc.compiler.driver import Compiler
from texelc.compiler.kernels.contraction.tiled.product import Tiled, TiledConfig
from texelc.compiler.settings import targets
from texelc.runtime.format.request import Request
from texelc.runtime.opencl import description

CPU = targets.resolve("cpu")
ROW = 8 * 16 * 4
"""The bytes of one row of eight channels and sixteen columns."""


def awkward_network():
    """A batch of two through a dilation, uneven pads, a residual block and a stride, at a prime height."""
    net = Network((2, 3, 37, 9))
    x = net.conv("x", 8, dilation=2, pads=(3, 0))
    x = net.add(net.conv(net.conv(x, group=8), kernel=1), x)
    return net.model(net.conv(net.pool(x), 5)), net.feeds


def chain(height=64, layers=3):
    net, x = Network((1, 8, height, 16)), "x"
    for _ in range(layers):
        x = net.conv(x)
    return net.model(x), {"x": net.shapes["x"]}


@pytest.mark.parametrize("memory", ["buffer", "texture"])
def test_the_smallest_plan_is_right_on_each_driver(layers_apart, each_device, memory):
    model, feeds = awkward_network()
    stats = run_dirty(model, feeds, reference(model, feeds), device=each_device, memory=memory, optimize="size")
    plain = planned_bytes(model, {"x": feeds["x"].shape}, description.describe(each_device), memory=memory)
    assert stats["activation_bytes"] < plain / 2
    assert stats["kernels"] == 5 < stats["launches"]
    assert max(stats["usage"][memory]) <= stats["activation_bytes"]


@pytest.mark.parametrize(("mode", "height"), [("nearest", 96), ("nearest", 72), ("linear", 96), ("cubic", 20)])
def test_a_resize_joins_a_cascade(device, mode, height):
    net = Network((1, 3, 48, 16))
    model = net.model(net.conv(net.resize(net.conv("x", 8), height, mode), 2))
    stats = run_dirty(model, net.feeds, reference(model, net.feeds), device=device, optimize="size")
    assert stats["activation_bytes"] <= 12 * ROW


@pytest.mark.parametrize(
    "middle",
    [
        "b = Slice(a, start, end, axis, step)",
        "b = Slice(a, end, start, axis, back)",
        "b = Pad(a, pads, fill)",
        'b = Pad <mode = "reflect"> (a, pads)',
        "b = Concat <axis = 2> (a, x)",
        "b = Transpose <perm = [0, 1, 3, 2]> (a)",
        "m = ReduceMean(a, axis) b = Sub(a, m)",
        "b = ConvTranspose <strides = [2, 2]> (a, w)",
        "b = DepthToSpace <blocksize = 2> (wide)",
    ],
)
def test_rows_are_followed_through_data_movement(device, middle):
    feeds = {"x": random(1, 4, 24, 6)}
    numbers = {"start": [5], "end": [20], "axis": [2], "step": [2], "back": [-1], "pads": [0, 0, 3, 0, 0, 0, 2, 0]}
    weights = {"w": random(4, 4, 3, 3), "more": random(16, 4, 1, 1), "fill": np.float32(1.5)}
    body = f"a = Conv <pads = [1, 1, 1, 1]> (x, w) wide = Conv(x, more) {middle} y = Conv(b, w)"
    model = graph(body, feeds, **numbers, **weights)
    run_dirty(model, feeds, reference(model, feeds), device=device, optimize="size")


def test_products_run_in_stripes_of_their_rows(layers_apart, device):
    feeds = {"x": random(2, 50, 8)}
    model = graph("a = MatMul(x, up) b = Relu(a) y = MatMul(b, down)", feeds, up=random(8, 64), down=random(64, 8))
    stats = run_dirty(model, feeds, reference(model, feeds), device=device, memory_budget=5000)
    assert stats["activation_bytes"] == 2 * 9 * 64 * 4


def test_the_smallest_chain_keeps_three_rows_a_layer_and_computes_each_row_once():
    model, shapes = chain()
    plan = Compiler(model, CPU, optimize="size").specialise(Request(shapes)).plan
    assert [arena.size for arena in plan.arenas] == [2 * 3 * ROW]
    assert sum(end.value - first.value for *_, first, end in (step.arguments for step in plan.steps)) == 3 * 64


def test_a_larger_budget_buys_taller_stripes():
    model, shapes = chain()
    compilers = (Compiler(model, CPU, memory_budget=rows * ROW) for rows in (12, 36, 128))
    launches = [len(compiler.specialise(Request(shapes)).plan.steps) for compiler in compilers]
    assert launches == [17 + 17 + 16, 5 + 5 + 4, 3]


def test_only_the_layers_that_exceed_the_budget_are_cascaded():
    net = Network((1, 8, 64, 16))
    small = net.conv(net.conv(net.conv("x", 64, 1), 2, 1))
    plan = Compiler(net.model(net.conv(small)), CPU, memory_budget=200 * ROW).specialise(Request({"x": (1, 8, 64, 16)}))
    assert [step.nodes for step in plan.plan.steps if step.nodes[0] in ("Conv2", "Conv3")] == [("Conv2",), ("Conv3",)]


def test_a_budget_that_is_too_small_names_the_smallest_and_the_peak():
    model, shapes = chain()
    message = r'memory_budget of 1 KiB is too small: the smallest plan needs 3 KiB \(3072 bytes\), peaking at "Conv0"'
    with pytest.raises(texelc.Error, match=message):
        texelc.compile(model, target="cpu", memory_budget=1024)
    assert needed_bytes(lambda: planned_bytes(model, shapes, CPU, memory_budget=3071)) == 3072
    assert planned_bytes(model, shapes, CPU, memory_budget=3072) == 3072


def test_a_tensor_larger_than_any_allocation_is_cascaded_or_refused():
    small = replace(CPU, max_allocation=32 * ROW)
    assert planned_bytes(*chain(), small) <= 32 * ROW
    net = Network((1, 8, 64, 16))
    model = net.model(net.node("Softmax", [net.conv(net.conv("x"))], axis=2))
    with pytest.raises(texelc.Error, match=r'"Conv1" takes 32 KiB, the target allocates at most 16 KiB at once'):
        planned_bytes(model, {"x": net.shapes["x"]}, small)


@pytest.mark.parametrize(
    "options",
    [{}, {"optimize": "size"}, {"optimize": "size", "memory": "texture"}, {"weight_budget": 4096}],
    ids=["plain", "rings", "textures", "streamed"],
)
def test_the_statistics_are_what_reaches_the_driver(each_device, options):
    model, feeds = awkward_network()
    compiled = texelc.compile(model, device=each_device, **options)
    x, y = (cl_array(compiled, shape) for shape in (feeds["x"].shape, *compiled.stats()["outputs"].values()))
    with counting() as calls:
        compiled.bind({"x": x}, {compiled.outputs[0].name: y}).run().wait()
    stats = compiled.stats()
    assert sum(each.size for each in calls.allocations) == stats["activation_bytes"] + stats["weight_bytes"]
    assert len(calls.launches) == stats["launches"]
    if "weight_budget" not in options:
        assert calls.allocated(constant=True) == stats["weight_bytes"]


def cl_array(compiled, shape):
    return pyopencl.array.to_device(compiled.queue, np.zeros(shape, np.float32))


def test_stripes_that_may_end_before_a_barrier_are_right_on_each_driver(layers_apart, each_device):
    net, config = Network((1, 32, 8, 1)), {"rows": 7, "columns": 8, "group_rows": 7, "group_columns": 4, "split": 2}
    model = net.model(net.conv(net.conv("x", kernel=1), 17, kernel=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tiled, "is_suited", lambda _: True)
        patch.setattr(Tiled, "default", lambda _: TiledConfig(**config, depth=8, buffers=1, transpose=True))
        options = {"device": each_device, "target": "desktop-gpu", "memory_budget": 512}
        assert run_dirty(model, net.feeds, reference(model, net.feeds), **options)["launches"] > 2
