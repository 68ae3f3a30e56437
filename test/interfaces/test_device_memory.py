"""With IO binding, tensors and caches stay on the device, and each keeps its value for as long as it lives."""

import logging

import numpy as np
import onnxruntime as ort
import pyopencl as cl
import pytest
from support.onnx_graphs import parsed, random, reference
from support.provider import assert_same, session
from zoo.llama import Llama

X, W = random(40, 64), random(64, 64) / 8
LAYER = parsed("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=W)
STEP = """keys = MatMul(x, w)  {0} = Concat<axis = 2>(past_key, keys)  {1} = Concat<axis = 2>(past_value, x)
    turned = Transpose<perm = [0, 1, 3, 2]>({0})  scores = MatMul(x, turned)  odds = Softmax(scores)
    {2} = MatMul(odds, {1})"""
PORTS = """(float[b, 2, new, 64] x, float[b, 2, past, 64] past_key, float[b, 2, past, 64] past_value)
    => (float[b, 2, new, 64] y, float[b, 2, all, 64] present_key, float[b, 2, all, 64] present_value)"""
DECODER = parsed(f"g {PORTS} {{ {STEP.format('present_key', 'present_value', 'y')} }}", w=W)
EMPTY = [np.zeros((2, 2, 0, 64), np.float32)] * 2


@pytest.fixture(autouse=True)
def nothing_moves_unnoticed(request, caplog):
    yield
    if "too_large" not in request.node.name and "grouped" not in request.node.name:
        assert [each.getMessage() for each in caplog.get_records("call") if each.levelno >= logging.WARNING] == []


@pytest.fixture
def copies(monkeypatch):
    """A list of each copy that is enqueued, as its direction and its bytes."""
    made, enqueue = [], cl.enqueue_copy

    def noted(queue, to, source, **keywords):
        if isinstance(to, np.ndarray) or isinstance(source, np.ndarray):
            made.append(("down", to.nbytes) if isinstance(to, np.ndarray) else ("up", source.nbytes))
        else:
            made.append(("within", keywords["byte_count"]))
        return enqueue(queue, to, source, **keywords)

    monkeypatch.setattr(cl, "enqueue_copy", noted)
    return made


@pytest.fixture(scope="module")
def decoder():
    return session(DECODER)


def on_device(ours, feeds):
    """Runs a session on arrays or values, and returns values on the device."""
    binding = ours.io_binding()
    for name, value in feeds.items():
        (binding.bind_cpu_input if isinstance(value, np.ndarray) else binding.bind_ortvalue_input)(name, value)
    for port in ours.get_outputs():
        binding.bind_output(port.name, "gpu")
    ours.run_with_iobinding(binding)
    return binding.get_outputs()


def arrays(values):
    return [each if isinstance(each, np.ndarray) else each.numpy() for each in values]


def step(ours, x, pasts, tolerance=1e-5):
    """Takes a step and checks it. Returns the caches as values, and as the CPU gives them."""
    names = [each.name for each in ours.get_inputs()]
    expected = reference(DECODER, dict(zip(names, [x, *arrays(pasts)], strict=True)))
    outputs = on_device(ours, dict(zip(names, [x, *pasts], strict=True)))
    assert_same(arrays(outputs), expected, tolerance)
    return outputs[1:], expected[1:]


def tokens(count, seed=0):
    return random(2, 2, count, 64, seed=seed) / 4


def test_an_output_feeds_another_session_without_the_host(copies):
    first, second = session(LAYER), session(LAYER)
    (y,) = on_device(first, {"x": X})
    copies.clear()
    (z,) = on_device(second, {"x": y})
    assert {direction for direction, _ in copies} == {"within"}
    del first, second
    assert_same(arrays([y, z]), [X @ W, X @ W @ W])


def test_an_output_that_goes_to_the_host_is_fetched_with_its_run(copies):
    ours = session(LAYER)
    ours.run(None, {"x": X})
    copies.clear()
    assert_same(ours.run(None, {"x": X}), [X @ W])
    assert [each for each in copies if each[1] == X.nbytes] == [("up", X.nbytes), ("down", X.nbytes)]
    on_device(ours, {"x": X})
    copies.clear()
    on_device(ours, {"x": X})
    assert ("down", X.nbytes) not in copies


def test_a_bound_input_is_not_uploaded_again_until_it_changes(copies):
    ours = session(LAYER)
    x = ort.OrtValue.ortvalue_from_numpy(X, "gpu")
    for _ in range(2):
        on_device(ours, {"x": x})
    copies.clear()
    (y,) = on_device(ours, {"x": x})
    assert ("up", X.nbytes) not in copies
    x.update_inplace(-X)
    assert_same(arrays([y, *on_device(ours, {"x": x})]), [X @ W, -X @ W])


def test_an_output_may_be_bound_over_its_input():
    ours = session(LAYER)
    binding, value = ours.io_binding(), ort.OrtValue.ortvalue_from_numpy(X, "gpu")
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    for _ in range(3):
        ours.run_with_iobinding(binding)
    assert_same([value.numpy()], [X @ W @ W @ W])


@pytest.mark.parametrize("first", [0, 20])
def test_pointers_to_parts_of_a_tensor(first):
    ours = session(LAYER)
    (y,), binding = on_device(ours, {"x": X}), ours.io_binding()
    binding.bind_input("x", "gpu", 0, np.float32, (20, 64), y.data_ptr() + X[:first].nbytes)
    binding.bind_output("y", "gpu", 0, np.float32, (20, 64), y.data_ptr() + X[first:20].nbytes)
    ours.run_with_iobinding(binding)
    expected = X @ W
    expected[20 - first : 40 - first] = expected[first : first + 20] @ W
    assert_same([y.numpy()], [expected])


def test_a_step_copies_no_cache(decoder, copies):
    pasts, _ = step(decoder, tokens(40), EMPTY)
    pasts, _ = step(decoder, tokens(1), pasts)
    copies.clear()
    later = on_device(decoder, {"x": (x := tokens(1, 1)), "past_key": pasts[0], "past_value": pasts[1]})
    assert copies == [("up", x.nbytes), ("down", x.nbytes)]
    step(decoder, tokens(1, 2), later[1:])


def test_every_cache_keeps_its_rows_whatever_follows_it(decoder):
    kept = [step(decoder, tokens(5), EMPTY)]
    # Each number is the earlier result to go on from. 300 rows make the state move.
    for seed, (parent, count) in enumerate([(0, 1), (1, 1), (0, 2), (1, 1), (2, 300), (2, 1), (5, 1), (3, 1)]):
        kept.append(step(decoder, tokens(count, seed), kept[parent][0]))
    for values, expected in kept:
        assert_same(arrays(values), expected)


def test_rows_that_were_dropped_are_written_again_in_place(decoder, copies):
    pasts, _ = step(decoder, tokens(5), EMPTY)
    step(decoder, tokens(3, 1), pasts)
    copies.clear()
    pasts, _ = step(decoder, tokens(1, 2), pasts)
    assert "within" not in {direction for direction, _ in copies}
    step(decoder, tokens(1, 3), pasts)


def test_caches_may_be_swapped_reordered_or_come_from_another_session(decoder):
    pasts, expected = step(decoder, tokens(5), EMPTY)
    step(decoder, tokens(1), pasts[::-1])
    step(decoder, tokens(1), [pasts[0], expected[1][::-1].copy()])
    step(session(DECODER, precision="fp16"), tokens(1), pasts, 1e-2)
    step(session(DECODER, state=None), tokens(1), pasts)
    feeds = {"x": tokens(1)[:1], "past_key": expected[0][1:], "past_value": expected[1][1:]}
    assert_same(decoder.run(None, feeds), reference(DECODER, feeds))


@pytest.mark.filterwarnings("ignore:values pass the range of fp16")
@pytest.mark.parametrize("source", ["the host", "a step"])
def test_a_cache_too_large_for_half(source):
    ours = session(DECODER, precision="fp16")
    pasts, expected = step(ours, tokens(5), EMPTY, 1e-2)
    if source == "the host":
        step(ours, tokens(1), [expected[0], 1e6 * expected[1]], 1e-2)
    else:
        step(ours, tokens(1), step(ours, 1e6 * tokens(1), pasts, 1e-2)[0], 1e-2)
    assert_same(arrays(pasts), expected, 1e-2)


def test_a_cache_that_a_branch_returns_empty():
    model = parsed(
        """g (float[1, new, 64] x, float[1, past, 64] past, bool keep)
        => (float[1, new, 64] y, float[1, all, 64] present)
        { y = MatMul(x, w)  present = If(keep) <
            then_branch = t () => (float[1, ?, 64] a) { a = Concat<axis = 1>(past, y) },
            else_branch = e () => (float[1, ?, 64] b) { b = Identity(nothing) }> }""",
        w=W,
        nothing=random(1, 0, 64),
    )
    ours = session(model)
    for keep in True, False, False, True:
        feeds = {"x": X[None], "past": X[None], "keep": np.array(keep)}
        assert_same(ours.run(None, feeds), reference(model, feeds))


def test_grouped_query_attention_appends_in_place_and_overwrites_a_copy(tmp_path, copies, caplog):
    small = Llama(layers=1, hidden=128, heads=2, kv_heads=1, depth=64, inner=128, vocabulary=50)
    small.save(path := tmp_path / "model.onnx")
    ours = session(path, last_position=["logits"])

    def checked(ids, total, pasts):
        feeds = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, total), np.int64)}
        names = "past_key_0", "past_value_0"
        logits, *caches = reference(str(path), feeds | dict(zip(names, before := arrays(pasts), strict=True)))
        outputs = on_device(ours, feeds | dict(zip(names, pasts, strict=True)))
        assert_same(arrays(outputs[:1]), [logits[:, -1:]], 1e-2)
        assert_same([each[:, :, :total] for each in arrays(outputs[1:])], [each[:, :, :total] for each in caches], 1e-2)
        assert_same(arrays(pasts), before, 0)
        return outputs[1:]

    pasts = checked([1, 2, 3, 4], 4, [np.zeros((1, 1, 0, 64), np.float16)] * 2)
    pasts = checked([5], 5, pasts)
    assert "within" not in {direction for direction, _ in copies} and not caplog.records
    checked([6], 3, pasts)  # The op writes over the third row.
    assert "caches are copied at each run from now on" in caplog.text
    checked([8], 6, pasts)
