"""Products of bytes are exact in every form, and quantised networks keep their activations in bytes."""

from dataclasses import replace

import numpy as np
import pytest
from support import drivers
from support.onnx_graphs import check, graph, random, reference, run, single
from support.plans import fixed_model
from support.ptx import EMULATED, MMA, WGMMA, emulated
from support.shaped import SHAPES, run_shaped

import texelc
from texelc.compiler.driver import Compiler
from texelc.compiler.emit.program import emit_program
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.kernels.selection import CONFIG
from texelc.compiler.pipeline import between, run_passes
from texelc.compiler.settings import targets
from texelc.dialects import nn
from texelc.dialects.attributes import put
from texelc.dialects.context import mlir_context
from texelc.runtime.format.request import Request
from texelc.runtime.opencl import description


def codes(*shape, dtype="uint8"):
    limits = np.iinfo(dtype)
    return np.random.default_rng([7, *shape]).integers(limits.min, limits.max + 1, shape).astype(dtype)


def convolved(x, weight, x_zero, weight_zero, **attributes):
    """onnxruntime's own integer kernels saturate on some processors, and lack some signs. Its float ones are exact."""
    centred = x - np.float32(x_zero), weight - np.float32(weight_zero).reshape(-1, *[1] * (x.ndim - 1))
    return reference(*single("Conv", *(each.astype(np.float32) for each in centred), **attributes))[0]


