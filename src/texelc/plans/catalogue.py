"""Decides which plan to compile when none of a model's serves its inputs."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

from texelc.plans.finisher import Finisher, held_back
from texelc.plans.generous import requests_around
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
from texelc.runtime.execute.status import Overflow
from texelc.runtime.format import feeds, general, steps
from texelc.runtime.format.layouts import Layout, Shape
from texelc.runtime.format.plan import Program
from texelc.runtime.format.request import NeedsValue, Request
from texelc.runtime.format.signature import Signature
from texelc.runtime.plan_set import Misses, PlanSet
from texelc.runtime.sizes.dim import NotGeneral
from texelc.runtime.sizes.formulas import dims_in

CAPACITY = 64
"""How many specialisations made on first use are kept. The least recently used one goes first."""

GENERAL_ATTEMPTS = 12
"""A model tries so often to make a general plan unasked. One failure counts as `FAILURE` attempts."""
FAILURE = 3
FEW_WEIGHTS = 1 / 32
"""An exact plan stays beside a general one if no more than this share of its weights' bytes are its own."""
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

    def specialise(self, request: Request, progress: Progress | None = None, may_draft: bool = False) -> Program: ...

    def cover(self, request: Request, progress: Progress | None = None) -> list[Program]: ...

    def remembered(self) -> Sequence[Program]:
        """Returns the general plans that earlier processes made unasked."""

    def keeping(self, nodes: Sequence[str], is_survey: bool = False) -> Self:
        """Returns a compiler that also keeps these nodes in fp32. The plans of a survey are only to find more."""

    def batching(self) -> Self:
        """Returns a compiler whose plans run many states at once."""


class ValuesMissing(InputError):
    """The inputs that decide a shape or a branch were not given as host arrays."""


