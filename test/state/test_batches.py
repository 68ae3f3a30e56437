"""`Model.run_batch`, against onnxruntime on each state alone."""

import gc
from dataclasses import replace

import numpy as np
import pytest
from support.counting import counting
from support.onnx_graphs import parsed, random, reference

import texelc
from texelc.compiler.settings.targets import BUILT_IN

HEADS = """x = Gather(table, ids)  qkv = MatMul(x, w)  split = Reshape(qkv, heads)
    turned = Transpose<perm = [0, 2, 1, 3]>(split)  q, k, v = Split<axis = 1>(turned, parts)"""
MERGED = "back = Transpose<perm = [0, 2, 1, 3]>(a)  flat = Reshape(back, joined)  y = MatMul(flat, out)"
GROWING = "float[batch, 2, past, 8] past_key, float[batch, 2, past, 8] past_value"
WEIGHTS = {
    **{"table": random(50, 32), "w": random(32, 64) / 5, "out": random(32, 24) / 5, "places": random(700, 32)},
    **{"heads": [0, 0, 8, 8], "parts": [4, 2, 2], "joined": [0, 0, 32], "zero": [0], "one": [1], "two": [2]},
    **{"step": 1, "origin": 0, "nothing": np.float32(0), "hiding": np.float32(-np.inf), "twice": [1, 1, 2, 1, 1]},
    **{"four": [0, 4, -1, 8], "middle": [1, 2], "cos": np.cos(random(700, 8)), "sin": np.sin(random(700, 8))},
    **{"wide": random(32, 128) / 5, "width": [32], "scale": np.float32(8**-0.5)},
}
OPTIMUM = f"""words = Gather(table, ids)  placed = Gather(places, positions)  x = Add(words, placed)
    {HEADS.partition("  ")[2]}
    present_key = Concat<axis = 2>(past_key, k)  present_value = Concat<axis = 2>(past_value, v)
    held = Shape<start = 2, end = 3>(past_key)  all = Shape<start = 2, end = 3>(present_key)
    first = Squeeze(held)  end = Squeeze(all)  own = Range(first, end, step)  every = Range(origin, end, step)
    column = Unsqueeze(own, one)  causal = LessOrEqual(every, column)
    kept = Cast<to = 9>(mask)  row = Unsqueeze(kept, middle)  seen = And(causal, row)
    bias = Where(seen, nothing, hiding)
    k5 = Unsqueeze(present_key, two)  k6 = Expand(k5, twice)  keys = Reshape(k6, four)
    v5 = Unsqueeze(present_value, two)  v6 = Expand(v5, twice)  values = Reshape(v6, four)
    kt = Transpose<perm = [0, 1, 3, 2]>(keys)  products = MatMul(q, kt)  scores = Mul(products, scale)
    biased = Add(scores, bias)  weights = Softmax(biased)  a = MatMul(weights, values)  {MERGED}"""


def decoder(inputs, body, opset=21, past=GROWING, outputs=""):
    ports = f"(int64[batch, new] ids, {inputs}{past}) => (y, {outputs}present_key, present_value)"
    return parsed(f"g {ports} {{ {body} }}", opset, **WEIGHTS)


MASKED = "int64[batch, total] mask, "
FORMS = {
    "optimum": decoder(f"{MASKED}int64[batch, new] positions, ", OPTIMUM),
    "opset 23": decoder(
        "",
        f"{HEADS} a, present_key, present_value = Attention<is_causal = 1>(q, k, v, , past_key, past_value) {MERGED}",
        23,
    ),
    "opset 24": decoder(
        "int64[batch] at, int64[batch] filled, ",
        f"""{HEADS} present_key = TensorScatter(past_key, k, at)  present_value = TensorScatter(past_value, v, at)
        a = Attention<is_causal = 1>(q, present_key, present_value, , , , filled) {MERGED}""",
        24,
        GROWING.replace("past,", "400,"),
    ),
    "genai": decoder(
        MASKED,
        """x = Gather(table, ids)  qkv = MatMul(x, wide)  seen = ReduceSum<keepdims = 0>(mask, one)
        last = Sub(seen, one)  lasts = Cast<to = 6>(last)  length = Shape<start = 1>(mask)  total = Cast<to = 6>(length)
        a, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2,
            do_rotary = 1, local_window_size = 100>(qkv, "", "", past_key, past_value, lasts, total, cos, sin)
        half = Slice(a, zero, width, two)  y = MatMul(half, out)""",
        past=GROWING.replace("8]", "16]"),
    ),
}


