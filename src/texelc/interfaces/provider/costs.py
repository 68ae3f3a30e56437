"""Weighs what a part of a graph would cost on the CPU against what it costs to hand to the device.

The estimates are rough, and lean toward the device: its own work counts as free, since the user has asked for it.
"""

import math
from collections.abc import Iterable, Sequence

import onnx

from texelc.interfaces.provider.graphs import graphs_in, subgraphs_of
from texelc.interfaces.tensors import DTYPES, dtype_numbered
from texelc.runtime.format.layouts import Shape

OPEN_SIZE = 64
"""A dimension that the model leaves open, and the turns of a loop, are taken to be so many."""
HOST_FLOPS = 100e9
"""The CPU provider does about so many operations a second in products."""
HOST_BYTES = 20e9
"""It reads and writes about so many bytes a second in other ops."""
HOST_NODE_SECONDS = 1e-6
"""It spends about this long on a node, however small."""
COPY_BYTES = 5e9
"""About so many bytes a second pass between onnxruntime and the device."""
CALL_SECONDS = 200e-6
"""Running a part takes about this long, however small it is. `benchmarks/provider.py --small` measures that."""

_SIZES_ONLY = ("Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
"""These ops touch no elements."""
_SELECTING = ("Gather", "GatherElements", "GatherND", "GatherBlockQuantized", "Slice")
"""These ops read only as much as they write."""
_PRODUCT_WORDS = ("MatMul", "Gemm", "Conv", "Einsum", "Attention", "LSTM", "GRU", "RNN")
"""An op with one of these in its name multiplies matrices."""


class Costs:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._shapes: dict[str, Shape] = {}
        self._item_bytes: dict[str, int] = {}
        self._constants = {each.name for inner in graphs_in(graph) for each in inner.initializer}
        for inner in graphs_in(graph):
            self._note_sizes(inner)

    def _note_sizes(self, graph: onnx.GraphProto) -> None:
        codes = {each.name: each.data_type for each in graph.initializer}
        self._shapes |= {each.name: tuple(each.dims) for each in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            tensor = value.type.tensor_type
            codes[value.name] = tensor.elem_type
            if tensor.HasField("shape"):
                sizes = (each.dim_value if each.HasField("dim_value") else OPEN_SIZE for each in tensor.shape.dim)
                self._shapes[value.name] = tuple(sizes)
        self._item_bytes |= {name: dtype_numbered(code).itemsize for name, code in codes.items() if code in DTYPES}
        for node in graph.node:  # A result of unknown rank is taken to be like the largest operand that varies.
            operands = [self._shape(name) for name in node.input if name and name not in self._constants]
            for name in node.output:
                self._shapes.setdefault(name, max(operands, key=math.prod, default=()))

    def _shape(self, name: str) -> Shape:
        return self._shapes.get(name, (OPEN_SIZE, OPEN_SIZE))

    def _bytes(self, names: Iterable[str]) -> int:
        return sum(math.prod(self._shape(name)) * self._item_bytes.get(name, 1) for name in names if name)

    def _flops(self, node: onnx.NodeProto) -> float:
        """Returns the operations of a product: two for each of its results and each term that goes into one."""
        if not any(word in node.op_type for word in _PRODUCT_WORDS):
            return 0
        operands, results = [self._shape(name) for name in node.input if name], math.prod(self._shape(node.output[0]))
        if "Conv" in node.op_type:
            weight = next((each for each in operands[1:] if len(each) > 2), (1,))
            return 2 * results * math.prod(weight[1:])
        terms = max(operands[0][-1:], default=1)
        rows = math.prod(operands[0][:-1])
        weights = sum(math.prod(self._shape(name)) for name in node.input[1:] if name in self._constants)
        return 2 * max(results * terms, rows * weights)

    def host_seconds(self, nodes: Sequence[onnx.NodeProto]) -> float:
        """Returns about how long the CPU provider takes for some nodes."""
        return sum(map(self._node_seconds, nodes))

    def _node_seconds(self, node: onnx.NodeProto) -> float:
        if bodies := [self.host_seconds(list(graph.node)) for graph in subgraphs_of(node)]:
            return max(bodies) * (1 if node.op_type == "If" else OPEN_SIZE)
        touched = (*node.output, *(node.output if node.op_type in _SELECTING else node.input))
        traffic = 0 if node.op_type in _SIZES_ONLY else self._bytes(touched)
        return HOST_NODE_SECONDS + max(traffic / HOST_BYTES, self._flops(node) / HOST_FLOPS)

    def handover_seconds(self, ports: Iterable[str]) -> float:
        """Returns about how long it takes to call a part, and to copy its inputs and outputs."""
        return CALL_SECONDS + self._bytes(ports) / COPY_BYTES
