"""What the importer makes of a graph: ports, pinned inputs, functions and folding. No device is needed."""

import numpy as np
import onnx
import pytest
from support.onnx_graphs import graph, random

import texelc
from texelc.compiler.driver import Compiler
from texelc.compiler.importer.assumptions import Settling
from texelc.compiler.importer.graph import import_model
from texelc.compiler.importer.lowering.values import pointwise
from texelc.compiler.importer.reading.source import Source
from texelc.compiler.ir.module import body_of, main_of
from texelc.compiler.ir.weights import WeightStore
from texelc.compiler.settings.targets import resolve
from texelc.dialects.attributes import get
from texelc.dialects.context import mlir_context
from texelc.runtime.format.request import NeedsValue, Request
from texelc.runtime.format.steps import reads

HEADER = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>'


def imported(source, feeds, pinned=(), extras=None):
    """The module as text, the shapes of its results, its ports and its weights."""
    source = source if isinstance(source, Source) else Source(source)
    request = Request({name: array.shape for name, array in feeds.items()}, {name: feeds[name] for name in pinned})
    with mlir_context():
        store = WeightStore()
        module = Settling(request).run(lambda settled: import_model(source, settled, store, extras))
        module.operation.verify()
        main = main_of(module)
        shapes = [value.type.shape for value in body_of(main).operations[-1].operands]
        return module.operation.get_asm(enable_debug_info=True), shapes, get(main, "texelc.inputs"), store


def test_an_input_that_decides_a_shape_is_asked_for_and_pinned():
    feeds = {"x": random(4, 6), "rows": np.int32([1]), "gain": np.float32([2])}
    body = """r = Cast<to=7>(rows) twice = Add(r, r) shape = Concat<axis=0>(twice, rest)
              m = Mul(x, gain) y = Reshape(m, shape)"""
    model = graph(body, feeds, rest=[-1])
    with pytest.raises(NeedsValue) as raised:
        imported(model, feeds)
    assert raised.value.names == ("rows",)
    _, shapes, ports, _ = imported(model, feeds, ["rows"])
    assert shapes == [[2, 12]]
    assert [port.get("value") for port in ports] == [None, (1,), None]


def test_only_the_branch_taken_is_lowered():
    feeds = {"x": random(3), "rate": np.int64(8000)}
    body = """low = Less(rate, limit)
              y = If<then_branch = a () => (t) { t = Exp(x) }, else_branch = b () => (e) { e = Tanh(x) }>(low)"""
    text = imported(graph(body, feeds, limit=16000), feeds, ["rate"])[0]
    assert "math.exp" in text and "math.tanh" not in text


@pytest.mark.parametrize(
    "body",
    [
        "n = ArgMax(x) [culprit] y = ConstantOfShape(n)",
        """m = ReduceMax(x) c = Cast<to=9>(m)
           [culprit] y = If<then_branch = a () => (t) { t = Exp(x) }, else_branch = b () => (e) { e = Neg(x) }>(c)""",
    ],
)
def test_a_shape_or_branch_from_computed_data_is_read_back_under_its_name(body):
    feeds = {"x": random(3)}
    plan = Compiler(graph(body, feeds), resolve("cpu")).specialise(Request({"x": (3,)})).plan
    assert [each.origin for each in reads(plan)] == ["culprit#1"]


def test_all_unsupported_ops_are_listed_at_once():
    feeds = {"x": random(3, 3)}
    body = """[first] a = ImageDecoder(x) [second] b = ImageDecoder(x) c = RegexFullMatch(x)
              [mine] y = acme.Blur(a, b, c) [dead] z, n = StringSplit(x)"""
    with pytest.raises(texelc.UnsupportedError) as raised:
        imported(graph(body, feeds), feeds)
    assert str(raised.value).splitlines()[1:] == [
        '  ImageDecoder: "first", "second"',
        '  RegexFullMatch: "RegexFullMatch#2"',
        '  acme.Blur: "mine"',
    ]


def test_an_extra_lowering_serves_one_compilation():
    feeds = {"x": random(3)}
    source = Source(graph("y = acme.Scale<by=2.5>(x)", feeds))
    extras = {("acme", "Scale"): lambda x, *, by: pointwise(lambda element: element * by, x)}
    assert "2.5" in imported(source, feeds, extras=extras)[0]
    with pytest.raises(texelc.UnsupportedError, match=r"acme\.Scale"):
        imported(source, feeds)


def test_functions_take_attributes_and_defaults_from_their_call():
    model = onnx.parser.parse_model(f"""{HEADER}
        g (float[3] x) => (float[3] y) {{ [one] t = local.Leak<slope=0.25>(x) [two] y = local.Leak(t) }}
        <domain: "local", opset_import: ["" : 21]>
        Leak <slope: float = 0.75> (a) => (b) {{ [inner] b = LeakyRelu<alpha: float = @slope>(a) }}""")
    text = imported(model, {"x": random(3)})[0]
    assert all(part in text for part in ("2.5", "7.5", '"one/inner"', '"two/inner"'))


def test_an_initializer_listed_as_an_input_is_an_argument_only_if_fed():
    feeds = {"x": random(3), "w": random(3)}
    source = Source(graph("y = Add(x, w)", feeds, w=feeds["w"]))
    assert [port.optional for port in source.signature.inputs] == [False, True]
    assert len(imported(source, feeds)[2]) == 2
    assert len(imported(source, {"x": feeds["x"]})[2]) == 1


def test_specialisations_share_weights_and_folded_constants():
    model = graph(
        "t = Transpose(w) h = Neg(t) p = MatMul(x, h) y = MatMul(p, w)", {"x": random(1, 50)}, w=random(40, 50)
    )
    source = Source(model)
    first, second = (imported(source, {"x": random(rows, 50)})[3] for rows in (1, 2))
    assert len(first) == 2 and all(np.shares_memory(first[key], second[key]) for key in first)


def test_a_huge_constant_is_left_to_the_device():
    feeds = {"x": random(1)}
    body = "r = Range(zero, count, one) u = Unsqueeze(r, axes) big = Add(r, u) y = Mul(big, x)"
    numbers = {"zero": np.float32(0), "one": np.float32(1), "count": np.float32(40000)}
    _, shapes, _, store = imported(graph(body, feeds, axes=[1], **numbers), feeds)
    assert shapes == [[40000, 40000]]
    assert sum(array.size for array in store.values()) <= 80000


def test_a_long_chain_in_reverse_order_needs_no_recursion():
    feeds, count = {"v0": random(2)}, 3000
    body = " ".join(f"v{number + 1} = Neg(v{number})" for number in reversed(range(count)))
    assert imported(graph(body, feeds, f"v{count}"), feeds)[0].count("arith.negf") == count