class Conversation:
    """It keeps what a state must hold, in the arrays that onnxruntime takes."""

    def __init__(self, model, source, seed=0, rows=1, held=None):
        self.model, self.source, self.state, self.length = model, source, model.new_state(), 0
        self.rng, self.rows = np.random.default_rng(seed), rows
        if (past := next((each for each in source.graph.input if each.name == "past_key"), None)) is not None:
            empty = np.zeros((rows, *(each.dim_value for each in past.type.tensor_type.shape.dim[1:])), np.float32)
            held = {"past_key": empty, "past_value": empty}
        self.held = held

    def feeds(self, count):
        end = self.length + count
        mask = np.ones((self.rows, end), np.int64)
        mask[:, 1:2] = self.source is not FORMS["optimum"] or end < 3  # A hole must stay in its own state.
        feeds = {
            "ids": self.rng.integers(0, 50, (self.rows, count)),
            "x": self.rng.standard_normal((self.rows, count, 4), np.float32),
            "positions": np.tile(np.arange(self.length, end), (self.rows, 1)),
            **{"mask": mask, "at": np.full(self.rows, self.length), "filled": np.full(self.rows, end)},
            "cached": np.array([self.length > 0]),
        }
        return {each.name: feeds[each.name] for each in self.model.inputs}

    def check(self, feeds, results, tolerance=1e-5):
        expected = reference(self.source, feeds | self.held)
        for actual, wanted in zip(results.values(), expected[: -len(self.held)], strict=True):
            assert actual.shape == wanted.shape
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())
        pairs = zip(self.held.items(), expected[-len(self.held) :], strict=True)
        self.held = {name: new if new.size else old for (name, old), new in pairs}
        self.length += next(iter(feeds.values())).shape[1]

    def alone(self, count, tolerance=1e-5):
        self.check(feeds := self.feeds(count), self.model.run(feeds, self.state), tolerance)


def together(conversations, counts=None, tolerance=1e-5):
    feeds = [each.feeds(count) for each, count in zip(conversations, counts or [1] * 99, strict=False)]
    results = conversations[0].model.run_batch(feeds, [each.state for each in conversations])
    for each, own, result in zip(conversations, feeds, results, strict=True):
        each.check(own, result, tolerance)


def started(model, source, lengths, tolerance=1e-5, **options):
    conversations = [Conversation(model, source, seed, **options) for seed in range(len(lengths))]
    together(conversations, lengths, tolerance)
    return conversations


@pytest.fixture(scope="module")
def optimum(device):
    return texelc.compile(FORMS["optimum"], device, state="auto")


def on(target):
    return target and replace(BUILT_IN[target], alignment=512, image_pitch_alignment=0, features=("fp16",))


@pytest.mark.parametrize(
    ("form", "target", "precision"),
    [
        pytest.param("opset 23", None, "fp32", marks=pytest.mark.slow),
        pytest.param("opset 24", None, "fp32", marks=pytest.mark.slow),
        ("genai", "desktop-gpu", "fp16"),
        pytest.param("genai", None, "fp32", marks=pytest.mark.slow),
        pytest.param("optimum", "adreno-650", "fp16", marks=pytest.mark.slow),
        pytest.param("opset 24", "mali-g610", "fp16", marks=pytest.mark.slow),
        pytest.param("opset 23", "desktop-gpu", "fp32", marks=pytest.mark.slow),
    ],
)
def test_each_state_gets_what_it_would_alone(device, form, target, precision):
    model = texelc.compile(FORMS[form], device, on(target), precision=precision, state="auto")
    tolerance = 1e-2 if precision == "fp16" else 1e-5
    conversations = started(model, FORMS[form], [40, 3, 300, 3, 129], tolerance)
    for counts in None, None, [1, 2, 1, 2, 1]:
        together(conversations, counts, tolerance)


def test_states_join_leave_and_outgrow_their_seats(optimum):
    first, second, third = started(optimum, FORMS["optimum"], [35, 2, 2])
    for _ in range(9):
        together([first, second], [32, 32])
    together([third])
    second.alone(3)
    del third
    gc.collect()
    late = Conversation(optimum, FORMS["optimum"], 7)
    together([late, second, first])
    first.state.truncate(20)
    first.length, first.held = 20, {name: rows[:, :, :20] for name, rows in first.held.items()}
    fork = Conversation(optimum, FORMS["optimum"], 8)
    fork.state, fork.held, fork.length = first.state.copy(), first.held, 20
    late.state.reset()
    late.length, late.held = 0, {name: rows[:, :, :0] for name, rows in late.held.items()}
    for counts in None, [50, 1, 1, 1], None:
        together([first, fork, late, second], counts)
    assert [each.state.length for each in (first, fork, late)] == [72, 23, 3]


