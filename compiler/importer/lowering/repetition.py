"""Branches and loops that are decided during a run. A body is lowered once, and the host picks or repeats it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from texelc.compiler.importer.lowering import flow, values
from texelc.compiler.importer.lowering.flow import Body
from texelc.compiler.importer.lowering.values import Value, dtype_of, size_of
from texelc.compiler.ir import tensors
from texelc.compiler.ir.program import create_op, create_positive
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape, tensor_type
from texelc.runtime.common.errors import ModelError
from texelc.runtime.format.host_steps import Assign
from texelc.runtime.sizes.dim import NotGeneral, Size, lower, symbols_in, text_of, upper

Turn = Callable[[Size, list[Value]], tuple[Size, list[Value], list[Value]]]
"""From the number of a turn and the states, it gives whether to go on, the next states, and the rows to collect."""


class _Type(NamedTuple):
    """The type of a tensor that leaves a branch or passes through a loop. The IR carries none that is always empty."""

    shape: Shape
    dtype: str


def _carried(types: Sequence[_Type]) -> list[ir.Type]:
    return [tensor_type(*each) for each in types if all(each.shape)]


def _as_values(types: Sequence[_Type], carried: Sequence[ir.Value]) -> list[Value]:
    given = iter(carried)
    return [Tensor(next(given), *each) if all(each.shape) else values.full(each.shape, 0, each.dtype) for each in types]


def _carry(given: Sequence[Value], types: Sequence[_Type], assignments: Sequence[Assign]) -> list[ir.Value]:
    """Returns some values as tensors of these types, once the assignments have given their sizes to symbols."""
    kept = [(values.tensor(value), each) for value, each in zip(given, types, strict=True) if all(each.shape)]
    carried = [tensors.build("host.carry", *each, [tensor]).value for tensor, each in kept]
    create_op("host.update", assignments=assignments)
    return carried


def _check_alike(versions: Sequence[Sequence[Value]], what: str) -> None:
    for values_ in zip(*versions, strict=True):
        is_plain = all(isinstance(each, Value) for each in values_)
        if not is_plain or len({(len(each.shape), dtype_of(each)) for each in values_}) > 1:
            raise NotGeneral(f"{what} are not tensors of one rank and type")


def branch(condition: Size, bodies: Sequence[Callable[[], list[Value]]]) -> list[Value]:
    """Returns what the first of two bodies gives if `condition` is not 0, and else what the second does."""
    builder, sides, valid = flow.current(), [], {}
    node = builder.node
    for build in bodies:
        try:
            with builder.body() as body:
                results = build()
                _check_alike([results], "the results of a branch")
                valid[body] = list(map(values.tensor, results))
        except ModelError as error:  # That is a fault only in a run that takes the branch.
            failure, builder.node = error, node
            with builder.body() as body:
                builder.require(-1)
        sides.append(body)
    if not valid:
        raise failure
    builder.node = node
    _check_alike(list(valid.values()), "the results of its branches")
    assigned: dict[Body, list[Assign]] = {body: [] for body in valid}
    types = [_merged(dict(zip(valid, each, strict=True)), assigned) for each in zip(*valid.values(), strict=True)]
    op = ir.Operation.create("scf.if", _carried(types), [create_positive(condition)], regions=2)
    for region, body in zip(op.regions, sides, strict=True):
        with ir.InsertionPoint(body.block):
            given = valid[body] if body in valid else [tensors.build("tensor.empty", *each) for each in types]
            create_op("scf.yield", _carry(given, types, assigned.get(body, ())))
        body.block.append_to(region)
    return _as_values(types, op.results)


def _merged(versions: dict[Body, Tensor], assigned: dict[Body, list[Assign]]) -> _Type:
    """Returns the type of one result of a branch. It has a symbol for each axis on which the two sides differ."""
    builder, shape = flow.current(), []
    for sizes in zip(*(value.shape for value in versions.values()), strict=True):
        is_inner = any(each.name in body.symbols for body in versions for each in symbols_in(sizes))
        if len(set(map(text_of, sizes))) == 1 and not is_inner:
            shape.append(sizes[0])
            continue
        origin = builder.origin()
        shape.append(builder.new_size(origin, max(0, min(map(lower, sizes))), max(map(upper, sizes))))
        for body, size in zip(versions, sizes, strict=True):
            assigned[body].append(Assign(shape[-1], (size,), origin))
    return _Type(tuple(shape), next(iter(versions.values())).dtype)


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
        shapes = (
            tuple(self.axes[n, axis].size if (n, axis) in varying else size for axis, size in enumerate(x.shape))
            for n, x in enumerate(states)
        )
        self.types = list(map(_Type, shapes, map(dtype_of, states)))

    def turn(self) -> Size:
        """Returns the number of the present turn. It is a symbol of the body's own, which the graph may bound."""
        origin = self.builder.origin()
        turn = self.builder.new_size(origin, 0, max(1, upper(self.counter.size) - 1))
        self.builder.example |= {each.name: each.low for each in symbols_in([turn])}
        create_op("host.assign", into=turn, choices=[self.counter.size], origin=origin, greatest=False)
        return turn

    def end_turn(self, go: Size, states: Sequence[Value], rows: Sequence[Value], stacks: Sequence[Value]) -> None:
        """Appends the rows to their stacks, and passes those and the states on."""
        appended = [
            create_op(
                "host.append", [stack.value, values.tensor(row).value], [stack.value.type], position=self.counter.size
            ).result
            for stack, row in zip(stacks, rows, strict=True)
            if isinstance(stack, Tensor) and size_of(stack)
        ]
        # The next sizes are formulas of the present ones, so all are found before any is set.
        waiting = {place: _Variable.new(upper(each.size)) for place, each in self.axes.items()}
        assignments = [each.set(states[number].shape[axis]) for (number, axis), each in waiting.items()]
        assignments += [self.axes[place].set(each.size) for place, each in waiting.items()]
        assignments += [self.go.set(go), self.counter.set(self.counter.size + 1)]
        create_op("scf.yield", [*_carry(states, self.types, assignments), *appended])


