"""The specialisations of one model: which there are, which one fits, and how to get another."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol, TypeVar, cast, runtime_checkable

from texelc.runtime.common.errors import InputError, UnsupportedError
from texelc.runtime.common.progress import Progress
from texelc.runtime.entries import Entry, Values, show_request
from texelc.runtime.execute.flow import Miss
from texelc.runtime.format import feeds, general, layouts, ranges
from texelc.runtime.format.actions import is_probe
from texelc.runtime.format.layouts import Layout, Shape
from texelc.runtime.format.plan import NeedsValue, Port, PortLayout, Program, Request, Signature
from texelc.runtime.sizes.dim import NotGeneral, lower, upper
from texelc.runtime.sizes.formulas import dims_in

CAPACITY = 64
"""How many specialisations made on first use are kept. The least recently used one goes first."""

GENERAL_ATTEMPTS = 12
"""A model tries so often to make a general plan unasked. One failure counts as `FAILURE` attempts."""
FAILURE = 3
MAX_MISSES = 64
"""One run compiles at most so many plans for the numbers that it computes."""
_LISTED = 8

T = TypeVar("T")

_log = logging.getLogger("texelc")


class Compiler(Protocol):
    def specialise(self, request: Request, progress: Progress | None = None) -> Program: ...


@runtime_checkable
class GeneralCompiler(Compiler, Protocol):
    """It also takes requests whose shapes are open."""

    def cover(self, request: Request, progress: Progress | None = None) -> list[Program]: ...

    def remembered(self) -> Sequence[Program]:
        """Returns the general plans that earlier processes made unasked."""


class ValuesMissing(InputError):
    """The inputs that decide a shape or a branch were not given as host arrays."""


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
        self.expects_many_shapes = False
        """Whether even the first shape gets a general plan."""
        self.entries = [Entry.of(program, pinned=True) for program in programs]
        self._compiler = compiler
        self._recent = list(self.entries)
        self._attempts = 0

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

    def _fitting(self, shapes: Mapping[str, Shape], values: Values) -> Iterator[Entry]:
        """Yields the entries that serve some inputs, the exact ones first."""
        for is_general in False, True:
            yield from (each for each in self.entries if each.is_general == is_general and each.accepts(shapes, values))

    def any_layout(self, shapes: Mapping[str, Shape], values: Values) -> Entry:
        """Returns a specialisation for host arrays, which can be copied into any layout. A dense one is best."""
        laid_out = []
        for entry in self._fitting(shapes, values):
            if not entry.request.layouts:
                return self.touch(entry)
            laid_out.append(entry)
        for entry in laid_out:
            if not any(layouts.overlaps_itself(entry.port(name)) for name in shapes if name in entry.request.layouts):
                return self.touch(entry)
        return self.as_declared(shapes, values)

    def _declared_at(self, shapes: Mapping[str, Shape], values: Values) -> dict[str, PortLayout]:
        feeds.check_shapes(self.signature, shapes)
        resolved = {name: self.resolve(name, layout, shapes, values) for name, layout in self.declared.items()}
        return {name: each for name, each in resolved.items() if each}

    def as_declared(self, shapes: Mapping[str, Shape], values: Values) -> Entry:
        """Returns the specialisation with the layouts given at compile time."""
        return self.laid_out(shapes, values, self._declared_at(shapes, values))

    def pin(self, shapes: Mapping[str, Shape], values: Values) -> None:
        """Compiles for exactly these shapes, or for all of their ranges, and keeps the plans."""
        if not any(dims_in(shapes)):
            self.laid_out(shapes, values, self._declared_at(shapes, values), exact=True).pinned = True
        elif not isinstance(compiler := self._compiler, GeneralCompiler):
            raise InputError("an artifact cannot be compiled for ranges: compile its ONNX model")
        else:
            request = Request(dict(shapes), layouts=self.declared)  # type: ignore[arg-type]
            for program in _supplying(values, request, lambda each: compiler.cover(each, self.progress)):
                self._add(Entry.of(program, pinned=True))

    def prepare(self, shapes: Mapping[str, Shape]) -> None:
        """Compiles in advance, unless the plan also depends on the value of an input."""
        with suppress(ValuesMissing):
            self.pin(shapes, {})

    def laid_out(
        self, shapes: Mapping[str, Shape], values: Values, laid_out: Mapping[str, PortLayout], exact: bool = False
    ) -> Entry:
        """Returns a plan with these layouts. Unless it must be `exact`, a second shape makes a general one."""
        exact = exact and self._compiler is not None
        for entry in self._fitting(shapes, values):
            if entry.layouts == laid_out and not (exact and entry.is_general):
                return self.touch(entry)
        feeds.check_shapes(self.signature, shapes)
        request = Request(dict(shapes), {}, laid_out)
        self._check_rows(shapes)
        if self._compiler is None:
            raise self._none_fits(request, values)
        return self._add((None if exact else self._general(request, values)) or self._exact(request, values))

    def after_misses(self, misses: Sequence[tuple[Entry, Miss]], shapes: Mapping[str, Shape], values: Values) -> Entry:
        """Returns the next plan to try in a run whose computed numbers some plans did not serve.

        That is one that it has not tried, or a new one that is general in those numbers. If that misses in the same
        place, or cannot be made, the numbers are pinned: each plan then gets further than the one before.
        """
        (entry, miss), tried = misses[-1], [each for each, _ in misses]
        if is_probe(entry.program.plan.flow) and self._compiler is not None:
            self._remove(entry)
        for other in self._fitting(shapes, values):
            if other not in tried and other.layouts == entry.layouts:
                return self.touch(other)
        if self._compiler is None:
            raise InputError(f"{miss}: run the ONNX model on such inputs, and save it again")
        made = [each.origin for by, each in misses if by.request.computed]
        if len(made) > MAX_MISSES:
            raise UnsupportedError(f"{miss}, and the model needs a plan of its own for over {MAX_MISSES} such numbers")
        request = Request(dict(shapes), entry.request.values, entry.layouts, computed=miss.computed)
        if entry.program.plan.pins_computed:
            request = replace(request, pins_computed=True)
        elif made.count(miss.origin) > 1:
            request = replace(request, computed={}, pins_computed=True)
        elif entry.is_general:
            shapes_of_plan = {port.name: port.shape for port in entry.program.plan.inputs}
            opened = replace(request, shapes=shapes_of_plan, layouts=self.declared, example=entry.sizes)  # type: ignore[arg-type]
            with suppress(NotGeneral):
                if (wider := Entry.of(self._compiler.specialise(opened, self.progress))).accepts(shapes, values):
                    wider.request = replace(wider.request, computed=miss.computed)
                    return self._add_first(wider, entry)
        return self._add_first(self._exact(request, values), entry)

    def _add_first(self, entry: Entry, missed: Entry) -> Entry:
        """Adds a plan that is tried before the others, and kept for `save` if the one that missed was."""
        entry.pinned, entry.seen = missed.pinned and not entry.program.plan.pins_computed, missed.seen
        self.entries.insert(0, self.entries.pop(self.entries.index(self._add(entry))))
        return entry

    def _check_rows(self, shapes: Mapping[str, Shape]) -> None:
        """A cache that was given a range grows no further. Call it when no plan fits."""
        pinned = [each for each in self.entries if each.pinned and each.is_general]
        for cache in (each for each in self.signature.state if each.grows and pinned):
            rows, axis = shapes[cache.input][cache.axis or 0], cache.axis or 0
            most = max(upper(each.request.shapes[cache.input][axis]) for each in pinned)
            if rows > most:
                raise InputError(
                    f'the state is full: "{cache.input}" holds {rows} rows, and the model was compiled for up to '
                    f"{most}. Reset or truncate the state, or compile for a longer range"
                )

    def _add(self, entry: Entry) -> Entry:
        self.entries.append(self.touch(entry))
        for stale in [each for each in self._recent if not each.pinned][CAPACITY:]:
            self._remove(stale)
        return entry

    def _remove(self, entry: Entry) -> None:
        self.entries.remove(entry)
        self._recent.remove(entry)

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
        for entry in self._fitting(shapes, values):
            return replace(entry.port(name), layout=None)
        declared = next(each for each in self.signature.outputs if each.name == name)
        shape = feeds.known_shape(declared, feeds.check_shapes(self.signature, shapes))
        if shape is not None and declared.dtype:
            return Port(name, declared.dtype, shape)
        return self.laid_out(shapes, values, {}).port(name)

    def _exact(self, request: Request, values: Values) -> Entry:
        def compile(asked: Request) -> Entry:
            program = cast(Compiler, self._compiler).specialise(asked, self.progress)
            return Entry(asked, program, seen=[asked.shapes])

        return _supplying(values, request, compile)

    def _general(self, request: Request, values: Values) -> Entry | None:
        """Returns a general plan for a request, if the model has met other shapes and can have one."""
        if not isinstance(compiler := self._compiler, GeneralCompiler):
            return None

        def fits(entry: Entry) -> bool:
            return entry.accepts(request.shapes, values) and entry.layouts == request.layouts

        if known := next(filter(fits, map(Entry.of, compiler.remembered())), None):
            known.seen = [request.shapes]
            return known
        ranks = {name: len(shape) for name, shape in request.shapes.items()}
        kin = [each for each in self.entries if each.has_values(values) and each.seen]
        kin = [each for each in kin if {name: len(shape) for name, shape in each.seen[0].items()} == ranks]
        seen = [shapes for each in kin for shapes in each.seen if shapes != request.shapes]
        decodes = any(each.grows for each in self.signature.state)
        if not (seen or decodes or self.expects_many_shapes) or not request.layouts.keys() <= self.declared.keys():
            return None
        deciding = {name: value for each in kin for name, value in each.request.values.items()}
        request_in_general = Request(request.shapes, {**deciding, **request.values}, self.declared)  # type: ignore[arg-type]
        for asked in ranges.generous(self.signature, seen, request_in_general):
            if self._attempts >= GENERAL_ATTEMPTS:
                break
            try:
                entry = Entry.of(compiler.specialise(asked, self.progress))
            except NeedsValue as need:
                return self._general(_with_values(request, need.names, values), values)
            except NotGeneral as error:
                _log.info("remark: no general plan serves %s: %s", show_request(asked), error)
            else:
                if fits(entry):
                    self._attempts += 1
                    entry.seen = [*seen, request.shapes]
                    self._retire(kin, entry)
                    return entry
        self._attempts += FAILURE
        return None

    def _retire(self, earlier: Sequence[Entry], successor: Entry) -> None:
        """Drops the plans that a general one replaces, unless they are exact and cost no weights of their own."""
        fit, weights = general.Fit(successor.program.plan), successor.program.weights.keys()
        for each in earlier:
            is_free = not each.is_general and each.program.weights.keys() <= weights
            is_served = each.request.layouts.keys() == successor.request.layouts.keys() and all(
                map(fit.sizes, each.seen)
            )
            if is_served and not each.pinned and not is_free:
                held = each.session.weights if each.session else {}
                successor.inherited += [data for weight, data in held.items() if weight.key in weights]
                self._remove(each)

    def _none_fits(self, request: Request, values: Values) -> InputError:
        """Names first the inputs that no plan takes, since a decoder has dozens."""

        def is_taken(name: str, shape: Shape) -> bool:
            offered = (each.request.shapes.get(name, ()) for each in self.entries)
            pairs = (zip(shape, own, strict=True) for own in offered if len(own) == len(shape))
            return any(all(lower(own) <= size <= upper(own) for size, own in each) for each in pairs)

        names = sorted(request.shapes, key=lambda name: is_taken(name, request.shapes[name]))

        def show(each: Request) -> str:
            return show_request(
                replace(each, shapes={n: each.shapes[n] for n in (*names, *each.shapes) if n in each.shapes})
            )

        deciding = {name for entry in self.entries for name in entry.request.values}
        asked = replace(request, values={name: values[name] for name in deciding if name in values})
        lines = [show(entry.request) for entry in self.entries[:_LISTED]]
        lines += [f"and {len(self.entries) - _LISTED} more"] * (len(self.entries) > _LISTED)
        listing = "".join(f"\n  {line}" for line in lines)
        return InputError(f"the artifact has no plan for {show(asked)}. Compile it for that, or use one of:{listing}")

    def clear(self) -> None:
        for entry in self.entries:
            entry.session = None
        self.entries, self._recent, self._compiler = [], [], None


def _supplying(values: Values, request: Request, compile: Callable[[Request], T]) -> T:
    """Asks again, with the values of more inputs, until the compiler has all that it needs."""
    while True:
        try:
            return compile(request)
        except NeedsValue as need:
            request = _with_values(request, need.names, values)


def _with_values(request: Request, names: Sequence[str], values: Values) -> Request:
    if missing := [name for name in names if name not in values]:
        raise ValuesMissing(
            f"the value of {feeds.quoted(missing)} decides a shape or a branch: give it as a host array"
        )
    if all(name in request.values for name in names):
        raise UnsupportedError(f"cannot specialise the model on the value of {feeds.quoted(names)}")
    return replace(request, values={**request.values, **{name: values[name].copy() for name in names}})
