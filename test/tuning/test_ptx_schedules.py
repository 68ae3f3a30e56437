"""The schedules that use inline PTX, with the instructions emulated."""

from dataclasses import replace

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import configs
from support.onnx_graphs import graph, parsed, random, reference
from support.plans import fixed_model
from support.ptx import EMULATED, MMA, WGMMA, emulated

import texelc
from texelc.compiler.driver import Compiler
from texelc.compiler.ir.diagnostics import PassError, collecting_remarks
from texelc.compiler.settings import targets
from texelc.runtime.format.request import Request
from texelc.runtime.format.steps import leaves_of
from texelc.runtime.format.target import FEATURES
from texelc.runtime.model import contents_of

TARGET = replace(targets.resolve("desktop-gpu"), features=EMULATED, local_memory=49152, max_work_group=1024)


def two_convolutions():
    """The second has padding, a stride, a ragged tile on every side, and a sum that ends inside a step."""
    random = np.random.default_rng(0)
    weights = {"v": (24, 3, 1, 1), "w": (44, 24, 3, 3), "b": (44,)}
    nodes = [
        helper.make_node("Conv", ["x", "v"], ["t"]),
        helper.make_node("Conv", ["t", "w", "b"], ["y"], pads=[1, 1, 1, 1], strides=[1, 2]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [2, 3, 5, 9])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    constants = [numpy_helper.from_array(random.standard_normal(s, np.float32), n) for n, s in weights.items()]
    two = helper.make_graph(nodes, "two", [x], [y], constants)
    return helper.make_model(two, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def with_config(model, shapes, call, config, target=TARGET, **options):
    return configs.with_config(model, shapes, call, config, target, **options)


TILED = {"schedule": "tiled", "columns": 4, "depth": 4, "asynchronous": True}


@pytest.mark.parametrize(
    ("precision", "tolerance", "config"),
    [
        ("fp16", 2e-3, None),
        ("fp16", 2e-3, MMA | {"rows": 32, "columns": 64, "depth": 32, "buffers": 3}),
        ("fp16", 2e-3, MMA | {"group_rows": 2, "group_columns": 2, "split": 2}),
        ("fp16", 2e-3, MMA | {"columns": 96, "group_columns": 3, "depth": 32}),
        (
            "fp16",
            2e-3,
            MMA | {"columns": 64, "group_columns": 4, "group_rows": 2, "depth": 64, "buffers": 3},
        ),
        ("fp16", 2e-3, WGMMA | {"columns": 64, "overlap": True}),
        ("fp16", 2e-3, WGMMA | {"rows": 128, "depth": 32, "buffers": 2}),
        ("fp16", 2e-3, WGMMA | {"group_rows": 2, "columns": 96, "depth": 128}),
        ("fp32", 1e-5, TILED | {"rows": 4, "group_rows": 4, "group_columns": 8, "split": 2, "buffers": 4}),
        ("fp32", 1e-5, TILED | {"rows": 7, "columns": 8, "group_rows": 7, "group_columns": 4, "depth": 16}),
        ("fp32", 1e-5, TILED | {"rows": 5, "columns": 12, "group_rows": 4, "group_columns": 4, "split": 8, "depth": 8}),
    ],
)
def test_matches_onnxruntime(device, precision, tolerance, config):
    model, x = two_convolutions(), np.random.default_rng(1).standard_normal((2, 3, 5, 9), np.float32)
    program = with_config(model, {"x": x.shape}, 1, config, precision=precision)
    assert "ptx_async_copy" in program.plan.features
    assert ("mma" in program.plan.kernels[1].source) == (precision == "fp16")
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    actual = fixed_model(device, emulated(program)).run({"x": x})["y"]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    "config",
    [
        MMA | {"rows": 32, "columns": 96, "split": 2},
        WGMMA | {"columns": 32, "depth": 32},
        WGMMA | {"columns": 128, "overlap": True},
    ],
)
def test_a_computed_input_times_a_row_major_matrix_matches_numpy(device, config):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        product (float16[70, 200] a, float16[200, 136] b, float16[70, 136] c) => (float16[70, 136] y) {
            r = Relu(a)  p = MatMul(r, b)  y = Add(p, c)
        }""")
    random, shapes = np.random.default_rng(0), {"a": (70, 200), "b": (200, 136), "c": (70, 136)}
    feeds = {name: random.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}
    actual = fixed_model(device, emulated(with_config(model, shapes, 0, config))).run(feeds)["y"]
    expected = np.maximum(feeds["a"], 0).astype(np.float32) @ feeds["b"] + feeds["c"]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * np.abs(expected).max())


WARPS = {"schedule": "attention-tiled-mma", "team": 32, "teams": 1, "queries": 16, "keys": 16, "buffers": 2}
WARPGROUP = WARPS | {"schedule": "attention-tiled-wgmma", "team": 128, "queries": 64, "keys": 48}
TEAMS = {"schedule": "attention-tiled", "team": 8, "teams": 4}


@pytest.mark.parametrize(
    ("precision", "config"),
    [
        ("fp16", None),
        ("fp16", WARPS | {"queries": 32, "split": 3, "buffers": 3}),
        ("fp16", WARPGROUP),
        ("fp16", WARPGROUP | {"keys": 32, "overlap": True}),
        ("fp16", WARPGROUP | {"teams": 2, "keys": 32}),
        ("fp32", None),
        ("fp32", TEAMS | {"queries": 8, "keys": 32, "buffers": 2}),
    ],
)
def test_attention_with_ragged_blocks_and_a_mask_matches_onnxruntime(device, precision, config):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        attention (float[2, 21, 8] x, float[2, 83, 8] y, float[8, 32] a, float[8, 32] b, float[8, 56] c,
                   float[2, 1, 83] mask) => (float[2, 21, 56] out) {
            q = MatMul(x, a)  k = MatMul(y, b)  v = MatMul(y, c)
            t = Transpose<perm = [0, 2, 1]>(k)
            s = MatMul(q, t)  m = Add(s, mask)  p = Softmax<axis = -1>(m)
            out = MatMul(p, v)
        }""")
    random = np.random.default_rng(0)
    shapes = {each.name: tuple(d.dim_value for d in each.type.tensor_type.shape.dim) for each in model.graph.input}
    feeds = {name: random.standard_normal(shape, np.float32) * 0.6 for name, shape in shapes.items()}
    feeds["mask"][0, :, :70], feeds["mask"][1, :, 40:] = -np.inf, np.finfo(np.float32).min
    program = with_config(model, shapes, -1, config, precision=precision)
    assert ("ptx_exp2(v" in program.plan.kernels[-1].source) == (precision == "fp16")
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    actual = fixed_model(device, emulated(program)).run(feeds)["out"]
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=(3e-3 if precision == "fp16" else 1e-5) * np.abs(expected).max()
    )


