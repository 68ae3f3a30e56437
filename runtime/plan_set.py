"""The plans of one model, and which of them serves some inputs. An artifact has a fixed set."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from texelc.runtime.common.errors import InputError, UnsupportedError
from texelc.runtime.common.locks import Locks
from texelc.runtime.common.progress import Progress
from texelc.runtime.entries import Entry, Values, show_request
from texelc.runtime.execute.runner import Miss
from texelc.runtime.execute.status import Overflow
from texelc.runtime.format import feeds, layouts, steps
from texelc.runtime.format.host_steps import node_of
from texelc.runtime.format.layouts import Layout, Shape
from texelc.runtime.format.plan import Port, PortLayout, Program
from texelc.runtime.format.request import Request
from texelc.runtime.format.signature import Signature
from texelc.runtime.sizes.dim import lower, upper
from texelc.runtime.sizes.formulas import dims_in

_LISTED = 8

Misses = Sequence[tuple[Entry, Miss]]


class PlanSet:
    """It refuses what its plans do not serve. A subclass that has a compiler makes more plans instead."""

    def __init__(
        self,
        signature: Signature,
        programs: Sequence[Program] = (),
        declared: Mapping[str, Layout] | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.signature = signature
        self.progress = progress
        self.declared = declared or {}
        """The layouts given at compile time."""
        self.entries = [Entry.of(program, pinned=True) for program in programs]
        self.locks = Locks()
        self._recent = list(self.entries)

    def touch(self, entry: Entry) -> Entry:
        """Marks an entry as the one used last."""
        if not self._recent or self._recent[0] is not entry:
            self._recent = [entry, *(other for other in self._recent if other is not entry)]
        return entry

    def remove(self, entry: Entry) -> None:
        self.entries.remove(entry)
        self._recent.remove(entry)

    def succeed(self, entry: Entry, successor: Entry) -> None:
        """Puts one entry in another's place."""
        entry.successor = successor
        self.entries, self._recent = (
            [successor if each is entry else each for each in side] for side in (self.entries, self._recent)
        )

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
        """Makes sure of plans for exactly these shapes, or for all of their ranges, and keeps them."""
        if any(dims_in(shapes)):
            raise InputError("an artifact cannot be compiled for ranges: compile its ONNX model")
        self.as_declared(shapes, values)

    def laid_out(self, shapes: Mapping[str, Shape], values: Values, laid_out: Mapping[str, PortLayout]) -> Entry:
        """Returns a plan with these layouts."""
        for entry in self._fitting(shapes, values):
            if entry.layouts == laid_out:
                return self.touch(entry)
        feeds.check_shapes(self.signature, shapes)
        self._check_rows(shapes)
        return self._another(Request(dict(shapes), {}, laid_out), values)

    def _another(self, request: Request, values: Values) -> Entry:
        """Answers a request that no plan serves."""
        raise self._none_fits(request, values)

    def batched(self, entry: Entry) -> Program:
        """Returns the plan that does what an entry's does, for many states at once."""
        if entry.program.batched is None and steps.has_flow(entry.program.plan):
            nodes = (f' at "{node_of(each.origin)}"' for each in steps.reads(entry.program.plan))
            raise UnsupportedError(
                "the model cannot run on a batch of states, since the host takes part in its runs"
                f"{next(nodes, '')}: run each state alone"
            )
        return entry.program.batched or self._make_batched(entry)

    def _make_batched(self, entry: Entry) -> Program:
        raise InputError(
            "the artifact has no plan for a batch of such inputs: call run_batch on the ONNX model, and save it again"
        )

    def keep_in_fp32(
        self, overflow: Overflow, entry: Entry, shapes: Mapping[str, Shape], run: Callable[[Entry], object]
    ) -> None:
        """Replaces the plans after `entry` has overflowed half, or else raises the overflow. `run` tries a plan."""
        raise overflow

    def after_misses(self, misses: Misses, shapes: Mapping[str, Shape], values: Values) -> Entry:
        """Returns the next plan to try in a run whose computed numbers some plans did not serve."""
        if (untried := self._untried(misses, shapes, values)) is None:
            raise InputError(f"{misses[-1][1]}: run the ONNX model on such inputs, and save it again")
        return untried

    def _untried(self, misses: Misses, shapes: Mapping[str, Shape], values: Values) -> Entry | None:
        tried = [entry for entry, _ in misses]
        tried[-1].accepts(shapes, values)  # Another thread may have run it at other sizes.
        others = (each for each in self._fitting(shapes, values) if each not in tried)
        return next((self.touch(each) for each in others if each.layouts == tried[-1].layouts), None)

    def complete(self) -> None:
        """Waits for any better plans that are being made."""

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
        self.entries, self._recent = [], []
