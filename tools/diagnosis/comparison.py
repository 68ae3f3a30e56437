"""Compares what each kernel of a plan stores with the reference's value of the same ONNX tensor."""

import argparse
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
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
from texelc.tools.common.tolerances import Tolerances, nodes_within
from texelc.tools.diagnosis.dissection import Arrays, Specimen

_RANDOM = "RandomUniform", "RandomNormal", "RandomUniformLike", "RandomNormalLike", "Bernoulli", "Multinomial"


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
    allowed: float

    @property
    def departs(self) -> bool:
        return not self.error <= self.allowed


@dataclass(frozen=True)
class Measurement:
    """The result of running one plan."""

    findings: list[Finding]
    """There is one for each stored result, in the order of the run."""
    outputs: Arrays
    outputs_agree: bool

    @property
    def passes(self) -> bool:
        return self.outputs_agree and not any(each.departs for each in self.findings)


def _subgraph_nodes(node: onnx.NodeProto) -> Iterator[tuple[int, onnx.NodeProto]]:
    for attribute in node.attribute:
        for number, inner in enumerate(attribute.g.node):
            yield number, inner
            yield from _subgraph_nodes(inner)


def _name(node: onnx.NodeProto, number: int) -> str:
    return text(node.name) or f"{text(node.op_type)}#{number}"


