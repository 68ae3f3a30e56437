"""Checks the memory plan, sharing none of the choices of the passes that made it. It changes nothing.

Temporaries that are live together must not overlap, and each must meet the target's limits and alignments. Drivers
do not all enforce those, so a mistake would otherwise show only on a user's board. The stripes of each cascade are
replayed: a row must be written once, before it is read, and still be in its ring then. The budgets must hold.
"""

import functools
from collections.abc import Iterator

from texelc.compiler.cascade.row_dependences import most_rows, reaches
from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.diagnostics import PassError
from texelc.compiler.ir.module import body_of, generality_of, options_of, target_of
from texelc.compiler.settings.options import Options
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import TEXEL
from texelc.dialects.types import dtype_of, itemsize, shape_of
from texelc.dialects.typical import assuming, estimating, typical
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import at, lower, symbols_in, upper
from texelc.runtime.sizes.formulas import dims_in


def _complaints(op: ir.OpView, target: Target) -> Iterator[str]:
    if isinstance(op, mem.AllocOp):
        yield "has no place"
    if isinstance(op, mem.ArenaOp | mem.ImageOp) and lower(mem.size_of(op.output)) > target.max_allocation:
        yield "exceeds the target's largest allocation"
    if isinstance(op, mem.ViewOp) and get(op, "offset") % target.alignment:
        yield f"is not aligned to {target.alignment} bytes"
    if not isinstance(op, mem.ViewOp | mem.CornerOp) or not mem.layout_of(op.output).is_texture:
        return
    width, height = mem.layout_of(op.output).image_size(shape_of(op.output))
    if width > target.max_image_width or upper(height) > target.max_image_height:
        yield "exceeds the target's largest image"
    if isinstance(op, mem.ViewOp):
        texel = TEXEL * itemsize(dtype_of(op.output))
        if "image_from_buffer" not in target.features:
            yield "is an image over the arena, which the target lacks"
        if get(op, "pitch") % (texel * max(1, target.image_pitch_alignment)):
            yield f"has a pitch that is no multiple of {target.image_pitch_alignment} pixels"
        if get(op, "offset") % (texel * max(1, target.image_base_alignment)):
            yield f"has a base that is no multiple of {target.image_base_alignment} pixels"


def _extent(op: ir.OpView) -> tuple[ir.Value, int, int]:
    """The arena or image that a temporary lies in, and from where to where."""
    if isinstance(op, mem.CornerOp):
        return op.image, 0, 1
    start = typical(get(op, "offset"))
    if (end := start + op.size) > mem.size_of(op.arena):
        raise PassError(op, "does not fit in its arena")
    return op.arena, start, end


def _check_overlaps(body: list[ir.OpView]) -> None:
    uses = [(op, [mem.whole_of(value) for value in op.operands]) for op in body if not isinstance(op, mem.PartOp)]
    last_use = {value: op for op, values in uses for value in values}
    live: dict[ir.Value, tuple[ir.Value, int, int]] = {}
    for op, values in uses:
        for value in values:
            if value not in live and isinstance(value.owner, mem.ViewOp | mem.CornerOp):
                home, start, end = _extent(value.owner)
                if any(start < until and since < end and home == other for other, since, until in live.values()):
                    raise PassError(value.owner, "overlaps memory that is still live")
                live[value] = home, start, end
        for value in values:
            if last_use[value] == op:
                live.pop(value, None)


