"""Branches and loops that are decided during a run. A body is lowered once, and the host picks or repeats it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from texelc.compiler.importer.lowering import flow, values
from texelc.compiler.importer.lowering.flow import Event, Scope
from texelc.compiler.importer.lowering.values import Value, dtype_of, size_of
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.types import itemsize
from texelc.runtime.common.errors import ModelError
from texelc.runtime.format.actions import Action, Assign, Branch, Copy, Loop, Require
from texelc.runtime.sizes.dim import NotGeneral, Size, lower, symbols_in, text_of, upper

Turn = Callable[[Size, list[Value]], tuple[Size, list[Value], list[Value]]]
"""From the number of a turn and the states, it gives whether to go on, the next states, and the rows to collect."""


def _bytes(value: Value) -> Size:
    return size_of(value) * itemsize(dtype_of(value))


def _stored(pairs: Sequence[tuple[Value, int]]) -> list[tuple[Tensor, int]]:
    return [(values.tensor(value), slot) for value, slot in pairs if size_of(value)]


def _held(slot: int, shape: Sequence[Size], dtype: str) -> Value:
    return flow.current().placeholder(slot, tuple(shape), dtype) if all(shape) else values.full(shape, 0, dtype)


def _tensors(results: Sequence[Value]) -> list[Tensor]:
    return [each for each in results if isinstance(each, Tensor)]


def _check_alike(versions: Sequence[Sequence[Value]], what: str) -> None:
    for values_ in zip(*versions, strict=True):
        is_plain = all(isinstance(each, Value) for each in values_)
        if not is_plain or len({(len(each.shape), dtype_of(each)) for each in values_}) > 1:
            raise NotGeneral(f"{what} are not tensors of one rank and type")


def branch(condition: Size, bodies: Sequence[Callable[[], list[Value]]]) -> list[Value]:
    """Returns what the first of two bodies gives if `condition` is not 0, and else what the second does."""
    builder, scopes, valid = flow.current(), [], {}
    node = builder.node
    for body in bodies:
        try:
            with builder.scope() as scope:
                results = body()
                _check_alike([results], "the results of a branch")
                valid[scope] = [(each, values.tensor(each)) for each in results]
        except ModelError as error:  # That is a fault only in a run that takes the branch.
            failure, builder.node = error, node
            with builder.scope() as scope:
                builder.act(Require(-1, builder.origin()))
        scopes.append(scope)
    if not valid:
        raise failure
    builder.node = node
    _check_alike([[value for value, _ in results] for results in valid.values()], "the results of its branches")
    merged = [_merge(dict(zip(valid, versions, strict=True))) for versions in zip(*valid.values(), strict=True)]
    builder.add(Event(lambda *both: [Branch(condition, *both)], scopes=scopes, gives=_tensors(merged)))
    return merged


def _merge(versions: dict[Scope, tuple[Value, Tensor]]) -> Value:
    """Returns one result of a branch. It has a symbol for each axis on which the two sides differ."""
    builder = flow.current()
    slot, shape = builder.new_slot(), []
    assigned: dict[Scope, list[Action]] = {scope: [] for scope in versions}
    for sizes in zip(*(value.shape for value, _ in versions.values()), strict=True):
        is_inner = any(each.name in scope.symbols for scope in versions for each in symbols_in(sizes))
        if len(set(map(text_of, sizes))) == 1 and not is_inner:
            shape.append(sizes[0])
            continue
        origin = builder.origin()
        shape.append(builder.new_size(origin, max(0, min(map(lower, sizes))), max(map(upper, sizes))))
        for scope, size in zip(versions, sizes, strict=True):
            assigned[scope].append(Assign(shape[-1], (size,), origin))
    for scope, (value, tensor) in versions.items():
        stores = [(tensor, slot)] if size_of(value) else []
        builder.add(Event(assigned[scope].copy, stores, is_last=True), scope)
    return _held(slot, shape, dtype_of(value))


@dataclass
class _Variable:
    """A symbol that a loop gives a value before its first turn, and again after each."""

    size: Size
    origin: str

    @staticmethod
    def new(most: Size | None = None) -> "_Variable":
        origin = flow.current().origin()
        return _Variable(flow.current().new_size(origin, 0, most), origin)

    def set(self, size: Size) -> Assign:
        return Assign(self.size, (size,), self.origin)


class _Rolling:
    """One attempt at a loop, which takes the given axes of the states to change from turn to turn."""

    def __init__(self, limit: Size | None, states: Sequence[Value], varying: set[tuple[int, int]]) -> None:
        self.builder = flow.current()
        self.counter, self.go = _Variable.new(limit), _Variable.new(1)
        self.axes = {place: _Variable.new() for place in sorted(varying)}
        self.slots = [self.builder.new_slot() for _ in states]
        self.types = [
            (
                [self.axes[n, axis].size if (n, axis) in varying else size for axis, size in enumerate(x.shape)],
                dtype_of(x),
            )
            for n, x in enumerate(states)
        ]

    def states(self) -> list[Value]:
        return [_held(slot, *type_) for slot, type_ in zip(self.slots, self.types, strict=True)]

    def turn(self) -> Size:
        """Returns the number of the present turn. It is a symbol of the body's own, which the graph may bound."""
        origin = self.builder.origin()
        turn = self.builder.new_size(origin, 0, max(1, upper(self.counter.size) - 1))
        self.builder.example |= {each.name: each.low for each in symbols_in([turn])}
        self.builder.act(Assign(turn, (self.counter.size,), origin))
        return turn

    def end_turn(self, go: Size, states: Sequence[Value], rows: Sequence[Value]) -> list[int]:
        """Passes the states on, and appends the rows to their slots, which it returns."""
        builder, results = self.builder, [*states, *rows]
        own, collected = [builder.new_slot() for _ in results], [builder.new_slot() for _ in rows]
        offsets = [*[0] * len(states), *(self.counter.size * _bytes(row) for row in rows)]
        actions: list[Action] = list(map(Copy, own, self.slots + collected, map(_bytes, results), offsets))
        # The next sizes are formulas of the present ones, so all are found before any is set.
        waiting = {place: _Variable.new(upper(each.size)) for place, each in self.axes.items()}
        actions += [each.set(states[number].shape[axis]) for (number, axis), each in waiting.items()]
        actions += [self.axes[place].set(each.size) for place, each in waiting.items()]
        actions += [self.go.set(go), self.counter.set(self.counter.size + 1)]
        builder.add(Event(actions.copy, _stored(list(zip(results, own, strict=True))), is_last=True))
        return collected


