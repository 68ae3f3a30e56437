"""Quantised weights give the right numbers on every shape of device, and stay as small as they are in the file."""

import numpy as np
import pytest
from ml_dtypes import int4, uint4
from support.onnx_graphs import check, graph, random, reference, run, single
from support.shaped import SHAPES, run_shaped

import texelc
from texelc.compiler.emit import codes


def levels(*shape, dtype="uint8"):
    low, high = {int4: (-8, 8), uint4: (0, 16), "int8": (-128, 128), "uint8": (0, 256)}[dtype]
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def n_bits(rows, k, n, bits=4, block=32, zeros=None):
    blocks = -(-k // block)
    points = {None: None, "packed": levels(n, -(-blocks * bits // 8)), "float": random(n, blocks) + 7}[zeros]
    operands = random(1, rows, k), levels(n, blocks, block * bits // 8), random(n, blocks), points, None, random(n)
    return single("com.microsoft.MatMulNBits", *operands, K=k, N=n, bits=bits, block_size=block)


def assert_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def weight_bytes(model, target="cpu", **options):
    return texelc.compile(model, target=target, **options).stats()["weight_bytes"]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "sizes",
    [(1, 160, 70), (3, 75, 21, 4, 16, "packed"), (19, 64, 40, 8, 32, "packed"), (2, 96, 5, 4, 64, "float")],
    ids=str,
)
def test_matmul_n_bits(device, shape, sizes):
    model, feeds = n_bits(*sizes)
    assert_close(run_shaped(device, model, feeds, shape), reference(model, feeds))


def test_two_bits():
    check(*n_bits(1, 64, 16, 2, 32, "packed"))


@pytest.mark.parametrize(("shape", "rows"), [("cpu8", 1), ("mobile", 1), ("mobile", 5), ("desktop", 20)])
def test_codes_in_a_texture(device, shape, rows):
    model, feeds = n_bits(rows, 64, 24)
    assert texelc.compile(model, target="adreno-650").stats()["texture_bytes"] == 64 * 24 // 2
    assert_close(run_shaped(device, model, feeds, shape, memory="texture"), reference(model, feeds))


@pytest.mark.parametrize("shape", ["desktop", "mobile"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3)])
def test_a_float_weight_times_a_vector(device, shape, precision, tolerance):
    model, feeds = single("MatMul", random(2, 301), random(301, 37))
    actual = run_shaped(device, model, feeds, shape, schedule="matvec", precision=precision)
    assert_close(actual, reference(model, feeds), tolerance)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "groups"), [("int8", 1), (uint4, 2), (int4, 10)])
def test_a_convolution_with_a_scale_for_each_channel(device, shape, dtype, groups):
    feeds = {"x": random(1, 10, 5, 6)}
    constants = {"q": levels(10, 10 // groups, 3, 3, dtype=dtype), "s": random(10), "z": levels(10, dtype=dtype)}
    body = f"w = DequantizeLinear<axis=0>(q, s, z)  y = Conv<group={groups}, pads=[1, 1, 0, 1]>(x, w)"
    model = graph(body, feeds, **constants)
    assert_close(run_shaped(device, model, feeds, shape), reference(model, feeds))


def test_siblings_merge_and_stay_packed():
    feeds = {"x": random(2, 64)}
    constants = {
        "p": levels(64, 32, dtype=int4),
        "q": levels(64, 16, dtype=int4),
        "s": random(2, 32),
        "t": random(2, 16),
    }
    body = """a = DequantizeLinear<axis=0, block_size=32>(p, s)  b = DequantizeLinear<axis=0, block_size=32>(q, t)
              c = MatMul(x, a)  d = MatMul(x, b)  y = Concat<axis=1>(d, c)"""
    model = graph(body, feeds, **constants)
    check(model, feeds)
    assert weight_bytes(model) == 64 * 48 // 2 + 2 * 48 * 4


@pytest.mark.parametrize(
    ("data", "zeros", "attributes"),
    [
        (levels(7, 48), levels(7, 2), {}),
        (levels(7, 96), None, {"bits": 8}),
        (levels(7, 96, dtype=int4), levels(7, 3, dtype=int4), {}),
        (levels(7, 96, dtype=uint4), None, {"gather_axis": 1}),
    ],
)
def test_gather_block_quantized(data, zeros, attributes):
    operands = {"data": data, "s": random(7, 3)} | ({} if zeros is None else {"z": zeros})
    settings = "".join(f", {name}={value}" for name, value in attributes.items())
    body = f"y = com.microsoft.GatherBlockQuantized<block_size=32{settings}>(data, i, {', '.join(list(operands)[1:])})"
    feeds = {"i": np.array([[0, 6, -2], [3, 3, 1]])}
    check(source := graph(body, feeds, **operands), feeds)
    (beyond,) = run(source, {"i": np.full((2, 3), 200)})  # The op defines this, though older onnxruntimes refuse it.
    assert beyond.size and not beyond.any()


TIED = "e = Gather(w, i)  t = Transpose(w)  y = MatMul(e, t)"


@pytest.mark.parametrize("shape", SHAPES)
def test_a_tied_float_embedding_is_stored_once(device, shape):
    feeds = {"i": np.array([3, 127])}
    model = graph(TIED, feeds, w=random(128, 64))
    assert_close(run_shaped(device, model, feeds, shape), reference(model, feeds))
    target = {"cpu8": "cpu", "desktop": "desktop-gpu", "mobile": "adreno-650"}[shape]
    assert weight_bytes(model, target) == 128 * 64 * 4


@pytest.mark.parametrize("shape", SHAPES)
def test_a_tied_quantised_embedding_is_stored_once(device, shape):
    feeds = {"i": np.array([3, 127])}
    body = """flat = Reshape(q, rows)  e = com.microsoft.GatherBlockQuantized<block_size=32>(flat, i, s)
              y = com.microsoft.MatMulNBits<K=64, N=128, bits=4, block_size=32>(e, q, s)"""
    model = graph(body, feeds, q=levels(128, 2, 16), s=random(128, 2), rows=np.array([128, 32]))
    assert_close(run_shaped(device, model, feeds, shape), reference(model, feeds))
    target = {"cpu8": "cpu", "desktop": "desktop-gpu", "mobile": "adreno-650"}[shape]
    assert weight_bytes(model, target) == 128 * 32 + 128 * 2 * 4


def rounded(weight, dtype):
    """Returns a `[k, n]` weight as `quantize` is documented to round it."""
    if dtype == "int8":
        scale = np.abs(weight).max(0) / 127
        return np.rint(weight / scale) * scale
    blocks = weight.reshape(-1, 32, weight.shape[1])
    extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)
    codes = np.stack([np.rint(blocks / -extreme * level).clip(-8, 7) for level in (7, 7.5, 8, 8.5, 9)])
    scales = (codes * blocks).sum(2, keepdims=True) / (codes * codes).sum(2, keepdims=True)
    scale = np.take_along_axis(scales, ((codes * scales - blocks) ** 2).sum(2, keepdims=True).argmin(0)[None], 0)[0]
    return (np.rint(blocks / scale).clip(-8, 7) * scale).reshape(weight.shape)


def test_searched_scales_lose_less_than_those_that_fit_each_extreme():
    weight, identity = random(256, 64), np.eye(256, dtype="f")
    (actual,) = run(*single("MatMul", identity, weight), quantize="int4")
    blocks = weight.reshape(-1, 32, 64)
    scale = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1) / -8
    plain, searched = (
        ((each.reshape(blocks.shape) - blocks) ** 2).sum(1)
        for each in (np.rint(blocks / scale).clip(-8, 7) * scale, actual)
    )
    assert (searched <= plain * 1.0001).all() and searched.sum() < 0.92 * plain.sum()


@pytest.mark.parametrize(("dtype", "size"), [("int8", 128 * 64 + 128 * 4), ("int4", 128 * 32 + 128 * 2 * 4)])
def test_quantize_rounds_a_tied_embedding_and_stores_it_once(dtype, size):
    feeds, table = {"i": np.array([3, 127])}, random(128, 64)
    model, expected = graph(TIED, feeds, w=table), rounded(table.T, dtype)
    check(model, feeds, [expected.T[feeds["i"]] @ expected], quantize=dtype)
    assert weight_bytes(model, quantize=dtype) == size


@pytest.mark.parametrize(
    ("dtype", "channels", "tolerance"), [("int8", 32, 0.01), ("int4", 32, 0.15), ("int4", 30, 0.01)]
)
def test_quantize_keeps_a_convolution_near(dtype, channels, tolerance):
    weight = random(16, channels, 3, 3)
    weight[3] = 0
    model, feeds = single("Conv", random(1, channels, 4, 4), weight, pads=[1] * 4)
    check(model, feeds, tolerance=tolerance, quantize=dtype, precision="fp16")
    assert weight_bytes(model, quantize=dtype) < 0.3 * weight.nbytes
    assert weight_bytes(model, quantize=dtype, keep_fp32=["node"]) == weight.nbytes


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("hidden", [-1e4, np.finfo(np.float32).min, -np.inf])
def test_quantize_leaves_a_table_that_masks_alone(dtype, hidden):
    feeds, table = {"i": np.array([0, 5, 40])}, np.where(np.tri(64), random(64, 64), np.float32(hidden))
    check(graph("row = Gather(w, i)  y = Softmax(row)", feeds, w=table), feeds, quantize=dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("number", [np.nan, -np.inf])
def test_quantize_leaves_a_weight_that_is_not_finite_alone(dtype, number):
    weight = random(64, 64, dtype=dtype)
    weight[3, 5] = number
    check(*single("MatMul", random(2, 64, dtype=dtype), weight), tolerance=1e-3, quantize="int8")


def test_quantize_refuses_other_types():
    with pytest.raises(texelc.OptionError, match="quantize is 'int2': choose from int8, int4"):
        run(*n_bits(1, 32, 8), quantize="int2")


def test_a_bad_node_is_named():
    operands = random(1, 64), levels(8, 2, 15), random(8, 2)
    with pytest.raises(texelc.ModelError, match=r"B has the shape \[8, 2, 15\], but needs \[8, 32\] bytes"):
        run(*single("com.microsoft.MatMulNBits", *operands, K=64, N=8, block_size=32))


def test_the_scales_of_a_weight_are_searched_once(device, monkeypatch):
    searches, search = [], codes.scales_for
    monkeypatch.setattr(codes, "scales_for", lambda *given: searches.append(given[2]) or search(*given))
    feeds = {"x": random(2, 256)}
    texelc.compile(graph("y = MatMul(x, w)", feeds, w=random(256, 256)), device, quantize="int4").run(feeds)
    assert len(list(filter(None, searches))) == 1
