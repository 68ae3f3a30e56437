"""The specialisations of one model: which there are, which one fits, and how to get another."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

from texelc.runtime.common.errors import (
    DeviceError,
    InputError,
    ModelError,
    OptionError,
    OutOfRange,
    UnsupportedError,
    warn,
)
from texelc.runtime.common.progress import Progress
from texelc.runtime.entries import Entry, Values, show_request
from texelc.runtime.execute.flow import Miss
from texelc.runtime.execute.status import Overflow
from texelc.runtime.format import feeds, general, layouts, ranges
from texelc.runtime.format.actions import Read, is_probe, nested, node_of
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

    def keeping(self, nodes: Sequence[str], is_survey: bool = False) -> Self:
        """Returns a compiler that also keeps these nodes in fp32. The plans of a survey are only to find more."""

    def batching(self) -> Self:
        """Returns a compiler whose plans run many states at once."""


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
        self._kept: frozenset[str] = frozenset()
        """These nodes have overflowed half, or come near that."""
        self._warned: set[str] = set()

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
            request, programs = _supplying(values, request, lambda each: (each, compiler.cover(each, self.progress)))
            cover = functools.lru_cache(maxsize=1)(lambda other: other.cover(request, self.progress))
            for piece, program in enumerate(programs):
                self._add(Entry.of(program, pinned=True)).remake = lambda other, piece=piece: cover(other)[piece]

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
        refusals: list[str] = []
        entry = self._add((None if exact else self._general(request, values, refusals)) or self._exact(request, values))
        if refusals and not entry.is_general:
            self._warn_once("general", f"the model is compiled again for each new shape: {refusals[-1]}")
        return entry

    def batched(self, entry: Entry) -> Program:
        """Returns the plan that does what an entry's does, for many states at once."""
        if entry.program.batched is None:
            if flow := entry.program.plan.flow:
                nodes = (f' at "{node_of(each.origin)}"' for each in nested(flow) if isinstance(each, Read))
                raise UnsupportedError(
                    "the model cannot run on a batch of states, since the host takes part in its runs"
                    f"{next(nodes, '')}: run each state alone"
                )
            if not isinstance(self._compiler, GeneralCompiler) or entry.remake is None:
                raise InputError(
                    "the artifact has no plan for a batch of such inputs: "
                    "call run_batch on the ONNX model, and save it again"
                )
            entry.program = replace(entry.program, batched=entry.remake(self._compiler.batching()))
        assert entry.program.batched is not None
        return entry.program.batched

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warn(message)

    def keep_in_fp32(
        self, overflow: Overflow, entry: Entry, shapes: Mapping[str, Shape], run: Callable[[Entry], object]
    ) -> None:
        """Compiles every plan again after `entry` has overflowed half, with the guilty nodes in fp32.

        What follows an overflow sees only infinities. So `run` first gets a survey, which finds all such nodes at once.
        """
        if not isinstance(compiler := self._compiler, GeneralCompiler) or entry.kept.issuperset(overflow.nodes):
            raise overflow
        if self._kept.issuperset(overflow.nodes):
            return
        nodes = list(overflow.nodes)
        request = Request(dict(shapes), entry.request.values, entry.layouts, computed=entry.request.computed)
        try:
            run(Entry(request, compiler.keeping(nodes, is_survey=True).specialise(request, self.progress)))
        except Overflow as more:
            nodes += (node for node in more.nodes if node not in nodes)
        except (OptionError, DeviceError, InputError, UnsupportedError) as error:
            _log.info("remark: the nodes that overflow are found one at a time, since a survey fails: %s", error)
        compiler, kept = compiler.keeping(nodes), self._kept.union(nodes)
        remade = {each: each.remade(compiler, kept) for each in self.entries}
        self.entries, self._recent = ([remade[each] for each in side] for side in (self.entries, self._recent))
        self._compiler, self._kept, self.signature = compiler, kept, getattr(compiler, "signature", self.signature)
        listed = feeds.quoted(nodes[:_LISTED]) + f" and {len(nodes) - _LISTED} more" * (len(nodes) > _LISTED)
        self._warn_once("overflow", f"values pass the range of fp16, so these nodes are now kept in fp32: {listed}")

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
                if (wider := self._opened(opened)).accepts(shapes, values):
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
        entry.kept = self._kept
        self.entries.append(self.touch(entry))
        if entry.program.plan.pins_computed and not is_probe(entry.program.plan.flow):
            self._warn_once("computed", "the model is compiled again for each new value of a size that it computes")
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
        feeds.check_shapes(self.signature, shapes)
        shape = feeds.known_shape(declared, {})  # The name of a dimension is only a hint.
        if shape is not None and declared.dtype:
            return Port(name, declared.dtype, shape)
        return self.laid_out(shapes, values, {}).port(name)

    def _remake(self, request: Request) -> Callable[[Any], Program]:
        progress = self.progress
        return lambda compiler: compiler.specialise(request, progress)

    def _exact(self, request: Request, values: Values) -> Entry:
        def compile(asked: Request) -> Entry:
            remake = self._remake(asked)
            return Entry(asked, remake(self._compiler), seen=[asked.shapes], remake=remake)

        try:
            return _supplying(values, request, compile)
        except ModelError as error:
            if isinstance(error, OutOfRange) or not (clash := feeds.clash_of_names(self.signature, request.shapes)):
                raise
            raise InputError(f"{clash}, and the model fails on that: {error}") from None

    def _opened(self, request: Request) -> Entry:
        """Returns the general plan that serves a request's example."""
        remake = self._remake(request)
        return replace(Entry.of(remake(self._compiler)), remake=remake)

    def _general(self, request: Request, values: Values, refusals: list[str]) -> Entry | None:
        """Returns a general plan for a request, if the model has met other shapes. `refusals` gets why it has none."""
        if not isinstance(compiler := self._compiler, GeneralCompiler):
            return None

        def fits(entry: Entry) -> bool:
            return entry.accepts(request.shapes, values) and entry.layouts == request.layouts

        if known := next(filter(fits, map(Entry.of, compiler.remembered())), None):
            known.seen, own = [request.shapes], known.request
            known.remake = self._remake(Request(own.shapes, own.values, self.declared, known.sizes))  # type: ignore[arg-type]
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
                refusals.append(f"it has made {GENERAL_ATTEMPTS} attempts at a general plan")
                break
            try:
                entry = self._opened(asked)
            except NeedsValue as need:
                return self._general(_with_values(request, need.names, values), values, refusals)
            except NotGeneral as error:
                _log.info("remark: no general plan serves %s: %s", show_request(asked), error)
                refusals.append(str(error))
            else:
                if fits(entry):
                    self._attempts += 1
                    entry.seen = [*seen, request.shapes]
                    self._retire(kin, entry)
                    return entry
                refusals.append("a general plan would need more memory at these sizes than it may have")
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
            # A plan that reads numbers back may serve some that its successor does not.
            reads = any(isinstance(action, Read) for action in nested(each.program.plan.flow))
            if is_served and not each.pinned and not is_free and not reads:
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
            entry.session = entry.batch_session = None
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
