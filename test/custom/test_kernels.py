from dataclasses import replace

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from support.counting import counting
from support.onnx_graphs import check, graph, random, reference

import texelc
from texelc import KernelOp, Operand
from texelc.runtime.format.plan import ImageSpec
from texelc.runtime.opencl import description, images

SHAPE = (2, 6, 9, 7)
FEEDS = {"x": random(*SHAPE)}
WEIGHTS = {"k1": random(6, 6, 3, 3) / 7, "k2": random(6, 6, 3, 3, seed=1) / 7}

# The first two index memory by hand, so they are right only in the layout that they declare.
MIRRORS = {
    "dense": """kernel void mirror(global const float* x, global float* y) {
        int i = get_global_id(0), w = i % X_DIM3;
        y[i] = x[i - w + X_DIM3 - 1 - w];
    }""",
    "channels-last": """kernel void mirror(global const float* x, global float* y) {
        int i = get_global_id(0), w = i / X_DIM1 % X_DIM3;
        y[i] = x[i + (X_DIM3 - 1 - 2 * w) * X_DIM1];
    }""",
    "strided": """kernel void mirror(global const float* x, global float* y) {
        int i = get_global_id(0), w = i % X_DIM3, h = i / X_DIM3 % X_DIM2, plane = i / (X_DIM2 * X_DIM3);
        y[Y_AT(plane / X_DIM1, plane % X_DIM1, h, w)] = x[X_AT(plane / X_DIM1, plane % X_DIM1, h, X_DIM3 - 1 - w)];
    }""",
    "texture": """kernel void mirror(read_only image2d_t x, write_only image2d_t y) {
        int i = get_global_id(0), w = i % X_DIM3, h = i / X_DIM3 % X_DIM2, plane = i / (X_DIM2 * X_DIM3);
        int n = plane / X_DIM1, c = plane % X_DIM1;
        if (c % 4 == 0) write_imagef(y, Y_TEXEL(n, c / 4, h, w), read_imagef(x, X_TEXEL(n, c / 4, h, X_DIM3 - 1 - w)));
    }""",
}


def mirror(layout, op_type="Mirror", **changes):
    sides = {"inputs": [Operand("x", layouts=layout)], "outputs": [Operand("y", layouts=layout)]}
    return KernelOp(op_type, MIRRORS[layout], domain="my", **sides | changes)


def network(middle, feeds=FEEDS):
    pads = "<pads = [1, 1, 1, 1]>"
    flip = {"start": [-1], "end": [-1000], "axis": [3], "step": [-1]}
    return graph(f"a = Conv{pads}(x, k1)  r = Relu(a)  b = {middle}  y = Conv{pads}(b, k2)", feeds, **WEIGHTS, **flip)


CUSTOM, STANDARD = network("my.Mirror(r)"), network("Slice(r, start, end, axis, step)")
ALONE = graph("y = my.Mirror(x)", FEEDS)
MIRRORED = FEEDS["x"][..., ::-1]


def run_bound(model, x, y):
    """The launches of a bound run, which must do nothing else."""
    binding = model.bind({"x": x}, {"y": y})
    with counting() as calls:
        binding.run().wait()
    assert calls.only_launched()
    return calls.launches


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        *((layout, {"memory": memory}) for layout in MIRRORS for memory in ("auto", "texture")),
        ("dense", {"memory": "buffer"}),
        ("dense", {"precision": "fp16"}),
        ("texture", {"precision": "fp16", "memory": "texture"}),
    ],
)
def test_between_convolutions_it_is_one_launch_and_no_copy(device, layout, options):
    model = texelc.compile(CUSTOM, device, custom_ops=[mirror(layout)], **options)
    x, y = cl.array.to_device(model.queue, FEEDS["x"]), cl.array.empty(model.queue, SHAPE, np.float32)
    assert run_bound(model, x, y) == ["conv", "mirror", "conv"]
    np.testing.assert_allclose(y.get(), reference(STANDARD, FEEDS)[0], atol=1e-2 if "precision" in options else 1e-4)