def _arguments(block: ir.Block, types: Sequence[_Type]) -> list[Value]:
    return _as_values(types, [block.add_argument(each, ir.Location.current) for each in _carried(types)])


def repeat(limit: Size | None, go: Size, states: Sequence[Value], turn: Turn) -> tuple[list[Value], list[Value]]:
    """Takes turns up to `limit`, while `go` is not 0. Returns the last states, and each collection of rows."""
    builder, varying = flow.current(), set[tuple[int, int]]()
    node = builder.node
    _check_alike([states], "the states of a loop")
    while True:
        loop = _Rolling(limit, states, varying)
        with builder.body() as body:
            before = _arguments(body.block, loop.types)
            goes_on, after, rows = turn(loop.turn(), before)
            builder.node = node
            _check_alike([before, after], "the states of a loop")
            shapes = (zip(old.shape, new.shape, strict=True) for old, new in zip(before, after, strict=True))
            changed = {(n, axis) for n, pairs in enumerate(shapes) for axis, (a, b) in enumerate(pairs) if a - b}
            if changed <= varying:
                count = limit if limit is not None and min(lower(go), lower(goes_on)) > 0 else loop.counter.size
                stacks = [_Type((count, *row.shape), dtype_of(row)) for row in rows]
                loop.end_turn(goes_on, after, rows, _arguments(body.block, stacks))
                break
        varying |= changed
    changing = body.symbols | {each.name for each in symbols_in(each.size for each in loop.axes.values())}
    if any(each.name in changing for row in rows for each in symbols_in(row.shape)):
        raise NotGeneral("the shape of a scan output may change from turn to turn")
    start = [each.set(states[number].shape[axis]) for (number, axis), each in loop.axes.items()]
    empty = [create_op("tensor.empty", types=[each]).result for each in _carried(stacks)]
    first = _carry(states, loop.types, [*start, loop.counter.set(0), loop.go.set(go)])
    types = _carried([*loop.types, *stacks])
    op = ir.Operation.create("scf.while", types, [*first, *empty], regions=2)
    with ir.InsertionPoint(test := op.regions[0].blocks.append(*types)):
        goes = create_positive(loop.go.size, *([] if limit is None else [limit - loop.counter.size]))
        create_op("scf.condition", [goes, *test.arguments])
    body.block.append_to(op.regions[1])
    results = _as_values([*loop.types, *stacks], op.results)
    return results[: len(states)], results[len(states) :]