CONVOLUTIONS = {
    "stem": ((1, 3, 9, 11), (10, 3, 3, 3), {"pads": [1, 1, 1, 1], "strides": [2, 2]}),
    "pointwise": ((2, 32, 5, 7), (40, 32, 1, 1), {}),
    "uneven pads": ((1, 16, 6, 9), (19, 16, 2, 3), {"pads": [0, 2, 1, 1], "dilations": [1, 2]}),
    "groups": ((1, 16, 5, 5), (6, 8, 3, 3), {"pads": [1, 1, 1, 1], "group": 2}),
    "odd groups": ((1, 6, 5, 5), (4, 3, 3, 3), {"pads": [1, 1, 1, 1], "group": 2}),
    "depthwise": ((1, 20, 7, 7), (20, 1, 3, 3), {"pads": [1, 1, 1, 1], "group": 20}),
    "line": ((1, 8, 30), (5, 8, 4), {"pads": [3, 0]}),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_an_integer_convolution_is_exact(device, shape, name):
    sizes, weight_sizes, attributes = CONVOLUTIONS[name]
    operands = codes(*sizes), codes(*weight_sizes, dtype="int8"), np.uint8(131), np.int8(0)
    (actual,) = run_shaped(device, *single("ConvInteger", *operands, **attributes), shape, configs=len(name))
    np.testing.assert_array_equal(actual, convolved(*operands, **attributes))


@pytest.mark.parametrize("name", ["stem", "groups", "depthwise"])
@pytest.mark.parametrize(
    ("inputs", "weights", "fed"), [("int8", "uint8", 1), ("uint8", "int8", 3), ("int8", "int8", 3)]
)
def test_any_signs_and_zero_points(name, inputs, weights, fed):
    sizes, weight_sizes, attributes = CONVOLUTIONS[name]
    x, weight = codes(*sizes, dtype=inputs), codes(*weight_sizes, dtype=weights)
    zeros = np.array(77, inputs), codes(len(weight), dtype=weights)
    feeds = {"x": x, "zero": zeros[0]} if fed > 1 else {"x": x}
    constants = {"w": weight, "w_zero": zeros[1]} | ({} if fed > 1 else {"zero": zeros[0]})
    listed = ", ".join(f"{key} = {value}" for key, value in attributes.items())
    (actual,) = run(graph(f"y = ConvInteger<{listed}>(x, w, zero, w_zero)", feeds, **constants), feeds)
    np.testing.assert_array_equal(actual, convolved(x, weight, *zeros, **attributes))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("sizes", [(1, 300, 17), (33, 7, 70), (9, 64, 1)], ids=str)
def test_an_integer_matmul_is_exact(each_device, shape, sizes):
    rows, terms, columns = sizes
    a, b, zeros = codes(2, rows, terms), codes(terms, columns), codes(columns)
    (actual,) = run_shaped(each_device, *single("MatMulInteger", a, b, np.uint8(9), zeros), shape)
    np.testing.assert_array_equal(actual, (a.astype(int) - 9) @ (b.astype(int) - zeros))


def test_sums_beyond_what_float32_holds():
    a, b = np.full((3, 4096), 255, np.uint8), np.full((4096, 5), -127, np.int8)
    b[0] = 2
    check(*single("MatMulInteger", a, b), [a.astype(np.int32) @ b.astype(np.int32)])


def second_of_two(target, config=None, zero=0):
    """Returns a program whose convolution reads a temporary, its feeds, and the exact result."""
    x, weight = codes(2, 32, 5, 9), codes(44, 32, 3, 3, dtype="int8")
    body = "t = BitwiseNot(x) y = ConvInteger<pads = [1, 1, 1, 1], strides = [1, 2]>(t, w, zero)"
    with mlir_context():
        compiler = Compiler(graph(body, {"x": x}, w=weight, zero=np.uint8(zero)), target)
        module, store = compiler.import_model(Request({"x": x.shape}))
        run_passes(module, between(stop="configure"))
        *_, product = Dataflow(module).dispatches.values()
        assert nn.BYTES in product.anchor.attributes
        if config:
            put(product.function, CONFIG, config)
        run_passes(module, between("configure"))
        program = emit_program(module, store)
    return program, {"x": x}, convolved(~x, weight, zero, 0, pads=[1] * 4, strides=[1, 2])


@pytest.mark.parametrize("zero", [0, 200])
@pytest.mark.parametrize(
    ("instruction", "config"),
    [
        (
            "dp4a",
            {"schedule": "tiled", "rows": 4, "columns": 4, "depth": 4, "group_rows": 4, "group_columns": 8, "split": 2},
        ),
        ("m16n8k32", MMA | {"rows": 32, "columns": 64, "depth": 32, "buffers": 3}),
        ("m16n8k32", MMA | {"group_rows": 2, "group_columns": 2, "split": 2}),
        ("k32.s32.u8.s8", WGMMA | {"columns": 64, "overlap": True}),
    ],
)
def test_nvidias_instructions(device, instruction, config, zero):
    target = replace(targets.resolve("desktop-gpu"), features=EMULATED, local_memory=49152, max_work_group=1024)
    program, feeds, expected = second_of_two(target, config, zero)
    assert instruction in program.plan.kernels[-1].source
    np.testing.assert_array_equal(fixed_model(device, emulated(program)).run(feeds)["y"], expected)


def test_a_kernel_holds_each_form_of_the_dot_product_and_needs_none(device):
    program, feeds, expected = second_of_two(targets.resolve("mali-g610"))
    kernels = [program.plan.kernels[each.kernel] for each in program.plan.steps[-1].choices if each.local_size]
    assert [(each.features, each.language) for each in kernels] == [(("dot_khr",), 30), (("dot_arm",), 12), ((), 12)]
    assert len({each.source for each in kernels}) == 1 and not program.plan.features
    np.testing.assert_array_equal(fixed_model(device, program).run(feeds)["y"], expected)


@drivers.pocl_is_slow
@pytest.mark.parametrize("width", [8, 16])
def test_without_vnni_the_greatest_bytes_do_not_saturate(each_device, width):
    target = replace(description.describe(each_device), kind="cpu", vector_width=width, features=("x86_pairs",))
    feeds, weight = {"x": codes(13, 64)}, codes(64, 48, dtype="int8")
    feeds["x"][0], weight[:, 0], weight[:, 1] = 255, -128, 127
    program = Compiler(graph("y = MatMulInteger(x, w)", feeds, w=weight), target).specialise(Request({"x": (13, 64)}))
    assert "low.even" in program.plan.kernels[-1].source and not program.plan.features
    np.testing.assert_array_equal(fixed_model(each_device, program).run(feeds)["y"], feeds["x"].astype(int) @ weight)


def test_a_plan_with_vnni_names_it_as_a_need():
    device = drivers.find("pocl")
    program, feeds, _ = second_of_two(replace(description.describe(device), features=("x86_vnni",)))
    with pytest.raises(texelc.Error, match="x86_vnni"):
        fixed_model(device, program).run(feeds)


def residual_block(dtype):
    """Scales are powers of two, so that every way to compute it gives the same codes."""
    offset, feeds = -128 * (dtype == "int8"), {"x": random(1, 8, 24, 24)}
    constants = {
        "s": np.float32(1 / 32),
        "ws": 2.0 ** -(np.arange(8, dtype=np.float32) % 3 + 8),
        "b": random(8).round(),
    }
    constants |= {"z": np.array(120 + offset, dtype), "low": np.array(offset, dtype)}
    constants |= {"v": codes(8, 8, 3, 3, dtype="int8"), "d": codes(8, 1, 3, 3, dtype="int8")}

    def through_codes(name, zero="z"):
        return f"{name}q = QuantizeLinear({name}, s, {zero}) {name}d = DequantizeLinear({name}q, s, {zero})"

    body = f"""{through_codes("x")}
        w = DequantizeLinear<axis = 0>(v, ws) dw = DequantizeLinear<axis = 0>(d, ws)
        a = Conv<pads = [1, 1, 1, 1]>(xd, w, b) {through_codes("a", "low")}
        p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(ad) {through_codes("p", "low")}
        c = Conv<pads = [1, 1, 1, 1], group = 8>(pd, dw) {through_codes("c")}
        e = Conv<pads = [1, 1, 1, 1]>(cd, w) {through_codes("e")}
        f = Add(ed, ad) y = QuantizeLinear(f, s, z)"""
    return graph(body, feeds, **constants), feeds


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_quantised_block_gives_onnxruntimes_codes(device, shape, dtype):
    model, feeds = residual_block(dtype)
    np.testing.assert_array_equal(run_shaped(device, model, feeds, shape), reference(model, feeds))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_quantised_block_stores_only_bytes(dtype):
    model, feeds = residual_block(dtype)
    stats = texelc.compile(model, target="cpu").stats()
    assert stats["launches"] == 5
    assert stats["activation_bytes"] <= 3 * feeds["x"].size


def test_a_quantised_block_runs_in_stripes():
    model, feeds = residual_block("uint8")
    assert texelc.compile(model, optimize="size").stats()["activation_bytes"] < 1.5 * feeds["x"].size
    check(model, feeds, optimize="size")


def test_dynamic_quantisation_takes_two_launches_beside_its_product():
    """numpy multiplies the codes, since onnxruntime's product saturates on an x86 processor without VNNI."""
    x, weight, scales = random(5, 64), codes(64, 24, dtype="int8"), random(24)
    model, feeds = single("com.microsoft.DynamicQuantizeMatMul", x, weight, scales)
    assert texelc.compile(model, target="cpu").stats()["launches"] == 3
    levels, step, zero = reference(*single("DynamicQuantizeLinear", x, outputs=3))
    check(model, feeds, [np.float32((levels.astype(int) - zero) @ weight) * (step * scales)])


def test_ties_round_to_even_whatever_the_zero_point():
    x = np.arange(-300, 300, dtype=np.float32) / 4
    for zero in np.uint8(3), np.int8(-5):
        check(*single("QuantizeLinear", np.append(x, np.float32([np.inf, -np.inf])), np.float32(0.5), zero))