@pytest.mark.parametrize("config", [None, WARPGROUP])
def test_a_mask_that_selects_hides_nan_keys_from_the_matrix_units(device, config):
    shapes = {"q": (21, 32), "k": (32, 83), "v": (83, 32)}
    feeds = {name: random(*shape, dtype="float16") / 2 for name, shape in shapes.items()}
    feeds["visible"], feeds["k"][:, 70:] = np.arange(83) < 70, np.nan
    body = "s = MatMul(q, k)  t = Where(visible, s, hidden)  p = Softmax(t)  y = MatMul(p, v)"
    program = with_config(graph(body, feeds, hidden=np.float16(-np.inf)), shapes | {"visible": (83,)}, -1, config)
    assert "ptx_exp2(v" in program.plan.kernels[-1].source
    weights = np.exp(feeds["q"].astype(float) @ feeds["k"][:, :70])
    expected = weights / weights.sum(1, keepdims=True) @ feeds["v"][:70]
    np.testing.assert_allclose(fixed_model(device, emulated(program)).run(feeds)["y"], expected, atol=2e-3)


@pytest.mark.parametrize("config", [WARPS | {"keys": 64}, WARPGROUP | {"keys": 64, "overlap": True}])
def test_skipped_blocks_of_a_scaled_attention_leave_no_trace_on_the_matrix_units(device, config):
    """The first queries see no key, and so weigh all alike. The values of a skipped block are NaN for the others."""
    shapes = {"q": (2, 256, 32), "k": (2, 32, 512), "v": (2, 512, 32)}
    feeds = {name: random(*shape, dtype="float16") for name, shape in shapes.items()}
    behind = np.arange(256)[:, None] + 256 - np.arange(512)
    feeds["mask"] = np.where((behind < 0) | (np.arange(512) < 320), np.finfo("f").min, behind % 3).astype("f")
    casts = "  ".join(f"{name}32 = Cast<to = 1>({name})" for name in shapes)
    body = "s = MatMul(q32, k32)  t = Mul(s, scale)  m = Add(t, mask)  p = Softmax(m)  y = MatMul(p, v32)"
    model = graph(f"{casts}  {body}", feeds, scale=np.float32(0.2))
    (expected,) = reference(model, feeds)
    program = with_config(model, shapes | {"mask": (256, 512)}, -1, config, precision="fp16")
    feeds["v"][1, 256:320] = np.nan
    actual = fixed_model(device, emulated(program)).run(feeds)["y"]
    np.testing.assert_allclose(actual[0], expected[0], atol=3e-3)
    np.testing.assert_allclose(actual[1, 64:], expected[1, 64:], atol=3e-3)


