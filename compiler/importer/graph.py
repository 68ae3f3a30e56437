"""Lowers an ONNX model, at one set of input shapes, to a module with one function."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnx import helper

from texelc.compiler.importer import assumptions, shape_arithmetic
from texelc.compiler.importer.coverage import Extras, built_in_lowering, check_signature, check_supported, keywords_of
from texelc.compiler.importer.deciding import Decider, is_small, reconciled
from texelc.compiler.importer.lowering import flow, narrow, values
from texelc.compiler.importer.lowering.containers import Container
from texelc.compiler.importer.lowering.registry import Lowering, NotConstant, Site, check
from texelc.compiler.importer.lowering.values import Value, dtype_of
from texelc.compiler.importer.ports import Ports
from texelc.compiler.importer.reading import limits
from texelc.compiler.importer.reading.files import TensorReader
from texelc.compiler.importer.reading.nodes import Decoder, Graph, Node, Reference, blaming
from texelc.compiler.importer.reading.schemas import NEWEST_OPSET, Schema
from texelc.compiler.importer.reading.source import Source
from texelc.compiler.ir import ops, program, tensors
from texelc.compiler.ir.module import (
    MAIN,
    PINNED,
    STATE,
    body_of,
    create_function,
    create_return,
    set_ports,
    update_signature,
)
from texelc.compiler.ir.rewriting import erase_unused
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.ir.weights import WeightStore
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape, describe, tensor_type
from texelc.runtime.common.errors import ModelError, UnsupportedError
from texelc.runtime.format.layouts import NARROW_TYPES
from texelc.runtime.format.plan import Port
from texelc.runtime.format.request import Request
from texelc.runtime.sizes.dim import NotGeneral, holds, is_open, lower, symbols_in, text_of

_CONVERTERS = frozenset(("Cast", "CastLike", "DequantizeLinear", "QuantizeLinear"))
"""These ops deal with narrow types themselves. They also take constants of types such as the 8-bit floats."""
_LIKE_INPUT = frozenset(("Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike"))
"""Without the attribute `dtype` these give the type of their input, which their schemas do not say."""


MAX_RECONCILED = 8
"""A node is tried again so often with one computed size in place of another."""


def import_model(source: Source, request: Request, store: WeightStore, extras: Extras | None = None) -> ir.Module:
    """Raises NeedsValue if `request` lacks the value of an input that decides a shape or a branch."""
    check_supported(source, extras or {})
    ports, module, builder = Ports(source, request), ir.Module.create(), flow.current()
    with ir.InsertionPoint(module.body):
        types = [tensor_type(port.shape, NARROW_TYPES.get(port.dtype, port.dtype)) for port in ports.inputs]
        main = create_function(MAIN, types)
    builder.start(main)
    budget = limits.FOLDING_BUDGET + 4 * source.weight_elements
    with ir.InsertionPoint(body_of(main)), values.importing(store, budget):
        importer = _Importer(source, extras or {}, ports, builder.is_pinned)
        try:
            results = importer.run_main(ports.feeds(list(body_of(main).arguments)))
            outputs, returned = zip(*ports.outputs(results), strict=True)
        except flow.Probing:
            outputs = tuple(
                Port(each.name, each.dtype or "float32", (0,), unchanged=True) for each in source.signature.outputs
            )
            returned = tuple(
                tensors.build("tensor.empty", (0,), NARROW_TYPES.get(each.dtype, each.dtype)) for each in outputs
            )
        create_return([each.value for each in returned])
    for function in reversed(builder.drafts):
        function.erase()
    update_signature(main, [each.value.type for each in returned])
    carried = {each.output for each in source.signature.state}
    for port in outputs:
        if port.name in carried and builder.is_computed(*port.shape):
            raise UnsupportedError(f'the shape of "{port.name}" depends on data, so it cannot be state')
    if source.state or program.has_host_ops(module):  # The widened copy of a cache that only grows may be empty.
        erase_unused(body_of(main))
    if source.state:
        put(main, STATE, source.signature.state)
    if builder.is_pinned:
        put(module.operation, PINNED, True)
    _require_elements(main)
    set_ports(main, ports.inputs, outputs)
    return module


def _require_elements(main: ir.OpView) -> None:
    """Assumes that no tensor is empty at only some sizes. An input that is only concatenated may be.

    So may an axis whose size depends on data, since a detector often finds nothing.
    """
    block = body_of(main)
    read = [each for each in block.arguments if any(ops.name_of(user) != "tensor.concat" for user in ops.users(each))]
    types = {each.type for each in (*read, *(result for op in program.walk(main) for result in op.results))}
    sizes = {size for each in types if all(shape := describe(each)[0]) for size in shape if lower(size) < 1}
    # A size of one symbol narrows its bounds. The import then repeats, and their product is no longer in doubt.
    for size in sorted(sizes, key=lambda size: (len(symbols_in([size])), text_of(size))):
        if not flow.current().is_computed(size) and holds(size - 1) and len(symbols_in([size])) > 1:
            raise NotGeneral(f"an axis of {size} elements may be empty")


@dataclass(frozen=True)
class _Names:
    values: Mapping[str, Any]
    attributes: Mapping[str, Any]
    """Those of the function call that is being expanded."""
    prefix: str = ""
    """Starts the names of the nodes in one of the model's functions."""
    alias: str = ""
    """Replaces the names of the nodes in the standard's definition of an op."""
    depth: int = 0
    turns: int = 1
    """How many times the loops around it repeat the graph."""


