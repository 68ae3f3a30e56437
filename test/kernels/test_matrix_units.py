"""Products and attention on Intel's, AMD's and Arm's matrix units, with the instructions emulated."""

import ctypes
import warnings

import numpy as np
import pytest
from support import exported, matrix_units
from support.configs import with_config
from support.onnx_graphs import graph, random, reference
from support.plans import fixed_model

from texelc.compiler.kernels.tiles.units import UNITS, Fragment, MatrixUnit

pytestmark = pytest.mark.filterwarnings("error:.*fallback kernel")
RECORDS = {unit.name: unit for unit in UNITS}


@pytest.fixture(params=list(matrix_units.TARGETS))
def unit(request):
    return RECORDS[request.param]


one_of_each_maker = pytest.mark.parametrize("unit", matrix_units.ONE_OF_EACH_MAKER, indirect=True)


def run(unit, source, feeds, config=None, call=-1, uses="matrix_mad(", **options):
    shapes = {name: array.shape for name, array in feeds.items()}
    program = with_config(source, shapes, call, config, matrix_units.target(unit.name), **options)
    assert uses in program.plan.kernels[program.plan.steps[call].kernel].source.partition("__kernel")[2]
    return fixed_model(matrix_units.device(), matrix_units.emulated(program, unit.name)).run(feeds)["y"]


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def product_configs(unit):
    """Yields None for the default, and one with several sub-groups along each axis that the unit allows."""
    yield None
    staging = {"buffers": 0} if unit.source == "global" else {"buffers": 1, "split": 2}
    sizes = {"rows": 2 * unit.rows, "columns": 16, "group_rows": 2, "group_columns": 2, "depth": 32}
    yield {"schedule": f"tiled-{unit.name}", **sizes, **staging}


def test_a_padded_and_strided_convolution_with_ragged_tiles(unit):
    feeds = {"x": random(2, 3, 5, 9)}
    body = "t = Conv(x, v)  y = Conv<pads = [1, 1, 1, 1], strides = [1, 2]>(t, w, b)"
    source = graph(body, feeds, v=random(24, 3, 1, 1), w=random(44, 24, 3, 3), b=random(44))
    for config in product_configs(unit):
        assert_close(run(unit, source, feeds, config, precision="fp16"), reference(source, feeds)[0], 2e-3)


@one_of_each_maker
@pytest.mark.parametrize("second", ["Identity(b)", pytest.param("Transpose(t)", marks=pytest.mark.slow)])
def test_a_product_of_two_computed_matrices(unit, second):
    shapes = {"a": (70, 200), "c": (70, 136)} | ({"b": (200, 136)} if "b" in second else {"t": (136, 200)})
    feeds = {name: random(*shape, dtype="float16") for name, shape in shapes.items()}
    source = graph(f"r = Relu(a)  m = {second}  p = MatMul(r, m)  y = Add(p, c)", feeds)
    rhs = feeds["b"] if "b" in feeds else feeds["t"].T
    assert_close(run(unit, source, feeds), np.maximum(feeds["a"], 0).astype(np.float32) @ rhs + feeds["c"], 1e-3)


def test_a_product_of_bytes_is_exact(unit):
    generator = np.random.default_rng(0)
    feeds, weight = (
        {"x": generator.integers(0, 256, (37, 208), np.uint8)},
        generator.integers(-128, 128, (208, 52), np.int8),
    )
    feeds["x"][0], weight[:, 0] = 255, -128
    source = graph("y = MatMulInteger(x, w)", feeds, w=weight)
    for config in product_configs(unit):
        actual = run(unit, source, feeds, config, uses="matrix_mad_bytes(")
        np.testing.assert_array_equal(actual, feeds["x"].astype(np.int32) @ weight)