def test_attention_over_many_keys_merges_its_blocks_and_keeps_an_infinity(device):
    keys = 18_501
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        attention (float16[16, 16] q, float16[16, {keys}] k, float16[{keys}, 16] v) => (float16[16, 16] out) {{
            s = MatMul(q, k)  p = Softmax<axis = -1>(s)  out = MatMul(p, v)
        }}""")
    random, rising = np.random.default_rng(0), np.linspace(0, 1, keys)
    q, k, v = random.random((16, 16)), random.random((16, keys)) * rising, random.random((keys, 16)) + rising[:, None]
    v[-1, 0] = np.inf
    feeds = {"q": q.astype(np.float16), "k": k.astype(np.float16), "v": v.astype(np.float16)}
    program = Compiler(model, TARGET).specialise(Request({name: array.shape for name, array in feeds.items()}))
    assert "ptx_load_transposed(a" in program.plan.kernels[-1].source
    weights = np.exp(q @ k)
    actual = fixed_model(device, emulated(program)).run(feeds)["out"]
    np.testing.assert_allclose(actual, weights / weights.sum(1, keepdims=True) @ v, rtol=2e-3)


@pytest.mark.parametrize(
    ("shapes", "config"),
    [
        ((1, 2, 75, 24), {"schedule": "attention-decode", "vector": 4, "keys": 2, "slices": 16, "members": 4}),
        ((2, 1, 37, 64), {"schedule": "attention-decode", "vector": 8, "heads": 2, "slices": 4, "members": 8}),
        ((20, 1, 40, 80), WARPGROUP),
        ((20, 1, 40, 256), WARPGROUP | {"keys": 16}),
        ((20, 1, 40, 256), WARPS),
    ],
)
def test_attention_within_warps_and_with_heads_that_fill_no_panel_or_many(device, shapes, config):
    queries, sharing, keys, depth = shapes
    sizes = {"q": (1, 2, queries, depth), "k": (1, sharing, keys, depth), "v": (1, sharing, keys, depth)}
    feeds = {name: random(*shape, dtype="float16", seed=ord(name)) for name, shape in sizes.items()}
    program = with_config(graph("y = Attention(q, k, v)", feeds, opset=23), sizes, -1, config)
    q, k, v = (x.astype(np.float32) for x in feeds.values())
    weights = np.exp(q @ k.mT / depth**0.5)
    expected = weights / weights.sum(-1, keepdims=True) @ v
    np.testing.assert_allclose(fixed_model(device, emulated(program)).run(feeds)["y"], expected, rtol=0, atol=2e-3)


def test_a_product_with_one_row_loads_its_first_weights_before_its_input(device):
    feeds, weight = {"x": random(1, 1336, dtype="float16")}, random(1336, 7, dtype="float16")
    config = {"schedule": "matvec", "columns": 4, "group_columns": 2, "split": 32}
    program = with_config(graph("y = MatMul(x, w)", feeds, w=weight), {"x": (1, 1336)}, 0, config)
    assert "unpack_halves8(v" in program.plan.kernels[0].source
    expected = feeds["x"].astype(np.float32) @ weight
    np.testing.assert_allclose(fixed_model(device, emulated(program)).run(feeds)["y"], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("config", [{"team": 8, "teams": 4}, {"team": 32, "teams": 2}, {"team": 128}])
def test_a_norm_that_exchanges_within_warps_matches_numpy(device, config):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        norm (float[7, 300] x, float[300] scale) => (float[7, 300] y) { y = LayerNormalization(x, scale) }""")
    x = np.random.default_rng(0).standard_normal((7, 300), np.float32) + 3
    program = with_config(model, {"x": x.shape, "scale": (300,)}, 0, {"schedule": "rows", "vector": 4} | config)
    assert "shfl" in program.plan.kernels[0].source
    actual = fixed_model(device, emulated(program)).run({"x": x, "scale": np.ones(300, np.float32)})["y"]
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("width", [32, 64])
def test_attention_and_products_take_open_sizes_with_every_feature(width):
    target = replace(TARGET, features=tuple(name for name in FEATURES if name.startswith("ptx")), compute_units=132)
    source = parsed(
        f"""g (float[b, 12, n, {width}] x) => (y) {{
            q = MatMul(x, w) k = MatMul(x, v) a = Attention(q, k, q) wide = MatMul(a, up) y = MatMul(wide, down)
        }}""",
        opset=23,
        **{name: random(width, width, seed=seed) for seed, name in enumerate("wv")},
        up=random(width, 1024),
        down=random(1024, 256),
    )
    shapes = {"x": (range(1, 9), 12, range(1, 513), width)}
    (program,) = contents_of(texelc.compile(source, target=target, precision="fp16", shapes=shapes)).programs
    assert {"ptx_mma", "ptx_wgmma"} <= {feature for tier in leaves_of(program.plan) for feature in tier.features}


