"""Cuts an import into parts, each a module of its own, with the host's actions between them.

    %mask = ...                       part 0:  %mask, %count
    read %count -> n          ->      read the count
    %kept = gather : [n, 4]           part 1:  %kept

Each op joins the earliest part that has its operands and its sizes, so independent reads share one wait. Constants and
views are not passed on, but copied into each part that reads them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from texelc.compiler.importer.lowering.flow import Event, FlowBuilder, Scope
from texelc.compiler.ir import ops
from texelc.compiler.ir.module import HIDDEN, MAIN, body_of, create_function, create_return, set_ports
from texelc.compiler.ir.rewriting import copy_op
from texelc.dialects.bindings import ir
from texelc.dialects.types import describe, shape_of
from texelc.runtime.format.actions import Action, Read, Run, nested, targets_of
from texelc.runtime.format.plan import Port
from texelc.runtime.sizes.dim import Symbol, symbols_in
from texelc.runtime.sizes.formulas import dims_in

Store = tuple[ir.Value, int]
"""A value, and the slot that is to hold it."""


@dataclass(frozen=True)
class Part:
    module: ir.Module
    symbols: list[Symbol]


@dataclass
class _Split:
    """This is what the scope around it needs to know of a scope."""

    actions: tuple[Action, ...]
    captures: set[ir.Value]
    """It reads these values of outer scopes from their slots."""


class Splitter:
    def __init__(self, builder: FlowBuilder, ports: Sequence[Port]) -> None:
        """`ports` are the model's inputs and then its outputs, which have the first slots."""
        self._builder, self._ports = builder, ports
        self._slots = dict(builder.slots)
        self._order: dict[ir.Value, int] = {}
        self._constants: set[ir.Value] = set()
        self._copied: set[ir.Value] = set()
        """These are the constants and the views."""
        self.parts: list[Part] = []

    def split(self, scope: Scope) -> _Split:
        operations = list(scope.block.operations)
        for op in operations:
            self._order[op.result] = len(self._order)
            if self._constants.issuperset(ops.tensor_inputs(op)) and not ops.is_anchor(op):
                self._constants.add(op.result)
            if op.result in self._constants or ops.only_moves(op):
                self._copied.add(op.result)
        schedule = _Schedule()
        done = 0
        for event in scope.events:
            for op in operations[done : event.position]:
                schedule.place(op)
            done = max(done, event.position)
            inner = list(map(self.split, event.scopes))
            actions = event.actions(*(each.actions for each in inner))
            captures = {value for each in inner for value in each.captures}
            schedule.add(event, actions, captures, self._symbols_of(actions))
        return self._in_parts(scope, schedule)

    def _symbols_of(self, actions: Sequence[Action]) -> list[Symbol]:
        parts = (self.parts[each.part] for each in nested(actions) if isinstance(each, Run))
        return [*symbols_in(dims_in(actions)), *(each for part in parts for each in part.symbols)]

    def _slot(self, value: ir.Value) -> int:
        if value not in self._slots:
            self._slots[value] = self._builder.new_slot()
        return self._slots[value]

    def _in_parts(self, scope: Scope, schedule: "_Schedule") -> _Split:
        """Works back from the last part, since each tells the earlier ones what they must store."""
        captures: set[ir.Value] = set()

        def provide(values: Iterable[ir.Value]) -> None:
            for value in values:
                is_argument = isinstance(value.owner, ir.Block)
                if (value.owner if is_argument else value.owner.operation.block) != scope.block:
                    captures.add(value)
                elif not is_argument:
                    schedule.stores[schedule.levels[value]][value, self._slot(value)] = None

        provide(sorted(schedule.captures, key=self._slots.__getitem__))
        actions = list(schedule.last)
        for level in reversed(range(max([*schedule.stores, *schedule.phases], default=-1) + 1)):
            if stores := list(schedule.stores[level]):
                inputs, members = self._closure(stores, lambda value: schedule.levels.get(value) == level)
                provide(inputs)
                actions.insert(0, self._part(inputs, members, stores))
            actions[:0] = sorted(schedule.phases[level], key=lambda each: not isinstance(each, Read))
        return _Split(tuple(actions), captures)

    def _closure(self, stores: Sequence[Store], is_own: Callable[[ir.Value], bool]) -> tuple[list, list]:
        """Returns the values that a part takes from slots, and those that it computes, in order."""
        inputs: dict[ir.Value, None] = {}
        members: set[ir.Value] = set()
        waiting = [value for value, _ in stores]
        while waiting:
            value = waiting.pop()
            if isinstance(value.owner, ir.Block) or not (value in self._copied or is_own(value)):
                inputs[value] = None
            elif value not in members:
                members.add(value)
                waiting += ops.tensor_inputs(value.owner)
        return list(inputs), sorted(members, key=self._order.__getitem__)

    def _port(self, value: ir.Value, slot: int) -> Port:
        if slot < len(self._ports):
            return self._ports[slot]
        shape, dtype = describe(value.type)
        return Port(f"{HIDDEN}{slot}", dtype, shape)

    def _part(self, inputs: Sequence[ir.Value], members: Sequence[ir.Value], stores: Sequence[Store]) -> Run:
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            main = create_function(MAIN, [each.type for each in inputs], [value.type for value, _ in stores])
        copies = dict(zip(inputs, body_of(main).arguments, strict=True))
        with ir.InsertionPoint(body_of(main)):
            for value in members:
                copy_op(value.owner, copies)
            create_return([copies[value] for value, _ in stores])
        taken = [(value, self._slot(value)) for value in inputs]
        set_ports(main, [self._port(*each) for each in taken], [self._port(*each) for each in stores])
        shapes = (size for value in inputs for size in shape_of(value))
        self.parts.append(Part(module, symbols_in([*shapes, *ops.sizes_in(main)])))
        return Run(len(self.parts) - 1, *(tuple(slot for _, slot in side) for side in (taken, stores)))


class _Schedule:
    """Gives the ops of one scope their parts, and each event the *phase* just before the part of the same number."""

    def __init__(self) -> None:
        self.levels: dict[ir.Value, int] = {}
        """The first part that can compute or read each value. Those of outer scopes are not listed."""
        self._symbols: dict[str, int] = {}
        self.stores: dict[int, dict[Store, None]] = defaultdict(dict)
        self.phases: dict[int, list[Action]] = defaultdict(list)
        self.last: list[Action] = []
        self.captures: set[ir.Value] = set()

    def _knowing(self, symbols: Iterable[Symbol]) -> int:
        return max((self._symbols.get(each.name, 0) for each in symbols), default=0)

    def place(self, op: ir.OpView) -> None:
        operands = (self.levels.get(each, 0) for each in ops.tensor_inputs(op))
        self.levels[op.result] = max([self._knowing(symbols_in(ops.sizes_in(op))), *operands])

    def add(self, event: Event, actions: Sequence[Action], captures: set[ir.Value], symbols: list[Symbol]) -> None:
        ready = [self._knowing(symbols)]
        for tensor, slot in event.stores:
            self.stores[level := self.levels.get(tensor.value, 0)][tensor.value, slot] = None
            ready.append(level + 1)
        ready += [
            self.levels[each] + (not isinstance(each.owner, ir.Block)) for each in captures if each in self.levels
        ]
        self.captures |= captures
        phase = max(ready)
        (self.last if event.is_last else self.phases[phase]).extend(actions)
        given = symbols_in(size for action in nested(actions) for size in targets_of(action))
        self._symbols |= {each.name: phase for each in given}
        self.levels |= {each.value: phase for each in event.gives}
