"""Compares what each kernel of a plan stores with the reference's value of the same ONNX tensor."""

import argparse
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from texelc.compiler.explain import Layer
from texelc.compiler.importer.reading.files import read_model, text
from texelc.compiler.importer.reading.source import Source
from texelc.runtime.common.errors import UnsupportedError
from texelc.tools.common import options, reference
from texelc.tools.diagnosis.dissection import Arrays, Specimen


@dataclass(frozen=True)
class Node:
    """A node of the main graph. It stands for all the nodes of its subgraphs or of its function."""

    position: int
    name: str
    """As the model has it, and as `keep_fp32` takes it."""
    op_type: str
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    node: Node
    fused: tuple[Node, ...]
    """The other nodes that its kernel computes."""
    stored: str
    error: float
    is_float: bool


def _subgraph_nodes(node: onnx.NodeProto) -> Iterator[tuple[int, onnx.NodeProto]]:
    for attribute in node.attribute:
        for number, inner in enumerate(attribute.g.node):
            yield number, inner
            yield from _subgraph_nodes(inner)


def _name(node: onnx.NodeProto, number: int) -> str:
    return text(node.name) or f"{text(node.op_type)}#{number}"


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._given = args, options.compile_options(args)
        Source(args.model)  # It refuses a bad model, and external data that lies elsewhere, by name.
        self._model = read_model(args.model)
        onnx.load_external_data_for_model(self._model, str(args.model.parent))
        self._nodes = self._name_apart()
        self.specimen = Specimen.of(self._model, args, self._given)

    def _name_apart(self) -> dict[str, Node]:
        """Locations tell nodes apart by name, which ONNX lets them share. Returns the owner of each new name."""
        owners: dict[str, Node] = {}
        uses: Counter[str] = Counter()
        kept = list(self._given.get("keep_fp32", ()))
        for position, top in enumerate(self._model.graph.node):
            owner = Node(position, _name(top, position), text(top.op_type), tuple(map(text, filter(None, top.output))))
            for number, node in [(position, top), *_subgraph_nodes(top)]:
                unique = name = _name(node, number)
                while unique in owners:
                    uses[name] += 1
                    unique = f"{name}#{uses[name]}"
                node.name, owners[unique] = unique, owner
                kept += [unique] if name in kept else []
        self._given["keep_fp32"] = kept
        return owners

    def _owners(self, names: Iterable[str]) -> list[Node]:
        """In the graph's order. The name of a node in a function starts with that of the call."""
        found = set()
        for name in names:
            while name and name not in self._nodes:
                name = name.rpartition("/")[0]
            found.add(self._nodes.get(name))
        return sorted(filter(None, found), key=lambda node: node.position)

    def _exposing(self, nodes: Iterable[Node]) -> bytes:
        """The model, with the results of these nodes among its outputs."""
        outputs = self._model.graph.output
        known = [text(each.name) for each in outputs]
        names = dict.fromkeys(name for node in nodes for name in node.outputs if name not in known)
        outputs.extend(onnx.ValueInfoProto(name=name) for name in names)
        try:
            return self._model.SerializeToString()
        except (EncodeError, ValueError):
            raise UnsupportedError("a model of over 2 GiB cannot be compared node by node: use `run --check`") from None
        finally:
            del outputs[len(known) :]

    def _complete_layers(self) -> list[tuple[Layer, Node]]:
        """The layers that store a node's result. What a later layer still works on for that node is not its result."""
        complete = []
        later: set[Node] = set()
        for layer in reversed(self.specimen.explanation.layers):
            complete += [(layer, node) for node in self._owners(layer.last_nodes)[-1:] if node not in later]
            later.update(self._owners(layer.nodes))
        return complete[::-1]

    def measure(self) -> tuple[list[Finding], Arrays, Arrays]:
        """The error of each stored result in the order of the run, the model's outputs, and the reference's."""
        complete = self._complete_layers()
        nodes = {max(layer.steps): node for layer, node in complete}
        expected = reference.evaluate(self._exposing(nodes.values()), self.specimen.inputs)
        findings = []

        def see(layer: Layer, actual: np.ndarray) -> None:
            node = nodes[max(layer.steps)]
            fused = tuple(each for each in self._owners(layer.nodes) if each != node)
            stored = layer.result.dtype + (" texture" if layer.result.layout.is_texture else "")
            # Of several outputs of one shape, the nearest is the one that was stored.
            values = [expected[name] for name in node.outputs if expected[name].shape == actual.shape]
            if errors := [(_error(actual, value), value.dtype.kind == "f") for value in values]:
                findings.append(Finding(node, fused, stored, *min(errors)))

        return findings, self.specimen.run([layer for layer, _ in complete], see), expected

    def split(self, nodes: Sequence[Node]) -> list[Finding]:
        """The errors of nodes whose results the plan never stores, from another plan that does."""
        model = self._exposing(nodes)
        # More outputs may take more memory.
        given: Mapping[str, Any] = {name: value for name, value in self._given.items() if name != "memory_budget"}
        actual, expected = Specimen.of(model, self._args, given).run(), reference.evaluate(model, self.specimen.inputs)
        findings = []
        for node in nodes:
            error, worst = max((reference.relative_error(actual[name], expected[name]), name) for name in node.outputs)
            findings.append(Finding(node, (), str(actual[worst].dtype), error, actual[worst].dtype.kind == "f"))
        return findings


def _error(stored: np.ndarray, expected: np.ndarray) -> float:
    """Memory may hold a float in half, and does not know whether an integer is signed."""
    if (stored.dtype.kind == "f") != (expected.dtype.kind == "f"):
        return math.inf
    computed = ~np.ma.getmaskarray(stored)
    return reference.relative_error(np.asarray(stored)[computed].astype(expected.dtype), expected[computed])