def test_a_step_is_one_run_that_allocates_nothing(optimum):
    conversations = started(optimum, FORMS["optimum"], [40, 90, 64, 33, 50, 200, 34, 35])
    together(conversations)
    with counting() as few:
        together(conversations[:6])
    with counting() as many:
        together(conversations)
    assert len(few.launches) == len(many.launches)
    assert (many.builds, many.allocations, many.transfers) == (0, [], few.transfers)
    entry = optimum._plans.entries[-1]
    assert entry.batch_session.weights.keys() <= entry.session.weights.keys()


@pytest.mark.slow
def test_beams_take_part_in_a_batch(device):
    model = texelc.compile(FORMS["optimum"], device, state="auto")
    conversations = started(model, FORMS["optimum"], [5, 5, 60], rows=3)
    for rows in [2, 0, 0], [1, 2, 0]:
        together(conversations)
        conversations[1].state.select(rows)
        conversations[1].held = {name: array[rows] for name, array in conversations[1].held.items()}
    together(conversations)


def test_a_nan_stays_in_its_own_state(device):
    source = parsed(
        """g (float[1, n, 4] x, float[1, p, 4] past) => (y, float[1, t, 4] present) {
            present = Concat<axis = 1>(past, x)  t = Transpose<perm = [0, 2, 1]>(present)
            scores = MatMul(x, t)  weights = Softmax(scores)  y = MatMul(weights, present)
        }"""
    )
    model, held = texelc.compile(source, device, state="auto"), {"past": np.zeros((1, 0, 4), np.float32)}
    (short,), spoilt = started(model, source, [2], held=held), model.new_state()
    model.run({"x": np.full((1, 700, 4), np.nan, np.float32)}, spoilt)
    for _ in range(2):
        short.check(feeds := short.feeds(1), model.run_batch([feeds] * 2, [short.state, spoilt])[0])


APPENDS = "present = Concat<axis = 1>(past, x)"
OTHER_GRAPHS = {
    "scores that are an output": f"""{APPENDS} t = Transpose<perm = [0, 2, 1]>(present)  scores = MatMul(x, t)
        z = Softmax(scores)  y = MatMul(z, present)""",
    "a mean, a flat copy and the last rows": f"""{APPENDS} y = ReduceMean(present, one)
        t = Transpose<perm = [0, 2, 1]>(present)  flat = Reshape(t, row)  z = Slice(flat, minus_three, huge, one)""",
    "a cache that is written anew": """scaled = Mul(past, half)  present = Concat<axis = 1>(scaled, x)
        y = ReduceMax(present, one)  z = Pad(present, pads, half)""",
    "a scatter and a sort": f"""{APPENDS} last = Shape<start = 1, end = 2>(present)  at = Sub(last, one)
        index = Reshape(at, cube)  y = ScatterElements<axis = 1>(present, index, cell)  z, order = TopK(x, one)""",
}


@pytest.mark.parametrize("body", OTHER_GRAPHS)
def test_any_use_of_a_length_sees_its_own(device, body):
    numbers = {"one": [1], "row": [1, -1], "minus_three": [-3], "huge": [1 << 40], "cube": [1, 1, 1]}
    numbers |= {"half": np.float32(0.5), "cell": np.float32([[[7]]]), "pads": [0, 1, 0, 0, 2, 0]}
    text = f"g (float[1, n, 4] x, float[1, p, 4] past) => (y, z, float[1, t, 4] present) {{ {OTHER_GRAPHS[body]} }}"
    source = parsed(text, **numbers)
    shapes = {"x": (1, range(1, 9), 4), "past": (1, range(40), 4)}
    model, held = texelc.compile(source, device, shapes=shapes, state="auto"), {"past": np.zeros((1, 0, 4), np.float32)}
    conversations = started(model, source, [2, 7, 2], held=held)
    for _ in range(2):
        together(conversations)


def test_recurrent_state_and_a_cache_that_is_written_once(device):
    source = parsed(
        """g (float[1, n, 4] x, bool[1] cached, float[1, 1, 4] h, float[1, m, 4] heard) => (y, hn, kept) {
            steps = Transpose<perm = [1, 0, 2]>(x)  all, hn = GRU<hidden_size = 4>(steps, w, r, , , h)
            y, kept = If(cached) <
                then_branch = later () => (a, b) { sum = ReduceSum(heard, one)  a = Mul(sum, hn)  b = Identity(none) },
                else_branch = first () => (c, d) { c = Neg(hn)  d = Tanh(x) }>
        }""",
        w=random(1, 12, 4),
        r=random(1, 12, 4, seed=1),
        one=[1],
        none=np.zeros((0, 1, 4), np.float32),
    )
    model = texelc.compile(source, device, state={"h": "hn", "heard": "kept"})
    held = {"h": np.zeros((1, 1, 4), np.float32), "heard": np.zeros((1, 0, 4), np.float32)}
    conversations = started(model, source, [3, 6, 3, 6], held=held)
    for _ in range(3):
        together(conversations)


