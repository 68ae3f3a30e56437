"""A state follows what the graph does with it, and a run that fails leaves it as it was."""

import numpy as np
import pytest
from support import exported
from support.onnx_graphs import parsed, random, reference

import texelc

pytestmark = pytest.mark.filterwarnings("ignore:the model is compiled again")


def test_a_state_that_becomes_empty_is_empty(device, tmp_path):
    """This framer gives whole frames of four samples, and carries the rest."""
    source = parsed(
        """g (float[1, n] x, float[1, p] past) => (float[1, m] y, float[1, q] present) {
            all = Concat<axis = 1>(past, x) count = Shape<start = 1>(all) rest = Mod(count, four) cut = Sub(count, rest)
            y = Slice(all, zero, cut, one) present = Slice(all, cut, count, one)
        }""",
        four=[4],
        zero=[0],
        one=[1],
    )
    model, samples = texelc.compile(source, device, state="auto"), np.arange(12, dtype=np.float32)[None]

    def frames(runner):
        state = runner.new_state()
        return np.hstack([runner.run({"x": each}, state)["y"] for each in np.hsplit(samples, [3, 4, 8, 10])])

    np.testing.assert_array_equal(frames(model), samples)
    np.testing.assert_array_equal(frames(exported.Exported(exported.build(model, tmp_path), device)), samples)


@pytest.mark.parametrize(
    "nodes",
    [
        "same = Identity(past) present = Concat<axis = 1>(same, x)",
        "beams = Gather(past, first) present = Concat<axis = 1>(beams, x)",
        "present = Concat<axis = 1>(x, past)",
        "a = Transpose<perm = [0, 2, 1]>(past) b = Transpose<perm = [0, 2, 1]>(x) c = Concat<axis = 2>(a, b) "
        "present = Transpose<perm = [0, 2, 1]>(c)",
    ],
)
def test_the_length_of_a_cache_that_does_not_grow_in_place(device, nodes):
    text = f"""g (float[1, n, 4] x, float[1, p, 4] past) => (float[1, t, 4] y, float[1, t, 4] present) {{
        {nodes} y = Neg(present)
    }}"""
    model = texelc.compile(parsed(text, first=[0]), device, state="auto")
    state = model.new_state()
    for count in 3, 1, 1:
        y = model.run({"x": random(1, count, 4)}, state)["y"]
    assert state.length == y.shape[1] == 5


@pytest.mark.parametrize("step", ["m = MatMul(h, w) a = Add(m, x)", "j = Concat<axis = 2>(h, x) a = MatMul(j, wide)"])
def test_the_name_of_an_axis_makes_no_cache(device, step):
    text = f"""g (float[1, b, 6] x, float[1, past_b, 6] h) => (float[1, c, 6] y, float[1, d, 6] hn) {{
        {step} hn = Tanh(a) y = Neg(hn)
    }}"""
    source, x = parsed(text, w=random(6, 6), wide=random(12, 6)), random(1, 1, 6)
    model = texelc.compile(source, device, state={"h": "hn"})
    with pytest.raises(texelc.InputError, match=r'the state "h" .* give its shape'):
        model.run({"x": x}, model.new_state())
    model = texelc.compile(source, device, state={"h": "hn"}, shapes={"x": x.shape, "h": x.shape})
    expected = reference(source, {"x": x, "h": 0 * x})[0]
    np.testing.assert_allclose(model.run({"x": x}, model.new_state())["y"], expected, atol=1e-5)


def test_a_cache_that_feeds_no_product_stays_in_fp32(device):
    text = """g (float[n] x, float[p] past) => (float[t] y, float[t] present) {
        present = Concat<axis = 0>(past, x) y = Sin(present)
    }"""
    model, x = texelc.compile(parsed(text), device, state="auto", precision="fp16"), np.float32([3001.3])
    np.testing.assert_allclose(model.run({"x": x}, model.new_state())["y"], np.sin(x), atol=1e-5)


FAILURES = {
    "a later index": "picked = Gather<axis = 2>(present, pick) y = Add(present, picked)",
    "its own index": "y = Neg(present)",
    "a size": "total = ReduceSum<keepdims = 0>(present) m = Mul(total, nothing) z = Cast<to = 7>(m) r = Add(pick, z) "
    "shape = Concat<axis = 0>(r, rest) y = Reshape(present, shape)",
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_run_that_fails_takes_back_its_write(device, failure, tmp_path):
    source = parsed(
        f"""g (float[2, 3, 2, 4] x, int64[2] at, int64[1] pick, float[2, 3, 6, 4] past)
            => (y, float[2, 3, 6, 4] present) {{
            present = TensorScatter(past, x, at) {FAILURES[failure]}
        }}""",
        24,
        nothing=np.float32(0),
        rest=[-1],
    )
    model = texelc.compile(source, device, state="auto")
    good = [{"x": random(2, 3, 2, 4, seed=n), "at": np.array([n, 4 - n]), "pick": np.array([2])} for n in (0, 4)]
    bad = {"x": random(2, 3, 2, 4), "at": np.array([1, 5 if failure == "its own index" else 3]), "pick": np.array([7])}
    past = reference(source, good[0] | {"past": np.zeros((2, 3, 6, 4), np.float32)})[1]
    expected = reference(source, good[1] | {"past": past})[0]
    model.run(good[0], model.new_state())
    for runner in exported.Exported(exported.build(model, tmp_path), device), model:
        runner.run(good[0], state := runner.new_state())
        with pytest.raises((texelc.Error, exported.Failure)):
            runner.run(bad, state)
        if runner is model:
            model.profile(bad | {"at": np.array([1, 3]), "pick": np.array([2])}, 2, state)
        np.testing.assert_allclose(runner.run(good[1], state)["y"], expected, atol=1e-6)


def test_a_token_past_the_vocabulary_adds_no_row(device, tmp_path):
    source = parsed(
        """g (int64[n] ids, float[p, 4] past) => (float[1, 4] y, float[t, 4] present) {
            rows = Gather(table, ids) present = Concat<axis = 0>(past, rows) y = ReduceSum(present, first)
        }""",
        table=(table := random(10, 4)),
        first=[0],
    )
    model = texelc.compile(source, device, state="auto", shapes={"ids": (range(1, 5),)})
    for runner in model, exported.Exported(exported.build(model, tmp_path), device):
        runner.run({"ids": np.array([1, 2])}, state := runner.new_state())
        with pytest.raises((texelc.InputError, exported.Failure), match="the index 10 "):
            runner.run({"ids": np.array([3, 10])}, state)
        np.testing.assert_allclose(
            runner.run({"ids": np.array([4])}, state)["y"][0], table[[1, 2, 4]].sum(0), atol=1e-6
        )
