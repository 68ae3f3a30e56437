"""ONNX graphs, decoded once: attributes are Python values, and nodes are live, checked and in order."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from texelc.compiler.importer.reading import schemas
from texelc.compiler.importer.reading.files import TensorReader, text
from texelc.compiler.importer.reading.limits import check_nesting, check_nodes
from texelc.runtime.common.errors import ModelError, UnsupportedError

_QUICK_TO_DECODE = 10_000
"""Nodes."""


@dataclass(frozen=True)
class Reference:
    """An attribute that takes its value from the call of the function around it."""

    name: str


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    domain: str
    op_type: str
    overload: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """An empty name stands for an input left out, or an output that nothing reads."""
    attributes: Mapping[str, Any]
    schema: schemas.Schema | None
    encoded: bytes
    """The node as protobuf, if ONNX needs that to write its function body."""

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]


@dataclass(frozen=True, eq=False)
class Graph:
    """The main graph, a subgraph or the body of a function."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, np.ndarray]
    nodes: tuple[Node, ...]
    captures: Mapping[str, str]
    """The names that it takes from the graphs around it, each with a reader."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For a function's attributes."""

    def sources_of(self, name: str) -> set[str]:
        """The names that a value is computed from, and its own."""
        names = {name}
        for node in reversed(self.nodes):
            if not names.isdisjoint(node.outputs):
                names.update(reads_of(node))
        return names


