"""State on the device, against onnxruntime with the same tensors fed back by hand."""

import pickle

import numpy as np
import onnx
import pytest
from support.counting import counting
from support.onnx_graphs import parsed, random, reference

import texelc
from texelc.tools.cli import main

DECODER = parsed(
    """g (float[batch, 2, new, 8] x, float[batch, 2, past, 8] past_key, float[batch, 2, past, 8] past_value)
        => (float[batch, 2, new, 8] y, float[batch, 2, all, 8] present_key, float[batch, 2, all, 8] present_value) {
        key = MatMul(x, w)
        present_key = Concat<axis = 2>(past_key, key)
        present_value = Concat<axis = -2>(past_value, x)
        turned = Transpose<perm = [0, 1, 3, 2]>(present_key)
        scores = MatMul(x, turned)
        weights = Softmax(scores)
        y = MatMul(weights, present_value)
    }""",
    w=random(8, 8) / 8,
)
RECURRENT = parsed(
    """g (float[?, 6] x, float[2, ?, 6] h) => (float[?, 6] y, float[2, ?, 6] hn) {
        turned = MatMul(h, w)
        sum = Add(turned, x)
        hn = Tanh(sum)
        y = ReduceSum<keepdims = 0>(hn, axis)
    }""",
    w=random(6, 6) / 3,
    axis=[0],
)
EMPTY = {name: np.zeros((1, 2, 0, 8), np.float32) for name in ("past_key", "past_value")}
RANGES = {"x": (1, 2, range(1, 9), 8), "past_key": (1, 2, range(21), 8)}


class Twin:
    """Runs a state beside onnxruntime. The model's outputs after the first are the next values of `held`."""

    def __init__(self, model, source=DECODER, held=EMPTY, tolerance=1e-5):
        self.model, self.source, self.held, self.tolerance = model, source, held, tolerance
        self.state, self.steps = model.new_state(), 0

    def step(self, *shape, **others):
        self.steps += 1
        feeds = {"x": random(*shape, seed=self.steps), **others}
        (actual,) = self.model.run(feeds, state=self.state).values()
        expected, *held = reference(self.source, feeds | self.held)
        self.held = {name: new if new.size else old for (name, old), new in zip(self.held.items(), held, strict=True)}
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=0, atol=self.tolerance * np.abs(expected).max())

    def tokens(self, *counts, batch=1):
        for count in counts:
            self.step(batch, 2, count, 8)


@pytest.mark.parametrize("target", [None, "desktop-gpu", "mali-g610", "adreno-650"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 1e-2)])
def test_a_cache_grows_with_each_run(device, target, precision, tolerance):
    twin = Twin(texelc.compile(DECODER, device, target, precision=precision, state="auto"), tolerance=tolerance)
    twin.tokens(5, 1, 1, 260, 1, 3)
    assert twin.state.length == 271
    assert twin.state.nbytes <= 2 * 271 * 32 * (2 if precision == "fp16" else 4)


def test_a_step_moves_only_its_input_and_output_and_writes_only_its_rows(device):
    model = texelc.compile(DECODER, device, state="auto")
    twin = Twin(model)
    twin.tokens(100, 1)
    with counting() as calls:
        twin.tokens(1, 1, 1)
    assert (calls.builds, calls.allocations, calls.transfers) == (0, [], ["enqueue_copy"] * 6)
    (timings,) = model.profile({"x": random(1, 2, 1, 8)}, state=twin.state)
    assert [each.kernel for each in timings].count("write_rows") == 1  # for the keys and the values
    assert [each.name for each in (*model.inputs, *model.outputs)] == ["x", "y"]


def test_states_are_independent_and_can_be_taken_back(device):
    model = texelc.compile(DECODER, device, state="auto")
    one, other = Twin(model), Twin(model, held={name: np.zeros((3, 2, 0, 8), np.float32) for name in EMPTY})
    for count in 4, 1, 2:
        one.tokens(count)
        other.tokens(count + 1, batch=3)
    one.state.truncate(3)
    one.held = {name: array[:, :, :3] for name, array in one.held.items()}
    one.tokens(1, 2)
    other.state.reset()
    other.held = EMPTY
    other.tokens(2, 1)
    assert (one.state.length, other.state.length) == (6, 3)