class Catalogue(PlanSet):
    """Its methods let other threads run the model while they compile."""

    def __init__(
        self,
        signature: Signature,
        compiler: Compiler,
        declared: Mapping[str, Layout] | None = None,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(signature, (), declared, progress)
        self.expects_many_shapes = False
        """Whether even the first shape gets a general plan."""
        self._compiler: Compiler | None = compiler
        self._attempts = 0
        self._kept: frozenset[str] = frozenset()
        """These nodes have overflowed half, or come near that."""
        self._warned: set[str] = set()
        self._finisher = Finisher(self)

    def _compiling(self, work: Callable[[Any], T]) -> T:
        """Calls `work` with the compiler. Another thread may close the model meanwhile."""
        if (compiler := self._compiler) is not None:
            with self.locks.others_running(), held_back():
                result = work(compiler)
        if self._compiler is None:
            raise InputError("the model is closed")
        return result

    def complete(self) -> None:
        self._finisher.complete()

    def pin(self, shapes: Mapping[str, Shape], values: Values) -> None:
        self.complete()
        with self.locks.preparing():
            if any(dims_in(shapes)):
                return self._pin_ranges(Request(dict(shapes), layouts=self.declared), values)  # type: ignore[arg-type]
            request = Request(dict(shapes), {}, self._declared_at(shapes, values))
            exact = (each for each in self._fitting(shapes, values) if not each.is_general)
            if (entry := next((each for each in exact if each.layouts == request.layouts), None)) is None:
                self._check_rows(shapes)
                entry = self._add(self._exact(request, values))
            self.touch(entry).pinned = True

    def _pin_ranges(self, request: Request, values: Values) -> None:
        def covered(asked: Request) -> tuple[Request, list[Program]]:
            return asked, self._compiling(lambda compiler: compiler.cover(asked, self.progress))

        request, programs = _supplying(values, request, covered)
        cover = functools.lru_cache(maxsize=1)(lambda other: other.cover(request, self.progress))
        for piece, program in enumerate(programs):
            self._add(Entry.of(program, pinned=True)).remake = lambda other, piece=piece: cover(other)[piece]

    def prepare(self, shapes: Mapping[str, Shape]) -> None:
        """Compiles in advance, unless the plan also depends on the value of an input."""
        with suppress(ValuesMissing):
            self.pin(shapes, {})

    def _another(self, request: Request, values: Values) -> Entry:
        """A second shape gets a general plan."""
        with self.locks.preparing():
            for entry in self._fitting(request.shapes, values):  # Another thread may have made it.
                if entry.layouts == request.layouts:
                    return self.touch(entry)
            refusals: list[str] = []
            entry = self._add(self._general(request, values, refusals) or self._exact(request, values, may_draft=True))
        if refusals and not entry.is_general:
            self._warn_once("general", f"the model is compiled again for each new shape: {refusals[-1]}")
        return entry

    def _make_batched(self, entry: Entry) -> Program:
        with self.locks.preparing():
            if (batched := entry.program.batched) is None:
                batched = self._compiling(lambda compiler: entry.remade(compiler.batching(), entry.kept).program)
                entry.program = replace(entry.program, batched=batched)
        return batched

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
        if not isinstance(self._compiler, GeneralCompiler) or entry.kept.issuperset(overflow.nodes):
            raise overflow
        layouts = entry.layouts
        with self.locks.preparing():
            if not self._kept.issuperset(overflow.nodes):
                request = Request(dict(shapes), entry.request.values, layouts, computed=entry.request.computed)
                self._keep(self._surveyed(list(overflow.nodes), request, run))

    def _surveyed(self, nodes: list[str], request: Request, run: Callable[[Entry], object]) -> list[str]:
        """Returns some nodes that overflow, and all others that do once those are kept in fp32."""
        try:
            survey = self._compiling(lambda own: own.keeping(nodes, is_survey=True).specialise(request, self.progress))
            run(Entry(request, survey))
        except Overflow as more:
            return list(dict.fromkeys([*nodes, *more.nodes]))
        except (OptionError, DeviceError, InputError, UnsupportedError) as error:
            _log.info("remark: the nodes that overflow are found one at a time, since a survey fails: %s", error)
        return nodes

    def _keep(self, nodes: list[str]) -> None:
        compiler, kept = self._compiling(lambda own: own.keeping(nodes)), self._kept.union(nodes)
        remade = self._compiling(lambda _: {each: each.remade(compiler, kept) for each in self.entries})
        self.entries, self._recent = ([remade[each] for each in side] for side in (self.entries, self._recent))
        self._compiler, self._kept, self.signature = compiler, kept, getattr(compiler, "signature", self.signature)
        listed = feeds.quoted(nodes[:_LISTED]) + f" and {len(nodes) - _LISTED} more" * (len(nodes) > _LISTED)
        self._warn_once("overflow", f"values pass the range of fp16, so these nodes are now kept in fp32: {listed}")

    def after_misses(self, misses: Misses, shapes: Mapping[str, Shape], values: Values) -> Entry:
        """Returns a plan that the run has not tried, or a new one that is general in the numbers that it computes.

        If that misses in the same place, or cannot be made, the numbers are pinned: each plan then gets further than
        the one before.
        """
        if not steps.is_probe((entry := misses[-1][0]).program.plan) and (
            known := self._untried(misses, shapes, values)
        ):
            return known
        with self.locks.preparing():
            if steps.is_probe(entry.program.plan) and entry in self.entries:
                self.remove(entry)
            return self._untried(misses, shapes, values) or self._for_misses(misses, shapes, values)

    def _for_misses(self, misses: Misses, shapes: Mapping[str, Shape], values: Values) -> Entry:
        entry, miss = misses[-1]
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

    def _add(self, entry: Entry) -> Entry:
        entry.kept = self._kept
        self.entries.append(self.touch(entry))
        if entry.program.draft is not None:
            self._finisher.start()
        if entry.program.plan.pins_computed and not steps.is_probe(entry.program.plan):
            self._warn_once("computed", "the model is compiled again for each new value of a size that it computes")
        for stale in [each for each in self._recent if not each.pinned][CAPACITY:]:
            self.remove(stale)
        return entry

    def _remake(self, request: Request) -> Callable[[Any], Program]:
        progress = self.progress
        return lambda compiler: compiler.specialise(request, progress)

    def _specialised(self, request: Request, may_draft: bool) -> Program:
        if may_draft and isinstance(self._compiler, GeneralCompiler):
            return self._compiling(lambda compiler: compiler.specialise(request, self.progress, may_draft=True))
        return self._compiling(self._remake(request))

    def _exact(self, request: Request, values: Values, may_draft: bool = False) -> Entry:
        def compile(asked: Request) -> Entry:
            return Entry(asked, self._specialised(asked, may_draft), seen=[asked.shapes], remake=self._remake(asked))

        try:
            return _supplying(values, request, compile)
        except ModelError as error:
            if isinstance(error, OutOfRange) or not (clash := feeds.clash_of_names(self.signature, request.shapes)):
                raise
            raise InputError(f"{clash}, and the model fails on that: {error}") from None

    def _opened(self, request: Request) -> Entry:
        """Returns the general plan that serves a request's example."""
        return replace(Entry.of(self._specialised(request, may_draft=True)), remake=self._remake(request))

    def _general(self, request: Request, values: Values, refusals: list[str]) -> Entry | None:
        """Returns a general plan for a request, if the model has met other shapes. `refusals` gets why it has none."""
        if not isinstance(self._compiler, GeneralCompiler):
            return None

        def fits(entry: Entry) -> bool:
            return entry.accepts(request.shapes, values) and entry.layouts == request.layouts

        remembered = self._compiling(lambda compiler: compiler.remembered())
        if known := next(filter(fits, map(Entry.of, remembered)), None):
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
        for asked in requests_around(self.signature, seen, request_in_general):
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
        """Drops the plans that a general one replaces, unless they are exact and have few weights of their own."""
        fit, weights = general.Fit(successor.program.plan), successor.program.weights.keys()
        for each in earlier:
            sizes = {weight.key: weight.size for weight in steps.weights_of(each.program.plan)}
            own = sum(size for key, size in sizes.items() if key not in weights)
            is_free = not each.is_general and own <= FEW_WEIGHTS * sum(sizes.values())
            is_served = each.request.layouts.keys() == successor.request.layouts.keys() and all(
                map(fit.sizes, each.seen)
            )
            # A plan that reads numbers back may serve some that its successor does not.
            reads = steps.reads(each.program.plan)
            if not is_served or each.pinned or is_free or reads:
                continue
            if successor.program.draft and _is_cheap_to_keep(each):
                successor.outlived.append(each)
            else:
                held = each.session.weights if each.session else {}
                successor.inherited += [data for weight, data in held.items() if weight.key in weights]
                self.remove(each)

    def clear(self) -> None:
        self._finisher.stop()
        super().clear()
        self._compiler = None


def _is_cheap_to_keep(entry: Entry) -> bool:
    """Tells whether the device has room to spare for the weights of a plan that is in use."""
    if (session := entry.session) is None or len(session.weights) < len(set(steps.weights_of(entry.program.plan))):
        return False  # If it streams some, they are under a budget.
    return 8 * sum(each.size for each in session.weights) < session.workspace.queue.device.global_mem_size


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
