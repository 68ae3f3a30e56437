"""Gates, such as SwiGLU, as the epilogue of one product with interleaved columns."""

from dataclasses import replace

import numpy as np
import pytest
from support import drivers, matrix_units
from support.configs import with_config
from support.onnx_graphs import graph, parsed, random, reference
from support.plans import fixed_model
from support.ptx import EMULATED, MMA, WGMMA, emulated

import texelc
from texelc.compiler.settings import targets
from texelc.runtime.format import steps
from texelc.runtime.opencl import description

NVIDIA = replace(targets.resolve("desktop-gpu"), features=EMULATED, local_memory=49152, max_work_group=1024)
CHANNELS = 136
SWIGLU = "s = Sigmoid(a)  m = Mul(s, a)  y = Mul(m, b)"
SIBLINGS = f"a = MatMul(x, v)  b = MatMul(x, w)  {SWIGLU}"
CHUNKED = "p = MatMul(x, u)  q = Add(p, c)  a, b = Split<axis = -1, num_outputs = 2>(q)  g = Gelu(b)  y = Mul(a, g)"


def weights(columns):
    shapes = {"u": (CHANNELS, 2 * columns), "v": (CHANNELS, columns), "w": (CHANNELS, columns), "c": (2 * columns,)}
    return {name: random(*shape, seed=ord(name)) / 8 for name, shape in shapes.items()}


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def case(body, rows, columns):
    feeds = {"x": random(rows, CHANNELS)}
    return graph(body, feeds, **weights(columns)), feeds


@pytest.mark.parametrize("body", [SIBLINGS, CHUNKED], ids=["siblings", "chunked"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 37), (9, 64), (530, 22)])
@pytest.mark.parametrize("memory", ["buffer", "texture"])
def test_a_gate_takes_one_launch(device, body, rows, columns, memory):
    source, feeds = case(body, rows, columns)
    model = texelc.compile(source, device, drivers.unchained(device), memory=memory)
    assert_close(model.run(feeds)["y"], reference(source, feeds)[0], 1e-5)
    assert model.stats()["launches"] == 1


@pytest.mark.parametrize(
    "config",
    [
        WGMMA,
        MMA | {"group_columns": 3, "split": 2},
        {"schedule": "matvec", "vector": 1, "rows": 2, "columns": 2, "split": 16},
        {"schedule": "matvec", "vector": 1, "rows": 3, "group_columns": 4},
        {"schedule": "tiled", "rows": 4, "columns": 4, "group_rows": 4, "group_columns": 8, "depth": 8},
        {"schedule": "direct", "vector": 2, "rows": 2, "group_columns": 2, "split": 2},
    ],
)
def test_each_schedule_brings_both_columns_of_a_pair_together(device, config):
    source, feeds = case(f"r = Relu(x)  t = Softmax(r)  {CHUNKED.replace('(x,', '(t,')}", 7, 22)
    program = with_config(source, {"x": feeds["x"].shape}, -1, config, NVIDIA, precision="fp16")
    assert len(steps.launches(program.plan)) == 2
    model = fixed_model(device, program if description.describe(device).has(*EMULATED) else emulated(program))
    assert_close(model.run(feeds)["y"], reference(source, feeds)[0], 2e-3)


@pytest.mark.parametrize("unit", matrix_units.ONE_OF_EACH_MAKER)
def test_so_does_each_matrix_unit(unit):
    source, feeds = case(f"t = Softmax(x)  {CHUNKED.replace('(x,', '(t,')}", 40, 22)
    program = with_config(source, {"x": feeds["x"].shape}, -1, None, matrix_units.target(unit), precision="fp16")
    _, product = steps.launches(program.plan)
    assert "matrix_mad(" in program.plan.kernels[product.kernel].source
    actual = fixed_model(matrix_units.device(), matrix_units.emulated(program, unit)).run(feeds)["y"]
    assert_close(actual, reference(source, feeds)[0], 2e-3)


@pytest.mark.parametrize("rows", [1, 40])
def test_quantised_weights_keep_their_scales_and_zero_points(device, rows):
    feeds, generator = {"x": random(rows, CHANNELS)}, np.random.default_rng(0)
    codes = {name: generator.integers(-128, 128, (CHANNELS, 24), np.int8) for name in ("vq", "wq")}
    scales = {name: np.abs(random(24, seed=ord(name[0]))) / 500 for name in ("vs", "ws")}
    zeros = {name: generator.integers(-9, 9, 24, np.int8) for name in ("vz", "wz")}
    body = f"v = DequantizeLinear(vq, vs, vz)  w = DequantizeLinear(wq, ws, wz)  {SIBLINGS}"
    source = graph(body, feeds, **codes, **scales, **zeros)
    a, b = (feeds["x"] @ ((codes[f"{n}q"].astype(float) - zeros[f"{n}z"]) * scales[f"{n}s"]) for n in "vw")
    model = texelc.compile(source, device, drivers.unchained(device))
    assert_close(model.run(feeds)["y"], a / (1 + np.exp(-a)) * b, 1e-5)
    assert model.stats()["launches"] == 1


def test_a_gate_may_be_followed_by_a_residual_a_transpose_and_open_sizes(device):
    body = f"{SIBLINGS.replace('y =', 'h =')}  k = Add(h, z)  y = Transpose(k)"
    source = parsed(f"g (float[n, {CHANNELS}] x, float[n, 21] z) => (y) {{ {body} }}", **weights(21))
    model = texelc.compile(source, device, shapes={"x": (range(1, 90), CHANNELS), "z": (range(1, 90), 21)})
    for rows in 1, 5, 89:
        feeds = {"x": random(rows, CHANNELS), "z": random(rows, 21)}
        assert_close(model.run(feeds)["y"], reference(source, feeds)[0], 1e-5)


def mlp():
    feeds, constants = {"x": random(1024, CHANNELS)}, weights(512) | {"down": random(512, 8)}
    return graph(f"{SIBLINGS.replace('y =', 'h =')}  y = MatMul(h, down)", feeds, **constants), feeds


def test_a_gate_runs_in_stripes(device):
    source, feeds = mlp()
    model = texelc.compile(source, device, memory_budget=60_000)
    assert_close(model.run(feeds)["y"], reference(source, feeds)[0], 1e-5)
    assert model.stats()["launches"] <= 2 * 1024 // 16


def test_large_siblings_stay_apart_where_their_weights_are_streamed(device):
    source, feeds = mlp()
    model = texelc.compile(source, device, weight_budget=3 * weights(512)["v"].nbytes // 2)
    assert_close(model.run(feeds)["y"], reference(source, feeds)[0], 1e-5)


def test_a_sibling_that_is_kept_in_fp32_keeps_only_its_own_weight_so():
    def weight_bytes(*kept):
        return texelc.compile(mlp()[0], target="cpu", precision="fp16", keep_fp32=kept).stats()["weight_bytes"]

    assert weight_bytes("MatMul#0") - weight_bytes() == weights(512)["v"].nbytes // 2


def test_a_gate_that_overflows_half_is_kept_in_fp32(device):
    source, feeds = case(f"{SIBLINGS.replace('y =', 'h =')}  y = Softmax(h)", 3, 24)
    feeds["x"] *= 300
    with pytest.warns(UserWarning, match="kept in fp32"):
        actual = texelc.compile(source, device, precision="fp16").run(feeds)["y"]
    assert_close(actual, reference(source, feeds)[0], 1e-2)