@pytest.mark.parametrize(
    ("body", "instruction"),
    [
        ("a = Gelu(x)", "tanh"),
        ('a = Gelu<approximate = "tanh">(x)', "tanh"),
        ("a = Tanh(x)", "tanh"),
        ("s = Sigmoid(x)  a = Mul(s, x)", "tanh"),
        # A sigmoid that does not scale its own input must keep its last place where it is tiny.
        ("a = Sigmoid(x)", "reciprocal"),
        # Nor may a later op magnify the error.
        ("g = Gelu(x)  s = Abs(g)  c = Cosh(s)  a = Div(g, c)", "reciprocal"),
        ("s = Sigmoid(x)  c = Cos(x)  a = Mul(s, c)", "reciprocal"),
        ("s = Sigmoid(x)  m = Mul(s, x)  a = Add(m, s)", "reciprocal"),
    ],
)
def test_an_activation_in_half_takes_the_quick_instructions(device, body, instruction):
    x = np.float32([-6e4, -200, 200, 6e4, *np.linspace(-12, 12, 4092)]).reshape(64, 64)
    model = graph(f"{body}  y = MatMul(a, eye)", {"x": x}, eye=np.eye(64, dtype=np.float32))
    program = Compiler(model, TARGET, precision="fp16").specialise(Request({"x": x.shape}))
    sources = "".join(kernel.source for kernel in program.plan.kernels)
    assert [name for name in ("tanh", "reciprocal") if f"ptx_{name}(v" in sources] == [instruction]
    actual = fixed_model(device, emulated(program)).run({"x": x})["y"]
    np.testing.assert_allclose(actual, reference(model, {"x": x})[0], rtol=2.0**-10, atol=1e-4)


@pytest.mark.parametrize(
    ("body", "depth", "message"),
    [
        ("t = Transpose<perm = [0, 1, 3, 2]>(a)  y = MatMul(a, t)", 21, "its 21 channels are no multiple of 2"),
        ("y = MatMul(a, w)", 21, None),
        ("y = Attention(a, x, a)", 64, 'not the faster "attention-tiled-mma": an operand is not stored in fp16'),
        ("y = MatMul(a, w)", 24, None),
        ("m = ReduceSum(a, last)  s = Sub(a, m)  y = MatMul(s, w)", 64, None),
        ("t = Transpose<perm = [0, 1, 3, 2]>(a)  y = MatMul(a, t)", 64, None),
        ("y = Attention(a, a, a)", 64, None),
    ],
)
def test_a_fall_to_a_slower_schedule_leaves_a_remark(body, depth, message):
    feeds = {"x": random(1, 2, 256, depth)}
    model = graph(f"a = Softmax(x)  {body}", feeds, opset=23, w=random(depth, 64), last=np.int64([-1]))
    with collecting_remarks() as remarks:
        Compiler(model, TARGET, precision="fp16").specialise(Request({"x": feeds["x"].shape}))
    falls = [each.message for each in remarks if "faster" in each.message]
    assert message in falls[0] if message else not falls


def test_a_unit_whose_work_groups_the_target_cannot_hold_is_not_offered():
    model, shapes = (
        graph("y = MatMul(a, b)", {"a": random(256, 64, dtype="float16")}, b=random(64, 64, dtype="float16")),
        {"a": (256, 64)},
    )
    with pytest.raises(PassError, match="does not apply"):
        with_config(model, shapes, 0, WGMMA, replace(TARGET, max_work_group=64))
