"""Reads onnxruntime's graphs back into ONNX's protobuf."""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import byref, c_bool, c_char_p, c_int, c_int64, c_size_t

import numpy as np
import onnx
from onnx import AttributeProto, helper

from texelc.interfaces.provider.c_api import api, check, describe, get, get_list, get_text, is_true, succeeded
from texelc.interfaces.tensors import array_at

_INT, _INTS, _FLOAT, _FLOATS, _STRING, _STRINGS, _GRAPH, _TENSOR = range(1, 9)
"""These are the values of `OrtOpAttrType`."""
_FIRST_IR_WITH_PLAIN_CONSTANTS = 4
"""Before this version of the format, each initializer had to be an input too."""


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.type == AttributeProto.GRAPH]


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yields a graph and all the subgraphs inside it."""
    yield graph
    for node in graph.node:
        for subgraph in subgraphs_of(node):
            yield from graphs_in(subgraph)


def node_names(graph: onnx.GraphProto) -> set[str]:
    """Returns the names of a graph's nodes, with those in its subgraphs."""
    return {node.name for each in graphs_in(graph) for node in each.node}


def reads_of(node: onnx.NodeProto) -> list[str]:
    """Returns the names of the values that a node reads, with those that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs_of(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own |= {name for inner in graph.node for name in inner.output}
        read = [*(name for inner in graph.node for name in reads_of(inner)), *(each.name for each in graph.output)]
        names += [name for name in read if name not in own]
    return list(dict.fromkeys(names))


def name_of(value: int) -> str:
    """Returns the name of an `OrtValueInfo`. A null one is an input or output that was left out."""
    return get_text(api.GetValueInfoName, value) if value else ""


def read_model(graph: int, nodes: Sequence[int], *, with_weights: bool) -> onnx.ModelProto:
    """Returns some nodes of an `OrtGraph` as a model, with that graph's outputs and the types of all values.

    Whatever the nodes take from elsewhere becomes an input, or an initializer if it is constant. Without weights,
    an initializer has only its type and shape.
    """
    model = onnx.ModelProto(ir_version=get(api.Graph_GetOnnxIRVersion, graph, kind=c_int64))
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_PLAIN_CONSTANTS)
    reader, top = _Reader(with_weights), model.graph
    reader.add_body(top, graph, nodes)
    made = {name for node in top.node for name in node.output}
    for name in dict.fromkeys(name for node in top.node for name in reads_of(node) if name not in made):
        if _is_constant(value := reader.values[name]):
            reader.add_initializer(top, value)
        else:
            _read_type(top.input.add(), value)
    used = {"", *(node.domain for each in graphs_in(top) for node in each.node)}
    model.opset_import.extend(each for each in _opsets(graph) if each.domain in used)
    return model


def _opsets(graph: int) -> list[onnx.OperatorSetIdProto]:
    count = get(api.Graph_GetNumOperatorSets, graph)
    domains, versions = (c_char_p * count)(), (c_int64 * count)()
    check(api.Graph_GetOperatorSets(graph, domains, versions, count))
    return [helper.make_opsetid(name.decode(), version) for name, version in zip(domains, versions, strict=True)]


def _is_constant(value: int) -> bool:
    """An initializer that a run may override, as a LoRA adapter does, is not constant."""
    return get(api.ValueInfo_IsConstantInitializer, value, kind=c_bool)


class _Reader:
    def __init__(self, with_weights: bool) -> None:
        self._with_weights = with_weights
        self.values: dict[str, int] = {}
        """This has the handle of each value that the nodes read so far."""

    def add_body(self, proto: onnx.GraphProto, graph: int, nodes: Sequence[int]) -> None:
        proto.name = "part"
        for value in get_list("Graph", "Outputs", graph):
            _read_type(proto.output.add(), value)
            self.values.setdefault(name_of(value), value)
        outputs = {each.name for each in proto.output}
        for node in nodes:
            self._add_node(proto, node, outputs)

    def add_initializer(self, proto: onnx.GraphProto, value: int) -> None:
        _read_type(info := onnx.ValueInfoProto(), value)
        tensor, declared = proto.initializer.add(name=info.name), info.type.tensor_type
        if self._with_weights:
            _read_tensor(tensor, get(api.ValueInfo_GetInitializerValue, value))
        else:
            tensor.data_type = declared.elem_type
            tensor.dims.extend(size.dim_value for size in declared.shape.dim)

    def _add_node(self, proto: onnx.GraphProto, node: int, graph_outputs: set[str]) -> None:
        op_type = get_text(api.Node_GetOperatorType, node)
        name = get_text(api.Node_GetName, node) or f"{op_type}#{get(api.Node_GetId, node)}"
        made = proto.node.add(name=name, op_type=op_type, domain=get_text(api.Node_GetDomain, node))
        for value in get_list("Node", "Inputs", node):
            made.input.append(name := name_of(value))
            self.values.setdefault(name, value)
        for value in get_list("Node", "Outputs", node):
            made.output.append(name := name_of(value))
            if name and name not in graph_outputs:
                _read_type(proto.value_info.add(), value)
        made.attribute.extend(filter(None, map(_attribute, get_list("Node", "Attributes", node))))
        if count := get(api.Node_GetNumSubgraphs, node):
            subgraphs, names = (c_size_t * count)(), (c_char_p * count)()
            check(api.Node_GetSubgraphs(node, subgraphs, count, names))
            for subgraph, key in zip(subgraphs, names, strict=True):
                self._add_subgraph(made.attribute.add(name=key, type=AttributeProto.GRAPH).g, subgraph)
            # A name may mean another value inside a subgraph, so the node's own handles count.
            self.values |= {name_of(value): value for value in get_list("Node", "ImplicitInputs", node)}
        # The same model must give the same bytes, or the cache of plans would miss.
        made.attribute.sort(key=lambda each: each.name)

    def _add_subgraph(self, proto: onnx.GraphProto, graph: int) -> None:
        inner = _Reader(self._with_weights)
        inner.add_body(proto, graph, get_list("Graph", "Nodes", graph))
        for value in get_list("Graph", "Inputs", graph):
            _read_type(proto.input.add(), value)
        for value in sorted(get_list("Graph", "Initializers", graph), key=name_of):
            if not get(api.ValueInfo_IsFromOuterScope, value, kind=c_bool):
                inner.add_initializer(proto, value)


def _read_type(proto: onnx.ValueInfoProto, value: int) -> None:
    """Fills in a value's name and type. Anything but a tensor is left without a type."""
    proto.name, type_info = name_of(value), c_size_t()
    if not succeeded(api.GetValueInfoTypeInfo(value, byref(type_info))) or not type_info.value:
        return
    if not (info := get(api.CastTypeInfoToTensorInfo, type_info.value)):
        return
    tensor = proto.type.tensor_type
    tensor.elem_type = get(api.GetTensorElementType, info, kind=c_int)
    if is_true(api.TensorTypeAndShape_HasShape(info)):
        rank = get(api.GetDimensionsCount, info)
        sizes, symbols = (c_int64 * rank)(), (c_char_p * rank)()
        check(api.GetDimensions(info, sizes, rank))
        check(api.GetSymbolicDimensions(info, symbols, rank))
        tensor.shape.SetInParent()
        for size, symbol in zip(sizes, symbols, strict=True):
            tensor.shape.dim.add(dim_value=size if size >= 0 else None, dim_param=symbol or None if size < 0 else None)


