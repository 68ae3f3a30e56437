"""Says which nodes texelc can take, as far as that shows without the shapes of a run."""

import functools
from collections.abc import Callable, Mapping

import onnx
from onnx import AttributeProto
from onnxruntime.capi import _pybind_state as native

from texelc.compiler.importer.coverage import built_in_lowering, keywords_of
from texelc.compiler.importer.reading import schemas
from texelc.compiler.importer.reading.files import dtype_name
from texelc.compiler.importer.reading.nodes import Node, domain_of
from texelc.dialects.types import DTYPES
from texelc.interfaces.provider.graphs import graphs_in, reads_of, subgraphs_of
from texelc.runtime.format.layouts import NARROW_TYPES
from texelc.runtime.format.target import Target

_WIDEN_CONSTANTS = ("Cast", "CastLike", "DequantizeLinear")
"""These ops also read constants of types that no kernel has, such as the 8-bit floats."""


def element_types(graph: onnx.GraphProto) -> dict[str, int]:
    """Returns ONNX's number for the element type of each value, or 0 for one that is no tensor."""
    described = (*graph.input, *graph.value_info, *graph.output)
    types = {each.name: each.type.tensor_type.elem_type for each in described}
    return types | {each.name: each.data_type for each in graph.initializer}


@functools.cache
def _defaults(domain: str, op_type: str, opset: int) -> Mapping[str, AttributeProto]:
    """Returns the attributes that onnxruntime gives a node which does not have them."""
    versions = [each for each in native.get_all_operator_schema() if (each.domain, each.name) == (domain, op_type)]
    known = [each for each in versions if each.since_version <= opset]
    attributes = max(known, key=lambda each: each.since_version).attributes if known else {}
    return {name: AttributeProto.FromString(each._default_value) for name, each in attributes.items()}


@functools.cache
def _attributes_taken(domain: str, op_type: str, opset: int) -> frozenset[str] | None:
    """Returns the attributes that texelc knows for an op, with "**" if it takes any, or None if it lacks the op."""
    schema = schemas.find(domain, op_type, opset)
    if lowering := built_in_lowering(Node("", domain, op_type, "", opset, (), (), {}, schema, b"")):
        return keywords_of(lowering)
    return frozenset(["**"]) if schema and schema.has_body else None


def _opset_of(model: onnx.ModelProto, node: onnx.NodeProto) -> int:
    return next((each.version for each in model.opset_import if domain_of(each.domain) == domain_of(node.domain)), 1)


def drop_unknown_defaults(model: onnx.ModelProto) -> None:
    """Removes each attribute that texelc does not know, if it only says what the op does anyway."""
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        op = domain_of(node.domain), node.op_type, _opset_of(model, node)
        if (taken := _attributes_taken(*op)) is not None and "**" not in taken:
            for attribute in [each for each in node.attribute if each.name not in taken]:
                if attribute == _defaults(*op).get(attribute.name):
                    node.attribute.remove(attribute)


class Support:
    """It judges the nodes of one model. `vetoed` gives a reason of the session's own to leave a node, or else None."""

    def __init__(self, model: onnx.ModelProto, target: Target, vetoed: Callable[[onnx.NodeProto], str | None]) -> None:
        drop_unknown_defaults(model)
        self._model, self._target, self._vetoed = model, target, vetoed
        graphs = list(graphs_in(model.graph))
        self._types = {name: code for graph in reversed(graphs) for name, code in element_types(graph).items()}
        self._constants = {each.name for graph in graphs for each in graph.initializer}

    def refusal(self, node: onnx.NodeProto) -> str | None:
        """Returns why texelc cannot take a node, or None if it can."""
        if reason := self._vetoed(node) or self._op_refusal(node) or self._type_refusal(node):
            return reason
        for inner in (inner for graph in subgraphs_of(node) for inner in graph.node):
            if reason := self.refusal(inner):
                return f'its subgraph holds {inner.op_type} "{inner.name}": {reason}'
        return None

    def _op_refusal(self, node: onnx.NodeProto) -> str | None:
        opset = _opset_of(self._model, node)
        if (taken := _attributes_taken(domain_of(node.domain), node.op_type, opset)) is None:
            return f"texelc lacks the op {'.'.join(filter(None, [node.domain, node.op_type]))} of opset {opset}"
        for attribute in node.attribute:
            if not attribute.type or taken.isdisjoint([attribute.name, "**"]):
                return f"the attribute {attribute.name} is not supported"
        return None

    def _type_refusal(self, node: onnx.NodeProto) -> str | None:
        for name in (*reads_of(node), *node.output):
            if not (code := self._types.get(name)):
                continue
            dtype = dtype_name(code)
            is_widened = name in self._constants and node.op_type in _WIDEN_CONSTANTS and dtype != "string"
            if dtype not in DTYPES and dtype not in NARROW_TYPES and not is_widened:
                return f"the element type {dtype} is not supported"
            if dtype == "float64" and not self._target.has("fp64"):
                return "the device lacks float64"
        return None
