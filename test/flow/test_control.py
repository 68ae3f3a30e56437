"""Branches and loops that are decided during a run, and recurrent layers of any length."""

import numpy as np
import pytest
from support.counting import counting
from support.onnx_graphs import check, graph, parsed, random, reference, single
from support.shaped import SHAPES, run_shaped

import texelc

BRANCH = """
    total = ReduceSum<keepdims = 0>(x)
    is_positive = Greater(total, zero)
    inner = If(is_positive) <
        then_branch = yes () => (a) { a = MatMul(x, w) },
        else_branch = no () => (b) { t = Tanh(x) b = Concat<axis = 0>(t, x) }
    >
    y = Neg(inner)
"""
GROWING = """
    y, peaks = Loop(, go, x) <
      body = turn (int64 i, bool on, float[?] state) => (bool more, float[?] next, float peak) {
        half = Mul(state, factor)
        peak = ReduceMax<keepdims = 0>(half)
        last = Unsqueeze(peak, axis)
        next = Concat<axis = 0>(half, last)
        more = Greater(peak, one)
    }>
"""


def assert_right(model, source, feeds):
    for actual, expected in zip(model.run(feeds).values(), reference(source, feeds), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def saved(source, device, folder, **options):
    """An artifact cannot compile, so it shows that one plan serves all the runs."""
    texelc.compile(source, device, **options).save(folder / "m.texelc")
    return texelc.load(folder / "m.texelc", device)


def test_a_branch_on_computed_data(device, tmp_path):
    source = graph(BRANCH, {"x": random(3, 4)}, zero=np.float32(0), w=random(4, 7))
    with saved(source, device, tmp_path) as model:
        for shift in 5, -5, 5:
            assert_right(model, source, {"x": random(3, 4) + shift})


def test_a_loop_that_its_data_ends_and_whose_state_grows(device, tmp_path):
    source = graph(GROWING, {"x": random(3)}, "y peaks", go=True, factor=np.float32(0.9), one=np.float32(1), axis=[0])
    with saved(source, device, tmp_path) as model:
        for start in 0.5, 3.0, 1e6, 2.0:
            assert_right(model, source, {"x": np.float32([0, start, 1])})


@pytest.mark.parametrize("turns", [0, 1, 7])
def test_nested_loops_with_a_computed_count(device, turns):
    body = """
        peak = ReduceMax<keepdims = 0>(x)
        count = Cast<to = 7>(peak)
        y, rows = Loop(count, , x) <body = outer (int64 i, bool c, float[2] a) => (bool d, float[2] b, float[2] row) {
            d = Identity(c)
            b = Loop(i, , a) <body = inner (int64 j, bool e, float[2] p) => (bool f, float[2] q) {
                f = Identity(e)
                step = Cast<to = 1>(j)
                s = Add(p, step)
                q = Sub(s, x)
            }>
            row = Neg(b)
        }>"""
    feeds = {"x": np.float32([turns, -1])}
    check(graph(body, feeds, "y rows"), feeds, device=device)


def test_a_scan_of_any_length_has_one_body(device, tmp_path):
    source = parsed(
        """g (float[4] start, float[n, 4] x) => (float[4] last, float[4, n] y) {
            last, y = Scan(start, x) <
                num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
                body = step (float[4] state, float[4] row) => (float[4] next, float[4] out) {
                    mixed = MatMul(state, w)
                    total = Add(mixed, row)
                    next = Tanh(total)
                    out = Neg(next)
                }>
        }""",
        w=random(4, 4) / 4,
    )
    with saved(source, device, tmp_path, shapes={"x": (range(1, 6000), 4)}) as model:
        for length in 1, 2, 5000, 33:
            assert_right(model, source, {"start": random(4), "x": random(length, 4)})
        assert model.stats()["kernels"] <= 6


def layer(name, steps, batch, hidden, ways=2, lengths=None, **attributes):
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[name]
    weights = [random(ways, gates * hidden, size) / size**0.5 for size in (5, hidden)]
    states = [random(ways, batch, hidden, seed=seed) for seed in range(1 + (name == "LSTM"))]
    attributes = {"direction": "bidirectional", "hidden_size": hidden} | attributes
    operands = random(steps, batch, 5), *weights, random(ways, 2 * gates * hidden), lengths, *states
    return single(name, *operands, outputs=1 + len(states), **attributes)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("name", "attributes"),
    [("RNN", {"ways": 1, "direction": "reverse"}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})],
)
def test_a_recurrent_layer_in_one_kernel(device, shape, name, attributes):
    model, feeds = layer(name, 9, 3, 37, lengths=np.int32([9, 1, 4]), **attributes)
    results = run_shaped(device, model, feeds, shape, schedule="recurrent", configs=len(name))
    for actual, expected in zip(results, reference(model, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_an_unusual_layer_is_repeated_by_the_host(device):
    model, feeds = layer("LSTM", 200, 2, 6, lengths=np.int32([200, 50]), clip=0.7)
    assert texelc.compile(model, device).stats()["launches"] < 50
    check(model, feeds, device=device)


def test_two_bidirectional_layers_take_a_few_kernels_at_any_length(device):
    source = parsed(
        """g (float[n, 1, 512] x) => (float[n, 2, 1, 256] y) {
            a = LSTM<hidden_size = 256, direction = "bidirectional">(x, w, r, b)
            t = Transpose<perm = [0, 2, 1, 3]>(a)
            joined = Reshape(t, shape)
            y = LSTM<hidden_size = 256, direction = "bidirectional">(joined, w, r, b)
        }""",
        w=random(2, 1024, 512) / 20,
        r=random(2, 1024, 256) / 20,
        b=random(2, 2048),
        shape=[0, 0, -1],
    )
    with texelc.compile(source, device, shapes={"x": (range(1, 5001), 1, 512)}) as model:
        for length in 1, 100, 1000:
            with counting() as calls:
                assert_right(model, source, {"x": random(length, 1, 512)})
            assert len(calls.launches) <= 12
