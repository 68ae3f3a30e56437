"""The inputs and outputs of `@main`, and the values of the graph that they stand for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from texelc.compiler.importer import pictures
from texelc.compiler.importer.lowering import flow, narrow, values
from texelc.compiler.importer.lowering.caches import Cache, as_stored
from texelc.compiler.importer.lowering.containers import Container
from texelc.compiler.importer.lowering.registry import check_rank
from texelc.compiler.importer.lowering.values import Value
from texelc.compiler.importer.reading import limits
from texelc.compiler.importer.reading.nodes import Node, blaming
from texelc.compiler.importer.reading.source import Source
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape
from texelc.runtime.common.errors import InputError, ModelError, UnsupportedError
from texelc.runtime.format import layouts
from texelc.runtime.format.plan import Port, PortLayout
from texelc.runtime.format.request import Request
from texelc.runtime.format.signature import Declared


def _last_position(value: Value) -> Value:
    length = value.shape[1]
    return values.part(value, 1, length - 1, length) if length else value


class Ports:
    def __init__(self, source: Source, request: Request) -> None:
        self._source, self._request = source, request
        given = (each for each in source.signature.inputs if each.name in request.shapes or not each.optional)
        self.inputs = list(map(self._input, given))
        self._stored = {port.name: port.dtype for port in self.inputs}
        self._carried = {use.carried.output: name for name, use in source.state.items()}
        self._fed: dict[str, Value] = {}
        self._written: dict[Value, Sequence[Tensor]] = {}
        self._journals: dict[str, Tensor] = {}

    def _layout(self, name: str, shape: Shape, dtype: str) -> PortLayout | None:
        return layouts.resolve(self._request.layouts.get(name), name, shape, dtype)

    def _input(self, declared: Declared) -> Port:
        name, request = declared.name, self._request
        if name not in request.shapes:
            raise InputError(f'the shape of the input "{name}" is not given')
        with blaming("the input", name):
            shape, dtype = limits.checked_shape(request.shapes[name]), declared.dtype
            values.supported(narrow.holder_of(dtype))
        pinned = tuple(np.asarray(request.values[name]).reshape(-1).tolist()) if name in request.values else None
        return Port(name, dtype, shape, self._layout(name, shape, dtype), pinned)

    def feeds(self, arguments: list[ir.Value]) -> dict[str, Value]:
        """Returns the value of each input, in the type that the graph declares."""
        dtypes = {each.name: each.dtype for each in self._source.declared.inputs}
        for port, argument in zip(self.inputs, arguments, strict=True):
            if (frames := self._source.frames.get(port.name)) and frames.picture:
                with ir.Location.name(port.name):
                    fed = Tensor(argument, port.shape, port.dtype)
                    self._fed[port.name] = pictures.converted(port.name, fed, frames.picture, dtypes[port.name])
            elif not all(port.shape):
                self._fed[port.name] = values.full(port.shape, 0, dtypes[port.name])
            elif port.value is not None:
                self._fed[port.name] = np.array(port.value, port.dtype).reshape(port.shape)
            elif port.dtype in layouts.NARROW_TYPES:
                stored = Tensor(argument, port.shape, layouts.NARROW_TYPES[port.dtype])
                self._fed[port.name] = narrow.from_port(stored, port.dtype)
            else:
                self._fed[port.name] = values.cast(Tensor(argument, port.shape, port.dtype), dtypes[port.name])
        return self._fed

    def operands(self, node: Node, given: list[Any]) -> list[Any]:
        """Returns a node's operands, with a `Cache` for each that it may write in place, and without unwanted rows."""
        operands = list(given)
        for number, (name, operand) in enumerate(zip(node.inputs, given, strict=True)):
            use = self._source.state.get(name) if len(flow.current().bodies) == 1 else None
            if use and node in use.writers and isinstance(operand, Tensor):
                axis = use.carried.axis if use.carried.grows else None
                memory = list(self._source.state).index(name), self._stored[name], axis, self._written
                operands[number] = Cache(operand.value, operand.shape, operand.dtype, *memory)
        if node in self._source.last_products and len(given[0].shape) > 2 and len(given[1].shape) <= 3:
            operands[0] = _last_position(given[0]) if isinstance(given[1], np.ndarray) else given[0]
        return operands

    def outputs(self, results: Sequence[Value]) -> list[tuple[Port, Tensor]]:
        """Returns each output's port, and the tensor to return for it. The journals of the state come last."""
        found = list(map(self._output, self._source.declared.outputs, results))
        for hidden in self._source.signature.outputs[len(found) :]:
            tensor = self._journals.get(hidden.name) or values.tensor(values.full([0], 0, hidden.dtype))
            found.append((Port(hidden.name, hidden.dtype, tensor.shape), tensor))
        return found

    def _output(self, declared: Declared, result: Value) -> tuple[Port, Tensor]:
        if isinstance(result, Container):
            raise UnsupportedError(f'the output "{declared.name}" is no tensor')
        name, dtype, result = declared.name, narrow.type_of(result), narrow.to_port(result)
        past = self._carried.get(name)
        wanted = declared.dtype if past is None else narrow.type_of(self._fed[past])
        if wanted not in ("", dtype):
            raise ModelError(f'the output "{name}" is declared as {wanted}, but is {dtype}')
        if name in self._source.last_outputs:
            with blaming("the output", name):
                check_rank(result, "an output in last_position", 2)
            result = _last_position(result)
        if past is None:
            return Port(name, dtype, result.shape, self._layout(name, result.shape, dtype)), values.tensor(result)
        port, use = Port(name, self._stored[past], result.shape), self._source.state[past]
        if isinstance(result, Tensor) and result in self._written:
            stored, *journal = self._written[result]
            self._journals |= zip(use.carried.journal, journal, strict=False)
            return replace(port, in_place=True), stored
        is_placeholder = use.has_placeholder and isinstance(result, np.ndarray) and not result.size
        if result is self._fed[past] or is_placeholder:
            return replace(port, shape=(0,), unchanged=True), values.tensor(values.full([0], 0, port.dtype))
        with ir.Location.name(next(iter(use.nodes), name)):
            return port, values.tensor(as_stored(result, layouts.NARROW_TYPES.get(port.dtype, port.dtype)))
