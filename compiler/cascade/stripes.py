"""The stripes of a cascade, and the rings that they need.

A cascade is laid out from its last layer backwards. Each layer computes a stripe as late as its readers allow, so its
ring holds little more than one window. A layer's stripes depend on later layers only, so one walk backwards measures
all the cascades that end at the same call.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from texelc.compiler.cascade.row_dependences import Reach, most_rows, reaches, stripe_axes
from texelc.compiler.ir.dataflow import Dataflow
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of

_END = 1 << 48
"""The time at which a cascade ends, in ticks. Ticks only order its launches."""
_NEVER = 1 << 62


@dataclass(frozen=True, eq=False)
class Reader:
    position: int
    """Of the reading call in `@main`."""
    reach: Reach | None
    """None if it cannot read in stripes along the writer's axis."""
    slope: Fraction
    """The rows that it takes in for each row that it computes."""


@dataclass(eq=False)
class Layer:
    """A call that can run in stripes."""

    call: ir.OpView
    result: ir.Value
    axis: int
    """Of its result."""
    computed_axis: int
    rows: int
    """Its stripes cover so many. Where the axis is open, those beyond its present size have no work."""
    can_roll: bool
    """Whether its result is a temporary, and so may become a ring."""
    readers: list[Reader] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Stripes:
    layer: Layer
    pace: Fraction
    """The rows that would keep step with the last layer. Less than one if that runs only now and then."""
    height: int
    edges: np.ndarray
    """Stripe `n` is the rows from `edges[n]` up to `edges[n + 1]`."""
    times: np.ndarray
    """When each stripe runs. At equal times, the earlier layer goes first."""
    ring: int
    """The rows of its result that must be kept, or 0 for all of them."""


def _slope(reach: Reach) -> Fraction:
    """Measured away from the edges, where padding hides it."""
    top, bottom = len(reach.high) // 4, len(reach.high) * 3 // 4
    rise = max(int(ends[bottom] - ends[top]) for ends in (reach.low, reach.high))
    return Fraction(rise, bottom - top).limit_denominator(8)


def _layer(
    module: ir.Module, flow: Dataflow, call: ir.OpView, earlier: dict[ir.Value, Layer]
) -> tuple[Layer | None, dict]:
    """Takes the axis that continues a striped input, or else the slowest one after the batch."""
    dispatch, result = flow.dispatch(call), flow.written(call)
    layout, shape, possible = mem.layout_of(result), shape_of(result), stripe_axes(dispatch)
    axes = [axis for axis in layout.axes(shape) if axis in possible and (layout.block == 1 or axis != layout.axis)]
    if not axes or 0 in shape:
        return None, {}
    axes.sort(key=lambda axis: axis < max(min(len(shape) - 2, 2), 0))
    reads = {axis: reaches(dispatch, axis) for axis in axes}

    def continued(axis: int) -> int:
        sources = ((earlier.get(call.operands[number]), reach) for number, reach in reads[axis].items())
        return sum(bool(source and reach and source.axis == reach.axis) for source, reach in sources)

    axis = max(axes, key=continued)
    rows = most_rows(module, shape[axis])
    return Layer(call, result, axis, possible[axis], rows, isinstance(result.owner, mem.AllocOp)), reads[axis]


def layers_of(module: ir.Module, flow: Dataflow) -> list[Layer | None]:
    """For each call, how it would run in stripes, or None if it cannot."""
    layers: list[Layer | None] = []
    by_result: dict[ir.Value, Layer] = {}
    for position, call in enumerate(flow.calls):
        layer, reads = _layer(module, flow, call, by_result)
        for number in flow.dispatch(call).reads.values():
            if source := by_result.get(call.operands[number]):
                reach = reads.get(number)
                reach = reach if reach and reach.axis == source.axis else None
                source.readers.append(Reader(position, reach, _slope(reach) if reach else Fraction(0)))
        layers.append(layer)
        if layer:
            by_result[layer.result] = layer
    return layers


def _stripes(layer: Layer, pace: Fraction, readers: Sequence[tuple[Stripes, Reach]], rolls: bool) -> Stripes:
    height = min(layer.rows, max(1, math.ceil(pace)))
    demands = [reach.high[later.edges[1:] - 1] + 1 for later, reach in readers]
    end = max(int(demand[-1]) for demand in demands) if rolls else layer.rows
    # The first stripe is cut short so that the others end just where the nearest reader's needs do.
    phase = int(demands[0][(len(demands[0]) - 1) // 2]) % height if readers else 0
    edges = np.concatenate(([0], np.arange(phase or height, end, height), [end]))
    deadlines = np.full(len(edges) - 1, _END) if readers else edges[1:] * (_END // layer.rows)
    for (later, _), demand in zip(readers, demands, strict=True):
        deadlines = np.minimum(deadlines, np.append(later.times, _END)[np.searchsorted(demand, edges[:-1], "right")])
    # Stripes with one deadline are spread out before it, so that the layers before this one can keep step.
    spacing = np.arange(len(deadlines)) * (_END // layer.rows * height * 7 // 8)
    times = np.minimum.accumulate((deadlines - spacing)[::-1])[::-1] + spacing
    ring = height if rolls else layer.rows
    for later, reach in readers if rolls else ():
        oldest = np.append(reach.low[later.edges[:-1]], _NEVER)[np.searchsorted(later.times, times)]
        ring = max(ring, int((edges[1:] - oldest).max()))
    return Stripes(layer, pace, height, edges, times, ring if ring < layer.rows else 0)


def walk_back(layers: Sequence[Layer | None], last: int, pace: Fraction) -> Iterator[Stripes]:
    """The stripes of the call at `last`, at `pace` rows each, then of those before it while the cascade can grow."""
    done: dict[int, Stripes] = {}
    for position in range(last, -1, -1):
        if (layer := layers[position]) is None:
            return
        inside = [reader for reader in layer.readers if reader.position <= last]
        readers = [(done[reader.position], reader.reach) for reader in inside if reader.reach]
        if len(readers) < len(inside):
            return
        alone = pace * layer.rows / done[last].layer.rows if done else pace
        own = max((done[reader.position].pace * reader.slope for reader in inside), default=alone)
        rolls = layer.can_roll and 0 < len(inside) == len(layer.readers)
        done[position] = _stripes(layer, own, readers, rolls)
        yield done[position]


def in_order(cascade: Sequence[Stripes]) -> list[tuple[Layer, int, int]]:
    """Each launch of a cascade, given its layers in their order: the layer, the first row and the end."""
    launches = sorted(
        (time, position, first, end)
        for position, each in enumerate(cascade)
        for time, first, end in zip(each.times.tolist(), each.edges.tolist(), each.edges[1:].tolist(), strict=False)
    )
    return [(cascade[position].layer, first, end) for _, position, first, end in launches]