def repeat(limit: Size | None, go: Size, states: Sequence[Value], turn: Turn) -> tuple[list[Value], list[Value]]:
    """Takes turns up to `limit`, while `go` is not 0. Returns the last states, and each collection of rows."""
    builder, varying = flow.current(), set[tuple[int, int]]()
    node = builder.node
    _check_alike([states], "the states of a loop")
    while True:
        loop = _Rolling(limit, states, varying)
        with builder.scope() as body:
            before = loop.states()
            goes_on, after, rows = turn(loop.turn(), before)
            builder.node = node
            _check_alike([before, after], "the states of a loop")
            shapes = (zip(old.shape, new.shape, strict=True) for old, new in zip(before, after, strict=True))
            changed = {(n, axis) for n, pairs in enumerate(shapes) for axis, (a, b) in enumerate(pairs) if a - b}
            if changed <= varying:
                collected = loop.end_turn(goes_on, after, rows)
                break
        varying |= changed
    changing = body.symbols | {each.name for each in symbols_in(each.size for each in loop.axes.values())}
    if any(each.name in changing for row in rows for each in symbols_in(row.shape)):
        raise NotGeneral("the shape of a scan output may change from turn to turn")
    count = limit if limit is not None and min(lower(go), lower(goes_on)) > 0 else loop.counter.size
    finals = loop.states()
    stacks = [_held(slot, (count, *row.shape), dtype_of(row)) for slot, row in zip(collected, rows, strict=True)]
    start = [each.set(states[number].shape[axis]) for (number, axis), each in loop.axes.items()]
    start += [loop.counter.set(0), loop.go.set(go)]
    conditions = (loop.go.size, *([] if limit is None else [limit - loop.counter.size]))
    stores = _stored(list(zip(states, loop.slots, strict=True)))
    builder.add(Event(lambda inner: [*start, Loop(conditions, inner)], stores, [body], _tensors([*finals, *stacks])))
    return finals, stacks
