"""Kernels in which a producer feeds consumers. They run as they are on a Hopper GPU, and elsewhere in emulation."""

from dataclasses import replace

import numpy as np
import pytest
from support import ptx
from support.configs import with_config
from support.onnx_graphs import graph, parsed, random, reference
from support.ptx import loaded

import texelc
from texelc.compiler.emit.printing.producers import tensor_map
from texelc.compiler.ir.diagnostics import PassError
from texelc.compiler.kernels.contraction.tiled.shapes import TiledConfig
from texelc.compiler.kernels.contraction.tiled.with_producer import ProductWithProducer
from texelc.compiler.settings import targets
from texelc.runtime.format.steps import weights_of
from texelc.runtime.model import contents_of
from texelc.runtime.opencl import description

TARGET = replace(
    targets.resolve("desktop-gpu"), features=ptx.EMULATED, local_memory=49152, max_work_group=1024, compute_units=2
)
"""Its two work-groups each take several tiles."""
PRODUCT = ptx.WGMMA | {"schedule": "producer-wgmma", "group_rows": 2, "teams": 1}
ATTENTION = {"schedule": "attention-producer-wgmma", "team": 128, "teams": 2, "queries": 64, "keys": 32, "buffers": 3}


def halves(*shape, scale=1):
    return (random(*shape) * scale).astype(np.float16)


def run(device, source, feeds, config):
    """Returns the output, and how many boxes and single vectors the producer of the last kernel copies."""
    if config["teams"] > 1 and "keys" not in config and not description.describe(device).has("ptx_wgmma"):
        pytest.skip("teams that take turns cannot be emulated")
    program = with_config(source, {name: x.shape for name, x in feeds.items()}, -1, config, TARGET, precision="fp16")
    (text,) = (kernel.source.split("__kernel")[1] for kernel in program.plan.kernels if "setmaxnreg" in kernel.source)
    return loaded(device, program).run(feeds)["y"], (text.count("ptx_copy_box("), text.count("ptx_copy16("))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("changes", "columns", "copies"),
    [
        ({}, 96, (2, 0)),
        ({"overlap": True, "columns": 64, "depth": 128}, 96, (4, 0)),
        ({"overlap": True, "depth": 32, "group_rows": 3, "buffers": 5}, 96, (2, 0)),
        ({"rows": 128, "group_rows": 3, "buffers": 2}, 32, (3, 0)),
        ({}, 72, (1, 2)),
        ({"columns": 64}, 136, (2, 0)),
        ({"teams": 2, "group_rows": 1, "overlap": True}, 96, (2, 0)),
        ({"teams": 3, "group_rows": 1}, 72, (1, 2)),
        ({"teams": 2, "overlap": True, "buffers": 7}, 160, (2, 0)),
    ],
)
def test_a_product_with_ragged_rows_columns_and_terms(device, changes, columns, copies):
    """A few columns that are no multiple of 32 are not woven, so they are no box."""
    feeds, weight = {"a": halves(3, 131, 200), "c": halves(3, 131, columns)}, halves(200, columns)
    actual, found = run(device, graph("p = MatMul(a, b)  y = Add(p, c)", feeds, b=weight), feeds, PRODUCT | changes)
    assert found == copies
    assert_close(actual, feeds["a"].astype("f") @ weight + feeds["c"])


def test_a_box_reads_nothing_of_the_next_row_or_matrix(device):
    feeds = {"a": halves(3, 70, 72), "b": halves(3, 72, 136)}
    feeds["a"][1, 1], feeds["b"][2] = np.nan, np.inf
    actual, copies = run(device, graph("y = MatMul(a, b)", feeds), feeds, PRODUCT | {"columns": 128})
    assert copies == (3, 0)
    assert_close(actual[0], feeds["a"][0].astype("f") @ feeds["b"][0])
    assert np.flatnonzero(np.isnan(actual[1]).any(axis=1)).tolist() == [1]


@pytest.mark.parametrize("changes", [{}, {"overlap": True}, {"teams": 2, "group_rows": 1}])
def test_a_convolution_copies_its_pixels_as_vectors_and_its_weights_as_a_box(device, changes):
    window, kernel = "pads = [1, 1, 1, 1], strides = [1, 2]", (3, 3)
    feeds = {"x": random(2, 3, 13, 11)}
    source = graph(
        f"t = Conv(x, v)  y = Conv<{window}>(t, w)",
        feeds,
        v=random(24, 3, 1, 1),
        w=random(64, 24, *kernel),
    )
    actual, copies = run(device, source, feeds, PRODUCT | changes)
    assert copies == (1, 4 * (PRODUCT | changes)["group_rows"])
    assert_close(actual, reference(source, feeds)[0])


@pytest.mark.parametrize("channels", [13, 22])
@pytest.mark.parametrize("changes", [{"buffers": 2, "depth": 32}, {"teams": 2, "group_rows": 1, "overlap": True}])
def test_a_producer_refills_its_ring_through_registers_or_in_small_pieces(device, changes, channels):
    if not description.describe(device).has("ptx_wgmma"):
        pytest.skip("so many copies cannot be emulated")
    feeds, weights = {"x": random(3, 3, 17, 15)}, {"v": random(channels, 3, 1, 1), "w": random(40, channels, 5, 5)}
    source = graph("t = Conv(x, v)  y = Conv<pads = [2, 2, 2, 2]>(t, w)", feeds, **weights)
    assert_close(run(device, source, feeds, PRODUCT | changes)[0], reference(source, feeds)[0])


