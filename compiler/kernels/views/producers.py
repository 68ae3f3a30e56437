"""Views that compute their elements from other views: the ops fused into a dispatch."""

import math
from abc import abstractmethod
from collections.abc import Callable

from texelc.compiler.builder.control import branch, holds
from texelc.compiler.builder.index import Coords, Index, at_least_zero, reshape, within
from texelc.compiler.builder.values import Val, constant, select
from texelc.compiler.ir import ops
from texelc.compiler.ir.diagnostics import PassError
from texelc.compiler.ir.tensors import AxisMap
from texelc.compiler.kernels.views.body import Body
from texelc.compiler.kernels.views.packed import Dequantize
from texelc.compiler.kernels.views.view import View, lanes_of, split_bounds
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import HALF_OVERFLOW

Views = Callable[[ir.Value], View]


def pick(loops: Coords, axes: AxisMap) -> list[Index]:
    """The coordinates of an operand of a `linalg.generic`."""
    return [Index() if loop is None else loops[loop] for loop in axes]


def loops_at(coords: Coords, axes: AxisMap, count: int) -> list[Index]:
    """The inverse of `pick`. Loops that the operand does not use are at 0."""
    loops = [Index()] * count
    for index, loop in zip(coords, axes, strict=True):
        if loop is not None:
            loops[loop] = index
    return loops


class Producer(View):
    def __init__(self, op: ir.OpView, views: Views) -> None:
        super().__init__(op.result)
        self.op = op
        self.sources = [views(value) for value in ops.tensor_inputs(op)]


class Generic(View):
    def __init__(self, op: ir.OpView, views: Views) -> None:
        super().__init__(op.result)
        *maps, self._output = ops.axis_maps(op)
        self._inputs = [(views(value), axes) for value, axes in zip(op.operands, maps, strict=False)]
        self._body = Body(op, views)
        self.only_moves = ops.only_moves(op) or (ops.only_widens(op) and self.dtype == self._inputs[0][0].dtype)
        """A view gives halves as floats anyway, so an op that widens them does nothing."""
        self.fits_half |= self.only_moves and self._inputs[0][0].fits_half

    def at(self, loops: Coords, total: Val | None = None) -> Val:
        """The body's result. `total` is the output element so far, in a reduction."""
        elements = [view.load(pick(loops, axes)) for view, axes in self._inputs]
        operands = elements if total is None else [*elements, total]
        return self._body.evaluate(loops, operands, lambda: within(pick(loops, self._output), self.shape))

    def _load(self, coords: Coords) -> Val:
        return self.at(loops_at(coords, self._output, len(coords)))

    def source_of(self, coords: Coords) -> tuple[View, Coords]:
        """Returns where an element comes from, if the op `only_moves` it."""
        ((source, axes),) = self._inputs
        return source, pick(loops_at(coords, self._output, len(coords)), axes)


class Moved(Producer):
    """A view whose every element is one of its source's."""

    def __init__(self, op: ir.OpView, views: Views) -> None:
        super().__init__(op, views)
        self.fits_half = self.sources[0].fits_half

    @abstractmethod
    def _in_source(self, coords: Coords) -> Coords: ...

    def _load(self, coords: Coords) -> Val:
        return self.sources[0].load(self._in_source(coords))

    def source_of(self, coords: Coords) -> tuple[View, Coords]:
        return self.sources[0], self._in_source(coords)


class Reshape(Moved):
    def _in_source(self, coords: Coords) -> Coords:
        return reshape(coords, self.shape, self.sources[0].shape)


class Slice(Moved):
    def _in_source(self, coords: Coords) -> Coords:
        steps = zip(coords, get(self.op, "static_strides"), get(self.op, "static_offsets"), strict=True)
        return [index * step + start for index, step, start in steps]


class Pad(Producer):
    def __init__(self, op: ir.OpView, views: Views) -> None:
        super().__init__(op, views)
        self.fits_half = self.sources[0].fits_half and not HALF_OVERFLOW <= abs(self.fill) < math.inf

    @property
    def fill(self) -> float:
        if (fill := ops.scalar_constant(ops.yielded(self.op))) is None:
            raise PassError(self.op, "'tensor.pad' must pad with a constant")
        return fill

    def inner(self, coords: Coords) -> list[Index]:
        """Returns the coordinates in the source."""
        return [index - before for index, before in zip(coords, get(self.op, "static_low"), strict=True)]

    def _load(self, coords: Coords) -> Val:
        inner = self.inner(coords)
        return self.sources[0].masked(inner, within(inner, self.sources[0].shape), self.fill)


class Concat(View):
    def __init__(self, op: ir.OpView, views: Views) -> None:
        super().__init__(op.result)
        self._parts, self._axis = [views(value) for value in op.operands], get(op, "dim")
        self.fits_half = all(part.fits_half for part in self._parts)

    def _load(self, coords: Coords) -> Val:
        return self._choose(self._parts, coords)

    def _choose(self, parts: list[View], coords: Coords) -> Val:
        if len(parts) == 1:
            return parts[0].load(coords)
        before, after = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        shifted = list(coords)
        shifted[self._axis] -= sum(part.shape[self._axis] for part in before)
        uniform, varying = split_bounds(at_least_zero(shifted[self._axis]))
        if varying:
            return select(holds(varying), self._choose(after, shifted), self._choose(before, coords))
        like = constant(0, self.dtype, lanes_of(coords))
        return branch(
            uniform,
            [like],
            lambda: [self._choose(after, shifted).spread(like.lanes)],
            lambda: [self._choose(before, coords).spread(like.lanes)],
        )[0]


class Normalised(Producer):
    """A norm that its reader's schedule has taken the statistics of, for the row that it is about to read."""

    mean: Val | None
    scale: Val

    def _load(self, coords: Coords) -> Val:
        element = self.sources[0].load(coords)
        return (element if self.mean is None else element - self.mean) * self.scale


def origin(view: View, coords: Coords) -> tuple[View, Coords]:
    """Follows an element back through the views that only move it. It builds no IR."""
    while isinstance(view, Moved) or (isinstance(view, Generic) and view.only_moves):
        view, coords = view.source_of(coords)
    return view, coords


PRODUCERS: dict[str, Callable[[ir.OpView, Views], View]] = {
    ops.GENERIC: Generic,
    "nn.dequantize": Dequantize,
    "nn.folded_norm": Normalised,
    "nn.norm": Normalised,
    "nn.reshape": Reshape,
    "tensor.concat": Concat,
    "tensor.extract_slice": Slice,
    "tensor.pad": Pad,
}