@pytest.mark.parametrize(
    "split", [None, pytest.param(1, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)]
)
def test_attention_with_ragged_blocks_and_a_mask(unit, split):
    shapes = {"q": (2, 21, 24), "k": (2, 83, 24), "v": (2, 83, 24), "mask": (2, 1, 83)}
    feeds = {name: random(*shape, dtype="float16", seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    feeds["mask"][0, :, :70] = -np.inf
    body = "t = Transpose<perm = [0, 2, 1]>(k)  s = MatMul(q, t)  m = Add(s, mask)  p = Softmax(m)  y = MatMul(p, v)"
    sizes = {"team": unit.lanes, "teams": 2 if unit.lanes > 16 else 4, "queries": unit.rows, "keys": 16, "split": split}
    config = split and {"schedule": f"attention-tiled-{unit.name}", **sizes}
    weights = np.exp(feeds["q"].astype(float) @ feeds["k"].mT + feeds["mask"])
    assert_close(
        run(unit, graph(body, feeds), feeds, config), weights / weights.sum(2, keepdims=True) @ feeds["v"], 3e-3
    )


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Softmax(x)", (7, 300)),
        ("y = ReduceSum(x, first)", (300, 12)),
        ("y = MatMul(x, w)", (1, 512)),
        ("q = Slice(x, first, one, two)  y = Attention(q, x, x)", (1, 2, 70, 16)),
    ],
    ids=["softmax", "reduction", "matvec", "decoding"],
)
def test_sub_groups_exchange_partial_results(unit, body, shape):
    feeds = {"x": random(*shape)}
    source = graph(body, feeds, opset=23, w=random(512, 4), first=[0], one=[1], two=[2])
    assert_close(run(unit, source, feeds, uses="exchange("), reference(source, feeds)[0], 1e-5)


def layers(unit):
    """Returns a program with products of halves and of bytes, attention and a norm, its inputs and its result."""
    feeds = {"x": random(1, 1, 40, 32)}
    body = """n = LayerNormalization(x, scale)  q = MatMul(n, w)  a = Attention(q, n, n)
        b = QuantizeLinear(x, step, zero)  i = MatMulInteger(b, codes)  f = Cast<to = 1>(i)  s = Mul(f, step)
        y = Add(a, s)"""
    constants = {"w": random(32, 32), "scale": random(32), "step": np.float32(1 / 64), "zero": np.uint8(128)}
    source = graph(body, feeds, opset=23, codes=np.eye(32, dtype=np.int8), **constants)
    program = with_config(source, {"x": (1, 1, 40, 32)}, 0, None, matrix_units.target(unit.name), precision="fp16")
    return program, feeds, reference(source, feeds)[0]


def run_in_python_and_c(program, device, feeds, place):
    """Returns the result and the warnings of each."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = (model := fixed_model(device, program)).run(feeds)["y"]
    built = exported.Exported(exported.build(model, place), device)
    built.library.m_warning.restype = ctypes.c_char_p
    in_c = built.run(feeds)["y"], list(filter(None, [built.library.m_warning(built.handle).decode()]))
    return (result, [str(each.message) for each in caught]), in_c


@one_of_each_maker
def test_a_device_without_the_unit_runs_the_twins(unit, device, tmp_path):
    program, feeds, expected = layers(unit)
    assert sum("matrix_mad" in program.plan.kernels[step.kernel].source for step in program.plan.steps) == 3
    for result, (warning,) in run_in_python_and_c(program, device, feeds, tmp_path):
        assert_close(result, expected, 5e-3)
        assert "needs the feature" in warning


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("dpas16", "x.even * y.x + x.odd * y.y", "x.even * y.y + x.odd * y.x"),
        pytest.param("wmma12", "is_a_signed, column[k]", "false, column[k]", marks=pytest.mark.slow),
        ("mmul", "k * 4 + LANE % 4);", "LANE % 4 * 4 + k);"),
    ],
    ids=["swapped terms", "lost sign", "transposed"],
)
def test_a_unit_that_gives_wrong_numbers_is_found_out(name, right, wrong, tmp_path):
    program, feeds, expected = layers(RECORDS[name])
    assert right in matrix_units.STAND_INS[name]
    broken = matrix_units.emulated(program, name, matrix_units.STAND_INS[name].replace(right, wrong))
    for result, (warning,) in run_in_python_and_c(broken, matrix_units.device(), feeds, tmp_path):
        assert_close(result, expected, 5e-3)
        assert f'passes the self-test "test_{name}"' in warning


def test_the_twin_for_small_work_groups_needs_no_sub_groups():
    source = graph("c = Conv(x, w)  y = GlobalMaxPool(c)", {"x": random(1, 10, 4, 8)}, w=random(8, 10, 1, 1))
    config = {"schedule": "reduce", "vector": 4, "team": 4, "teams": 64}
    plan = with_config(source, {"x": (1, 10, 4, 8)}, -1, config, matrix_units.target("mmul")).plan
    assert plan.steps[-1].alternatives and "khr_shuffle" not in plan.features


def test_a_record_that_leaves_out_elements_is_refused():
    whole, half = Fragment(16, lambda i, e: (i, e)), Fragment(16, lambda i, e: (i, e // 2))
    with pytest.raises(ValueError, match="does not cover"):
        MatrixUnit("odd", (), lanes=16, rows=16, columns=16, lhs=whole, rhs=half, result=whole, speedup=1)
