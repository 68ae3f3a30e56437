"""`State` is what a model remembers from one run to the next. It stays on the device."""

import functools
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import pyopencl as cl

from texelc.runtime import state_layout
from texelc.runtime.common import forks
from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.common.errors import InputError, ModelError, OptionError, UnsupportedError
from texelc.runtime.execute.arguments import Memory
from texelc.runtime.execute.session import Session
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format import feeds
from texelc.runtime.format.growth import CACHE_FACTOR, CACHE_ROWS
from texelc.runtime.format.layouts import Shape, is_count
from texelc.runtime.format.plan import Input, Output, Plan
from texelc.runtime.format.signature import Carried, Declared, Signature
from texelc.runtime.opencl import failures
from texelc.runtime.opencl.buffers import clear, moved
from texelc.runtime.opencl.host_memory import as_bytes
from texelc.runtime.pool import Extent, Need, Pool, Seat
from texelc.runtime.sizes.dim import at

Journals = Mapping[str, Sequence[tuple[int, np.ndarray]]]
"""For an input of the state, these are the elements that a run has written over, each run of them with its offset."""


@dataclass
class _Slot:
    """This holds one input of the state."""

    carried: Carried
    declared: Declared
    shape: Shape | None = None
    """It is None until a run has succeeded, since other inputs decide sizes such as the batch."""
    memory: Memory = None
    spare: Memory = None
    """A plan that does not work in place writes here, and the two then change places."""

    def bytes_for(self, shape: Shape) -> int:
        return math.prod(shape) * np.dtype(self.declared.dtype).itemsize

    @property
    def used(self) -> int:
        """The bytes that it holds."""
        return 0 if self.shape is None else self.bytes_for(self.shape)

    def gather(self, queue: cl.CommandQueue, axis: int, rows: Sequence[int], into: Memory) -> None:
        """Starts to copy some indices of an axis to other memory, in the layout of its own."""
        assert self.shape is not None
        order = state_layout.stored_order(self.carried, len(self.shape))
        run = self.bytes_for(tuple(self.shape[each] for each in order[order.index(axis) + 1 :]))
        pitches = {"src_pitches": (run * self.shape[axis],), "dst_pitches": (run * len(rows),)}
        for place, row in enumerate(rows):
            origins = {"src_origin": (row * run, 0), "dst_origin": (place * run, 0)}
            region = run, self.used // (run * self.shape[axis])
            cl.enqueue_copy(queue, into, self.memory, region=region, **origins, **pitches)

    def convert(self, queue: cl.CommandQueue, dtype: str) -> None:
        """Changes the type of its elements, once a cache has overflowed half and the model keeps it in fp32."""
        memory = None
        if self.shape is not None and self.memory is not None:
            cl.enqueue_copy(
                queue, held := np.empty(self.memory.size // self.bytes_for(()), self.declared.dtype), self.memory
            )
            memory = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=held.astype(dtype))
        self.memory, self.spare, self.declared = memory, None, replace(self.declared, dtype=dtype)

    def clear_from(self, queue: cl.CommandQueue, start: int) -> None:
        """What lies after its rows must be zero, since masked rows are read."""
        clear(queue, self.memory, start, _size(self.memory))


def _size(memory: Memory) -> int:
    return 0 if memory is None else memory.size


def check_next_shape(carried: Carried, before: Shape, after: Shape) -> None:
    axis = len(before) if carried.axis is None else carried.axis
    if len(before) != len(after) or before[:axis] != after[:axis] or before[axis + 1 :] != after[axis + 1 :]:
        raise ModelError(
            f'"{carried.output}" is {list(after)}, so it cannot be the next value of "{carried.input}", '
            f"which is {list(before)}"
        )


