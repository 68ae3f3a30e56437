"""A kernel under construction: what a schedule builds with."""

import copy
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from texelc.compiler.builder.control import holds, narrow, when
from texelc.compiler.builder.index import Bounds, Coords, Index, at_least_zero, lane, reshape, variable, within
from texelc.compiler.builder.values import Val, create, divide_by_multiplying, join, start_kernel
from texelc.compiler.builder.widths import Widths
from texelc.compiler.ir import ops
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.kernels.views.arrays import Array, allocate
from texelc.compiler.kernels.views.packed import Packed
from texelc.compiler.kernels.views.producers import PRODUCERS, loops_at, pick
from texelc.compiler.kernels.views.status import Status, Word
from texelc.compiler.kernels.views.storage import Stored, Texture
from texelc.compiler.kernels.views.view import View, lanes_of
from texelc.compiler.kernels.views.words import InWords
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import upper


class _Known(View):
    """The anchor's result or a step of its epilogue, as the next step sees it: the value that is being stored."""

    value: Val

    def _load(self, coords: Coords) -> Val:
        return self.value

    load = _load


class Kernel:
    def __init__(self, dispatch: Dispatch, entry: ir.Block, target: Target, widths: Widths) -> None:
        self._dispatch, self._entry, self.target = dispatch, entry, target
        if target.kind == "mobile":
            divide_by_multiplying()
        self._arguments = list(entry.arguments)
        sizes = (Val(each, "index") for each in self._arguments[len(dispatch.arguments) :])
        start_kernel(dict(zip(dispatch.symbols, sizes, strict=True)), widths)
        self.status = Status(entry, keeps_vectors=target.kind == "cpu")
        self._views: dict[ir.Value, View] = {}
        self._words: dict[tuple[ir.Value, int], View] = {}
        self._origin: Coords = ()
        self._link_epilogue()
        self.outputs = [self._stored(tensor, number) for tensor, number in dispatch.writes.items()]
        self.output = self.outputs[0]
        if dispatch.limit is not None and (dispatch.anchor is not None or not self.view(dispatch.result).fits_half):
            self.output.limit = dispatch.limit
        self.groups = self.items = 1
        self._may_exit = self._has_conditional_barrier = False
        if dispatch.stripe:
            size = shape_of(dispatch.computed)[dispatch.stripe.axis]
            first, end = (self.scalar(name) for name in ("first", "end"))
            self._first, self._end = variable(first, 0, size - 1), variable(end, 0, upper(size))

    def _link_epilogue(self) -> None:
        steps = [op for op, _ in self._dispatch.epilogue]
        self._known = {tensor: _Known(tensor) for tensor in (self._dispatch.computed, *(op.result for op in steps))}
        if self._dispatch.anchor is not None:
            self._views |= self._known
        self._epilogue = [PRODUCERS[ops.name_of(op)](op, self.view) for op in steps]

    def for_layer(self, layer: Dispatch, origin: Coords, output: Stored | None = None) -> "Kernel":
        """Returns the kernel as a tile of one layer sees it. Later layers find its result in `output`."""
        part = copy.copy(self)
        part._dispatch, part._origin = layer, origin
        if output is not None:
            part._link_epilogue()
            part.output = output
            self.keep(layer.result, output)
        return part

    def keep(self, tensor: ir.Value, scratch: Stored) -> None:
        """Has all later reads of a tensor go to a copy of it."""
        self._views[tensor] = scratch

    def scalar(self, name: str) -> Val:
        return Val(self._arguments[self._dispatch.signature.scalars[name]], "index")

    def _stored(self, tensor: ir.Value, number: int) -> Stored:
        memory = self._arguments[number]
        if not mem.layout_of(memory).is_texture:
            return Stored(tensor, memory, self.private)
        return Texture(tensor, memory, self.private, fills_image=self.target.has("image_from_buffer"))

    def view(self, tensor: ir.Value, in_words_along: int | None = None) -> View:
        """Returns any tensor of the dispatch, with all that is fused into it. Bytes may be asked for as words."""
        if in_words_along is not None:
            return self._words.setdefault((tensor, in_words_along), InWords(self.view(tensor), in_words_along))
        if tensor not in self._views:
            if (number := self._dispatch.reads.get(tensor)) is not None:
                memory = self._arguments[number]
                is_packed = mem.layout_of(memory).run > 1
                self._views[tensor] = (
                    Packed(tensor, memory, self.private) if is_packed else self._stored(tensor, number)
                )
            else:
                self._views[tensor] = PRODUCERS[ops.name_of(tensor.owner)](tensor.owner, self.view)
        return self._views[tensor]

    def launch(self, groups: int, items: int) -> tuple[Index, Index]:
        """Sets the launch size. Returns the number of the work-group, and of the work-item within it."""
        self.groups, self.items = groups, items
        dimension = ir.Attribute.parse("#gpu<dim x>")
        group, item = (create(name, "index", 1, [], dimension=dimension) for name in ("gpu.block_id", "gpu.thread_id"))
        return variable(group, 0, groups - 1), variable(item, 0, items - 1)

    @contextmanager
    def each(self, count: int, items: int) -> Iterator[Index]:
        """Runs the block once for each number below `count`, in work-groups of up to `items`."""
        items = min(items, upper(count))
        group, item = self.launch(-(-count // items), items)
        number = group * items + item
        with when(within([number], [count])):
            yield narrow(number, 0, count - 1)

    def private(self, size: int, dtype: str, is_zeroed: bool = False) -> Array:
        return allocate(self._entry, size, dtype, "private", is_zeroed=is_zeroed)

    def local(self, size: int, dtype: str, is_large: bool = False) -> Array:
        return allocate(self._entry, size, dtype, "workgroup", is_large)

    def barrier(self) -> None:
        ir.Operation.create("gpu.barrier")
        self._has_conditional_barrier |= self._may_exit

    def finish(self, reserved: Sequence[Word]) -> list[Word]:
        """Ends the kernel, and returns its words of the status buffer, which include the `reserved` ones."""
        words = self.status.finish(reserved)
        # After a barrier that an exit may skip, PoCL takes the last branches for uniform unless another follows.
        if self._has_conditional_barrier:
            self.barrier()
        ir.Operation.create("gpu.return")
        return words

    def place(self, coords: Coords) -> list[Index]:
        """Coordinates in `Dispatch.shape`, as coordinates in the computed tensor: a stripe or a tile has an origin."""
        placed = list(map(operator.add, coords, self._origin) if self._origin else coords)
        if self._dispatch.stripe:
            placed[self._dispatch.stripe.axis] += self._first
        return placed

    def inside(self, coords: Coords) -> list[Index]:
        """The bounds under which this launch is to compute the element at placed coordinates."""
        bounds = within(coords, shape_of(self._dispatch.computed))
        if self._dispatch.stripe:
            bounds += at_least_zero(self._end - 1 - coords[self._dispatch.stripe.axis])
        return bounds

    def exit_unless(self, bounds: Bounds) -> None:
        """Ends a work-item that has done no work yet. If a barrier follows, its whole group must agree."""
        if bounds:
            ir.Operation.create("ocl.exit_unless", operands=[holds(bounds).value])
            self._may_exit = True

    def exit_past_stripe(self, coords: Coords) -> None:
        """Ends the work-item if its first element lies beyond the end of a short stripe."""
        if self._dispatch.stripe:
            self.exit_unless([self._end - 1 - coords[self._dispatch.stripe.axis]])

    def _places(self, coords: Coords) -> dict[ir.Value, Coords]:
        """Returns where an element at placed coordinates lands in each step of the epilogue."""
        places = {self._dispatch.computed: coords}
        for op, operand in self._dispatch.epilogue:
            places[op.result] = _moved(places[operand], operand, op)
        return places

    def preload(self, coords: Coords) -> None:
        """Loads what the epilogue reads at placed coordinates. A later `store` at the same ones uses that."""
        places = self._places(coords)
        for op, _ in self._dispatch.epilogue:
            *inputs, output = ops.axis_maps(op) if ops.name_of(op) == ops.GENERIC else [()]
            for value, axes in zip(op.operands, inputs, strict=False):
                if value not in places:
                    self.view(value).load(pick(loops_at(places[op.result], output, len(output)), axes))

    def store(self, coords: Coords, value: Val | None = None, bounds: Bounds = ()) -> None:
        """Runs the epilogue on the anchor's `value` at placed coordinates, and writes the lanes that are inside."""
        places, computed = self._places(coords), [*bounds, *self.inside(coords)]
        bounds = _at_even_lanes(computed, lanes_of(coords)) if self._dispatch.has_gate else computed
        for crop in (op.result for op, _ in self._dispatch.epilogue if ops.is_crop(op)):
            bounds = [*bounds, *within(places[crop], shape_of(crop))]
        if any(bound.high < 0 for bound in bounds):
            return
        tensor = self._dispatch.computed
        with when([bound for bound in bounds if bound.lanes == 1]):
            self._known[tensor].value = value = self.view(tensor).load(coords) if value is None else value
            self.status.note_result(value, computed if self._dispatch.has_gate else bounds)
            for (op, operand), step in zip(self._dispatch.epilogue, self._epilogue, strict=True):
                tensor = op.result
                if (parity := ops.parity(op)) is None:
                    value = step.load(places[tensor])
                else:
                    both = self._known[operand].value.spread(lanes_of(coords))
                    value = join([both[each] for each in range(parity, both.lanes, ops.PAIR)])
                self._known[tensor].value = value
            self.output.store(places[tensor], value, bounds)


def _at_even_lanes(indices: Sequence[Index], lanes: int) -> list[Index]:
    assert lanes >= ops.PAIR, "a gate needs both columns of a pair"
    return [each.at_lane(lane(lanes // ops.PAIR) * ops.PAIR) for each in indices]


def _moved(coords: Coords, operand: ir.Value, op: ir.OpView) -> list[Index]:
    """Where an element of an operand lands in an op's result."""
    if ops.is_crop(op):
        return list(map(operator.sub, coords, get(op, "static_offsets")))
    if ops.parity(op) is not None:
        *rows, column = _at_even_lanes(coords, lanes_of(coords))
        return [*rows, column // ops.PAIR]
    if ops.name_of(op) != ops.GENERIC:
        return reshape(coords, shape_of(operand), shape_of(op.result))
    maps = ops.axis_maps(op)
    return pick(loops_at(coords, maps[list(op.operands).index(operand)], len(maps[-1])), maps[-1])
