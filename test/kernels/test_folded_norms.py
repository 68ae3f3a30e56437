"""Products on NVIDIA's matrix units that take the statistics of a norm themselves. Elsewhere the PTX is emulated."""

from dataclasses import replace

import numpy as np
import pytest
from support.configs import with_config
from support.onnx_graphs import graph, parsed, random, reference
from support.plans import fixed_model
from support.ptx import EMULATED, MMA, WGMMA, emulated

import texelc
from texelc.compiler.ir.diagnostics import collecting_remarks
from texelc.compiler.settings import targets
from texelc.runtime.format import steps
from texelc.runtime.model import Model, contents_of
from texelc.runtime.opencl import description
from texelc.runtime.plan_set import PlanSet

TARGET = replace(targets.resolve("desktop-gpu"), features=EMULATED, local_memory=49152, max_work_group=1024)
ROWS, CHANNELS, COLUMNS = 70, 104, 44


def weights(dtype="float32", **changed):
    shapes = {"g": [CHANNELS], "b": [CHANNELS], "w": [CHANNELS, COLUMNS], "c": [COLUMNS]}
    return {name: random(*shape, seed=ord(name), dtype=dtype) for name, shape in shapes.items()} | changed


def run(device, source, feeds, config=None, target=TARGET, call=-1, **options):
    """Returns the names of the kernels, and the result."""
    program = with_config(source, {name: x.shape for name, x in feeds.items()}, call, config, target, **options)
    names = [program.plan.kernels[each.kernel].name for each in steps.launches(program.plan)]
    is_native = description.describe(device).has(*EMULATED)
    return names, fixed_model(device, program if is_native else emulated(program)).run(feeds)["y"]


def in_float64(x, g, b, w, c, epsilon):
    centred = x.astype(float) - x.astype(float).mean(-1, keepdims=True)
    return (centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + epsilon) * g + b) @ w.astype(float) + c


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3 * np.nanmax(np.abs(expected)))


def awkward_rows():
    x = random(ROWS, CHANNELS, dtype="float16")
    x[1] += 300
    x[2], x[3], x[4, 0], x[5, 50], x[6, 9] = 77, 0, 6e4, np.nan, np.inf
    x[7] /= 1000
    return x


CONFIGS = [
    WGMMA,
    WGMMA | {"depth": 32, "group_rows": 2, "overlap": True},
    MMA | {"depth": 32},
    MMA | {"group_columns": 3, "split": 2},
    {"schedule": "matvec", "vector": 1, "rows": 2, "split": 16, "group_columns": 4},
]


@pytest.mark.parametrize("config", CONFIGS)
def test_rows_with_large_means_constant_rows_and_nans_are_normalised_as_alone(device, config):
    x, constants = awkward_rows(), weights("float16")
    body = "n = LayerNormalization<epsilon = 1e-12>(x, g, b)  p = MatMul(n, w)  y = Add(p, c)"
    names, actual = run(device, graph(body, {"x": x}, **constants), {"x": x}, config)
    assert names == ["matmul"]
    with np.errstate(invalid="ignore"):
        assert_close(actual, in_float64(x, **constants, epsilon=1e-12))


@pytest.mark.parametrize("config", CONFIGS)
def test_a_norm_that_is_also_a_residual_needs_no_kernel(device, layers_apart, config):
    x, constants = awkward_rows(), weights("float16")
    back = random(COLUMNS, CHANNELS, dtype="float16") / 512
    body = "n = LayerNormalization<epsilon = 1e-12>(x, g, b)  p = MatMul(n, w)  h = Add(p, c)  q = MatMul(h, back)"
    source = graph(body + "  y = Add(q, n)", {"x": x}, back=back, **constants)
    names, actual = run(device, source, {"x": x}, config, call=0)
    assert names == ["matmul"] * 2
    with np.errstate(invalid="ignore"):
        residual = in_float64(x, **constants | {"w": np.eye(CHANNELS), "c": 0}, epsilon=1e-12)
        assert_close(actual, in_float64(x, **constants, epsilon=1e-12) @ back + residual)


@pytest.mark.parametrize(("moved", "norms"), [("Identity(n)", 0), ("Transpose<perm = [1, 0, 2]>(n)", 1)])
def test_statistics_are_kept_only_by_a_product_that_takes_the_rows_in_order(device, layers_apart, moved, norms):
    feeds = {"x": random(6, 6, 8)}
    square = {name: random(CHANNELS, CHANNELS, seed=ord(name)) / 10 for name in "wkmo"}
    body = f"""t = MatMul(x, v)  n = LayerNormalization(t, g, b)  u = {moved}  p = MatMul(u, w)  q = MatMul(p, k)
        s = Add(q, n)  l = RMSNormalization(s, g)  h = MatMul(l, m)  r = Relu(h)  z = MatMul(r, o)  y = Add(z, l)"""
    source = graph(body, feeds, opset=23, v=random(8, CHANNELS), **weights(**square))
    names, actual = run(device, source, feeds, precision="fp16")
    assert names.count("norm") == norms
    assert_close(actual, reference(source, feeds)[0])


@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_a_scaled_weight_neither_vanishes_nor_overflows(device, scale):
    feeds, constants = {"x": random(ROWS, 8)}, weights()
    constants |= {"g": constants["g"] * scale, "b": constants["b"] * scale, "w": constants["w"] * scale**0.5}
    body = "t = MatMul(x, v)  n = LayerNormalization(t, g, b)  y = MatMul(n, w)"
    source = graph(body, feeds, v=random(8, CHANNELS), **constants)
    names, actual = run(device, source, feeds, precision="fp16")
    assert names == ["matmul"] * 2
    assert_close(actual, reference(source, feeds)[0])


