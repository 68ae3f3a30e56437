"""Attention skips the blocks of keys that a mask hides, and gives the results of attention over all of them."""

import numpy as np
import pytest
from support import matrix_units
from support.onnx_graphs import graph, random, reference
from support.shaped import run_shaped

import texelc

QUERIES, KEYS = 261, 533
BODY = "t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  m = Add(s, mask)  p = Softmax(m)  y = MatMul(p, v)"


def masks():
    """Returns one for each of a batch: causal; windowed; with holes and slopes; and padded on the left."""
    lowest, behind = np.finfo(np.float32).min, np.arange(QUERIES)[:, None] + KEYS - QUERIES - np.arange(KEYS)
    causal, window = np.where(behind < 0, -np.inf, 0), np.where(abs(behind - 99) > 70, lowest, 0)
    holes = np.where((behind < 0) | (np.arange(KEYS) // 40 % 3 == 1), lowest, -np.maximum(behind - 200, 0) / 50)
    padded = np.where((behind < 0) | (np.arange(KEYS) < 300), lowest, 0)  # Its first queries see no key.
    return np.stack([causal, window, holes, padded]).astype(np.float32)[:, None]


def problem(dtype="float32"):
    sizes = {"q": QUERIES, "k": KEYS, "v": KEYS}
    feeds = {name: random(4, 2, size, 16, seed=ord(name), dtype=dtype) for name, size in sizes.items()}
    feeds["mask"] = masks()
    scores = feeds["q"].astype(np.float32) @ feeds["k"].astype(np.float32).mT + feeds["mask"]
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return feeds, weights / weights.sum(-1, keepdims=True) @ feeds["v"]


@pytest.mark.parametrize(("shape", "configs"), [("cpu16", None), ("cpu8", 1), ("desktop", None), ("mobile", 2)])
def test_each_kind_of_mask_gives_the_same_results(device, shape, configs):
    feeds, expected = problem()
    schedule = "attention-lanes" if "cpu" in shape else "attention-tiled"
    (actual,) = run_shaped(device, graph(BODY, feeds), feeds, shape, schedule=schedule, configs=configs)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5)


@pytest.mark.slow
def test_on_the_matrix_unit_of_the_device_or_an_emulated_one(device):
    feeds, expected = problem("float16")
    body = "q32 = Cast<to = 1>(q)  k32 = Cast<to = 1>(k)  v32 = Cast<to = 1>(v)  " + BODY
    source = graph(body.replace("(q, t)", "(q32, t)").replace("2]>(k)", "2]>(k32)").replace("p, v)", "p, v32)"), feeds)
    unit = "wmma12" if matrix_units.can_emulate(device) else None
    (actual,) = run_shaped(device, source, feeds, "desktop", unit=unit, precision="fp16")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize(("shape", "schedule"), [("cpu16", "attention-lanes"), ("desktop", "attention-tiled")])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -3])
def test_a_mask_that_is_a_choice_between_two_numbers(device, shape, schedule, hidden):
    feeds = {name: random(1, 2, 512, 16, seed=ord(name)) for name in "qkv"}
    feeds |= {"rows": np.arange(512)[:, None] - 5 * (hidden > -np.inf), "columns": np.arange(512)}
    mask = "c = LessOrEqual(columns, rows)  mask = Where(c, zero, hidden)  "
    source = graph(mask + BODY, feeds, zero=np.float32(0), hidden=np.float32(hidden))
    (actual,) = run_shaped(device, source, feeds, shape, schedule=schedule)
    np.testing.assert_allclose(actual, reference(source, feeds)[0], rtol=0, atol=2e-5)


