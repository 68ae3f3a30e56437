"""Small ONNX models for tests, and their results on texelc and on onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import texelc

_IR_VERSION = 10


def random(*shape, dtype="float32", seed=0):
    """Normal floats, or integers from -9 to 9."""
    rng = np.random.default_rng([seed, *shape])
    return (rng.standard_normal(shape) if "float" in dtype else rng.integers(-9, 10, shape)).astype(dtype)


def rounded(x):
    """Rounds to 8 bits, with a scale for each 32 elements along the last axis."""
    blocks = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % 32)]).reshape(*x.shape[:-1], -1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True).clip(1e-30) / 127
    return (np.rint(blocks / scales) * scales).reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]


def _ports(feeds):
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]


def _model(nodes, feeds, outputs, constants, opset):
    weights = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes, "test", _ports(feeds), results, weights)
    others = [helper.make_opsetid(domain, 1) for domain in sorted({node.domain for node in nodes} - {""})]
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset), *others], ir_version=_IR_VERSION)


def graph(body, feeds, outputs="y", opset=21, **constants):
    """A model of nodes in ONNX's text syntax. `outputs` are names, apart by spaces."""
    nodes = onnx.parser.parse_graph(f"g () => () {{ {body} }}").node
    return _model(nodes, feeds, outputs.split(), constants, opset)


def parsed(text, opset=21, **weights):
    """A model of a whole graph in ONNX's text syntax."""
    header = f'<ir_version: {_IR_VERSION}, opset_import: ["" : {opset}, "com.microsoft" : 1, "mine" : 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def single(op_type, *operands, opset=21, outputs=1, fed=1, **attributes):
    """A model of one node, and its feeds: the first `fed` operands. The rest are constants, or None.

    `op_type` may start with a domain, as in "com.microsoft.Gelu".
    """
    domain, _, op_type = op_type.rpartition(".")
    named = {f"x{number}": np.asarray(each) for number, each in enumerate(operands) if each is not None}
    inputs = [f"x{number}" if each is not None else "" for number, each in enumerate(operands)]
    feeds = {name: named.pop(name) for name in inputs[:fed] if name}
    results = [f"y{number}" for number in range(outputs)]
    node = helper.make_node(op_type, inputs, results, name="node", domain=domain or None, **attributes)
    return _model([node], feeds, results, named, opset), feeds


def run(model, feeds, **options):
    with texelc.compile(model, **options) as compiled:
        return list(compiled.run(feeds).values())


def reference(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def check(model, feeds, expected=None, tolerance=1e-5, **options):
    """Compares with `expected`, or else onnxruntime. Floats may be off by `tolerance` of the largest finite one."""
    expected = reference(model, feeds) if expected is None else expected
    for actual, wanted in zip(run(model, feeds, **options), expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(actual, wanted)
