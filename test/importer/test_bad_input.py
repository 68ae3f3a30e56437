"""A model that is damaged, invalid or past a limit gets one clear error."""

import contextlib

import numpy as np
import onnx
import pytest
from support.onnx_graphs import check, graph, random, single

import texelc
from texelc import ModelError, UnsupportedError
from texelc.compiler.importer.assumptions import Settling
from texelc.compiler.importer.graph import import_model
from texelc.compiler.importer.reading import limits
from texelc.compiler.importer.reading.source import Source
from texelc.compiler.ir.weights import WeightStore
from texelc.dialects.context import mlir_context
from texelc.runtime.format.request import NeedsValue, Request

X = random(1, 6, 4, 4)
FEEDS = {"x": X}


def load(model):
    source = Source(model)
    shapes = {
        port.name: tuple(size if isinstance(size, int) else 1 for size in port.shape or ())
        for port in source.signature.inputs
    }
    with mlir_context():
        Settling(Request(shapes)).run(lambda request: import_model(source, request, WeightStore())).operation.verify()


def refused(model, error, message):
    with pytest.raises(error, match=message):
        load(model)


def convolution():
    return graph(
        "c = Conv<pads=[1, 1, 1, 1]>(x, w) r = Relu(c) y = Reshape(r, s)", FEEDS, w=random(2, 6, 1, 1), s=[2, -1]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no graph"),
        (convolution().SerializeToString()[:-40], "damaged"),
        (b"<html>not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'<ir_version: 10, opset_import: ["" : 21]> g (' + b"seq(" * 100_000, "not an ONNX model"),
        (b'{"opsetImport": ' + b"[" * 100_000, "not an ONNX model"),
        (
            b"opset_import { version: 21 }" + b"graph { node { attribute { " + b"g { node { attribute { " * 9999,
            "damaged",
        ),
        (b'<ir_version: 10, opset_import: ["" : 21]> g (', r"damaged: \[ParseError at position \(line: 1"),
    ],
    ids=["empty", "truncated", "html", "lfs", "deep-text", "deep-json", "deep-textproto", "truncated-text"],
)
def test_a_file_that_is_no_model(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    refused(tmp_path / "model.onnx", ModelError, f"model.onnx.*{message}")


@pytest.mark.parametrize("content", [b"a,b\n1,2\n", b'{"a": [1, 2]}', b"<svg/>"])
def test_other_text_reaches_no_slow_parser(content, monkeypatch):
    forms = []
    monkeypatch.setattr(onnx, "load_model_from_string", lambda _, form: forms.append(form) or onnx.ModelProto())
    refused(content, ModelError, "not an ONNX model")
    assert forms == ["protobuf"]


def test_a_source_that_is_no_file(tmp_path):
    refused(tmp_path / "absent.onnx", ModelError, "absent.onnx: No such file")
    refused(tmp_path, ModelError, "is a folder")
    refused("a\0b", ModelError, "cannot read")
    refused(7, ModelError, "not int")
    refused(onnx.ModelProto(), ModelError, "no outputs")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"location": "absent.bin"}, "is missing"),
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "{outside}"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "inside.bin", "offset": "40"}, "does not hold the data"),
        ({"location": "inside.bin", "offset": "-1"}, "cannot be the"),
        ({"location": "inside.bin", "length": str(2**60)}, "cannot be the"),
        ({"location": "inside.bin", "length": "many"}, "many"),
    ],
)
def test_bad_external_data(tmp_path, fields, message):
    folder, outside, model = tmp_path / "model", tmp_path / "outside.bin", convolution()
    folder.mkdir()
    weight = model.graph.initializer[0]
    for file in (outside, folder / "inside.bin"):
        file.write_bytes(weight.raw_data)
    (folder / "link.bin").symlink_to(outside)
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in fields.items():
        weight.external_data.add(key=key, value=value.format(outside=outside))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    refused(folder / "model.onnx", ModelError, message)
    refused(model, ModelError, "pass the model by its path")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[a] p = Neg(q) [a] q = Add(p, x) y = Neg(q)", '"a": the graph has a cycle'),
        ("[a] y = Add(x, ghost)", 'Add "a" needs "ghost"'),
        ("z = Neg(x)", 'an output needs "y"'),
        ("y = Neg(x) [a] y = Abs(x)", '"a": "y" is defined twice'),
        ("[a] y = Add(x)", '"a": has 1 inputs, but takes at least 2'),
        ('[a] y = Add(x, "")', '"a": the input B is missing'),
        ("[a] y = Concat(x, x)", "axis is missing"),
        ("[a] y = Softmax<axis=1.5>(x)", "axis must be of type INT"),
        ("[a] y = Relu<slope=1>(x)", "no attribute 'slope'"),
        ("i = Cast<to=7>(x) [a] y = Add(x, i)", '"a": the input B is int64, but must be float32'),
        ("i = Cast<to=7>(x) [a] y = Exp(i)", "cannot be of type int64"),
        ("[a] y = Cast<to=999>(x)", "999 is not an ONNX element type"),
    ],
)
def test_an_invalid_graph(body, message):
    refused(graph(body, FEEDS), ModelError, message)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (single("Conv", X, random(4, 1, 1, 1), group=4), "6 input channels cannot be split into 4 groups"),
        (single("Conv", X, random(4, 6, 1, 1), strides=[0, 1]), r"strides is \[0, 1\]"),
        (single("Conv", X, random(4, 6, 1, 1), random(3)), r"bias has the shape \[3\]"),
        (single("MaxPool", X, kernel_shape=[9, 9]), "a window of 9 does not fit"),
        (single("Add", X, random(5)), r"cannot broadcast \[1, 6, 4, 4\] with \[5\]"),
        (single("MatMul", X, random(5, 2)), "cannot multiply"),
        (single("Reshape", X, [5, -1]), "cannot reshape"),
        (single("Transpose", X, perm=[0, 1, 1, 2]), "repeat"),
        (single("Softmax", X, axis=4), "axis 4 is out of range"),
        (single("Gather", X, 6, axis=1), "index 6 is out of range"),
        (single("Resize", X, None, None, [1, 6, 2, 2], mode="lanczos"), "must be one of"),
        (single("Einsum", X, equation="abc->a"), "does not fit"),
    ],
)
def test_an_invalid_node_is_named(node, message):
    refused(node[0], ModelError, f'"node": .*{message}')