class _Importer:
    def __init__(self, source: Source, extras: Extras, ports: Ports, unrolls: bool) -> None:
        self._source, self._extras, self._ports, self._unrolls = source, extras, ports, unrolls
        self._nodes = 0
        self._decider = Decider()

    def run_main(self, feeds: Mapping[str, Value]) -> list[Any]:
        for name, value in feeds.items():
            if isinstance(value, Tensor) and is_small(value) and name not in self._source.state:
                self._decider.origins[value] = frozenset([name])
        return self.run(self._source.graph, feeds, _Names({}, {}))

    def run(self, graph: Graph, feeds: Mapping[str, Value | None], outer: _Names) -> list[Any]:
        limits.check_nesting(outer.depth)
        self._nodes += len(graph.nodes)
        limits.check_nodes(self._nodes)
        known = {name: outer.values[name] for name in graph.captures} | {**graph.constants, **feeds, "": None}
        scope = replace(outer, values=known)
        for node in graph.nodes:
            name = scope.alias or scope.prefix + node.name
            with blaming(node.op_type, node.name), ir.Location.name(name):
                operands = self._ports.operands(node, [known[each] for each in node.inputs])
                results = self._results(node, operands, scope, name)
                check(not any(node.outputs[len(results) :]), f"gives {len(results)} outputs here, not more")
                known.update(pair for pair in zip(node.outputs, results, strict=False) if pair[0])
        return [known[name] for name in graph.outputs]

    def _results(self, node: Node, operands: list[Any], scope: _Names, name: str) -> Sequence[Any]:
        remembers = scope.depth == 0 and not node.subgraphs
        if remembers and (results := self._source.folded.recall(node, operands)):
            return results
        results = self._settled(node, operands, scope, name)
        if remembers:
            self._source.folded.offer(node, operands, results)
        if not node.domain:
            self._decider.follow(node.op_type, operands, results)
        return results

    def _settled(self, node: Node, operands: list[Any], scope: _Names, name: str) -> Sequence[Any]:
        """Lowers a node, and tries again with what the device computes of any operand that must be known."""
        lower, reconciliations = functools.partial(self._lower, node, scope=scope, name=name), 0
        while True:
            flow.current().node = name
            assumptions.differences().clear()
            try:
                return lower(operands) if node.domain else shape_arithmetic.fold(node.op_type, operands, lower)
            except NotConstant as error:
                self._decider.check_inputs(error.operands)
                if not any(each is unknown for each in operands for unknown in error.operands):
                    raise UnsupportedError("a shape or a branch depends on computed data here") from None
                operands = [
                    self._decider.decided(each) if any(each is unknown for unknown in error.operands) else each
                    for each in operands
                ]
            except ModelError:
                reconciliations += 1
                can_retry = reconciliations <= MAX_RECONCILED and not node.subgraphs
                if not can_retry or (changed := reconciled(operands, list(assumptions.differences()))) is None:
                    raise
                operands = changed

    def _lower(self, node: Node, operands: list[Any], scope: _Names, name: str) -> Sequence[Any]:
        attributes = {
            key: scope.attributes[value.name] if isinstance(value, Reference) else value
            for key, value in node.attributes.items()
            if not isinstance(value, Reference) or value.name in scope.attributes
        }
        lowering = self._extras.get((node.domain, node.op_type))
        if not lowering and (function := self._source.function_of(node)):
            return self._call(function, operands, attributes, replace(scope, prefix=f"{name}/"))
        if not lowering:
            lowering = built_in_lowering(node)
            if node.schema:
                _check_types(node, node.schema, operands)
            elif lowering:
                while operands and operands[-1] is None:
                    operands = operands[:-1]
                check_signature(lowering, operands, attributes)
                if node.op_type not in _CONVERTERS and "bfloat16" in _types(operands):
                    raise UnsupportedError("the element type bfloat16 is not supported")
        if not lowering:
            body = _standard_body(node, operands, attributes)
            return self._call(body, operands, attributes, replace(scope, alias=name))
        if "site" in keywords_of(lowering):
            attributes["site"] = self._site(node, scope)
        if node.subgraphs and "site" in attributes:
            return self._with_subgraphs(lowering, operands, attributes)
        if node.schema is None or node.op_type in _CONVERTERS or node.subgraphs or _takes_containers(node):
            return self._apply(lowering, operands, attributes)
        types = tuple(None if each is None else narrow.type_of(each) for each in operands)
        if NARROW_TYPES.keys().isdisjoint(types):
            return self._apply(lowering, operands, attributes)
        results = self._apply(lowering, [None if each is None else narrow.held(each) for each in operands], attributes)
        wanted = (node.schema.output_type(number, types) for number in range(len(results)))
        if node.op_type in _LIKE_INPUT and "dtype" not in attributes:
            wanted = (each for each in types)
        return [narrow.converted(each, dtype) if dtype else each for each, dtype in zip(results, wanted, strict=True)]

    def _with_subgraphs(self, lowering: Lowering, operands: list[Any], attributes: dict[str, Any]) -> Sequence[Any]:
        """Restores the narrow types that a branch or a loop loses as it slices, carries and stacks its values."""
        site, returned = attributes["site"], list[str | None]()

        def run(graph: Graph, given: Sequence[Value]) -> list[Value]:
            results = site.run(graph, _retyped(given, _types(operands)))
            returned[:] = _types(results)
            return results

        return _retyped(self._apply(lowering, operands, attributes | {"site": replace(site, run=run)}), returned)

    def _call(self, body: Graph, operands: list[Any], attributes: dict[str, Any], scope: _Names) -> list[Any]:
        check(len(operands) <= len(body.inputs), f"has {len(operands)} inputs, but takes {len(body.inputs)}")
        feeds = dict.fromkeys(body.inputs) | dict(zip(body.inputs, operands, strict=False))
        given = {**body.defaults, **attributes}
        results = self.run(body, feeds, replace(scope, attributes=given, depth=scope.depth + 1))
        check(all(result is not None for result in results), "returns an input that was left out")
        return results

    def _site(self, node: Node, scope: _Names) -> Site:
        inner = replace(scope, depth=scope.depth + 1)

        def run(graph: Graph, operands: Sequence[Value]) -> list[Value]:
            wanted = [name for name in graph.inputs if name not in graph.constants]
            check(len(operands) == len(wanted), f"its subgraph takes {len(wanted)} inputs, not {len(operands)}")
            return self.run(graph, dict(zip(wanted, operands, strict=True)), inner)

        def reserve(turns: int, body: Graph | int) -> None:
            nonlocal inner
            limits.check_steps(turns)
            inner = replace(inner, turns=scope.turns * turns)
            limits.check_nodes(inner.turns * (body if isinstance(body, int) else 1 + self._source.size_of(body)))
            self._nodes += turns * (body if isinstance(body, int) else 1)
            limits.check_nodes(self._nodes)

        most_unrolled = limits.MAX_STEPS if self._unrolls else limits.SHORT_LOOP
        return Site(node.opset, node.outputs, run, reserve, lambda: self._nodes, self._decider.truth, most_unrolled)

    def _apply(self, lowering: Lowering, operands: list[Any], attributes: dict[str, Any]) -> Sequence[Any]:
        keywords = keywords_of(lowering)
        if "**" not in keywords and (unknown := attributes.keys() - keywords):
            raise UnsupportedError(f"the attribute {min(unknown)} is not supported")
        try:
            results = lowering(*operands, **attributes)
        except (ValueError, LookupError, ArithmeticError, TypeError) as error:
            # The lowerings name the common faults. A model can be invalid in many more ways.
            shapes = ", ".join(f"{dtype_of(o)}{list(o.shape)}" for o in operands[:8] if isinstance(o, Value))
            raise ModelError(f"is invalid with its attributes and the inputs ({shapes}): {error}") from error
        return results if isinstance(results, list | tuple) else [results]