def test_one_plan_serves_any_number_of_rows(device, monkeypatch):
    monkeypatch.setattr(ProductWithProducer, "is_suited", lambda _: True)
    monkeypatch.setattr(
        ProductWithProducer, "default", lambda _: TiledConfig(64, 32, 2, depth=64, asynchronous=True, teams=1)
    )
    source = parsed("g (float16[n, 72] a) => (y) { y = MatMul(a, b) }", b=(weight := halves(72, 64)))
    (program,) = contents_of(texelc.compile(source, target=TARGET, shapes={"a": (range(100, 800), 72)})).programs
    assert "ptx_copy_box(a" in program.plan.kernels[0].source
    model = loaded(device, program)
    for rows in 100, 129, 700:
        assert_close(model.run({"a": (a := halves(rows, 72))})["y"], a.astype("f") @ weight)


def attended(q, k, v, is_causal):
    scores = q.astype(float) @ k.astype(float).swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    scores = np.where(np.tri(*scores.shape[-2:], dtype=bool) | (not is_causal), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize(
    ("changes", "depth", "tokens", "is_causal"),
    [
        ({}, 32, 150, False),
        ({"overlap": True}, 40, 150, False),
        ({"teams": 3, "keys": 48, "buffers": 2}, 80, 75, False),
        ({"overlap": True, "keys": 128}, 16, 530, True),
        ({"keys": 112, "buffers": 2}, 32, 530, True),
    ],
)
def test_attention(device, changes, depth, tokens, is_causal):
    """The second head's values are infinite, and must not reach the others."""
    feeds = {name: halves(1, 3, tokens, depth) for name in "qkv"}
    feeds["v"][0, 1] = np.inf
    source = graph(f"y = Attention<is_causal = {int(is_causal)}>(q, k, v)", feeds, opset=23)
    actual, copies = run(device, source, feeds, ATTENTION | changes)
    assert copies == (3 * -(-depth // 64), 0)
    assert_close(actual[:, ::2], attended(*(each[:, ::2] for each in feeds.values()), is_causal))


def test_a_producer_computes_the_queries(device):
    feeds = {name: halves(1, 2, 100, 32) for name in "qkv"}
    body = "f = Cast<to = 1>(q)  s = Mul(f, f)  r = Cast<to = 10>(s)  y = Attention(r, k, v)"
    actual, copies = run(device, graph(body, feeds, opset=23), feeds, ATTENTION)
    assert copies == (2, 0)
    assert_close(actual, attended(feeds["q"] * feeds["q"], feeds["k"], feeds["v"], False))


@pytest.mark.parametrize(
    ("first", "changes", "complaint"),
    [("Relu", {}, "does not apply"), ("Identity", {"group_rows": 1}, "from 2 to 4 warpgroups")],
)
def test_a_config_that_cannot_work_is_refused(first, changes, complaint):
    source = graph(f"r = {first}(a)  y = MatMul(r, b)", {"a": halves(150, 200)}, b=halves(200, 64))
    with pytest.raises(PassError, match=complaint):
        with_config(source, {"a": (150, 200)}, 0, PRODUCT | changes, TARGET)


@pytest.mark.parametrize(("rows", "has_producer"), [(64, False), (8192, True)])
def test_only_a_long_product_takes_a_producer_by_default(rows, has_producer):
    source = parsed(f"g (float16[{rows}, 1024] a) => (y) {{ y = MatMul(a, b) }}", b=halves(1024, 1024))
    program = with_config(source, {"a": (rows, 1024)}, 0, None, replace(TARGET, compute_units=132))
    assert ("setmaxnreg" in program.plan.kernels[0].source) == has_producer


def test_scores_that_are_huge_and_close_keep_their_softmax(device):
    """Scaled apart, a score and the peak would each be rounded by more than their difference."""
    feeds = {name: halves(1, 1, 70, 32) for name in "qkv"}
    feeds["q"][..., :16], feeds["k"][..., :16] = 60000, 60000
    actual, _ = run(device, graph("y = Attention(q, k, v)", feeds, opset=23), feeds, ATTENTION)
    assert np.isfinite(actual).all() and np.abs(actual).max() <= np.abs(feeds["v"]).max()


def test_a_tensor_map_has_the_words_that_cudas_driver_encodes():
    """These are from `cuTensorMapEncodeTiled` of driver 580, for the same axes."""
    words = [0, 0, 0x6030, 0x60, 1, 0x10000000, 0, 0, 0x7F, 0x3F, 0xFFFFFFF, 0xFFFFFFF, 0, 0x7F000000, 0x3F]
    assert tensor_map(rows=64, row=128, stride=1536) == words


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_lookup_and_a_product_share_one_woven_and_padded_table(device, tokens):
    table, feeds = halves(136, 64), {"ids": np.arange(tokens) * 37 % 136}
    source = graph("e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t)", feeds, table=table)
    program = with_config(source, {"ids": (tokens,)}, 0, None, TARGET)
    assert [each.size for each in set(weights_of(program.plan))] == [2 * 160 * 64]
    assert_close(loaded(device, program).run(feeds)["y"], table[feeds["ids"]].astype("f") @ table.T)


@pytest.mark.parametrize("hidden", [25, 26])
def test_a_gate_keeps_its_pairs_in_narrow_stores(device, hidden):
    feeds, weights = {"x": halves(70, 24, scale=0.3)}, {"u": halves(24, hidden), "v": halves(24, hidden)[::-1]}
    source = graph("a = MatMul(x, u)  b = MatMul(x, v)  s = Sigmoid(a)  y = Mul(s, b)", feeds, **weights)
    program = with_config(source, {"x": (70, 24)}, 0, ptx.WGMMA, TARGET)
    a, b = (feeds["x"].astype("f") @ each for each in weights.values())
    assert len(program.plan.steps) == 1
    assert_close(loaded(device, program).run(feeds)["y"], b / (1 + np.exp(-a)))