def test_an_artifact_keeps_its_state_and_a_full_one_stays_usable(device, tmp_path):
    texelc.compile(DECODER, device, shapes=RANGES, state="auto").save(tmp_path / "m.texelc")
    twin = Twin(texelc.load(tmp_path / "m.texelc", device))
    twin.tokens(8, 8, 1, 7)
    with pytest.raises(texelc.InputError, match=r"the state is full.*holds 24 rows.*up to 20"):
        twin.tokens(1)
    twin.state.truncate(20)
    twin.held = {name: array[:, :, :20] for name, array in twin.held.items()}
    twin.tokens(2)


def test_a_cache_needs_no_shape_of_its_own(device, tmp_path):
    model = texelc.compile(DECODER, device, shapes={"x": RANGES["x"]}, state="auto")
    assert model.stats()["ranges"]["past_key"] == (1, 2, range(4097), 8)


def test_the_state_keeps_to_the_budget(device):
    twin = Twin(texelc.compile(DECODER, device, state="auto", memory_budget=20_000))
    with pytest.raises(texelc.OptionError, match=r"the state needs .* memory_budget"):
        while twin.state.length < 200:
            twin.tokens(8)
            assert twin.state.nbytes + twin.model.stats()["activation_bytes"] <= 20_000
    held = sum(array.nbytes for array in twin.held.values())
    assert held > 0.7 * (20_000 - twin.model.stats()["activation_bytes"])
    twin.state.truncate(4)
    twin.held = {name: array[:, :, :4] for name, array in twin.held.items()}
    twin.tokens(1)


def test_recurrent_state_starts_as_zeros(device):
    zeros = {"h": np.zeros((2, 3, 6), np.float32)}
    twin = Twin(texelc.compile(RECURRENT, device, state={"h": "hn"}), RECURRENT, zeros)
    for _ in range(2):
        for _ in range(3):
            twin.step(3, 6)
        with pytest.raises(texelc.InputError, match="can only be reset"):
            twin.state.truncate(0)
        twin.state.reset()
        twin.held = zeros


def test_a_merged_decoder_writes_its_second_cache_once(device):
    source = parsed(
        """g (float[1, n, 4] x, bool[1] cached, float[1, p, 4] past_own, float[1, m, 4] past_other)
            => (float[1, 1, 4] y, float[1, q, 4] present_own, float[1, m, 4] present_other) {
            y, present_own, present_other = If(cached) <
                then_branch = later () => (a, b, c) {
                    b = Concat<axis = 1>(past_own, x)
                    own = ReduceSum(b, axis)
                    other = ReduceSum(past_other, axis)
                    a = Mul(own, other)
                    c = Identity(nothing)
                },
                else_branch = first () => (d, e, f) { d = ReduceSum(x, axis) e = Identity(x) f = Tanh(x) }>
        }""",
        axis=[1],
        nothing=np.zeros((0, 1, 4), np.float32),
    )
    empty = dict.fromkeys(("past_own", "past_other"), np.zeros((1, 0, 4), np.float32))
    twin = Twin(texelc.compile(source, device, state="auto"), source, empty)
    for length in 3, 1, 1, 2:
        twin.step(1, length, 4, cached=np.array([twin.steps > 0]))
    twin.state.truncate(2)
    twin.held["past_own"] = twin.held["past_own"][:, :2]
    twin.step(1, 1, 4, cached=np.array([True]))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (23, "y, present_key, present_value = Attention<is_causal = 1>(x, x, x, , past_key, past_value)"),
        (
            21,
            """last = Sub(total, one)
            turned = Transpose<perm = [0, 2, 1, 3]>(x)
            flat = Reshape(turned, shape)
            y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
                flat, flat, flat, past_key, past_value, last, total)""",
        ),
    ],
)
def test_attention_ops_append_in_place(device, opset, body):
    source = parsed(
        f"""g (float[1, 2, new, 8] x, int32[all] mask, float[1, 2, past, 8] past_key, float[1, 2, past, 8] past_value)
            => (y, float[1, 2, ?, 8] present_key, float[1, 2, ?, 8] present_value) {{
            length = Shape(mask)
            total = Cast<to = 6>(length)
            {body}
        }}""",
        opset,
        one=np.int32([1]),
        shape=[1, -1, 16],
    )
    twin = Twin(model := texelc.compile(source, device, state="auto"), source)
    for count in 5, 1, 1, 3, 1:
        twin.step(1, 2, count, 8, mask=np.ones(twin.state.length + count, np.int32))
    inputs = {"x": random(1, 2, 1, 8), "mask": np.ones(12, np.int32)}
    assert [each.kernel for each in model.profile(inputs, state=twin.state)[0]].count("write_rows") == 1


