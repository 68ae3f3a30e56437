"""A model, loaded and checked once for all of its specialisations."""

import os
from pathlib import Path

import onnx

from texelc.compiler.importer.reading.files import TensorReader, dtype_name, parse_model, read_model, text
from texelc.compiler.importer.reading.limits import MAX_STEPS, check_nesting, check_nodes
from texelc.compiler.importer.reading.memo import Memo
from texelc.compiler.importer.reading.nodes import Decoder, Graph, Node, closed, domain_of
from texelc.compiler.importer.reading.schemas import NEWEST_OPSET
from texelc.dialects.types import DTYPES
from texelc.runtime.common.errors import ModelError, UnsupportedError
from texelc.runtime.format.plan import Declared, Signature

Model = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto


class Source:
    """Holds no reference to the protobuf, so the caller may change or drop it."""

    def __init__(self, model: Model) -> None:
        path = Path(model) if isinstance(model, str | os.PathLike) else None
        proto = read_model(path) if path else _as_proto(model)
        _check_opset(proto)
        tensors = TensorReader(path)
        self.graph = closed(Decoder(proto.opset_import, tensors).graph(proto.graph))
        check_nodes(sum(len(function.node) for function in proto.functions))
        self._functions = {
            (domain_of(function.domain), text(function.name), text(function.overload)): Decoder(
                [*proto.opset_import, *function.opset_import], tensors
            ).function(function)
            for function in proto.functions
        }
        self._sizes: dict[Graph, int] = {}
        self.size_of(self.graph)
        self.nodes = [node for graph in self._sizes for node in graph.nodes]
        """Those of all subgraphs and called functions too."""
        self.signature = Signature(
            tuple(_declare(port, "input", text(port.name) in self.graph.constants) for port in proto.graph.input),
            tuple(_declare(port, "output") for port in proto.graph.output),
        )
        if not self.signature.outputs:
            raise ModelError("the model has no outputs")
        self.weight_elements = tensors.elements
        self.folded = Memo()

    def function_of(self, node: Node) -> Graph | None:
        """The model's own definition of a node's op."""
        return self._functions.get((node.domain, node.op_type, node.overload))

    def size_of(self, graph: Graph, depth: int = 0) -> int:
        """The number of nodes once functions are expanded, and the loops whose turns are plain to see."""
        check_nesting(depth)
        if graph not in self._sizes:
            size = 0
            for node in graph.nodes:
                inner = sum(self.size_of(each, depth + 1) for each in (*node.subgraphs, self.function_of(node)) if each)
                size += _turns(node, graph) * (1 + inner)
            check_nodes(size)
            self._sizes[graph] = size
        return self._sizes[graph]


def _turns(node: Node, graph: Graph) -> int:
    """Of a Loop that only a constant of its own graph ends. Otherwise 1: the rest are counted as they unroll."""
    if (node.domain, node.op_type) != ("", "Loop") or not node.inputs or any(node.inputs[1:2]):
        return 1
    trips = None if node.inputs[0] in graph.inputs else graph.constants.get(node.inputs[0])
    if trips is None or trips.size != 1 or trips.dtype != "int64":
        return 1
    return trips.item() if 1 < trips.item() <= MAX_STEPS else 1


def _as_proto(model: object) -> onnx.ModelProto:
    if isinstance(model, bytes | bytearray | memoryview):
        return parse_model(bytes(model), "the data")
    if not isinstance(model, onnx.ModelProto):
        raise ModelError(f"a model is a path, bytes or an onnx.ModelProto, not {type(model).__name__}")
    return model


def _check_opset(model: onnx.ModelProto) -> None:
    for opset in model.opset_import:
        if not domain_of(opset.domain) and opset.version > NEWEST_OPSET:
            raise UnsupportedError(
                f"the model uses opset {opset.version}, and the installed onnx package knows those up to "
                f"{NEWEST_OPSET}: upgrade it, or export the model for an older opset"
            )


def _declare(port: onnx.ValueInfoProto, side: str, optional: bool = False) -> Declared:
    """An output may leave its type out. Its dtype is then empty."""
    name, kind, tensor = text(port.name), port.type.WhichOneof("value"), port.type.tensor_type
    if kind not in ("tensor_type", None):
        raise UnsupportedError(f'the {side} "{name}" is of {kind.replace("_", " ")}; only tensors are supported')
    if not tensor.elem_type and side == "input":
        raise ModelError(f'the input "{name}" has no element type')
    dtype = dtype_name(tensor.elem_type) if tensor.elem_type else ""
    if dtype and dtype not in DTYPES and not optional:
        raise UnsupportedError(f'the {side} "{name}" has the unsupported element type {dtype}')
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Declared(name, dtype, shape, optional)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if dimension.dim_param in ("", "?", "-1", "None") else text(dimension.dim_param)
