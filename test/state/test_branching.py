"""`State.copy` and `State.select`, in Python and in C, against onnxruntime with its tensors rearranged by numpy."""

import numpy as np
import pytest
from support import exported
from support.counting import counting
from support.onnx_graphs import parsed, random, reference

import texelc

MIXED = parsed(
    """g (float[batch, 2, new, 8] x, float[batch, 2, past, 8] keys, float[3, batch, 8] h, float[1] steps)
        => (float[batch, 2, new, 8] y, float[batch, 2, all, 8] all_keys, float[3, batch, 8] hn, float[1] more) {
        all_keys = Concat<axis = 2>(keys, x)
        mean = ReduceMean<keepdims = 0>(x, inner)  turned = MatMul(h, w)  sum = Add(turned, mean)  hn = Tanh(sum)
        more = Add(steps, one)
        first = ReduceSum<keepdims = 0>(hn, outer)  spread = Unsqueeze(first, inner)  query = Add(x, spread)
        t = Transpose<perm = [0, 1, 3, 2]>(all_keys)  scores = MatMul(query, t)  weights = Softmax(scores)
        mixed = MatMul(weights, all_keys)  y = Mul(mixed, more)
    }""",
    w=random(8, 8) / 3,
    inner=[1, 2],
    outer=[0],
    one=np.float32(1),
)
PAIRS = {"keys": "all_keys", "h": "hn", "steps": "more"}
BATCH = range(1, 7)
RANGES = {"x": (BATCH, 2, range(1, 9), 8), "keys": (BATCH, 2, range(600), 8), "h": (3, BATCH, 8)}


class InPython:
    def __init__(self, model):
        self.run, self.new_state = model.run, model.new_state
        self.copy_state, self.select_state = texelc.State.copy, texelc.State.select


@pytest.fixture(scope="module")
def model(device):
    return texelc.compile(MIXED, device, state=PAIRS, shapes=RANGES)


@pytest.fixture(scope="module", params=["Python", "C"])
def runner(request, model, device, tmp_path_factory):
    if request.param == "Python":
        return InPython(model)
    return exported.Exported(exported.build(model, tmp_path_factory.mktemp("c")), device)


def fresh(batch):
    shapes = {"keys": (batch, 2, 0, 8), "h": (3, batch, 8), "steps": (1,)}
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def step(runner, state, held, count, seed=0):
    """Checks one run, and returns what the state must then hold."""
    x = random(len(held["keys"]), 2, count, 8, seed=seed)
    expected, *after = reference(MIXED, {"x": x} | held)
    np.testing.assert_allclose(runner.run({"x": x}, state)["y"], expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    return dict(zip(held, after, strict=True))


def test_a_copy_goes_its_own_way(runner):
    step(runner, runner.copy_state(state := runner.new_state()), fresh(1), 2)
    held = step(runner, state, fresh(2), 5)
    copy = runner.copy_state(state)
    branches = [(state, held), (copy, held)]
    for turn in range(3):
        branches = [(each, step(runner, each, own, 1 + n, seed=turn)) for n, (each, own) in enumerate(branches)]


def test_a_selection_keeps_rows_in_its_order(runner):
    held = step(runner, state := runner.new_state(), fresh(1), 8)
    for turn, rows in enumerate([[0, 0, 0], [2, 2, 0], [1, 2, 0], [0, 1, 2], [2, 1, 0, 0, 1, 2], [4, 0], [1]]):
        runner.select_state(state, rows)
        held |= {"keys": held["keys"][rows], "h": held["h"][:, rows]}
        for _ in range(5):  # These are enough rows for a larger batch to need more memory.
            held = step(runner, state, held, 8, seed=turn)


def test_a_bad_selection_changes_nothing(runner):
    state = runner.new_state()
    with pytest.raises((texelc.InputError, exported.Failure), match="no batch before its first run"):
        runner.select_state(state, [0])
    held = step(runner, state, fresh(2), 3)
    for rows in [], [0, 2], [-1]:
        with pytest.raises((texelc.InputError, exported.Failure), match="row"):
            runner.select_state(state, rows)
    step(runner, state, held, 1)


def test_beams_stay_on_the_device(model):
    held = step(model, state := model.new_state(), fresh(3), 4)
    state.select(np.array([1, 0, 0]))
    with counting() as calls:
        state.select([2, 0, 1])
    assert not calls.allocations
    step(model, state, held | {"keys": held["keys"][[0, 1, 0]], "h": held["h"][:, [0, 1, 0]]}, 1)
    with pytest.raises(texelc.InputError, match="a list of one or more rows from 0 to 2"):
        state.select([0.5])


def test_a_fixed_batch_keeps_its_size(device):
    source = parsed(
        """g (float[2, 3, 4] x, int64[2] at, float[2, 9, 4] past) => (float[2, 9, 4] y, float[2, 9, 4] present) {
            present = TensorScatter(past, x, at)  y = Neg(present)
        }""",
        24,
    )
    model, feeds = texelc.compile(source, device, state="auto"), {"x": random(2, 3, 4), "at": np.array([0, 5])}
    past = -model.run(feeds, state := model.new_state())["y"]
    with pytest.raises(texelc.InputError, match='"past" always has 2'):
        state.select([1])
    state.select([1, 0])
    np.testing.assert_array_equal(model.run(feeds, state)["y"], reference(source, feeds | {"past": past[::-1]})[0])


def test_a_batch_that_the_shapes_do_not_tell_is_refused(device):
    source = parsed(
        "g (float[2, 2] x, float[2, 2] h) => (float[2, 2] y, float[2, 2] hn) { hn = Add(x, h) y = Neg(hn) }"
    )
    model = texelc.compile(source, device, state={"h": "hn"})
    model.run({"x": random(2, 2)}, state := model.new_state())
    with pytest.raises(texelc.UnsupportedError, match="which axis is the batch"):
        state.select([1, 0])
