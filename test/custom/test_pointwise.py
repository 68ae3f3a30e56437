import re
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from support.counting import counting
from support.onnx_graphs import check, graph, random, reference

import texelc
from texelc import PointwiseOp
from texelc.compiler.settings.targets import BUILT_IN

FEEDS = {"x": random(1, 3, 9, 7)}
WEIGHTS = {"k1": random(16, 3, 3, 3), "k2": random(5, 16, 1, 1)}
LEAKY = PointwiseOp("Leaky", "x > 0 ? x : slope * x", domain="my", attributes={"slope": 0.5})


def between_convolutions(node):
    return graph(f"a = Conv<pads = [1, 1, 1, 1]>(x, k1)  b = {node}  y = Conv(b, k2)", FEEDS, **WEIGHTS)


CUSTOM = between_convolutions("my.Leaky<slope = 0.25>(a)")
STANDARD = between_convolutions("LeakyRelu<alpha = 0.25>(a)")


def sources(model, folder):
    """The OpenCL in a model's artifact."""
    model.save(folder / "m.texelc")
    with zipfile.ZipFile(folder / "m.texelc") as archive:
        return "\n".join(archive.read(name).decode() for name in archive.namelist() if name.endswith(".cl"))


@pytest.mark.parametrize("memory", ["buffer", "texture"])
def test_it_adds_no_launch_after_a_convolution(layers_apart, each_device, memory):
    model = texelc.compile(CUSTOM, each_device, custom_ops=[LEAKY], memory=memory)
    with counting() as calls:
        y = model.run(FEEDS)["y"]
    assert calls.launches == ["conv", "conv"]
    np.testing.assert_allclose(y, reference(STANDARD, FEEDS)[0], atol=1e-3)


@pytest.mark.parametrize(
    ("target", "vector"),
    [(replace(BUILT_IN["cpu"], vector_width=16), "float16"), (BUILT_IN["mali-g610"], "float4")],
    ids=["cpu", "mobile"],
)
def test_it_computes_on_the_vectors_of_the_kernel(device, tmp_path, target, vector):
    options = {"target": target, "memory": "buffer", "custom_ops": [LEAKY]}
    assert set(re.findall(r"typedef (\w+) T;", sources(texelc.compile(CUSTOM, **options), tmp_path))) == {vector}
    check(CUSTOM, FEEDS, reference(STANDARD, FEEDS), device=device, **options)


@pytest.mark.parametrize(("op_type", "expression"), [("Relu", "x > 0 ? x : 0"), ("Sigmoid", "1 / (1 + exp(-x))")])
@pytest.mark.parametrize("target", ["cpu", "desktop-gpu"])
def test_it_fuses_wherever_the_standard_op_does(target, op_type, expression):
    body = f"a = {op_type}(x)  b = Conv<group = 3>(a, depthwise)  c = {op_type}(b)  y = Conv(c, k)"
    model = graph(body, FEEDS, depthwise=random(3, 1, 3, 3), k=random(8, 3, 1, 1))
    ours, theirs = (
        texelc.compile(model, target=target, custom_ops=ops).stats() for ops in ([PointwiseOp(op_type, expression)], [])
    )
    assert ours["launches"] == theirs["launches"]


def test_inputs_broadcast_and_may_be_constants(device):
    op = PointwiseOp("Blend", "mix(a, b, t)", domain="my", inputs=["a", "b", "t"])
    feeds, k = {"x": random(2, 5)}, random(3, 1, 1)
    model = graph("u = my.Blend(x, k, t)  v = my.Blend(k, t, t)", feeds, "u v", k=k, t=np.float32(0.25))
    check(model, feeds, [0.75 * feeds["x"] + 0.25 * k, 0.75 * k + 0.0625], device=device, custom_ops=[op])


@pytest.mark.parametrize("shape", [(), (37,), (0, 3)])
def test_statements_on_scalars_with_each_kind_of_attribute(device, shape):
    source = "float y = 0; for (int i = 0; i < terms; i++) y = y * x + factors[i]; return y * (x > 0); // Horner"
    op = PointwiseOp("Poly", source, domain="my", attributes={"terms": int, "factors": list}, vectorised=False)
    x = np.asarray(random(*shape))
    model = graph("y = my.Poly<terms = 3, factors = [1.0, -2.0, 0.5]>(x)", {"x": x})
    expected = np.asarray((x * x - 2 * x + np.float32(0.5)) * (x > 0))
    check(model, {"x": x}, [expected], device=device, custom_ops=[op])


def test_it_replaces_a_standard_op_also_in_half_and_on_one_element(device):
    feeds = {"x": np.float16([-1, 2, 3]), "z": np.float32(-4)[...]}
    model = graph("y = Relu(x)  w = Relu(z)", feeds, "y w")
    op = PointwiseOp("Relu", "-fabs(x) // not a return")
    check(model, feeds, [np.float16([-1, -2, -3]), feeds["z"]], device=device, custom_ops=[op])


def test_nodes_with_different_attributes_stay_apart(device):
    model = graph("a = my.Leaky(x)  b = my.Leaky<slope = 2>(x)  y = Sub(b, a)", FEEDS)
    check(model, FEEDS, [1.5 * np.minimum(FEEDS["x"], 0)], device=device, custom_ops=[LEAKY])


def test_a_build_error_names_the_users_line(each_device):
    op = PointwiseOp("Leaky", "x *\n  x *\n  slop", domain="my", attributes={"slope": 0.5})
    with pytest.raises(texelc.DeviceError, match=r"Leaky:3:3: .*slop"):
        texelc.compile(CUSTOM, each_device, custom_ops=[op]).run(FEEDS)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("my.Leaky(x, x)", "has 2 inputs, but its op takes 1"),
        ("my.Leaky<other = 1.0>(x)", "'other', which its custom op does not declare"),
        ('my.Leaky<slope = "1); evil(">(x)', "slope is not of the type"),
        ("my.Leaky(i)", "its first input is int64"),
        ("my.Scale(x)", "lacks the attribute by"),
        ("yours.Leaky(x)", "unsupported ops"),
    ],
)
def test_a_node_that_does_not_fit_is_refused(node, message):
    ops = [LEAKY, PointwiseOp("Scale", "x * by", domain="my", attributes={"by": float})]
    with pytest.raises(texelc.Error, match=message):
        texelc.compile(graph(f"y = {node}", FEEDS, i=np.int64([1])), target="cpu", custom_ops=ops)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [PointwiseOp("A", "")], "needs an expression"),
        (lambda: [PointwiseOp("A", "x", inputs="xy")], "needs a list"),
        (lambda: [PointwiseOp("A", "x", inputs=["x y"])], "no C identifier"),
        (lambda: [PointwiseOp("A", "x", attributes={"x": 1.0})], "repeats a name"),
        (lambda: [PointwiseOp("A", "x", attributes={"a": None})], "must declare a as"),
        (lambda: [LEAKY, LEAKY], "twice"),
        (lambda: LEAKY, "must be a list"),
        (lambda: ["x * x"], "not str"),
    ],
)
def test_a_wrong_definition_is_refused(make, message):
    with pytest.raises(texelc.OptionError, match=message):
        texelc.compile(CUSTOM, target="cpu", custom_ops=make())