class Comparison:
    """A model, its inputs and the reference's results, against which any number of plans can be measured."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._given = args, options.compile_options(args)
        # This refuses a bad model, and external data that lies elsewhere, by name.
        self._outputs = [each.name for each in Source(args.model, args.outputs).signature.outputs]
        self._model = read_model(args.model)
        onnx.load_external_data_for_model(self._model, str(args.model.parent))
        try:
            self._model.ByteSize()
        except (EncodeError, ValueError):
            raise UnsupportedError("a model of over 2 GiB cannot be compared node by node: use `run --check`") from None
        self._nodes: dict[str, Node] = {}
        self._original_names: dict[str, str] = {}
        self._name_apart()
        self.tolerances = Tolerances(args.tolerance, args.precision or "fp32", self._model)
        self.specimen = self._compile()
        self._share_draws()
        self.expected = reference.evaluate(self._model, self.specimen.inputs, self._outputs)
        """The reference's value of each tensor that has been asked for so far."""

    def _share_draws(self) -> None:
        """Puts one draw of the reference in the place of each random op, since two generators never agree."""
        if nodes := [node for node in self._model.graph.node if node.op_type in _RANDOM]:
            draws = reference.evaluate(self._model, self.specimen.inputs, [node.output[0] for node in nodes])
            for node in nodes:
                draw = onnx.numpy_helper.from_array(draws[node.output[0]])
                node.CopyFrom(onnx.helper.make_node("Constant", [], node.output, node.name, value=draw))
            self.specimen = self._compile(inputs=self.specimen.inputs)

    def _name_apart(self) -> None:
        """Gives each node a name of its own. Locations tell nodes apart by name, and ONNX lets them share one."""
        uses: Counter[str] = Counter()
        for position, top in enumerate(self._model.graph.node):
            owner = Node(position, _name(top, position), text(top.op_type), tuple(map(text, filter(None, top.output))))
            for number, node in [(position, top), *_subgraph_nodes(top)]:
                unique = name = _name(node, number)
                while unique in self._nodes:
                    uses[name] += 1
                    unique = f"{name}#{uses[name]}"
                node.name, self._nodes[unique], self._original_names[unique] = unique, owner, name

    def _compile(self, keep: Sequence[str] = (), inputs: Arrays | None = None, **changes: object) -> Specimen:
        """Compiles with the user's flags, some `changes` to them, and the nodes in `keep` in fp32 as well."""
        given: dict[str, Any] = self._given | changes
        if keep or changes:  # Such a plan may take more memory, which says nothing about its results.
            given |= {"memory_budget": None, "weight_budget": None}
        kept = {*given.get("keep_fp32", ()), *keep}
        kept |= {unique for unique, name in self._original_names.items() if name in kept}
        return Specimen.of(self._model, self._args, given | {"keep_fp32": sorted(kept)}, inputs)

    def _known_name(self, name: str) -> str:
        """Returns the name of a node of the graph. A node in a function has the name of the call before its own."""
        while name and name not in self._nodes:
            name = name.rpartition("/")[0]
        return name

    def _owners(self, names: Iterable[str]) -> list[Node]:
        """Returns the nodes of the main graph that hold these nodes, in the graph's order."""
        found = {self._nodes.get(self._known_name(name)) for name in names}
        return sorted(filter(None, found), key=lambda node: node.position)

    def _expect(self, nodes: Iterable[Node]) -> None:
        """Asks the reference for those results of some nodes that it has not given yet."""
        if missing := [name for node in nodes for name in node.outputs if name not in self.expected]:
            self.expected |= reference.evaluate(self._model, self.specimen.inputs, missing)

    def _complete_layers(self, specimen: Specimen) -> list[tuple[Layer, Node]]:
        """Returns the layers that store a node's result, and not just a step that a later layer finishes."""
        complete = []
        later: set[Node] = set()
        for layer in reversed(specimen.explanation.layers):
            complete += [
                (layer, node)
                for node in self._owners(layer.last_nodes)[-1:]
                if node not in later and not layer.is_conditional
            ]
            later.update(self._owners(layer.nodes))
        return complete[::-1]

    def _judge(self, name: str, error: float) -> tuple[float, float]:
        return error, self.tolerances.allowed(name, self.expected[name])

    def measure(self, keep: Sequence[str] = (), **changes: object) -> Measurement:
        """Measures the plan that the flags give, or one with more nodes kept in fp32, or with other options."""
        specimen = self._compile(keep, self.specimen.inputs, **changes) if keep or changes else self.specimen
        complete = self._complete_layers(specimen)
        nodes = {id(layer): node for layer, node in complete}
        self._expect(nodes.values())
        findings = []

        def see(layer: Layer, actual: np.ndarray) -> None:
            node = nodes[id(layer)]
            fused = tuple(each for each in self._owners(layer.nodes) if each != node)
            stored = layer.result.dtype + (" texture" if layer.result.layout.is_texture else "")
            # Of several outputs of one shape, the nearest is the one that was stored.
            names = [name for name in node.outputs if self.expected[name].shape == actual.shape]
            if errors := [self._judge(name, _error(actual, self.expected[name])) for name in names]:
                findings.append(Finding(node, fused, stored, *min(errors)))

        outputs = specimen.run([layer for layer, _ in complete], see)
        inside = self._owners(
            name for each in specimen.explanation.layers if each.is_conditional for name in each.nodes
        )
        if unjudged := [node for node in inside if node not in {each.node for each in findings}]:  # Branches and loops.
            findings = sorted([*findings, *self.split(unjudged, keep, **changes)], key=lambda each: each.node.position)
        judged = (self._judge(name, reference.relative_error(outputs[name], self.expected[name])) for name in outputs)
        return Measurement(findings, outputs, all(error <= allowed for error, allowed in judged))

    def split(self, nodes: Sequence[Node], keep: Sequence[str] = (), **changes: object) -> list[Finding]:
        """Returns the errors of nodes whose results the plan never stores, from another plan that does."""
        self._expect(nodes)
        names = dict.fromkeys([*self._outputs, *(name for node in nodes for name in node.outputs)])
        actual = self._compile(keep, self.specimen.inputs, **changes, outputs=list(names)).run()
        findings = []
        for node in nodes:
            error, worst = max((reference.relative_error(actual[n], self.expected[n]), n) for n in node.outputs)
            findings.append(Finding(node, (), str(actual[worst].dtype), *self._judge(worst, error)))
        return findings

    def suspects(self, findings: Sequence[Finding]) -> list[str]:
        """Returns a name for `keep_fp32` for each kernel, starting with those nearest before the first departure."""
        protos = self._model.graph.node
        writers = {name: position for position, node in enumerate(protos) for name in node.output if name}
        first = next((each.node.position for each in findings if each.departs), None)
        order = [writers[name] for name in self._outputs if name in writers] if first is None else [first]
        ranks = {position: rank for rank, position in enumerate(order)}
        for position in order:  # The list grows as it is read, so this goes breadth first.
            for name in (name for node in nodes_within(protos[position]) for name in node.input if name in writers):
                if writers[name] not in ranks:
                    ranks[writers[name]] = len(order)
                    order.append(writers[name])
        names = [self._known_name(name) for layer in self.specimen.explanation.layers for name in layer.last_nodes]
        ranked = sorted(filter(None, names), key=lambda name: ranks.get(self._nodes[name].position, len(protos)))
        kept = self._given.get("keep_fp32", ())
        return [name for name in dict.fromkeys(self._original_names[name] for name in ranked) if name not in kept]


def _error(stored: np.ndarray, expected: np.ndarray) -> float:
    """Measures a stored tensor as the reference's type: memory may hold a float in half, and knows no signs."""
    if (stored.dtype.kind == "f") != (expected.dtype.kind == "f"):
        return math.inf
    computed = ~np.ma.getmaskarray(stored)
    with np.errstate(over="ignore"):
        return reference.relative_error(np.asarray(stored)[computed].astype(expected.dtype), expected[computed])
