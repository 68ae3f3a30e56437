import numpy as np
import pytest
from support.memory import needed_bytes, run_dirty
from support.networks import Network
from support.onnx_graphs import graph, random, reference

import texelc
from texelc.compiler.driver import Compiler
from texelc.compiler.settings import targets
from texelc.runtime.format.plan import Launch, Upload
from texelc.runtime.format.request import Request

WEIGHT = 16 * 16 * 9 * 4


def network():
    net, x = Network((1, 16, 24, 8)), "x"
    for _ in range(8):
        x = net.conv(x)
    return net.model(x), net.feeds


@pytest.mark.parametrize("weights", [1, 2, 5])
def test_streamed_weights_give_the_same_result(each_device, weights):
    model, feeds = network()
    stats = run_dirty(model, feeds, reference(model, feeds), device=each_device, weight_budget=weights * WEIGHT)
    assert stats["weight_bytes"] == weights * WEIGHT
    assert max(stats["usage"]["buffer:weight"]) == min(weights, 2) * WEIGHT


def test_an_upload_overlaps_the_launch_before_its_reader():
    model, feeds = network()
    compiler = Compiler(model, targets.resolve("cpu"), weight_budget=2 * WEIGHT)
    steps = compiler.specialise(Request({"x": feeds["x"].shape})).plan.steps
    assert [type(step) for step in steps] == [Upload, *[Upload, Launch] * 7, Launch]
    for upload, running, reader in zip(steps[1::2], steps[2::2], [*steps[4::2], steps[-1]], strict=False):
        assert upload.to in reader.arguments and upload.to not in running.arguments


def test_both_budgets_hold_together(device):
    model, feeds = network()
    options = {"weight_budget": 6 * WEIGHT, "memory_budget": 24000}
    stats = run_dirty(model, feeds, reference(model, feeds), device=device, **options)
    assert stats["weight_bytes"] <= 6 * WEIGHT and stats["activation_bytes"] <= 24000


def test_a_weight_with_several_readers_is_uploaded_for_each(device):
    feeds, weights = {"x": random(3, 32)}, {name: random(32, 32, seed=seed) / 6 for seed, name in enumerate("uvw")}
    model = graph(
        "a = MatMul(x, u) b = MatMul(a, v) c = MatMul(b, w) d = MatMul(c, u) y = MatMul(d, w)", feeds, **weights
    )
    assert run_dirty(model, feeds, reference(model, feeds), device=device, weight_budget=8192)["weight_bytes"] == 8192


@pytest.mark.parametrize("seed", range(3))
def test_the_smallest_weight_budget_is_named_and_can_be_met(seed):
    net, x = Network((1, 3, 4, 4)), "x"
    for channels in np.random.default_rng(seed).integers(1, 40, 3):
        x = net.conv(x, int(channels), 1)

    def weight_bytes(budget):
        return texelc.compile(net.model(x), target="cpu", weight_budget=budget).stats()["weight_bytes"]

    smallest = needed_bytes(lambda: weight_bytes(0))
    assert weight_bytes(smallest) == smallest == needed_bytes(lambda: weight_bytes(smallest - 1))


def test_a_result_never_replaces_a_streamed_weight(device):
    """It would keep the weight's slot taken, and the next upload would need room beyond the budget."""
    feeds, constants = {"x": random(8, 32)}, {"a": random(8, 32, seed=1), "b": random(32, 8)}
    model = graph("t = Sub(a, x)  u = Sin(t)  y = MatMul(u, b)", feeds, **constants)
    stats = run_dirty(model, feeds, reference(model, feeds), device=device, weight_budget=1024)
    assert stats["weight_bytes"] == 1024