@pytest.mark.parametrize("layout", ["dense", "channels-last"])
def test_cascades_and_reuse_in_place_leave_its_operands_whole(device, layout):
    feeds = {"x": random(1, 6, 64, 16)}
    body = "a = Conv<pads = [1, 1, 1, 1]>(x, wide)  b = Conv(a, narrow)  c = {}  d = Softmax<axis = 1>(c)"
    body += "  e = Conv<pads = [1, 1, 1, 1]>(d, wide)  y = Conv(e, narrow)"
    weights = {"wide": random(64, 6, 3, 3) / 7, "narrow": random(6, 64, 1, 1) / 8}
    flip = {"start": [-1], "end": [-1000], "axis": [3], "step": [-1]}
    custom = graph(body.format("my.Mirror(b)"), feeds, **weights)
    standard = graph(body.format("Slice(b, start, end, axis, step)"), feeds, **weights, **flip)
    options = {"device": device, "custom_ops": [mirror(layout)], "optimize": "size"}
    assert texelc.compile(custom, **options).stats()["activation_bytes"] < 64 * 64 * 16 * 4
    check(custom, feeds, reference(standard, feeds), **options)


@pytest.mark.parametrize(("layout", "launches"), [("strided", 1), ("dense", 3)])
@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_padded_ports_are_used_in_place_if_it_takes_strides(device, order, layout, launches):
    model, padded = texelc.compile(ALONE, device, custom_ops=[mirror(layout)]), texelc.Padded(1, 2, 3, 1, order)
    place = padded.strided(SHAPE, np.float32)

    def elements(stored):
        return np.ndarray(SHAPE, np.float32, stored, place.offset, place.strides)

    frame, canvas = (np.full(padded.nbytes(SHAPE, "f") // 4, np.nan, np.float32) for _ in "xy")
    elements(frame)[...] = FEEDS["x"]
    x, y = (cl.array.to_device(model.queue, each) for each in (frame, canvas))
    assert len(run_bound(model, texelc.View(x.data, SHAPE, padded), texelc.View(y.data, layout=padded))) == launches
    elements(canvas)[...] = MIRRORED
    np.testing.assert_array_equal(y.get(), canvas)


@pytest.mark.parametrize(("layout", "launches"), [("texture", 1), ("dense", 3)])
def test_bound_images_are_used_in_place_if_it_takes_textures(device, layout, launches):
    model = texelc.compile(ALONE, device, custom_ops=[mirror(layout)])
    x, y = (images.create(model.queue.context, ImageSpec(12, 40, "float32")) for _ in "xy")
    images.write(model.queue, x, FEEDS["x"])
    assert len(run_bound(model, texelc.View(x, SHAPE), y)) == launches
    np.testing.assert_array_equal(images.read(model.queue, y, SHAPE), MIRRORED)


def test_ops_that_disagree_on_a_layout_get_a_copy(device):
    ops = [mirror("dense", "A"), mirror("channels-last", "B"), mirror("texture", "C")]
    model = graph("a = my.A(x)  b = my.B(a)  c = my.C(b)  k = my.C(w)  y = Add(c, k)", FEEDS, w=FEEDS["x"])
    check(model, FEEDS, [2 * MIRRORED], device=device, custom_ops=ops)


def test_one_tensor_in_two_layouts(device):
    source = "kernel void pair(global float* a, global float* b, global float* y) {"
    source += " int i = get_global_id(0); y[i] = a[i] - 2 * b[i]; }"
    op = KernelOp("Pair", source, domain="my", inputs=["a", Operand("b", layouts="channels-last")])
    x = np.abs(FEEDS["x"])
    expected = x - 2 * x.transpose(0, 2, 3, 1).reshape(SHAPE)
    check(graph("a = Abs(x)  y = my.Pair(a, a)", FEEDS), FEEDS, [expected], device=device, custom_ops=[op])


def test_shape_launch_size_scratch_attributes_and_mixed_types(each_device):
    source = """
    void unused(void) {}  // kernel void commented_out(
    __kernel __attribute__((reqd_work_group_size(1, 2, 1)))
    void pick(global const X_TYPE* x, global const long* at, global Y_TYPE* y, global int* spill) {
        const int steps[STEPS_SIZE] = STEPS;
        int row = get_global_id(0), column = get_global_id(1), i = row * Y_DIM1 + column;
        spill[i] = x[X_AT(row, at[column])];
        y[i] = spill[i] * GAIN + steps[column] + NEGATE;
    }"""
    op = KernelOp(
        "Pick",
        source,
        domain="my",
        inputs=[Operand("x", None), Operand("at", "int64")],
        outputs=[Operand("y", None)],
        attributes={"gain": 1, "steps": list, "mode": "plain"},
        shape=lambda node: (node.inputs[0][0], *node.inputs[1]),
        global_size=lambda node: node.outputs[0],
        local_size=(1, 2),
        scratch=lambda node: 1024 * node.outputs[0][0],
        defines=lambda node: {"negate": node.attributes["mode"] == "negative"},
    )
    x = np.arange(15, dtype=np.uint8).reshape(3, 5) * 8
    source = graph('y = my.Pick<gain = 2, steps = [0, 10], mode = "negative">(x, at)', {"x": x}, at=[4, 1])
    model = texelc.compile(source, each_device, custom_ops=[op])
    np.testing.assert_array_equal(model.run({"x": x})["y"], x[:, [4, 1]] * 2 + np.uint8([1, 11]), strict=True)
    assert (model.stats()["launches"], model.stats()["activation_bytes"]) == (1, 3072)


@pytest.mark.parametrize("dtypes", [("float32", "float32"), ("float32", "int64"), ("bool", "float32")])
def test_several_outputs(device, dtypes):
    source = """kernel void two(global const float* x, global A_TYPE* a, global B_TYPE* b) {
        int i = get_global_id(0);
        a[i] = x[i] > 0;
        if (i < B_SIZE) b[i] = i * -3e9f;
    }"""
    outputs = [Operand("a", dtypes[0]), Operand("b", dtypes[1])]
    op = KernelOp("Two", source, domain="my", outputs=outputs, shape=lambda node: [node.inputs[0], (3,)])
    expected = [(FEEDS["x"] > 0).astype(dtypes[0]), np.float32([0, -3e9, -6e9]).astype(dtypes[1])]
    check(graph("a, b = my.Two(x)", FEEDS, "a b"), FEEDS, expected, device=device, custom_ops=[op])


def test_it_keeps_its_own_arguments_among_kernels_that_take_offsets(each_device):
    target = replace(description.describe(each_device), features=("arena_offsets",))
    options = {"device": each_device, "target": target, "custom_ops": [mirror("dense")]}
    check(CUSTOM, FEEDS, reference(STANDARD, FEEDS), **options)


def test_results_that_are_concatenated_stay_dense(device):
    model = graph("a = my.Mirror(x)  b = Abs(x)  c = Concat<axis = 1>(b, a)  y = my.Mirror(c)", FEEDS)
    expected = np.concatenate([np.abs(MIRRORED), FEEDS["x"]], axis=1)
    check(model, FEEDS, [expected], device=device, custom_ops=[mirror("dense")])


def test_it_replaces_a_standard_op(device):
    op = replace(mirror("dense", "Softmax"), domain="ai.onnx")
    check(graph("y = Softmax(x)", FEEDS), FEEDS, [MIRRORED], device=device, custom_ops=[op])


def test_a_build_error_names_the_users_file_and_line(each_device, tmp_path):
    (tmp_path / "mirror.cl").write_text(MIRRORS["dense"].replace("y[i]", "z[i]"))
    op = replace(mirror("dense"), source=tmp_path / "mirror.cl")
    with pytest.raises(texelc.DeviceError, match=r"mirror\.cl:3:9: .*'z'"):
        texelc.compile(ALONE, each_device, custom_ops=[op]).run(FEEDS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": "mirror.cl"}, "has 0 kernels"),
        ({"source": MIRRORS["dense"] + "kernel void other() {}"}, "has 2 kernels"),
        ({"kernel": "other"}, '"other" of .* is not in its source'),
        ({"scratch": 16}, "has 2 parameters, but needs 3"),
        ({"inputs": [Operand("x", "int32")]}, "x is float32, but its op declares int32"),
        ({"inputs": [Operand("x", layouts="NHWC")]}, "choose from dense"),
        ({"inputs": [Operand("x", layouts="texture")]}, 'only as a texture, which memory="buffer" rules out'),
        ({"outputs": [Operand("y", "complex64")]}, "complex64 is not supported"),
        ({"shape": lambda node: node.inputs[1]}, "shape function of its custom op failed: IndexError"),
        ({"shape": lambda node: (2.5,)}, "must be whole numbers"),
        ({"shape": lambda node: [(1,), (2,)]}, "2 shapes for 1 outputs"),
        ({"global_size": (1, 1, 1, 1)}, "1 to 3 dimensions"),
        ({"global_size": 0}, "must be positive"),
        ({"local_size": 5}, "not a multiple"),
        ({"global_size": 1 << 20, "local_size": 1 << 20}, "exceeds the target's"),
        ({"defines": lambda node: {"A": "text"}}, "identifiers to numbers"),
    ],
)
def test_a_wrong_definition_is_refused(device, changes, message):
    with pytest.raises(texelc.Error, match=message):
        texelc.compile(ALONE, device, memory="buffer", custom_ops=[replace(mirror("dense"), **changes)]).run(FEEDS)