def _read_tensor(proto: onnx.TensorProto, value: int) -> None:
    """Fills in a tensor from an `OrtValue`. The elements of strings are left out."""
    proto.data_type, shape, address = describe(value)
    proto.dims.extend(shape)
    if proto.data_type != onnx.TensorProto.STRING:
        proto.raw_data = array_at(address, np.dtype(np.uint8), (get(api.GetTensorSizeInBytes, value),)).tobytes()


def _attribute(handle: int) -> AttributeProto | None:
    """Returns an attribute, or None for a subgraph. One that onnxruntime cannot hand over has no type."""
    proto, kind = AttributeProto(name=get_text(api.OpAttr_GetName, handle)), c_int()
    if not succeeded(api.OpAttr_GetType(handle, byref(kind))):
        return proto
    if kind.value == _GRAPH:
        return None
    if kind.value == _TENSOR:
        if succeeded(api.OpAttr_GetTensorAttributeAsOrtValue(handle, byref(value := c_size_t()))):
            proto.type = AttributeProto.TENSOR
            _read_tensor(proto.t, value.value)
            api.ReleaseValue(value.value)
        return proto
    size = c_size_t()
    succeeded(api.ReadOpAttr(handle, kind.value, None, 0, byref(size)))  # It fails, and says how much room it needs.
    data = ctypes.create_string_buffer(size.value)
    if size.value:
        check(api.ReadOpAttr(handle, kind.value, data, size.value, byref(size)))
    if kind.value == _STRING:
        return helper.make_attribute(proto.name, data.raw)
    if kind.value == _STRINGS:
        return helper.make_attribute(proto.name, data.raw.split(b"\0")[:-1], attr_type=AttributeProto.STRINGS)
    numbers = np.frombuffer(data.raw, np.int64 if kind.value in (_INT, _INTS) else np.float32).tolist()
    if kind.value in (_INT, _FLOAT):
        return helper.make_attribute(proto.name, numbers[0])
    listed = AttributeProto.INTS if kind.value == _INTS else AttributeProto.FLOATS
    return helper.make_attribute(proto.name, numbers, attr_type=listed)
