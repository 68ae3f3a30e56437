"""A small ONNX graph builder that names nodes the way PyTorch's exporter does."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    """Collects nodes and weights, and owns the generator that the weights are drawn from."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._uses: Counter[str] = Counter()

    def op(self, scope: str, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Adds the node `scope/op_type`, numbered if that name is taken, and returns its output."""
        stem = f"{scope}/{op_type}"
        name = f"{stem}_{self._uses[stem]}" if self._uses[stem] else stem
        self._uses[stem] += 1
        self._nodes.append(helper.make_node(op_type, inputs, [f"{name}_output_0"], name, **attributes))
        return self._nodes[-1].output[0]

    def constant(self, scope: str, value: float | list[int]) -> str:
        """Adds a Constant node: float32 for a float, otherwise int64."""
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        return self.op(scope, "Constant", value=numpy_helper.from_array(array))

    def weight(self, name: str, array: np.ndarray) -> str:
        self._weights.append(numpy_helper.from_array(array, name))
        return name

    def normal(self, name: str, shape: Sequence[int], deviation: float, mean: float = 0.0) -> str:
        return self.weight(name, normal(self.rng, shape, deviation, mean))

    def model(
        self, name: str, inputs: Sequence[onnx.ValueInfoProto], output: onnx.ValueInfoProto, opset: int
    ) -> onnx.ModelProto:
        """Finishes the graph, whose output is that of the last node."""
        self._nodes[-1].output[0] = output.name
        graph = helper.make_graph(self._nodes, name, inputs, [output], self._weights)
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])


def normal(rng: np.random.Generator, shape: Sequence[int], deviation: float, mean: float = 0.0) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * float(deviation) + mean


def parameter(scope: str, name: str) -> str:
    """PyTorch's name for a module's parameter: "/layer1.0/conv1" and "bias" give "layer1.0.conv1.bias"."""
    return f"{scope.strip('/').replace('/', '.')}.{name}"