class _Replay:
    """Follows the calls, and knows how far each striped result has got."""

    def __init__(self, module: ir.Module, flow: Dataflow) -> None:
        self._module = module
        self._flow, self._reaches = flow, functools.cache(reaches)
        self.unfinished: dict[ir.Value, tuple[int, int]] = {}
        """The axis of the stripes, and the rows written so far. A ring is never finished."""
        self._started: set[ir.Value] = set()

    def complaints(self, call: ir.OpView) -> Iterator[str]:
        dispatch, result, operands = self._flow.dispatch(call), self._flow.written(call), list(call.operands)
        for number in dispatch.signature.results:
            shared = {other for other, memory in enumerate(operands) if memory == operands[number] and other != number}
            if shared - {tie.input for tie in dispatch.signature.ties if tie.result == number}:
                yield "writes over an input, but is not marked to run in place"
        if dispatch.stripe is None:
            if mem.layout_of(result).ring or any(memory in self.unfinished for memory in operands):
                yield "takes all of a tensor of which only some rows are in memory"
            return
        axis, rows = dispatch.output_axis(dispatch.stripe.axis), dispatch.rows_of(call)
        if axis is None or rows is None:
            yield "needs constant rows along an axis of its result"
            return
        first, end = rows.start, rows.stop
        yield from self._write(result, axis, first, end, dispatch.stripe.rows)
        for number, reach in self._reaches(dispatch, axis).items():
            if (progress := self.unfinished.get(operands[number])) is not None:
                along, written = progress
                if reach is None or reach.axis != along or reach.high[end - 1] >= written:
                    yield "reads a row that is not written yet"
                elif reach.low[first] < written - (mem.layout_of(operands[number]).ring or written):
                    yield "reads a row that its ring no longer holds"
            elif mem.layout_of(operands[number]).ring:
                yield "reads a row that is not written yet"

    def _write(self, result: ir.Value, axis: int, first: int, end: int, height: int) -> Iterator[str]:
        layout, rows = mem.layout_of(result), most_rows(self._module, shape_of(result)[axis])
        _, written = self.unfinished.get(result, (axis, rows if result in self._started else 0))
        if first != written or not first < end <= min(rows, first + height):
            yield f"computes rows {first} to {end}, where at most {height} from row {written} are due"
        if layout.ring and (layout.ring_axis != axis or layout.ring < end - first):
            yield "writes a stripe that its ring cannot hold"
        self._started.add(result)
        self.unfinished[result] = axis, end
        if end == rows and not layout.ring:
            del self.unfinished[result]


def _check_calls(module: ir.Module, flow: Dataflow) -> None:
    replay = _Replay(module, flow)
    for call in flow.calls:
        for complaint in replay.complaints(call):
            raise PassError(call, complaint)
    for memory in replay.unfinished:
        if not mem.layout_of(memory).ring:
            raise PassError(flow.writers[memory][-1], "leaves the last rows of its result unwritten")


def _check_budgets(flow: Dataflow, body: list[ir.OpView], options: Options) -> None:
    streamed = mem.streamed_arenas(body)
    homes = {op.output for op in body if isinstance(op, mem.ArenaOp | mem.ImageOp)}
    packs = (value for call in flow.calls for value in call.operands if isinstance(value.owner, mem.PackOp))
    resident = {(pack.owner.input, pack.type): pack for pack in packs} if options.weight_budget is not None else {}
    for name, memories in ("memory_budget", homes - streamed), ("weight_budget", {*streamed, *resident.values()}):
        size, budget = sum(map(mem.size_of, memories)), getattr(options, name)
        if budget is not None and lower(size) > budget:
            raise PassError(flow.main, f"the plan takes {size} bytes, which exceeds the {name} of {budget}")


def _samples(module: ir.Module) -> Iterator[dict[str, int]]:
    """Yields the least, the middle and the greatest sizes, with their stretches. An exact plan has one sample."""
    stretches = generality_of(module).stretches
    symbols = symbols_in(dims_in(stretches))
    for values in dict.fromkeys(zip(*((each.low, each.middle, each.high) for each in symbols), strict=True)) or [()]:
        sizes = {each.name: value for each, value in zip(symbols, values, strict=True)}
        yield sizes | {name: max(1, *(at(need, sizes) for need in needs)) for name, needs in stretches.items()}


def run(module: ir.Module) -> None:
    target, flow = target_of(module), Dataflow(module)
    body = list(body_of(flow.main).operations)
    for op in body:
        for complaint in _complaints(op, target):
            raise PassError(op, f"'{ops.name_of(op)}' {complaint}")
    for sizes in _samples(module):
        with assuming(sizes), estimating():
            _check_overlaps(body)
    _check_calls(module, flow)
    _check_budgets(flow, body, options_of(module))