@contextmanager
def blaming(op_type: str, name: str) -> Iterator[None]:
    """Starts the message of an error with the node that caused it."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f'{op_type} "{name}": {error}') from error.__cause__


def domain_of(name: str | bytes) -> str:
    return "" if name == "ai.onnx" else text(name)


class Decoder:
    """Decodes the graphs and functions that share one list of opsets."""

    def __init__(self, opsets: Iterable[onnx.OperatorSetIdProto], tensors: TensorReader) -> None:
        self._opsets = {domain_of(opset.domain): opset.version for opset in opsets}
        self._tensors = tensors
        self._count = 0

    def graph(self, graph: onnx.GraphProto, depth: int = 0, cut: Sequence[str] | None = None) -> Graph:
        """Decodes a graph. The tensors in `cut`, if it is given, replace the graph's own outputs."""
        check_nesting(depth)
        constants = {text(tensor.name): self._tensors.dense(tensor) for tensor in graph.initializer}
        constants |= {text(t.values.name): self._tensors.sparse(t) for t in graph.sparse_initializer}
        inputs, outputs = (tuple(text(port.name) for port in side) for side in (graph.input, graph.output))
        return _arrange(inputs, tuple(cut or outputs), constants, self._nodes(graph.node, depth), {})

    def function(self, function: onnx.FunctionProto, defaults: Iterable[AttributeProto] = ()) -> Graph:
        given = [attribute for attribute in (*defaults, *function.attribute_proto) if attribute.type]
        values = {text(attribute.name): self._attribute(attribute, 0) for attribute in given}
        inputs, outputs = (tuple(map(text, side)) for side in (function.input, function.output))
        return closed(_arrange(inputs, outputs, {}, self._nodes(function.node, 0), values))

    def _nodes(self, protos: Sequence[onnx.NodeProto], depth: int) -> list[Node]:
        self._count += len(protos)
        check_nodes(self._count)
        if len(protos) > _QUICK_TO_DECODE:
            _check_acyclic(protos)
        return [self._node(proto, number, depth) for number, proto in enumerate(protos)]

    def _node(self, proto: onnx.NodeProto, number: int, depth: int) -> Node:
        domain, op_type = domain_of(proto.domain), text(proto.op_type)
        name = _name(proto, number)
        with blaming(op_type, name):
            if not domain and domain not in self._opsets:
                raise ModelError("the model does not say which opset it uses")
            opset = self._opsets.get(domain, 1)
            if schema := schemas.find(domain, op_type, opset):
                schema.check_node(proto)
            attributes = {text(a.name): self._attribute(a, depth) for a in proto.attribute}
        inputs, outputs = tuple(map(text, proto.input)), tuple(map(text, proto.output))
        encoded = proto.SerializeToString() if schema and schema.has_body else b""
        overload = text(proto.overload)
        return Node(name, domain, op_type, overload, opset, inputs, outputs, attributes, schema, encoded)

    def _attribute(self, attribute: AttributeProto, depth: int) -> Any:
        if attribute.ref_attr_name:
            return Reference(text(attribute.ref_attr_name))
        match attribute.type:
            case AttributeProto.STRING:
                return text(attribute.s)
            case AttributeProto.STRINGS:
                return [text(item) for item in attribute.strings]
            case AttributeProto.TENSOR:
                return self._tensors.dense(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return self.graph(attribute.g, depth + 1)
        return onnx.helper.get_attribute_value(attribute)


def _name(proto: onnx.NodeProto, number: int) -> str:
    return text(proto.name) or f"{text(proto.op_type)}#{number}"


def _cycle(op_type: str, name: str) -> ModelError:
    return ModelError(f'{op_type} "{name}": the graph has a cycle through this node')


def _check_acyclic(protos: Sequence[onnx.NodeProto]) -> None:
    """Far sooner than decoding and sorting would tell, though blind to what subgraphs read."""
    writers = {name: number for number, proto in enumerate(protos) for name in proto.output[:] if name}
    finished: dict[int, bool] = {}
    stack = list(range(len(protos)))[::-1]
    while stack:  # depth first: a node that is begun but not finished is on the path
        number = stack.pop()
        if number < 0:
            finished[~number] = True
        elif number not in finished:
            finished[number] = False
            stack += [~number, *(writers[name] for name in protos[number].input[:] if name in writers)]
        elif not finished[number]:
            raise _cycle(text(protos[number].op_type), _name(protos[number], number))


def closed(graph: Graph) -> Graph:
    """The graph, which must define all that it reads."""
    for name, reader in graph.captures.items():
        raise ModelError(f'{reader} needs "{name}", which no input, initializer or node provides')
    return graph


def reads_of(node: Node) -> list[str]:
    """Returns the names of the tensors that a node reads, directly or in its subgraphs."""
    return [*filter(None, node.inputs), *(name for graph in node.subgraphs for name in graph.captures)]


def _arrange(
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    constants: dict[str, np.ndarray],
    nodes: list[Node],
    defaults: dict[str, Any],
) -> Graph:
    """Sorts the nodes, and drops those that no output needs."""
    if len(set(inputs)) < len(inputs):
        raise ModelError("two inputs of a graph have the same name")
    given = {*inputs, *constants}
    needed = dict.fromkeys(outputs, "an output")
    live = []
    for node in reversed(_in_order(nodes, given)):
        read = tuple(name if name and needed.pop(name, "") else "" for name in node.outputs)
        if any(read):
            live.append(node if read == node.outputs else Node(**{**vars(node), "outputs": read}))
            needed |= dict.fromkeys(reads_of(node), f'{node.op_type} "{node.name}"')
    captures = {name: reader for name, reader in needed.items() if name not in given}
    return Graph(inputs, outputs, constants, tuple(reversed(live)), captures, defaults)


def _in_order(nodes: list[Node], given: set[str]) -> list[Node]:
    """Writers before readers, and otherwise as in the file."""
    writers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in writers or name in given:
                raise ModelError(f'{node.op_type} "{node.name}": "{name}" is defined twice')
            writers[name] = number
    waits = [{writers[name] for name in reads_of(node) if name in writers} for node in nodes]
    readers = defaultdict(list)
    for number, awaited in enumerate(waits):
        for writer in awaited:
            readers[writer].append(number)
    ready = [number for number, awaited in enumerate(waits) if not awaited]
    order = []
    while ready:
        number = heapq.heappop(ready)
        order.append(nodes[number])
        for reader in readers[number]:
            waits[reader].remove(number)
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        node = nodes[_on_cycle(waits)]
        raise _cycle(node.op_type, node.name)
    return order


def _on_cycle(waits: list[set[int]]) -> int:
    number, seen = next(number for number, awaited in enumerate(waits) if awaited), set()
    while number not in seen:
        seen.add(number)
        number = min(waits[number])
    return number