def test_data_that_does_not_fill_its_tensor():
    model = convolution()
    model.graph.initializer[0].dims[0] = 100_000_000
    refused(model, ModelError, '"w" does not hold the data')


def test_an_output_of_another_type_than_declared():
    model = convolution()
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    refused(model, ModelError, "declared as int32, but is float32")


def test_opsets_too_old_and_too_new():
    check(graph("y = Add(x, x)", FEEDS, opset=6), FEEDS, [2 * FEEDS["x"]])
    refused(
        graph("y = Relu(x) z = Pad<paddings = [0]>(y)", FEEDS, "z", opset=1),
        UnsupportedError,
        "convert the model to opset 7",
    )
    refused(graph("y = Add(x, x)", FEEDS, opset=999), UnsupportedError, "opset 999")
    refused(graph("y = Gelu(x)", FEEDS, opset=13), UnsupportedError, "not an op of opset 13")


@pytest.mark.parametrize(
    "node",
    [
        single("ConstantOfShape", [2**20] * 3, fed=0),
        single("Expand", X, [2**62, 1, 1, 1]),
        single("Tile", X, [2**20, 2**20, 1, 1]),
        single("Range", 0, 2**62, 1, fed=0),
        single("Pad", X, [2**40] * 8),
        single("Resize", X, None, np.float32([1, 1, 1e9, 1e9])),
        single("OneHot", [1, 2], 2**40, np.float32([0, 1])),
        single("Reshape", X, [1] * 40 + [-1]),
        single("SplitToSequence", random(limits.MAX_STEPS + 1)),
    ],
    ids=lambda node: node[0].graph.node[0].op_type,
)
def test_a_node_past_the_limits(node):
    refused(node[0], UnsupportedError, '"node": .*limit')


