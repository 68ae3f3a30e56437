"""Seeded pictures, and batch-norm statistics that fit them.

With arbitrary statistics a deep network's activations fade or blow up, its output stops depending on its
input, and a wrong kernel passes any check.
"""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

SIDE = 224


def pictures(rng: np.random.Generator, batch: int) -> np.ndarray:
    """Noise at several scales, of unit variance. White noise alone would pool to one result every time."""
    blocks = (1, 4, 14, 56, SIDE)
    total = np.zeros((batch, 3, SIDE, SIDE), np.float32)
    for block in blocks:
        coarse = rng.standard_normal((batch, 3, SIDE // block, SIDE // block), np.float32)
        total += coarse.repeat(block, axis=2).repeat(block, axis=3)
    return total / len(blocks) ** 0.5


def calibrate(model: onnx.ModelProto, feeds: dict[str, np.ndarray]) -> None:
    """Sets each BatchNormalization's mean and variance to those of its input on these feeds."""
    norms = [node for node in model.graph.node if node.op_type == "BatchNormalization"]
    names = [name for node in norms for name in node.input[3:]]
    if not names:
        return
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 2
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(_measuring(model, names).SerializeToString(), options)
    measured = dict(zip(names, session.run(names, feeds), strict=True))
    for tensor in model.graph.initializer:
        if tensor.name in measured:
            tensor.CopyFrom(numpy_helper.from_array(measured[tensor.name], tensor.name))


def _measuring(model: onnx.ModelProto, statistics: list[str]) -> onnx.ModelProto:
    """A copy of the model that computes these statistics as it goes, and returns them."""
    nodes = []
    for node in model.graph.node:
        if node.op_type == "BatchNormalization":
            nodes += _moments(node.input[0], mean=node.input[3], variance=node.input[4])
        nodes.append(node)
    graph = helper.make_graph(
        nodes,
        "calibration",
        [value for value in model.graph.input if value.name not in statistics],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in statistics],
        [tensor for tensor in model.graph.initializer if tensor.name not in statistics],
    )
    return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)


def _moments(x: str, mean: str, variance: str) -> list[onnx.NodeProto]:
    centre, offset, square = (f"{mean}/{step}" for step in ("centre", "offset", "square"))
    return [
        helper.make_node("ReduceMean", [x], [centre], axes=[0, 2, 3]),
        helper.make_node("ReduceMean", [centre], [mean], axes=[0, 2, 3], keepdims=0),
        helper.make_node("Sub", [x, centre], [offset]),
        helper.make_node("Mul", [offset, offset], [square]),
        helper.make_node("ReduceMean", [square], [variance], axes=[0, 2, 3], keepdims=0),
    ]
