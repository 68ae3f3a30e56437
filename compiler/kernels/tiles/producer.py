"""Work-groups that stay on their compute unit, and divide their work: one warpgroup copies, and the others multiply.

The *producer* fills a ring of buffers in local memory, and runs ahead into the next tile. The *consumers* never meet at
a barrier, so one can store its results or take its softmax while another keeps the matrix unit busy.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from texelc.compiler.builder.control import branch, holds, narrow, when
from texelc.compiler.builder.index import Index, Indexish, at_least_zero, lane, variable
from texelc.compiler.builder.values import Val, as_val, create, statement
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import WARP, registers_within
from texelc.compiler.kernels.tiles.boxes import boxes_of
from texelc.compiler.kernels.tiles.pipeline import Start, Turn
from texelc.compiler.kernels.tiles.streams import Portion, Stream, portions
from texelc.compiler.kernels.tiles.units import WGMMA
from texelc.compiler.kernels.views.arrays import Array
from texelc.dialects.attributes import put
from texelc.runtime.format.target import UnitLimits

PRODUCER = WGMMA.lanes
"""The producer has so many work-items."""
MOST_CONSUMERS = 4
LEAST_NANOSECONDS = 6000
"""A shorter kernel would wait for the host to launch it."""
UNCHAINED_NANOSECONDS = {False: 2500, True: 500}
"""A kernel loses so much by a launch of its own. With a job for every unit, its rival would seldom be chained."""
_WARPS = PRODUCER // WARP
_FETCHED_AT_ONCE = 4
_BESIDE_A_PRODUCT = 32
_REGISTERS_FOR_BOXES, _REGISTERS_FOR_VECTORS = 32, 80
"""A work-item of the producer keeps so many, by what it copies, and gives the rest to the consumers."""


def lone_local_memory(limits: UnitLimits) -> int:
    """Returns the bytes for a work-group that has its unit to itself. It also gets the 3% that others would waste."""
    return limits.local_memory * 33 // 32


def _consumer_registers(limits: UnitLimits, consumers: int, copies_vectors: bool) -> int:
    """Returns the registers of a work-item in one of so many warpgroups."""
    each = registers_within(limits, PRODUCER * (consumers + 1), 1)
    spare = each - (_REGISTERS_FOR_VECTORS if copies_vectors else _REGISTERS_FOR_BOXES)
    return min(limits.registers_per_item, each + spare // consumers) // 8 * 8


def has_registers(limits: UnitLimits, consumers: int, needed: int, columns: int, copies_vectors: bool) -> bool:
    """Tells whether each work-item of so many consumers gets the registers that it needs.

    The assembler also wants room for a product of so many `columns` among those that the launch begins with.
    """
    at_launch = registers_within(limits, PRODUCER * (consumers + 1), 1)
    has_room = WGMMA.rows * columns // WGMMA.lanes + _BESIDE_A_PRODUCT <= at_launch
    return has_room and needed <= _consumer_registers(limits, consumers, copies_vectors)


def pays(schedule: Any, rivals: Iterable[Any]) -> bool:
    """Tells whether a schedule with a producer promises to save more time than it loses by joining no chain."""
    if (config := next(schedule.ranked(), None)) is None or (own := schedule.estimate(config)) < LEAST_NANOSECONDS:
        return False
    own += UNCHAINED_NANOSECONDS[schedule.jobs(config) >= schedule.target.compute_units]
    return all(own < each.estimate(each.default()) for each in rivals)


class _Signals:
    """Barriers in local memory, at which some work-items arrive and others wait. Each is used again and again."""

    def __init__(self, kernel: Kernel, count: int, arrivals: int, item: Index) -> None:
        self.array = kernel.local(count, "uint64")
        with when([-1 * item]):
            for number in range(count):
                self.do("ocl.init_signal", number, arrivals=arrivals)

    def do(self, name: str, number: Indexish, *operands: Val, **attributes: int) -> None:
        statement(name, [self.array.memory, *(each.value for each in (as_val(number), *operands))], **attributes)

    def wait(self, number: Indexish, phase: Index) -> None:
        """Waits until a signal has completed the phase of this number. Phase -1 is complete from the start."""
        self.do("ocl.await_signal", number, as_val((phase + 2) % 2))


class _Counter:
    """A number that a work-item keeps through all its loops, modulo a period."""

    def __init__(self, kernel: Kernel, period: int) -> None:
        self._array, self._period = kernel.private(1, "int32", is_zeroed=True), period

    @property
    def value(self) -> Index:
        return variable(self._array[0].cast("index"), 0, self._period - 1)

    def add(self, count: Indexish) -> None:
        self._array[lane(1)] = as_val((self.value + count) % self._period).cast("int32")


class Ring:
    """Buffers of `size` words from `start`. Each is filled, read by so many warpgroups, and then filled again."""

    def __init__(self, roles: "Roles", start: int, buffers: int, size: int, readers: int) -> None:
        self._start, self._buffers, self._size, self._shared = start, buffers, size, roles.shared
        self._full = _Signals(roles.kernel, buffers, PRODUCER, roles.item)
        self._empty = _Signals(roles.kernel, buffers, readers * _WARPS, roles.item)
        self._passed = _Counter(roles.kernel, 2 * buffers)
        self.copies_vectors = False
        """It is known once the producer has been built."""

    def _place(self, step: Index) -> tuple[Index, Index, Index]:
        """Returns the number of a step's buffer, its first word, and how often it has been used."""
        position = self._passed.value + step
        return (slot := position % self._buffers), self._start + slot * self._size, position // self._buffers

    def skip(self, steps: Indexish) -> None:
        """Counts steps from the end of so many on. Each side does that after each tile."""
        self._passed.add(steps)

    def fill(self, streams: Sequence[Stream], step: Index, item: Index) -> None:
        """Brings the tiles of a step: as boxes if it can, else as vectors that are copied, else through registers."""
        found = [boxes_of(stream, step) for stream in streams]
        boxes = [box for each in found for box in each or ()]
        own = list(portions([stream for stream, each in zip(streams, found, strict=True) if each is None], item))
        copied: list[Portion] = []
        fetched: list[Portion] = []
        for each in own:
            (copied if each.source(step) else fetched).append(each)
        self.copies_vectors |= bool(own)
        (slot, buffer, uses), is_first_warp = self._place(step), [-1 * (item // WARP)]
        with when([] if own else is_first_warp):
            self._empty.wait(slot, uses - 1)
            with when(is_first_warp if boxes else []):
                if boxes:
                    self._full.do("ocl.expect_bytes", slot, bytes=sum(box.size for box in boxes))
                for box in boxes:
                    box.copy(self._shared, buffer, self._full.array, slot)
            for each in copied:
                each.copy(self._shared, buffer, step)
            for first in range(0, len(fetched), _FETCHED_AT_ONCE):
                for each, value in [(each, each.fetch(step)) for each in fetched[first : first + _FETCHED_AT_ONCE]]:
                    each.put(self._shared, buffer, value)
            if fetched:
                _finish_copies()
                self._full.do("ocl.arrive", slot, count=WARP)
            elif own:
                self._full.do("ocl.arrive_after_copies", slot)
            else:
                self._full.do("ocl.arrive", slot, count=PRODUCER)

    def acquire(self, step: Index) -> Index:
        """Waits for the tiles of a step, and returns their buffer."""
        slot, buffer, uses = self._place(step)
        self._full.wait(slot, uses)
        if self.copies_vectors:
            statement("ocl.publish_tiles")
        return buffer

    def release(self, step: Index) -> None:
        with when(at_least_zero(step)):
            self._empty.do("ocl.arrive", self._place(narrow(step, 0, max(0, step.high)))[0], count=1)


def _finish_copies() -> None:
    statement("ocl.commit_copies")
    statement("ocl.await_copies", pending=0)


class Turns:
    """Has some teams of consumers use the matrix unit one after another, in a circle."""

    def __init__(self, roles: "Roles", teams: int, warpgroups: int) -> None:
        self._teams = teams
        if teams > 1:
            self._taken = _Counter(roles.kernel, 2)
            self._signals = _Signals(roles.kernel, teams, warpgroups * _WARPS, roles.item)

    def take(self, team: Index) -> None:
        """The first team need not wait for its first turn."""
        if self._teams > 1:
            is_first = variable(holds([-1 * team]).cast("index"), 0, 1)
            self._signals.wait(team, self._taken.value - is_first)
            self._taken.add(1)

    def pass_on(self, team: Index) -> None:
        if self._teams > 1:
            self._signals.do("ocl.arrive", (team + 1) % self._teams, count=1)


@dataclass(frozen=True)
class RingFeed:
    """It is the `Feed` of one tile, for a consumer."""

    ring: Ring
    steps: Index
    after_start: Callable[[Index], None] = lambda step: None
    """It is called once the products of a step have been started."""

    def _turn(self, start: Start, step: Index, carried: list[Val]) -> list[Val]:
        rest = start(step, self.ring.acquire(step), carried)
        self.after_start(step)
        return rest()

    def run_beside(
        self, loop: Callable[[Index, Turn], list[Val]], start: Start, last: Start | None = None
    ) -> list[Val]:
        carried = loop(self.steps - bool(last), partial(self._turn, start))
        return self._turn(last, self.steps - 1, carried) if last else carried

    def advance(self, share: float) -> None:
        """A consumer has no other work."""

    def release(self, step: Index) -> None:
        self.ring.release(step)


class Roles:
    """Launches work-groups of some consumers and a producer. Make their rings and turns, and then call `run`."""

    def __init__(self, kernel: Kernel, groups: int, consumers: int, shared: Array) -> None:
        self.kernel, self.shared, self._consumers = kernel, shared, consumers
        self.group, self.item = kernel.launch(groups, PRODUCER * (consumers + 1))
        self._rings: list[Ring] = []

    def ring(self, start: int, buffers: int, size: int, readers: int) -> Ring:
        self._rings.append(Ring(self, start, buffers, size, readers))
        return self._rings[-1]

    def _item_among(self, first: int, count: int) -> Index:
        """Numbers the work-items of some warpgroups, so that the assembler knows what a warp has in common."""
        item = self.kernel.launch(self.kernel.groups, self.kernel.items)[1]
        warp = create("ocl.uniform", "index", 1, [as_val(item // WARP - first * _WARPS)])
        return variable(warp, 0, count * _WARPS - 1) * WARP + item % WARP

    def run(self, produce: Callable[[Index], None], consume: Callable[[Index], None]) -> None:
        """Each function takes the number of a work-item among those with its role."""
        count, start = self._consumers, []
        statement("ocl.publish_tiles")
        self.kernel.barrier()

        def as_producer() -> list[Val]:
            start.append(statement("ocl.set_registers", count=_REGISTERS_FOR_BOXES, grows=0))
            produce(self._item_among(count, 1))
            if copies_vectors():
                put(start[0], "count", _REGISTERS_FOR_VECTORS)
                _finish_copies()
            return []

        def copies_vectors() -> bool:
            return any(ring.copies_vectors for ring in self._rings)

        def as_consumer() -> list[Val]:
            registers = _consumer_registers(self.kernel.target.unit, count, copies_vectors())
            statement("ocl.set_registers", count=registers, grows=1)
            consume(self._item_among(0, count))
            return []

        branch([self._item_among(0, count + 1) // PRODUCER - count], [], as_producer, as_consumer)
