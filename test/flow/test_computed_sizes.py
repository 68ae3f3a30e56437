"""Sizes that depend on data: one plan serves none, a few and many."""

import numpy as np
import pyopencl.array as cl_array
import pytest
from support.counting import counting
from support.onnx_graphs import check, graph, parsed, random, reference, single
from support.shaped import SHAPES, run_shaped

import texelc
from texelc.compiler.importer.lowering import flow

THRESHOLDS = 9.0, 1.5, 0.0, -9.0
SELECT = """
    best = ReduceMax<keepdims = 0>(x, one)
    passes = Greater(best, least)
    places = NonZero(passes)
    rows = Transpose(places)
    kept = GatherND(x, rows)
"""
CONSTANTS = {"zero": [0], "one": [1], "five": [5], "w": random(6, 9), "flat": [-1], "pairs": [-1, 2]}
USES = {
    "product": "p = MatMul(kept, w) y = Softmax(p)",
    "sum of none": "y = ReduceSum<keepdims = 0>(kept, zero)",
    "product over the count": "t = Transpose(kept) y = MatMul(t, kept)",
    "first few": "y = Slice(kept, zero, five)",
    "reshape": "f = Reshape(kept, flat) y = Reshape(f, pairs)",
    "concat": "y = Concat<axis = 0>(kept, x, kept)",
    "running sum": "y = CumSum(kept, zero)",
    "top of a computed k": "n = Shape<end = 1>(kept) k = Min(n, five) y, _ = TopK<axis = 0>(kept, k)",
    "padded to a fixed size": """
        first = Slice(kept, zero, five) n = Shape<end = 1>(first) rest = Sub(five, n)
        pads = Concat<axis = 0>(zero, zero, rest, zero) y = Pad(first, pads)""",
    "two counts of one mask": """
        again = Less(least, best) others = Compress<axis = 0>(x, again) y = Mul(kept, others)""",
    "masked assignment": "doubled = Add(kept, kept) y = ScatterND(x, rows, doubled)",
    "range of a sum": """
        marks = Cast<to = 7>(passes) total = ReduceSum<keepdims = 0>(marks)
        first = Squeeze(zero) step = Squeeze(one) y = Range(first, total, step)""",
    "expand to a sum": """
        marks = Cast<to = 7>(passes) total = ReduceSum(marks) shape = Concat<axis = 0>(total, five)
        y = Expand(least, shape)""",
    "second selection": "is_large = Greater(kept, least) y = NonZero(is_large)",
}


def selecting(use, rows=37):
    feeds = {"x": random(rows, 6), "least": np.float32([0])}
    used = {name: value for name, value in CONSTANTS.items() if name in SELECT + USES[use]}
    return graph(SELECT + USES[use], feeds, **used), feeds


