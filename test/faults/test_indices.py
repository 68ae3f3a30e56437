"""An index out of range is an InputError that names the node, however the model is run. The model stays usable."""

import ctypes

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from onnx import numpy_helper
from support import exported
from support.onnx_graphs import parsed, random, reference, single

import texelc

TABLE = random(100, 16)
EMBEDDING = parsed(
    "g (int64[1, n] ids) => (float[1, n, 16] y) { [embed] e = Gather(table, ids) y = MatMul(e, w) }",
    table=TABLE,
    w=random(16, 16),
)
GOOD, BAD = {"ids": np.array([[1, -100, 99]])}, {"ids": np.array([[1, 250, 3]])}
MESSAGE = '"embed": the index 250 is out of range for an axis of size 100'
X, HEADS = random(4, 5), random(2, 2, 4, 8)


def at(*shape, last):
    """Indices that are all 1, but for the last."""
    indices = np.ones(shape, np.int64)
    indices.flat[-1] = last
    return indices


def assert_right(outputs, source=EMBEDDING, feeds=GOOD):
    np.testing.assert_allclose(next(iter(outputs.values())), reference(source, feeds)[0], atol=1e-4)


CASES = {
    "Gather": (lambda n: single("Gather", X, at(2, 9, last=n), axis=1, fed=2), (4, -5), (5, -6, 1 << 40)),
    "GatherElements": (lambda n: single("GatherElements", X, at(3, 5, last=n), fed=2), (3, -4), (4, -5)),
    "GatherND": (lambda n: single("GatherND", X, at(3, 2, last=n), fed=2), (4, -5), (5, -6)),
    "ScatterElements": (lambda n: single("ScatterElements", X, at(1, 5, last=n), X[:1], fed=2), (3, -4), (4, -5)),
    "ScatterND": (lambda n: single("ScatterND", X, at(2, 1, last=n), X[:2], fed=2), (3, -4), (4, -5)),
    "TensorScatter": (
        lambda n: single("TensorScatter", random(2, 8, 4), random(2, 3, 4), at(2, last=n), opset=24, fed=3),
        (0, 5),
        (6, -1),
    ),
    "ReverseSequence": (lambda n: single("ReverseSequence", X, at(5, last=n), fed=2), (1, 4), (5, -1)),
    "RoiAlign": (
        lambda n: single("RoiAlign", random(2, 3, 6, 6), np.float32([[0, 0, 3, 3]] * 2), at(2, last=n), fed=3),
        (0, 1),
        (2, -1),
    ),
    "MaxUnpool": (
        lambda n: single("MaxUnpool", random(1, 1, 2), at(1, 1, 2, last=n), kernel_shape=[2], strides=[2], fed=2),
        (0, 3),
        (4, -1),
    ),
    "GRU": (
        lambda n: single(
            "GRU", random(3, 2, 4), random(1, 6, 4), random(1, 6, 2), None, np.int32([1, n]), hidden_size=2, fed=5
        ),
        (1, 3),
        (4, -1),
    ),
    "Attention": (
        lambda n: single("Attention", HEADS, HEADS, HEADS, None, None, None, at(2, last=n), opset=24, fed=7),
        (1, 4),
        (5, -1),
    ),
    "RotaryEmbedding": (
        lambda n: single("com.microsoft.RotaryEmbedding", HEADS, at(2, 4, last=n), *[random(6, 4)] * 2, fed=2),
        (0, 5),
        (6, -1),
    ),
    "mask_index": (
        lambda n: single(
            "com.microsoft.Attention", HEADS[0], random(8, 24), random(24), np.int32([1, n]), num_heads=2, fed=4
        ),
        (1, 4),
        (5, -1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_op_checks_both_ends(device, name):
    make, allowed, refused = CASES[name]
    model = texelc.compile(make(allowed[0])[0], device)
    for index in refused:
        with pytest.raises(texelc.InputError, match=f'"node": the index {min(index, 2**31 - 2)} '):
            model.run(make(index)[1])
    for index in allowed:
        assert_right(model.run(make(index)[1]), *make(index))


@pytest.mark.parametrize("name", CASES)
def test_constant_indices_are_checked_at_compile_time(name):
    make, _, refused = CASES[name]
    source, feeds = make(refused[0])
    last = source.graph.input.pop()
    source.graph.initializer.append(numpy_helper.from_array(feeds[last.name], last.name))
    with pytest.raises(texelc.InputError, match=f'"node": the index {refused[0]} '):
        texelc.compile(source, target="cpu")


def test_a_sequence_past_its_table_of_positions_on_each_kind_of_plan(device):
    source = parsed(
        """g (float[1, n, 16] x) => (float[1, n, 16] y) {
            shape = Shape(x) count = Gather(shape, one) all = Range(zero, count, one)
            [positions] p = Gather(table, all) y = Add(x, p)
        }""",
        table=TABLE,
        zero=0,
        one=1,
    )
    model = texelc.compile(source, device)
    for length in 101, 100, 7, 120, 50:
        feeds = {"x": random(1, length, 16)}
        if length > 100:
            with pytest.raises(texelc.InputError, match=r'"positions": the index 1\d\d is out of range'):
                model.run(feeds)
        else:
            assert_right(model.run(feeds), source, feeds)


def grouped(last, past=3, new=2, table=8):
    x, cache, angles = random(1, new, 32), random(1, 2, past, 16), random(table, 8)
    operands = x, x, x, cache, cache, np.int32([last]), np.int32(past + new), angles, angles
    attributes = {"num_heads": 2, "kv_num_heads": 2, "do_rotary": 1}
    return single("com.microsoft.GroupQueryAttention", *operands, outputs=3, fed=6, **attributes)


@pytest.mark.parametrize(
    ("sizes", "refused"), [({}, (5, 0, -1)), ({"new": 1}, (4, -1)), ({"past": 0}, (2, -1))], ids=str
)
def test_group_query_attention_checks_the_place_of_its_last_key(device, sizes, refused):
    source, feeds = grouped(refused[0] - 1, **sizes)
    model = texelc.compile(source, device)
    for last in refused:
        with pytest.raises(texelc.InputError, match=f'"node": the index {last} in seqlens_k'):
            model.run(grouped(last, **sizes)[1])
    assert_right(model.run(feeds), source, feeds)


def test_group_query_attention_past_its_table_of_angles(device):
    source, feeds = grouped(4, table=4)
    with pytest.raises(texelc.InputError, match='"node": the index 4 is no position in a cos_cache of 4 rows'):
        texelc.compile(source, device).run(feeds)


def test_padding_lanes_raise_no_alarm(each_device):
    """Past the end of `ids` a kernel sees 0, and 0 - 7 is no index."""
    source = parsed(
        "g (int64[n] ids) => (float[n] y) { less = Sub(ids, seven) y = Gather(table, less) }", table=random(3), seven=7
    )
    model = texelc.compile(source, each_device)
    for count in 5, 19, 1:
        assert_right(model.run(feeds := {"ids": np.full(count, 8)}), source, feeds)


def test_a_branch_that_is_not_taken_raises_no_alarm_and_a_loop_stops(device):
    source = parsed(
        """g (float[70] x, int64[70] ids) => (float[70] y) {
            top = ReduceMax<keepdims = 0>(x) go = Greater(top, zero)
            y = If<
                then_branch = a () => (float[70] z) {
                    z = Loop<body = turn (int64 i, bool c, float[70] s) => (bool d, float[70] t) {
                        [inner] g = Gather(x, ids) t = Add(s, g) least = ReduceMin<keepdims = 0>(t)
                        done = Greater(least, nine) d = Not(done)
                    }>("", go, x)
                },
                else_branch = b () => (float[70] z) { z = Neg(x) }
            >(go)
        }""",
        zero=np.float32(0),
        nine=np.float32(9),
    )
    model, x = texelc.compile(source, device), np.ones(70, np.float32)
    with pytest.raises(texelc.InputError, match='"inner": the index 70 '):
        model.run({"x": x, "ids": at(70, last=70)})
    for feeds in {"x": -x, "ids": at(70, last=70)}, {"x": x, "ids": at(70, last=0)}:
        assert_right(model.run(feeds), source, feeds)


def test_an_artifact_and_its_c(device, tmp_path):
    texelc.compile(EMBEDDING, device, shapes={"ids": (1, range(1, 9))}).save(tmp_path / "m.texelc")
    model = texelc.load(tmp_path / "m.texelc", device)
    with pytest.raises(texelc.InputError, match=MESSAGE):
        model.run(BAD)
    assert_right(model.run(GOOD))
    in_c = exported.Exported(exported.build(model, tmp_path), device)
    with pytest.raises(exported.Failure, match=MESSAGE) as failure:
        in_c.run(BAD)
    assert failure.value.status == exported.BAD_INDEX
    assert_right(in_c.run(GOOD))
    ids, y = cla.to_device(in_c.queue, BAD["ids"]), cla.empty(in_c.queue, (1, 3, 16), np.float32)
    for reporter in ["wait"], ["enqueue", None, 0, None, ctypes.c_void_p()]:
        in_c.enqueue([ids.data], [y.data], cl.enqueue_marker(in_c.queue)).wait()
        with pytest.raises(exported.Failure, match=MESSAGE):
            in_c.call(*reporter)
        in_c.call("wait")


@pytest.mark.parametrize("way", ["event", "wait", "run", "close"])
def test_a_binding_reports_at_the_first_chance(device, way):
    model = texelc.compile(EMBEDDING, device)
    ids, y = cla.to_device(model.queue, BAD["ids"]), cla.empty(model.queue, (1, 3, 16), np.float32)
    binding = model.bind({"ids": ids}, {"y": y})
    done = binding.run()
    cl.enqueue_marker(cl.CommandQueue(model.queue.context), wait_for=[done]).wait()
    assert np.isnan(y.get()[0]).all(axis=1).tolist() == [False, True, False]
    with pytest.raises(texelc.InputError, match=MESSAGE):
        done.wait() if way == "event" else getattr(binding, way)()
    if way != "close":
        ids.set(GOOD["ids"])
        binding.run().wait()
        assert_right({"y": y.get()})