@pytest.mark.parametrize("form", ["optimum", "opset 24"])
def test_a_batch_that_fails_leaves_every_state_as_it_was(device, optimum, form):
    model = optimum if form == "optimum" else texelc.compile(FORMS[form], device, state="auto")
    conversations = started(model, FORMS[form], [4, 9, 40, 4, 9])
    for culprit in 0, 1, 2:  # The three are in different runs.
        feeds = [each.feeds(count) for each, count in zip(conversations, [1, 2, 40, 1, 2], strict=True)]
        feeds[culprit]["ids"][0, -1] = 50
        for own in feeds if form == "opset 24" else ():
            own["at"][:] = 0
        with pytest.raises(texelc.InputError, match="the index 50 "):
            model.run_batch(feeds, [each.state for each in conversations])
    together(conversations)


def test_a_cache_that_overflows_in_a_batch_moves_to_fp32(device):
    source = parsed(
        f"""g (float[1, n, 4] x, float[1, p, 4] past) => (y, float[1, t, 4] present) {{
            {APPENDS} t = Transpose<perm = [0, 2, 1]>(present)  y = MatMul(t, present)
        }}"""
    )
    model = texelc.compile(source, device, state="auto", precision="fp16")
    conversations = started(model, source, [3, 3], 1e-2, held={"past": np.zeros((1, 0, 4), np.float32)})
    feeds = [conversations[0].feeds(1), {"x": np.full((1, 1, 4), 1e6, np.float32)}]
    with pytest.warns(UserWarning, match="now kept in fp32"):
        results = model.run_batch(feeds, [each.state for each in conversations])
    for each, own, result in zip(conversations, feeds, results, strict=True):
        each.check(own, result, 1e-2)
    together(conversations, tolerance=1e-2)


def test_an_artifact_keeps_its_plan_for_batches_and_its_budget(device, tmp_path):
    source, file = FORMS["opset 23"], tmp_path / "m.texelc"
    shapes = {"ids": (1, range(1, 9)), "past_key": (1, 2, range(300), 8)}
    model = texelc.compile(source, device, shapes=shapes, state="auto", memory_budget=60_000)
    model.save(file)
    with pytest.raises(texelc.InputError, match="no plan for a batch"):
        started(texelc.load(file, device), source, [2, 2])
    started(model, source, [2, 2])
    model.save(file)
    conversations = started(texelc.load(file, device), source, [8, 3, 5])
    with pytest.raises(texelc.OptionError, match=r"the states in batches need .* memory_budget"):
        for _ in range(30):
            together(conversations, [8] * 3)
            assert sum(each.state.nbytes for each in conversations) <= 60_000
    assert conversations[0].length > 32
    conversations[0].alone(1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("t = Transpose<perm = [0, 2, 1]>(present) y = Conv(t, kernel)", '"Conv#2" .* works along a state.s length'),
        ("y = NonZero(present)", 'the host takes part in its runs at "NonZero#1"'),
    ],
)
def test_what_cannot_be_batched_is_named(device, body, message):
    text = f"g (float[1, n, 4] x, float[1, p, 4] past) => (y, float[1, t, 4] present) {{ {APPENDS} {body} }}"
    model = texelc.compile(parsed(text, kernel=random(2, 4, 1)), device, state="auto")
    with pytest.raises(texelc.UnsupportedError, match=message):
        model.run_batch([{"x": random(1, 2, 4)}] * 2, [model.new_state(), model.new_state()])


def test_misuse_is_named(device, optimum):
    one = Conversation(optimum, FORMS["optimum"])
    feeds, stranger = one.feeds(1), texelc.compile(FORMS["genai"], device, state="auto").new_state()
    assert optimum.run_batch([], []) == []
    for message, arguments in {
        "equally long": ([feeds, feeds], [one.state]),
        "a list of inputs": (feeds, one.state),
        "one state twice": ([feeds] * 2, [one.state] * 2),
        "new_state.., but is None": ([feeds], [None]),
        "new_state.., but is <texelc": ([feeds], [stranger]),
        'missing input "mask"': ([{"ids": feeds["ids"]}], [one.state]),
    }.items():
        with pytest.raises(texelc.InputError, match=message):
            optimum.run_batch(*arguments)