def calling(depth, body):
    """Function `F0` calls `F1`, and so on, as `body` says."""
    head = '<domain: "f", opset_import: ["" : 21, "f" : 1]>'
    functions = [f"{head} F{n} (a) => (b) {{ {body.format(f'f.F{n + 1}')} }}" for n in range(depth)]
    return onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21, "f" : 1]> g (float[1] x) => (float[1] y) { y = f.F0(x) }'
        f"{' '.join(functions)} {head} F{depth} (a) => (b) {{ b = Neg(a) }}"
    )


def test_functions_that_recur_nest_or_multiply():
    refused(calling(1, "b = f.F0(a)"), UnsupportedError, "recursive")
    refused(calling(limits.MAX_NESTING + 1, "b = {}(a)"), UnsupportedError, "nest more than")
    refused(calling(20, "t = {0}(a) b = {0}(t)"), UnsupportedError, f"more than {limits.MAX_NODES} nodes")


def test_loops_that_multiply():
    inner = 'v = Loop<body = inner (j, d, t) => (d, u) { u = Neg(t) }>(n, "", s)'
    model = graph(f'y = Loop<body = outer (i, c, s) => (c, v) {{ {inner} }}>(n, "", x)', FEEDS, n=4000)
    for optimize in "performance", "size":
        assert texelc.compile(model, target="cpu", optimize=optimize).stats()["launches"] < 10


@pytest.mark.parametrize("condition", ["d = Identity(c)", "d = Equal(i, i)"])
def test_a_loop_that_never_ends(condition):
    body = f'y = Loop<body = turn (i, c, s) => (d, t) {{ {condition} t = Identity(s) }}>("", go, x)'
    refused(graph(body, FEEDS, go=True), UnsupportedError, "does not end within the limit")


def test_the_limit_of_an_open_loop_counts_the_loops_inside_it():
    inner = 't = Loop<body = inner (j, e, u) => (e, v) { v = Identity(u) }>(n, "", s)'
    body = f'y = Loop<body = turn (i, c, s) => (d, t) {{ d = Equal(i, i) {inner} }}>("", go, x)'
    refused(graph(body, FEEDS, go=True, n=1000), UnsupportedError, f"{limits.MAX_OPEN_LOOP} nodes: give it a trip")


def test_no_damaged_byte_escapes_as_another_exception():
    data, rng = convolution().SerializeToString(), np.random.default_rng(0)
    for place in range(len(data)):
        for byte in (0, data[place] ^ 1, rng.integers(256)):
            with contextlib.suppress(texelc.Error, NeedsValue):
                load(data[:place] + bytes([byte]) + data[place + 1 :])


def test_an_average_whose_divisor_the_standard_leaves_open():
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "dilations": [2, 2], "count_include_pad": 1}
    load(single("AveragePool", X, **window)[0])
    refused(single("AveragePool", X, ceil_mode=1, **window)[0], UnsupportedError, "disagree on the divisor")


def test_loops_that_add_up_are_refused_before_any_is_unrolled():
    loop = 'v{} = Loop<body = turn (i, c, s) => (c, t) {{ t = Neg(s) }}>(n, "", v{})'
    model = graph(" ".join(["v0 = Neg(x)", *(loop.format(n + 1, n) for n in range(30))]), FEEDS, "v30", n=4000)
    with pytest.raises(UnsupportedError, match=f"more than {limits.MAX_NODES} nodes"):
        Source(model)


def test_a_cycle_in_a_large_graph_is_found_before_any_node_is_decoded():
    chain = " ".join(f"v{n + 1} = Neg(v{n})" for n in range(12_000))
    model = graph(f"v0 = Neg<unknown = 1>(x) {chain} a = Add(v12000, y) y = Abs(a)", FEEDS)
    refused(model, ModelError, r'(Add "Add#12001"|Abs "Abs#12002"): the graph has a cycle')
