"""The nine classic CNNs that ship with onnx, with seeded weights in place of their constant ones."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from zoo.builder import normal
from zoo.calibration import calibrate, pictures

# The name of each graph's file, and of its input.
INPUTS = {
    "bvlc_alexnet": "data_0",
    "densenet121": "data_0",
    "inception_v1": "data_0",
    "inception_v2": "data_0",
    "resnet50": "gpu_0/data_0",
    "shufflenet": "gpu_0/data_0",
    "squeezenet": "data_0",
    "vgg19": "data_0",
    "zfnet512": "gpu_0/data_0",
}


def classic(name: str) -> onnx.ModelProto:
    """The graph as published: opset 9, batch 1, initializers listed among the inputs."""
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph = model.graph
    rng = np.random.default_rng(0)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {key: array.shape for key, array in stored.items() if array.dtype == np.float32}
    nodes = []
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shapes[node.output[0]] = tuple(stored[node.input[0]].tolist())
        else:
            nodes.append(node)
    users = {value: (node, operand) for node in nodes for operand, value in enumerate(node.input)}
    arrays = stored | {key: _weight(rng, key, shape, users) for key, shape in shapes.items() if key in users}
    weights = [numpy_helper.from_array(array, key) for key, array in arrays.items() if key in users]
    inputs = [value for value in graph.input if value.name == INPUTS[name]]
    inputs += [helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights]
    seeded = helper.make_graph(nodes, name, inputs, graph.output, weights)
    model = helper.make_model(seeded, ir_version=model.ir_version, opset_imports=model.opset_import)
    calibrate(model, {INPUTS[name]: pictures(rng, 1)})
    return model


def _weight(
    rng: np.random.Generator, name: str, shape: tuple[int, ...], users: dict[str, tuple[onnx.NodeProto, int]]
) -> np.ndarray:
    """Values that suit the operand which this weight ends up as."""
    node, operand = users[name]
    while node.op_type in ("Reshape", "Unsqueeze"):
        node, operand = users[node.output[0]]
    match node.op_type, operand:
        case (("Conv" | "Gemm"), 1):
            fan_in = np.prod(shape[1:]) if node.op_type == "Conv" else shape[-1]
            # A little under He's gain of 2, since max pooling amplifies too.
            return normal(rng, shape, (1.7 / fan_in) ** 0.5)
        case ("Mul", _) | ("BatchNormalization", 1):
            return normal(rng, shape, 0.1, 1.0)
        case ("BatchNormalization", 2):
            return normal(rng, shape, 0.1, 0.5)
        case _:
            return normal(rng, shape, 0.05)
