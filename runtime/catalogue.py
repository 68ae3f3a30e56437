"""The specialisations of one model: which there are, which one fits, and how to get another."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from texelc.runtime.common.errors import InputError, UnsupportedError
from texelc.runtime.common.progress import Progress
from texelc.runtime.execute.session import Session
from texelc.runtime.format import feeds, layouts
from texelc.runtime.format.layouts import Layout, Shape
from texelc.runtime.format.plan import NeedsValue, Plan, Port, PortLayout, Program, Request, Signature

CAPACITY = 64
"""How many specialisations made on first use are kept. The least recently used one goes first."""

Values = Mapping[str, np.ndarray]


class Compiler(Protocol):
    def specialise(self, request: Request, progress: Progress | None = None) -> Program: ...


class ValuesMissing(InputError):
    """The inputs that decide a shape or a branch were not given as host arrays."""


@dataclass(eq=False)
class Entry:
    request: Request
    program: Program
    pinned: bool = False
    """Asked for by name, or loaded from an artifact, and so never evicted."""
    session: Session | None = None

    def accepts(self, shapes: Mapping[str, Shape], values: Values) -> bool:
        return self.request.shapes == shapes and all(
            name in values and values[name].tobytes() == value.tobytes() for name, value in self.request.values.items()
        )

    def port(self, name: str) -> Port:
        return next(port for port in _ports(self.program.plan) if port.name == name)


class Catalogue:
    def __init__(
        self,
        signature: Signature,
        compiler: Compiler | None = None,
        programs: Sequence[Program] = (),
        declared: Mapping[str, Layout] | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.signature = signature
        self.progress = progress
        self.declared = declared or {}
        """The layouts given at compile time."""
        self.entries = [Entry(_request_of(program.plan), program, pinned=True) for program in programs]
        self._compiler = compiler
        self._recent = list(self.entries)

    def touch(self, entry: Entry) -> Entry:
        """Marks an entry as the one used last."""
        if not self._recent or self._recent[0] is not entry:
            self._recent = [entry, *(other for other in self._recent if other is not entry)]
        return entry

    def last_used(self) -> Entry:
        if not self._recent:
            raise InputError(
                "nothing is compiled yet, because the plan depends on the inputs: "
                "pass shapes= to compile, or call run or specialise first"
            )
        return self._recent[0]

    def any_layout(self, shapes: Mapping[str, Shape], values: Values) -> Entry:
        """A specialisation for host arrays, which can be copied into any layout. A dense one is best."""
        fitting = [entry for entry in self.entries if entry.accepts(shapes, values)]
        for entry in fitting:
            if not entry.request.layouts:
                return self.touch(entry)
        for entry in fitting:
            if not any(map(layouts.overlaps_itself, entry.program.plan.inputs)):
                return self.touch(entry)
        return self.as_declared(shapes, values)

    def as_declared(self, shapes: Mapping[str, Shape], values: Values) -> Entry:
        """The specialisation with the layouts given at compile time."""
        feeds.check_shapes(self.signature, shapes)
        resolved = {name: self.resolve(name, layout, shapes, values) for name, layout in self.declared.items()}
        return self.exactly(shapes, values, {name: each for name, each in resolved.items() if each})

    def prepare(self, shapes: Mapping[str, Shape]) -> None:
        """Compiles in advance, unless the plan also depends on the value of an input."""
        with suppress(ValuesMissing):
            self.as_declared(shapes, {}).pinned = True

    def exactly(self, shapes: Mapping[str, Shape], values: Values, laid_out: Mapping[str, PortLayout]) -> Entry:
        for entry in self.entries:
            if entry.accepts(shapes, values) and entry.request.layouts == laid_out:
                return self.touch(entry)
        entry = self.touch(self._compile(Request(dict(shapes), {}, laid_out), values))
        self.entries.append(entry)
        for stale in [each for each in self._recent if not each.pinned][CAPACITY:]:
            self.entries.remove(stale)
            self._recent.remove(stale)
        return entry

    def resolve(
        self, name: str, layout: Layout | None, shapes: Mapping[str, Shape], values: Values
    ) -> PortLayout | None:
        """The layout of an input or output in the form that plans use."""
        inputs = {each.name: each for each in self.signature.inputs}
        if layout is None or (name in inputs and name not in shapes):
            return None
        if name in inputs:
            return layouts.resolve(layout, name, shapes[name], inputs[name].dtype)
        port = self.output(name, shapes, values)
        port = replace(port, layout=layouts.resolve(layout, name, port.shape, port.dtype))
        if layouts.overlaps_itself(port):
            raise InputError(f'the elements of output "{name}" overlap: its layout is {port.layout}')
        return port.layout

    def output(self, name: str, shapes: Mapping[str, Shape], values: Values) -> Port:
        """The type and shape of an output. Where the model does not state them, a dense plan tells."""
        for entry in self.entries:
            if entry.accepts(shapes, values):
                return replace(entry.port(name), layout=None)
        declared = next(each for each in self.signature.outputs if each.name == name)
        shape = feeds.known_shape(declared, feeds.check_shapes(self.signature, shapes))
        if shape is not None and declared.dtype:
            return Port(name, declared.dtype, shape)
        return self.exactly(shapes, values, {}).port(name)

    def _compile(self, request: Request, values: Values) -> Entry:
        feeds.check_shapes(self.signature, request.shapes)
        if self._compiler is None:
            raise self._none_fits(request, values)
        while True:
            try:
                return Entry(request, self._compiler.specialise(request, self.progress))
            except NeedsValue as need:
                request = _with_values(request, need.names, values)

    def _none_fits(self, request: Request, values: Values) -> InputError:
        deciding = {name for entry in self.entries for name in entry.request.values}
        asked = replace(request, values={name: values[name] for name in deciding if name in values})
        listing = "".join(f"\n  {_show(entry.request)}" for entry in self.entries)
        return InputError(f"the artifact has no plan for {_show(asked)}. Compile it for that, or use one of:{listing}")

    def clear(self) -> None:
        for entry in self.entries:
            entry.session = None
        self.entries, self._recent, self._compiler = [], [], None


def _with_values(request: Request, names: Sequence[str], values: Values) -> Request:
    if missing := [name for name in names if name not in values]:
        raise ValuesMissing(
            f"the value of {feeds.quoted(missing)} decides a shape or a branch: give it as a host array"
        )
    if all(name in request.values for name in names):
        raise UnsupportedError(f"cannot specialise the model on the value of {feeds.quoted(names)}")
    return replace(request, values={**request.values, **{name: values[name].copy() for name in names}})


def _ports(plan: Plan) -> tuple[Port, ...]:
    return (*plan.inputs, *plan.outputs)


def _request_of(plan: Plan) -> Request:
    return Request(
        {port.name: port.shape for port in plan.inputs},
        {port.name: np.array(port.value, port.dtype) for port in plan.inputs if port.value is not None},
        {port.name: port.layout for port in _ports(plan) if port.layout is not None},
    )


def _show(request: Request) -> str:
    parts = [f"{name}={feeds.show_shape(shape)}" for name, shape in request.shapes.items()]
    parts += [f"{name} holding {value.ravel().tolist()}" for name, value in request.values.items()]
    parts += [f"{name} with {layouts.describe_layout(layout)}" for name, layout in request.layouts.items()]
    return ", ".join(parts) or "no inputs"
