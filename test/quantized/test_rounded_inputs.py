"""Products that may round their input to 8 bits: against onnxruntime, and against the documented rounding."""

from dataclasses import replace

import numpy as np
import pytest
from support import drivers
from support.onnx_graphs import check, graph, random, reference, rounded, run, single
from support.shaped import run_shaped

import texelc
from texelc.compiler.settings import targets
from texelc.runtime.opencl import description


@pytest.fixture
def own(device):
    if not (target := description.describe(device)).has("x86_avx2"):
        pytest.skip("the driver reaches no instructions that multiply bytes")
    return target


def n_bits(x, n, level=4, bits=4, block=32, zeros=None):
    rng, blocks = np.random.default_rng(n), -(-x.shape[1] // block)
    codes = rng.integers(0, 256, (n, blocks, block * bits // 8), np.uint8)
    codes[0] = 255  # With a row of equal terms, this gives the greatest sum that a block can have.
    packed = rng.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8)
    points = {None: None, "packed": packed, "float": random(n, blocks) + 7}[zeros]
    sizes = {"K": x.shape[1], "N": n, "bits": bits, "block_size": block, "accuracy_level": level}
    return single("com.microsoft.MatMulNBits", x, codes, random(n, blocks), points, None, random(n), **sizes)


@pytest.mark.parametrize(
    ("rows", "terms", "options", "feature", "lanes"),
    [
        (1, 160, {}, "x86_vnni", 16),
        (13, 75, {"zeros": "packed"}, "x86_vnni", 16),
        (7, 128, {"bits": 8, "block": 64, "zeros": "packed"}, "x86_vnni", 8),
        (3, 96, {"bits": 2}, "x86_vnni", 4),
        (2, 256, {"block": 128, "zeros": "float"}, "x86_avx2", 16),
        (11, 100, {}, "x86_avx2", 8),
    ],
)
def test_level_4_multiplies_the_rounded_input(device, own, rows, terms, options, feature, lanes):
    if feature == "x86_vnni" and not own.has(feature):
        pytest.skip("the processor lacks VNNI")
    x = random(rows, terms)
    x[-1, :32], x[0, 32:64] = 3, 0
    expected = reference(*n_bits(rounded(x), 37, level=0, **options))
    check(
        *n_bits(x, 37, **options), expected, device=device, target=replace(own, features=(feature,), vector_width=lanes)
    )


def test_random_configs_give_the_same(device, own):
    x = random(9, 96)
    (expected,) = reference(*n_bits(rounded(x), 50, level=0))
    for seed in 1, 2:
        (y,) = run_shaped(device, *n_bits(x, 50), "cpu8", schedule="rounded", configs=seed)
        np.testing.assert_allclose(y, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_siblings_behind_a_norm_match_onnxruntime(device, own):
    feeds, rng = {"x": random(1, 128)}, np.random.default_rng(0)
    product = "com.microsoft.MatMulNBits<K=128, N=16, block_size=32, accuracy_level={}>(h, {}, s)".format
    body = f"""h = LayerNormalization(x, g)  a = {product(4, "p")}  b = {product(4, "q")}  c = {product(0, "p")}
               y = Concat<axis=1>(a, b, c)"""
    codes = {name: rng.integers(0, 256, (16, 4, 16), np.uint8) for name in "pq"}
    check(graph(body, feeds, g=random(128), s=random(16, 4), **codes), feeds, device=device)


@pytest.mark.parametrize("options", [{"level": 3}, {"block": 16}])
def test_other_products_take_the_input_as_it_is(device, options):
    x = random(2, 64)
    check(*n_bits(x, 8, **options), reference(*n_bits(x, 8, **options | {"level": 0})), device=device)


def test_numbers_that_are_not_finite_or_tiny_stay_in_their_rows(device, own):
    x = random(5, 64)
    x[0, 3], x[1, 40], x[2], x[3] = np.nan, -np.inf, x[2] * 1e-38, x[3] * 1e30
    (y,) = run(*n_bits(x, 16), device=device)
    assert np.isnan(y[:2]).all()
    for ours, theirs in zip(y[2:], reference(*n_bits(rounded(x[2:]), 16, level=0))[0], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())


def test_a_plan_names_the_instructions_that_it_needs(tmp_path):
    target = replace(targets.resolve("cpu"), features=("x86_avx2",))
    texelc.compile(n_bits(random(1, 64), 8)[0], target=target).save(tmp_path / "model.texelc")
    with pytest.raises(texelc.Error, match="x86_avx2"):
        texelc.load(tmp_path / "model.texelc", drivers.find("pocl")).run({"x0": random(1, 64)})