def test_a_cache_of_fixed_size_is_updated_in_place(device):
    source = parsed(
        """g (float[2, 3, 4] x, int64[2] at, float[2, 9, 4] past) => (float[2, 9, 4] y, float[2, 9, 4] present) {
            present = TensorScatter(past, x, at)
            y = Neg(present)
        }""",
        24,
    )
    twin = Twin(texelc.compile(source, device, state="auto"), source, {"past": np.zeros((2, 9, 4), np.float32)})
    for at in [0, 2], [3, 1], [6, 6]:
        twin.step(2, 3, 4, at=np.array(at))
    assert twin.state.nbytes == 2 * 9 * 4 * 4


def test_only_the_last_position_is_computed(device):
    source = parsed(
        "g (float[2, n, 8] x) => (float[2, n, 500] y) { a = Relu(x) b = MatMul(a, w) y = Add(b, bias) }",
        w=random(8, 500),
        bias=random(500),
    )
    model, feeds = texelc.compile(source, device, last_position=["y"]), {"x": random(2, 30, 8)}
    np.testing.assert_allclose(model.run(feeds)["y"], reference(source, feeds)[0][:, -1:], atol=1e-4)
    assert model.stats()["flops"] < 2 * (2 * 2 * 8 * 500)
    assert model.outputs[0].shape == (2, 1, 500)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": "auto"}, 'found no input named "past'),
        ({"state": {"g": "hn"}}, 'names the input "g"'),
        ({"state": {"h": "hm"}}, 'names the output "hm"'),
        ({"state": {"h": "hn", "x": "hn"}}, "one output with two inputs"),
        ({"state": ["h"]}, "must be .auto. or a dict"),
        ({"last_position": "y"}, "must be a list"),
        ({"last_position": ["z"]}, 'names "z"'),
    ],
)
def test_bad_options_are_named(device, options, message):
    with pytest.raises(texelc.OptionError, match=message):
        texelc.compile(RECURRENT, device, **options)


def test_misuse_is_named_and_harms_nothing(device):
    model, other = (texelc.compile(DECODER, device, state="auto") for _ in range(2))
    twin, x = Twin(model), random(1, 2, 1, 8)
    twin.tokens(2)
    for message, call in {
        "pass state=": lambda: model.run({"x": x}),
        "this model's new_state": lambda: other.run({"x": x}, state=twin.state),
        'no input "past_key"': lambda: model.run({"x": x, **EMPTY}, state=twin.state),
        '"batch" is 2': lambda: model.run({"x": random(2, 2, 1, 8)}, state=twin.state),
        "it holds 2": lambda: twin.state.truncate(3),
        "has no state": texelc.compile(DECODER, device).new_state,
        "new_state.. to bind": lambda: model.bind({"x": x}, {}),
        "cannot be pickled": lambda: pickle.dumps(twin.state),
    }.items():
        with pytest.raises(texelc.Error, match=message):
            call()
    twin.tokens(1)


def test_bench_gives_a_decoders_rates(tmp_path, capsys):
    source = parsed(
        """g (int64[1, n] input_ids, int64[1, all] attention_mask, float[1, p, 8] past) => (y, float[1, q, 8] present) {
            x = Gather(table, input_ids)
            present = Concat<axis = 1>(past, x)
            mask = Cast<to = 1>(attention_mask)
            y = MatMul(mask, present)
        }""",
        table=random(4, 8),
    )
    onnx.save(source, file := str(tmp_path / "m.onnx"))
    artifact = str(tmp_path / "m.texelc")
    ranges = ["--shape", "input_ids=1x1..32", "--shape", "attention_mask=1x1..64"]
    assert main(["compile", file, "--state", "auto", *ranges, "-o", artifact]) == 0
    assert main(["run", artifact]) == 0
    assert main(["bench", artifact, "--shape", "input_ids=1x20", "--runs", "3"]) == 0
    printed = capsys.readouterr().out
    assert "over 20 tokens" in printed and "GB/s of a copy" in printed