@dataclass
class _Change:
    """This is what one run does to a slot."""

    slot: _Slot
    before: Shape
    after: Shape
    in_place: bool

    def __post_init__(self) -> None:
        check_next_shape(self.slot.carried, self.before, self.after)
        self.swaps = all(self.after) and all(self.before) and not self.in_place

    @property
    def rows(self) -> int:
        return self.after[self.slot.carried.axis or 0] if self.slot.carried.grows and all(self.after) else 0

    def needs(self) -> tuple[int, int]:
        """Returns the bytes that the slot's memory and its spare must have."""
        before, after = self.slot.bytes_for(self.before), self.slot.bytes_for(self.after)
        return (before, after) if self.swaps else (max(before, after), 0)

    def fits(self) -> bool:
        own, spare = self.needs()
        return own <= _size(self.slot.memory) and spare <= _size(self.slot.spare)


class _Routine:
    """This holds what a run needs again if the one before it had the same plan, and worked in place.

    A decoder's caches are alike, so it is enough to check one of each kind.
    """

    def __init__(self, plan: Plan, changes: Sequence[_Change], lent: dict[Input | Output, Memory]) -> None:
        self.plan, self.lent = plan, lent
        formulas = {port.name: port.shape for port in plan.outputs if not port.unchanged}
        self._kinds: dict[tuple[Shape, int], list[_Slot]] = {}
        for slot in (change.slot for change in changes if change.slot.carried.output in formulas):
            capacity = _size(slot.memory) // slot.bytes_for(())
            self._kinds.setdefault((formulas[slot.carried.output], capacity), []).append(slot)

    def next_shapes(self, sizes: Mapping[str, int]) -> list[tuple[list[_Slot], Shape]] | None:
        """Returns the slots with their shapes after a run, or None if some need more memory."""
        found = []
        for (formulas, capacity), slots in self._kinds.items():
            if not 0 < math.prod(shape := tuple([at(size, sizes) for size in formulas])) <= capacity:
                return None
            found.append((slots, shape))
        return found