def _types(operands: Sequence[Any]) -> list[str | None]:
    return [narrow.type_of(each) if isinstance(each, Value) else None for each in operands]


def _retyped(items: Sequence[Any], types: Sequence[str | None]) -> list[Any]:
    """Gives the last items the narrow ones among the last types."""
    aligned = [*[None] * len(items), *types][len(types) :]
    pairs = zip(items, aligned, strict=True)
    return [narrow.converted(each, dtype) if dtype and dtype in NARROW_TYPES else each for each, dtype in pairs]


def _takes_containers(node: Node) -> bool:
    return "Sequence" in node.op_type.removeprefix("ReverseSequence") or node.op_type.startswith(
        ("Optional", "Identity")
    )


def _check_types(node: Node, schema: Schema, operands: Sequence[Any]) -> None:
    if any(isinstance(each, Container) for each in operands):
        check(node.subgraphs or _takes_containers(node), "takes tensors, but gets a sequence or an optional value")
        return
    dtypes = tuple(None if operand is None else narrow.type_of(operand) for operand in operands)
    if node.op_type not in _CONVERTERS or "string" in dtypes:
        for dtype in filter(None, dtypes):
            values.supported(narrow.holder_of(dtype))
    if not node.op_type.startswith("Optional"):  # An optional value that holds a tensor is that tensor here.
        schema.check_operands(dtypes)


def _declared(shape: Shape) -> list[Any]:
    return [str(size) if is_open(size) else size for size in shape]


def _standard_body(node: Node, operands: Sequence[Value | None], attributes: Mapping[str, Any]) -> Graph:
    if not node.schema or not node.schema.has_body:
        raise UnsupportedError("this op is not supported")
    types = [None if operand is None else (narrow.type_of(operand), _declared(operand.shape)) for operand in operands]
    body = node.schema.body(node.encoded, attributes, types)
    del body.output[len(node.outputs) :]
    opsets = [helper.make_opsetid("", NEWEST_OPSET), *body.opset_import]
    return Decoder(opsets, TensorReader()).function(body, node.schema.defaults)
