"""Results written in place, or straight into a concatenation."""

import pytest
from support import drivers
from support.memory import run_dirty
from support.networks import Network
from support.onnx_graphs import graph, random, reference

import texelc

TENSOR = 8 * 12 * 8 * 4


def check(net, *outputs, device):
    model = net.model(*outputs)
    return run_dirty(model, net.feeds, reference(model, net.feeds), device=device, target=drivers.unchained(device))


def test_a_residual_sum_replaces_its_skip_connection(each_device):
    net = Network((1, 8, 12, 8))
    skip = net.conv("x")
    y = net.conv(net.add(net.conv(net.conv(skip)), skip))
    assert check(net, y, device=each_device)["activation_bytes"] == 2 * TENSOR


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_a_concatenation_costs_no_launch_and_no_memory(device, axis):
    net = Network((1, 8, 12, 8))
    left = net.conv("x")
    stats = check(net, net.conv(net.concat(left, net.conv(left), axis=axis)), device=device)
    assert (stats["launches"], stats["activation_bytes"]) == (3, 2 * TENSOR)


def test_a_dense_block_grows_in_one_buffer(each_device):
    net = Network((2, 3, 12, 8))
    x = net.conv("x", 5)
    for growth in (3, 6, 2):
        x = net.concat(x, net.conv(x, growth))
    stats = check(net, net.conv(x, 4), device=each_device)
    assert (stats["launches"], stats["activation_bytes"]) == (5, 4 * TENSOR)


def test_a_part_outlives_its_concatenation(device):
    net = Network((1, 8, 12, 8))
    left = net.conv("x")
    later = net.conv(net.conv(net.concat(left, net.pool("x", stride=1)), 8))
    check(net, net.conv(net.add(net.conv(later), left)), device=device)


def test_producers_write_into_an_output(device):
    net = Network((1, 8, 12, 8))
    stats = check(net, net.concat(net.conv("x", 3), net.node("Softmax", ["x"])), device=device)
    assert (stats["launches"], stats["activation_bytes"]) == (2, 0)


def test_a_repeated_operand_is_copied(device):
    net = Network((1, 8, 12, 8))
    twice = net.conv("x")
    assert check(net, net.conv(net.concat(twice, twice)), device=device)["launches"] == 3


def test_a_dense_block_lies_in_one_buffer(device):
    feeds = {"x": random(1, 8, 9, 9)}
    layers = (
        f"all{n} = Concat<axis = 1>({', '.join(f'a{k}' for k in range(n))}) a{n} = Conv(all{n}, w{n})"
        for n in range(2, 20)
    )
    weights = {f"w{n}": random(8, 8 * n, 1, 1) / n for n in range(1, 20)}
    source = graph(f"a0 = Conv(x, w1) a1 = Conv(a0, w1) {' '.join(layers)}", feeds, "a19", **weights)
    assert texelc.compile(source, target="cpu").stats()["launches"] == 20
    run_dirty(source, feeds, reference(source, feeds), device=device)
