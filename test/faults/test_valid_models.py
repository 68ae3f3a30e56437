"""Valid models run, on few plans. A fault of the compiler's own is never taken for a limit of general plans."""

import numpy as np
import pytest
from ml_dtypes import int4, uint2
from support.onnx_graphs import parsed, random, reference, run, single

import texelc
from texelc.compiler.passes.fuse import fuse
from texelc.runtime.model import contents_of

pytestmark = pytest.mark.filterwarnings("error")


def assert_runs(model, source, feeds):
    for actual, expected in zip(model.run(feeds).values(), reference(source, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


def test_axes_of_one_name_may_differ(device, tmp_path):
    source = parsed("g (float[n] a, float[n] b) => (float[n] y) { y = Concat<axis = 0>(a, b) }")
    model, every = texelc.compile(source, device), [(4, 4), (5, 5), (11, 0), (3, 7), (9, 2)]
    for a, b in every:
        assert_runs(model, source, {"a": random(a), "b": random(b)})
    assert model.stats()["ranges"]["a"][0] == range(1, 513)
    y = np.empty(5, np.float32)
    model.bind({"a": random(2), "b": random(3)}, {"y": y}).run().wait()
    np.testing.assert_array_equal(y, np.r_[random(2), random(3)])


def test_axes_of_one_name_that_the_graph_needs_equal_are_named(device):
    model = texelc.compile(parsed("g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"), device)
    with pytest.raises(texelc.InputError, match='the dimension "n" is 2 in "a" but 3 in "b"'):
        model.run({"a": random(2), "b": random(3)})


WHILE = """g (float[1] x) => (float[1] y, float[n, 1] rows) {{
    first = Less(x, limit) go = Squeeze(first)
    y, rows = Loop<body = turn (int64 i, bool c, float[1] v) => (bool d, float[1] w, float[1] row) {{
        w = Add(v, one) row = Neg(v) {} d = Squeeze(less)
    }}>("", {}, x)
}}"""


def test_a_loop_that_a_small_input_ends_has_one_plan(device):
    source = parsed(WHILE.format("less = Less(w, limit)", "yes"), one=np.float32(1), limit=np.float32(5000), yes=True)
    model = texelc.compile(source, device)
    for start in 0, 4999, 4990:
        assert_runs(model, source, {"x": np.float32([start])})
    assert len(contents_of(model).programs) == 1


@pytest.mark.parametrize("turns", [1, 2, 33, 5000])
def test_a_loop_that_its_counter_ends(device, turns):
    source = parsed(
        WHILE.format("less = Less(i, last)", "yes"), one=np.float32(1), limit=np.float32(0), yes=True, last=turns - 1
    )
    assert_runs(texelc.compile(source, device), source, {"x": np.float32([3])})


@pytest.mark.parametrize("op", ["Loop", "Scan"])
def test_loops_of_no_turns_one_and_many(device, op):
    step = "t = Add(s, r) row = Mul(t, t)"
    nodes = {
        "Scan": f"""Scan<num_scan_inputs = 1, body = b (float[3] s, float[3] r) => (float[3] t, float[3] row) {{
            {step}
        }}>(s0, x)""",
        "Loop": f"""Loop<body = b (int64 i, bool c, float[3] s) => (bool d, float[3] t, float[3] row) {{
            d = Identity(c) r = Gather(x, i) {step}
        }}>(count, "", s0)""",
    }
    text = f"shape = Shape(x) count = Gather(shape, zero) y, rows = {nodes[op]}"
    model = texelc.compile(
        parsed(f"g (float[n, 3] x, float[3] s0) => (float[3] y, float[n, 3] rows) {{ {text} }}", zero=0), device
    )
    for turns in 0, 1, 70, 2, 0:
        x, start = random(turns, 3), random(3)
        y, rows = model.run({"x": x, "s0": start}).values()
        np.testing.assert_allclose(y, start + x.sum(0), atol=1e-4)
        np.testing.assert_allclose(rows, (start + x.cumsum(0)) ** 2, atol=1e-3, strict=True)


def test_an_artifact_serves_all_that_its_model_has_run(device, tmp_path):
    source = parsed(
        "g (float[n] x) => (float[m] y) { i = ArgMax(x) j = ArgMin(x) end = Sub(j, two) y = Slice(x, i, end) }", two=[2]
    )
    every = [{"x": np.float32(x)} for x in ([1, -1, 2, 3], [5], np.r_[9, np.zeros(698), -9])]
    model = texelc.compile(source, device)
    for feeds in every:
        model.run(feeds)
    model.save(tmp_path / "m.texelc")
    for feeds in every:
        assert_runs(texelc.load(tmp_path / "m.texelc", device), source, feeds)


NEGATION = parsed("g (float[n] x) => (float[n] y) { y = Neg(x) }")


def test_a_bug_in_a_general_plan_is_not_hidden(device, monkeypatch):
    model = texelc.compile(NEGATION, device)
    model.run({"x": random(2)})
    monkeypatch.setattr(
        fuse, "_graph", lambda block, graph=fuse._graph: {}[0] if "size." in str(block) else graph(block)
    )
    with pytest.raises(KeyError):
        model.run({"x": random(3)})


@pytest.mark.parametrize("dtype", [int4, uint2])
def test_an_empty_input_of_narrow_integers(dtype):
    (y,) = run(*single("CastLike", np.float32([0, 1]), np.zeros(0, dtype), fed=2, opset=25))
    assert y.dtype == dtype and y.astype(int).tolist() == [0, 1]