def test_hidden_blocks_are_never_read_at_any_size(device):
    """A value that is NaN would spoil a sum even at a weight of 0."""
    feeds = {name: random(1, 2, 4, 16) for name in "qkv"}
    source = graph("y = Attention<is_causal = 1>(q, k, v)", feeds, opset=23)
    for port in source.graph.input:
        port.type.tensor_type.shape.dim[2].dim_param = "length"
    with texelc.compile(source, device=device, shapes=dict.fromkeys("qkv", (1, 2, range(1, 1025), 16))) as model:
        for length in 1, 37, 900:
            q, k, v = (random(1, 2, length, 16, seed=seed) for seed in range(3))
            weights = np.tril(np.exp(q @ k.mT / 4))
            expected = weights / weights.sum(-1, keepdims=True) @ v
            v[:, :, 768:] = np.nan
            actual = model.run({"q": q, "k": k, "v": v})["y"]
            np.testing.assert_allclose(actual[:, :, :512], expected[:, :, :512], rtol=0, atol=2e-5)
        assert model.stats()["launches"] == 1


def test_a_spelled_out_mask_of_positions_takes_no_memory_and_is_searched_once_for_all_layers():
    feeds = {"x": random(1, 2, 1024, 16), "rows": np.arange(1024)[:, None], "columns": np.arange(1024)}

    def stats(body):
        mask = "c = LessOrEqual(columns, rows)  m = Where(c, zero, hidden)  "
        source = graph(mask + body, feeds, opset=23, zero=np.float32(0), hidden=np.float32(-np.inf))
        return texelc.compile(source, target="desktop-gpu").stats()

    one = stats("y = Attention(x, x, x, m)")
    two = stats("h = Attention(x, x, x, m)  y = Attention(h, h, h, m)")
    assert two["activation_bytes"] < 1024 * 1024 and two["launches"] == one["launches"] + 1


def banded(q, k, v, past, left, right):
    """Returns attention over the keys from `left` before each query to `right` after it, or else zeros."""
    ahead = np.arange(k.shape[2]) - past - np.arange(q.shape[2])[:, None]
    k, v = (np.repeat(each, q.shape[1] // k.shape[1], 1) for each in (k, v))
    weights = np.where((-left <= ahead) & (ahead <= right), np.exp(q @ k.mT / 4), 0)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30) @ v


@pytest.mark.parametrize(
    ("shape", "queries", "past", "keys", "left", "right"),
    [
        ("cpu16", 261, 272, 261, 9999, 0),
        ("desktop", 261, 272, 261, 150, 0),
        ("cpu8", 533, 1, 533, 0, 0),
        ("mobile", 300, 3, 533, 17, 200),
        ("desktop", 700, 2, 520, 70, 9),
    ],
    ids=["causal", "window", "only itself", "both sides", "last queries see nothing"],
)
def test_a_band_of_keys(device, shape, queries, past, keys, left, right):
    sizes = {"q": (4, queries), "k": (2, keys), "v": (2, keys), "old_k": (2, past), "old_v": (2, past)}
    feeds = {name: random(1, *size, 16, seed=seed) for seed, (name, size) in enumerate(sizes.items())}
    body = f'y = Attention<left_window_size = {left}, right_window_size = {right}>(q, k, v, "", old_k, old_v)'
    (actual,) = run_shaped(device, graph(body, feeds, opset=25), feeds, shape)
    k, v = (np.concatenate([feeds[f"old_{name}"], feeds[name]], 2) for name in "kv")
    np.testing.assert_allclose(actual, banded(feeds["q"], k, v, past, left, right), rtol=0, atol=2e-5)


def test_a_band_takes_no_launch_and_no_memory_and_the_keys_outside_it_are_not_read(device):
    feeds = {name: random(1, heads, 1024, 16, seed=ord(name)) for name, heads in zip("qkv", (4, 2, 2), strict=True)}
    expected = banded(*feeds.values(), 0, 100, 0)
    feeds["v"][:, :, :128] = feeds["v"][:, :, 896:] = np.nan
    source = graph("y = Attention<is_causal = 1, left_window_size = 100>(q, k, v)", feeds, opset=25)
    with texelc.compile(source, device=device) as model:
        np.testing.assert_allclose(model.run(feeds)["y"][:, :, 512:640], expected[:, :, 512:640], rtol=0, atol=2e-5)
    stats = texelc.compile(source, target="desktop-gpu").stats()
    assert (stats["launches"], stats["activation_bytes"], stats["weight_bytes"]) == (1, 0, 0)