def assert_right(model, source, feeds):
    for actual, expected in zip(model.run(feeds).values(), reference(source, feeds), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("use", USES)
def test_one_artifact_serves_every_count(device, use, tmp_path):
    source, feeds = selecting(use)
    texelc.compile(source, device).save(tmp_path / "m.texelc")
    with texelc.load(tmp_path / "m.texelc", device) as model:
        for least in (*THRESHOLDS, *THRESHOLDS[::-1]):
            assert_right(model, source, feeds | {"least": np.float32([least])})


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("use", ["product", "product over the count", "sum of none", "top of a computed k"])
def test_on_every_shape_of_device(device, use, shape):
    source, feeds = selecting(use, rows=700)
    for least in 9.0, 1.0:
        feeds["least"][0] = least
        (y,) = run_shaped(device, source, feeds, shape, memory="texture" if shape == "mobile" else "buffer")
        np.testing.assert_allclose(y, reference(source, feeds)[0], rtol=1e-4, atol=1e-4)


def test_three_unbounded_sizes_in_one_tensor(device):
    source = parsed(
        "g (float[3, 40] x) => (y) { sums = ReduceMax<keepdims = 0>(x, one)  sizes = Cast<to = 7>(sums) "
        "total = ReduceSum<keepdims = 0>(x)  y = Expand(total, sizes) }",
        one=[1],
    )
    with texelc.compile(source, device) as model:
        for sizes in [2, 3, 4], [5, 1, 7]:
            assert_right(model, source, {"x": np.float32(sizes).repeat(40).reshape(3, 40)})
        assert len(model._plans.entries) == 1


@pytest.mark.parametrize("kept", [0, 5])
def test_a_tensor_that_may_be_empty_is_no_texture(device, tmp_path, kept):
    body = "rows = Compress<axis = 0>(x, mask)  a = MatMul(rows, w)  y = MatMul(a, w)"
    source = parsed(f"g (float[9, 8] x, bool[9] mask) => (y) {{ {body} }}", w=random(8, 8))
    feeds = {"x": random(9, 8), "mask": np.arange(9) < kept}
    texelc.compile(source, device, memory="texture").save(tmp_path / "m.texelc")
    assert_right(texelc.load(tmp_path / "m.texelc", device), source, feeds)


def test_with_a_range_of_inputs(device):
    source, feeds = selecting("product")
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    with texelc.compile(source, device, shapes={"x": (range(1, 500), 6)}) as model:
        assert_right(model, source, feeds)
        for rows in 1, 2, 129, 499:
            assert_right(model, source, feeds | {"x": random(rows, 6)})
        assert len(model._plans.entries) == 1


def test_a_warm_run_reads_back_only_its_count_its_output_and_its_status(device):
    source, feeds = selecting("product")
    with texelc.compile(source, device) as model:
        model.run(feeds)
        with counting() as calls:
            kept = len(model.run(feeds)["y"])
        assert model.stats()["outputs"] == {"y": (kept, 9)}
        assert len(calls.launches) == model.stats()["launches"]
        has_chains = "chain" in calls.launches  # A profile times the stages of a chain one by one.
        assert has_chains or len(model.profile(feeds)[0]) == len(calls.launches)
    status_transfers = 0 if has_chains else 1  # NVIDIA's kernels store their status into the host's memory.
    assert len(calls.transfers) == len(feeds) + 2 + status_transfers
    assert not (calls.allocations or calls.builds or calls.arguments)


def test_a_result_that_outgrows_its_capacity_grows_or_raises(device, monkeypatch, tmp_path):
    monkeypatch.setattr(flow, "CAPACITY", 4)
    monkeypatch.setenv("TEXELC_CACHE_DIR", str(tmp_path))
    source, feeds = selecting("range of a sum")
    with texelc.compile(source, device) as model:
        model.save(tmp_path / "small.texelc")
        assert_right(model, source, feeds)
        model.save(tmp_path / "grown.texelc")
    with pytest.raises(texelc.InputError, match=r"computes the number 3\d, and the plan serves 0 to 4"):
        texelc.load(tmp_path / "small.texelc", device).run(feeds)
    assert_right(texelc.load(tmp_path / "grown.texelc", device), source, feeds)


def test_a_negative_number_and_a_float_can_decide_a_shape(device):
    body = """
        peak = ReduceMax(x) start = Cast<to = 7>(peak) tail = Slice(x, start, far)
        scale = Abs(peak) y = Resize(tail, , scale)"""
    source = graph(body, {"x": random(6)}, far=[99])
    with texelc.compile(source, device) as model:
        for peak in 2.0, -2.5, 1.5, 2.0:
            assert_right(model, source, {"x": peak - np.arange(6, dtype="f")})


def test_counts_that_differ_are_an_error_of_the_run(device):
    body = "a = Compress(x, p) b = Compress(x, q) y = Add(a, b)"
    feeds = {"x": random(70), "p": np.arange(70) < 3, "q": np.arange(70) > 66}
    source = graph(body, feeds)
    with texelc.compile(source, device) as model:
        assert_right(model, source, feeds)
        assert_right(model, source, feeds | {"q": np.arange(70) == 5})
        with pytest.raises(texelc.ModelError, match=r"cannot broadcast \[3\] with \[2\]"):
            model.run(feeds | {"q": np.arange(70) < 2})
        assert_right(model, source, feeds)


def test_bind_needs_outputs_of_known_shapes(device):
    source, feeds = selecting("masked assignment")
    with texelc.compile(source, device) as model:
        y = cl_array.empty(model.queue, (37, 6), np.float32)
        model.bind({name: cl_array.to_device(model.queue, x) for name, x in feeds.items()}, {"y": y}).run().wait()
        np.testing.assert_array_equal(y.get(), reference(source, feeds)[0])
    with pytest.raises(texelc.UnsupportedError, match='"y" depends on data'):
        texelc.compile(selecting("product")[0], device).bind(feeds, {"y": np.empty((37, 9), np.float32)})


def test_non_zero_of_a_constant_folds(device):
    model, feeds = single("NonZero", np.eye(3, dtype="f"), fed=0)
    with texelc.compile(model, device) as compiled:
        assert compiled.stats()["outputs"] == {"y0": (2, 3)}
    check(model, feeds, device=device)


@pytest.mark.parametrize("shape", [(), (1,), (5, 1, 131), (70_001,)])
def test_non_zero(device, shape):
    check(*single("NonZero", np.maximum(random(*shape), 0) + (not shape)), device=device)


@pytest.mark.parametrize(("axis", "is_sorted"), [(None, 1), (None, 0), (0, 0), (1, 1)])
def test_unique(device, axis, is_sorted):
    x = np.sign(random(3, 700) if axis == 1 else random(700, 3)).astype("f") * (1 if axis is not None else random(3))
    check(*single("Unique", x, outputs=4, axis=axis, sorted=is_sorted), device=device)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("count", "most", "least", "centred"), [(1, 5, -9, 0), (77, 9, 0.5, 1), (1300, 999, -9, 0)])
def test_non_max_suppression(device, shape, count, most, least, centred):
    boxes = np.round(random(2, count, 4) * 16 + 20 * centred)
    scores = np.round(random(2, 3, count), 1)  # so that many are equal
    parameters = np.int64([most]), np.float32([0.37]), np.float32([least])
    model, feeds = single("NonMaxSuppression", np.abs(boxes), scores, *parameters, fed=2, center_point_box=centred)
    np.testing.assert_array_equal(run_shaped(device, model, feeds, shape)[0], reference(model, feeds)[0])


def test_fp16_does_not_round_boxes(device):
    boxes = np.float32([[[0, 4096, 1, 4098], [0, 4097, 1, 4099]]])
    body = "moved = Abs(x) y = NonMaxSuppression(moved, scores, most, overlap)"
    feeds = {"x": boxes, "scores": np.float32([[[2, 1]]])}
    check(graph(body, feeds, most=[9], overlap=np.float32([0.3])), feeds, device=device, precision="fp16")