class State:
    """It comes from `Model.new_state`. A run that fails leaves it as it was."""

    def __init__(self, signature: Signature, lock: threading.RLock) -> None:
        declared = {each.name: each for each in signature.inputs}
        self._slots = [_Slot(each, declared[each.input]) for each in signature.state]
        self._caches = [(slot, slot.carried.axis or 0) for slot in self._slots if slot.carried.has_rows]
        self._recurrent = [slot for slot in self._slots if slot.carried.recurs]
        self._signature, self._lock = signature, lock
        self._in_use = forks.new_lock()
        """A run holds this also while it waits for a plan, and has given up the model's lock. It is taken first."""
        self._changes: list[_Change] = []
        self._lent: tuple[Plan, dict[Input | Output, Memory]]
        self._routine: _Routine | None = None
        self._next: list[tuple[list[_Slot], Shape]] | None = None
        """A routine run gives the slots these shapes, and has no `_changes`."""
        self._queue: cl.CommandQueue | None = None
        """It is known from the first run on."""
        self._scratch: Memory = None
        """`select` passes each tensor through here."""
        self._seat: Seat | None = None
        """While it takes part in batches, its tensors lie here and its slots have no memory."""
        forks.never_free_in_child(self)

    @property
    def length(self) -> int:
        """The rows that its caches hold: for a decoder, the tokens so far."""
        return max([slot.shape[axis] for slot, axis in self._caches if slot.shape], default=0)

    @property
    def nbytes(self) -> int:
        """The device memory that it holds."""
        seated = 0 if self._seat is None else self._seat.nbytes
        return seated + _size(self._scratch) + sum(_size(slot.memory) + _size(slot.spare) for slot in self._slots)

    def reset(self) -> None:
        """Makes it as new. It keeps its memory for the next use."""
        with self._in_use, self._lock:
            self._routine = None
            for slot in self._slots:
                slot.shape = None

    def truncate(self, length: int) -> None:
        """Keeps the first `length` rows of each cache, as when tokens are taken back."""
        with self._in_use, self._lock:
            if not is_count(length) or length > self.length:
                raise InputError(f"cannot truncate the state to {length!r} rows: it holds {self.length}")
            for slot in self._recurrent:
                if slot.shape is not None:
                    raise InputError(f'"{slot.carried.input}" keeps no earlier values, so the state can only be reset')
            rows = (int(length),)
            for slot, axis in self._caches:
                if (shape := slot.shape) and shape[axis] > length and slot.carried.grows:
                    slot.shape = shape[:axis] + rows + shape[axis + 1 :]

    def copy(self) -> "State":
        """Returns a state that holds the same, and goes its own way: a second conversation from a shared prompt."""
        with self._in_use, self._lock, failures.driver_errors():
            forks.check_driver()
            other = State(self._signature, self._lock)
            other._queue = self._queue
            for slot, new, memory in zip(self._slots, other._slots, self._copies(), strict=True):
                new.declared, new.shape, new.memory = slot.declared, slot.shape, memory
            return other

    def select(self, rows: Sequence[int]) -> None:
        """Keeps these rows of the batch, in this order. A row may be named several times, as beams are."""
        with self._in_use, self._lock, failures.driver_errors():
            forks.check_driver()
            axes = self._batch_axes()
            count = min(shape[axis] for _, shape, axis in axes)
            rows = _checked_rows(rows, count)
            for slot, _, axis in axes:
                if len(rows) != count and isinstance((slot.declared.shape or ())[axis], int):
                    raise InputError(f'cannot select {len(rows)} rows: "{slot.carried.input}" always has {count}')
            if rows == list(range(count)):
                return
            shapes = [(*shape[:axis], len(rows), *shape[axis + 1 :]) for _, shape, axis in axes]
            sizes = [slot.bytes_for(shape) for (slot, _, _), shape in zip(axes, shapes, strict=True)]
            self._leave_seat()
            self._routine, queue = None, self._queue
            for (slot, _, _), size in zip(axes, sizes, strict=True):  # All that can fail comes before any change.
                if size > _size(slot.memory):
                    slot.memory = moved(
                        queue, slot.memory, slot.used, size * (CACHE_FACTOR if slot.carried.grows else 1)
                    )
            if max(sizes) > _size(self._scratch):
                self._scratch = moved(queue, None, 0, max(_size(slot.memory) for slot in self._slots))
            for (slot, _, axis), shape, size in zip(axes, shapes, sizes, strict=True):
                if size:
                    slot.gather(queue, axis, rows, self._scratch)
                    cl.enqueue_copy(queue, slot.memory, self._scratch, byte_count=size)
                if size < slot.used:
                    slot.clear_from(queue, size)
                slot.shape = shape

    def _batch_axes(self) -> list[tuple[_Slot, Shape, int]]:
        """Returns each slot that has a batch, with its shape and that axis."""
        if (axes := state_layout.batch_axes(self._signature)) is None:
            raise UnsupportedError(
                "cannot select rows: the declared shapes of the state do not tell which axis is the batch. "
                'Name it "batch" in the model'
            )
        pairs = zip(self._slots, axes, strict=True)
        if not (found := [(slot, slot.shape, axis) for slot, axis in pairs if slot.shape and axis is not None]):
            raise InputError("cannot select rows: the state has no batch before its first run")
        return found

    def _place(self, number: int) -> tuple[Memory, int, int]:
        """Returns the memory that holds a tensor, and the bytes at which its room there starts and ends."""
        memory = self._slots[number].memory
        return (memory, 0, _size(memory)) if self._seat is None else self._seat.place(number)

    def _copies(self) -> list[Memory]:
        """Returns each tensor in new memory, with as much room as it has now."""
        places = ((slot.used, *self._place(number)) for number, slot in enumerate(self._slots))
        return [moved(self._queue, old, used, end - start, start) if used else None for used, old, start, end in places]

    def _leave_seat(self) -> None:
        if self._seat is not None:
            for slot, memory in zip(self._slots, self._copies(), strict=True):
                slot.memory = memory
            self._seat = None

    def __reduce__(self) -> NoReturn:
        forks.refuse_pickling("a state")

    def __repr__(self) -> str:
        return f"<texelc.State of {len(self._slots)} tensors, with {self.length} rows>"

    # These two are for the execution provider, which shows the caches to onnxruntime as tensors.

    def _adopt(self, tensors: Mapping[str, tuple[Shape, str, Memory]]) -> None:
        """Gives each input a shape, a type, and memory that holds it with the axis that grows outermost."""
        self._routine = None
        for slot in self._slots:
            slot.shape, dtype, slot.memory = tensors[slot.carried.input]
            slot.declared = replace(slot.declared, dtype=dtype)

    def _share(self) -> dict[str, tuple[Shape, str, Memory]]:
        """Returns what `_adopt` takes. Later runs may append to that memory, but never take it as a spare."""
        for slot in self._slots:
            slot.spare = None
        return {slot.carried.input: (slot.shape or (), slot.declared.dtype, slot.memory) for slot in self._slots}

    # The rest is for `Model`, which holds the lock.

    def _shapes(self, given: Mapping[str, Shape], planned: Sequence[Mapping[str, Shape]]) -> dict[str, Shape]:
        """Returns the shapes of all inputs. `planned` are those of the model's plans."""
        held = {slot.carried.input: slot.shape for slot in self._slots if slot.shape is not None}
        for slot in self._slots if len(held) < len(self._slots) else ():
            if slot.shape is None:
                held[slot.carried.input] = feeds.first_shape(self._signature, slot.carried, given, planned)
        return {**given, **held}

    def _lend(
        self, plan: Plan, sizes: Mapping[str, int], shapes: Mapping[str, Shape], workspace: Workspace, room: int | None
    ) -> dict[Input | Output, Memory]:
        """Returns the memory of each of its ports for one run. In all, the state may take `room` bytes."""
        self._leave_seat()
        routine, self._next = self._routine, None
        if routine is not None and routine.plan is plan and room is None:
            self._next = routine.next_shapes(sizes)
            if self._next is not None:
                return routine.lent
        self._routine, self._queue = None, workspace.queue
        inputs, outputs = ({port.name: n for n, port in enumerate(side)} for side in (plan.inputs, plan.outputs))
        shape_of = functools.cache(lambda formulas: tuple([at(size, sizes) for size in formulas]))
        self._changes = []
        for slot in self._slots:
            port = plan.outputs[outputs[slot.carried.output]]
            before = shapes[slot.carried.input]
            after = before if port.unchanged else shape_of(port.shape)
            self._changes.append(_Change(slot, before, after, port.stays))
            if port.dtype != slot.declared.dtype:
                slot.convert(workspace.queue, port.dtype)
        if not all(change.fits() for change in self._changes) or (room is not None and self.nbytes > room):
            self._grow(workspace, room)
        lent: dict[Input | Output, Memory] = {}
        for change in self._changes:
            slot = change.slot
            if slot.shape is None:
                slot.clear_from(workspace.queue, 0)
            lent[Input(inputs[slot.carried.input])] = slot.memory
            lent[Output(outputs[slot.carried.output])] = slot.spare if change.swaps else slot.memory
        self._lent = plan, lent
        return lent

    def _grow(self, workspace: Workspace, room: int | None) -> None:
        """Gives each slot what it needs, and each cache room for more rows as far as the budget allows."""
        needs = [change.needs() for change in self._changes]
        least = sum(map(sum, needs))
        if room is not None and least > room:
            raise OptionError(
                f"the state needs {format_size(least)} for this run, and memory_budget leaves it "
                f"{format_size(max(0, room))}: reset or truncate the state, or raise the budget"
            )
        most = math.inf if room is None else room / least
        self._scratch = self._scratch if room is None else None
        for change, (own, spare) in zip(self._changes, needs, strict=True):
            slot, rows = change.slot, change.rows
            factor = min(most, max(CACHE_FACTOR, CACHE_ROWS / rows)) if slot.carried.grows and rows else 1
            if _size(slot.memory) < own or _size(slot.memory) > own * most:
                size = max(own, min(int(own * factor), workspace.target.max_allocation))
                slot.memory = moved(workspace.queue, slot.memory, slot.used, size)
            if _size(slot.spare) < spare or _size(slot.spare) > spare * most:
                slot.spare = moved(workspace.queue, None, 0, spare)

    def _commit(self) -> None:
        """Takes on the results of the run that `_lend` was for."""
        if self._next is not None:
            for slots, shape in self._next:
                for slot in slots:
                    slot.shape = shape
            return
        if all(change.in_place and all(change.after) for change in self._changes):
            self._routine = _Routine(self._lent[0], self._changes, self._lent[1])
        for change in self._changes:
            slot = change.slot
            slot.shape = change.after
            if change.swaps:
                slot.memory, slot.spare = slot.spare, slot.memory

    def _undo(self, journals: Journals) -> None:
        """Takes back what a run that failed has written in place."""
        for number, slot in enumerate(self._slots):
            memory, start, end = self._place(number)
            if slot.carried.grows and slot.shape is not None:  # Masked rows are read, and a NaN there would spread.
                clear(self._queue, memory, start + slot.used, end)
            for offset, old in journals.get(slot.carried.input, ()):
                cl.enqueue_copy(self._queue, memory, as_bytes(old), dst_offset=slot.bytes_for((offset,)))

    # These are the same for a batch.

    def _has_seat(self, pool: Pool, needs: Sequence[Need]) -> bool:
        seat = self._seat
        return seat is not None and seat.pool is pool and all(map(Extent.meets, seat.extents, needs))

    def _take_seat(self, seat: Seat, dtypes: Sequence[str]) -> None:
        """Moves its tensors to a seat, which holds elements of these types."""
        queue = self._queue = seat.pool.queue
        for number, (slot, dtype) in enumerate(zip(self._slots, dtypes, strict=True)):
            if dtype != slot.declared.dtype:
                self._leave_seat()
                slot.convert(queue, dtype)
            (old, first, _), (new, start, end) = self._place(number), seat.place(number)
            clear(queue, new, start + slot.used, end)
            if slot.used:
                cl.enqueue_copy(queue, new, old, byte_count=slot.used, src_offset=first, dst_offset=start)
        for slot in self._slots:
            slot.memory = slot.spare = None
        self._seat, self._routine, self._scratch = seat, None, None

    def _lines_for_run(self, needs: Sequence[Need]) -> list[int]:
        """Readies its seat for a run. Returns the first line of each kind of tensor, before the run and after it."""
        assert self._seat is not None
        for number in range(len(self._slots)) if self._slots[0].shape is None else ():
            clear(self._queue, *self._seat.place(number))
        pairs = zip(self._seat.extents, needs, strict=True)
        return [line for extent, need in pairs for line in (extent.starts[0], extent.starts[need.swaps])]

    def _advance(self, needs: Sequence[Need], shapes: Sequence[tuple[Sequence[int], Shape]]) -> None:
        """Takes on the results of that run. Each shape comes with the numbers of the slots that get it."""
        assert self._seat is not None
        for numbers, shape in shapes:
            for number in numbers:
                self._slots[number].shape = shape
        for extent, need in zip(self._seat.extents, needs, strict=True):
            if need.swaps:
                extent.starts.reverse()


def _checked_rows(rows: object, count: int) -> list[int]:
    listed = rows.tolist() if isinstance(rows, np.ndarray) else rows
    if not isinstance(listed, Sequence) or not listed or not all(is_count(row) and row < count for row in listed):
        raise InputError(f"select needs a list of one or more rows from 0 to {count - 1}, not {rows!r:.80}")
    return [int(row) for row in listed]


def read_journals(queue: cl.CommandQueue, state: Sequence[Carried], session: Session) -> Journals:
    """Brings the journals of a session's last run to the host. It leaves out those that the run did not get to."""
    written, journals = session.journals(), {}
    for each in (each for each in state if each.journal and all(written[each.journal[0]][0].shape)):
        (rows, old), (starts, offsets) = map(written.__getitem__, each.journal)
        cl.enqueue_copy(queue, elements := np.empty(math.prod(starts.shape), np.int32), offsets)
        if elements.min() >= 0:
            cl.enqueue_copy(queue, as_bytes(data := np.empty(rows.shape, rows.dtype)), old)
            journals[each.input] = list(zip(elements.tolist(), data.reshape(elements.size, -1), strict=True))
    return journals