@pytest.mark.parametrize(
    "norm",
    [
        "n = LayerNormalization(t, g)",
        "s = Mul(t, t)  m = ReduceMean(s, last)  e = Add(m, eps)  r = Sqrt(e)  d = Div(t, r)  n = Mul(g, d)",
    ],
)
def test_rows_may_be_moved_between_the_norm_and_two_products(device, norm):
    feeds = {"x": random(2, 5, 7, 8)}
    body = f"""t = MatMul(x, v)  {norm}  u = Transpose<perm = [0, 2, 1, 3]>(n)  f = Reshape(u, shape)
        p = Gemm<transB = 1>(f, k, c)  q = MatMul(u, w)  z = Reshape(p, back)  y = Mul(z, q)"""
    shapes = {"shape": np.int64([-1, CHANNELS]), "back": np.int64([2, 7, 5, -1]), "last": np.int64([-1])}
    others = {"v": random(8, CHANNELS), "k": random(COLUMNS, CHANNELS), "eps": np.float32(1e-3)}
    source = graph(body, feeds, **shapes, **others, **weights())
    names, actual = run(device, source, feeds, precision="fp16")
    assert names == ["matmul"] * 3
    assert_close(actual, reference(source, feeds)[0])


def test_a_general_plan_folds_its_norm_for_one_row_and_for_many(device, layers_apart):
    body = "t = MatMul(x, v)  n = LayerNormalization(t, g, b)  p = MatMul(n, w)  q = MatMul(p, k)  y = Add(q, n)"
    constants = weights(w=random(128, COLUMNS), k=random(COLUMNS, 128) / 64, g=random(128), b=random(128, seed=1))
    source = parsed(f"g (float[rows, 8] x) => (y) {{ {body} }}", v=random(8, 128), **constants)
    model = texelc.compile(source, target=TARGET, precision="fp16", shapes={"x": (range(1, 90), 8)})
    (program,) = contents_of(model).programs
    assert {kernel.name for leaf in steps.leaves_of(program.plan) for kernel in leaf.kernels} == {"matmul"}
    plan = steps.with_leaves(program.plan, lambda leaf: emulated(replace(program, plan=leaf)).plan)
    runnable = Model(PlanSet(contents_of(model).signature, [replace(program, plan=plan)]), device)
    for rows in 1, 5, 89:
        feeds = {"x": random(rows, 8)}
        assert_close(runnable.run(feeds)["y"], reference(source, feeds)[0])


@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        ("n = LayerNormalization(x, g, b)  y = MatMul(n, w)", {}, "not stored in fp16"),
        (
            "t = MatMul(x, v)  n = LayerNormalization(t, g, b)  p = MatMul(n, v)  y = Gemm<transB = 1>(p, n)",
            {},
            "other ops read",
        ),
        ("t = MatMul(x, v)  n = LayerNormalization(t, g, b)  y = MatMul(n, w)", {"optimize": "size"}, "short of"),
        ("t = MatMul(x, v)  n = LayerNormalization(t, g, b)  y = Gemm<transB = 1>(n, v)", {}, "stored twice"),
    ],
)
def test_a_norm_that_cannot_be_folded_keeps_its_kernel(device, body, options, reason):
    feeds = {"x": random(ROWS, CHANNELS)}
    source = graph(body, feeds, v=random(CHANNELS, CHANNELS) / 10, **weights())
    with collecting_remarks() as remarks:
        names, actual = run(device, source, feeds, precision="fp16", **options)
    assert "norm" in names and any(reason in each.message for each in remarks)
    assert_close(actual, reference(source, feeds)[0])


def test_a_weight_that_two_branches_read_is_stored_once():
    source = parsed(
        """g (float[40, 8] x, float[1, 128] row) => (y) {
            top = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(top)
            y = If(c) <
                then_branch = many () => (p) { t = MatMul(x, v)  n = LayerNormalization(t, g)  p = MatMul(n, w) },
                else_branch = plain () => (q) { q = MatMul(row, w) }
            >
        }""",
        v=random(8, 128),
        g=random(128),
        w=random(128, 512),
    )
    (program,) = contents_of(texelc.compile(source, target=TARGET, precision="fp16")).programs
    assert [each.size for each in set(steps.weights_of(program.plan))].count(2 * 128 * 512) == 1


@pytest.mark.parametrize(("kept", "copies"), [([], 1), (["MatMul#0"], 0), (["MatMul#4"], 0)])
def test_no_product_reads_a_half_copy_of_an_input_if_one_is_kept_in_fp32(kept, copies):
    feeds, names = {"x": random(512, 256)}, "abcde"
    body = "  ".join(f"p{name} = MatMul(x, {name})" for name in names)
    body += "  " + "  ".join(f"y{name} = Softmax(p{name})" for name in names)
    constants = {name: random(256, 256, seed=ord(name)) / 16 for name in names}
    source = graph(body, feeds, " ".join(f"y{name}" for name in names), **constants)
    program = with_config(source, {"x": (512, 256)}, -1, None, TARGET, precision="fp16", keep_fp32=kept)
    assert [program.plan.kernels[each.kernel].name for each in steps.launches(program.plan)].count("map") == copies
