"""Moves the device's work between the host's ops into *parts*, each a nested module.

    %mask = ...                          %mask, %count = call @part0(%x)
    host.read(%count) into n       ->    host.read(%count) into n
    %kept = gather : [n, 4]              %kept = call @part1(%x, %mask)

Each op joins the earliest part that has its operands and its sizes, so independent reads share one wait. Constants and
views are not passed on, but copied into each part that reads them.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from texelc.compiler.ir import ops, program
from texelc.compiler.ir.module import (
    GENERALITY,
    HIDDEN,
    MAIN,
    STATE,
    Generality,
    body_of,
    create_function,
    create_return,
    functions,
    generality_of,
    main_of,
    ports_of,
    set_ports,
)
from texelc.compiler.ir.rewriting import copy_op
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.host import LEAF
from texelc.dialects.types import describe, shape_of
from texelc.runtime.format.plan import Port
from texelc.runtime.format.ranges import COMPUTED
from texelc.runtime.sizes.dim import Symbol, symbols_in
from texelc.runtime.sizes.formulas import dims_in

_CLOSING = "host.append", "host.carry", "host.update"
"""These ops end a block, after all of its parts, or else they belong to the loop that follows them."""


class _Result(NamedTuple):
    """A result of a part. One that leaves a block, or enters a loop, serves that one operand alone."""

    value: ir.Value
    user: Any = None
    position: int = 0


def _is_given(value: ir.Value) -> bool:
    """Tells whether a tensor lies in a slot without any part's work."""
    return isinstance(value.owner, ir.Block) or program.is_of_host(value.owner)


def _symbols(op: ir.OpView, names: Iterable[str]) -> list[Symbol]:
    """Returns the symbols in some attributes of a host op, and of those inside it."""
    inner = (each for each in (op, *program.walk(op)) if program.is_of_host(each))
    return symbols_in(dims_in([get(each, name) for each in inner for name in names]))


def _given_symbols(op: ir.OpView) -> list[Symbol]:
    updates = (each for each in (op, *program.walk(op)) if ops.name_of(each) == "host.update")
    carried = [assignment["into"] for each in updates for assignment in get(each, "assignments")]
    return [*_symbols(op, ["into"]), *symbols_in(carried)]


class _Schedule:
    """Gives the ops of one block their parts, and each host op the *phase* just before the part of the same number."""

    def __init__(self) -> None:
        self.levels: dict[ir.Value, int] = {}
        """The first part that can compute or read each value. Those of outer blocks are not listed."""
        self._known_from: dict[str, int] = {}
        self.results: dict[int, dict[_Result, None]] = defaultdict(dict)
        self.phases: dict[int, list[ir.OpView]] = defaultdict(list)

    def _knowing(self, symbols: Iterable[Symbol]) -> int:
        return max((self._known_from.get(each.name, 0) for each in symbols), default=0)

    def place(self, op: ir.OpView) -> None:
        operands = (self.levels.get(each, 0) for each in ops.tensor_inputs(op))
        self.levels[op.result] = max([self._knowing(symbols_in(ops.sizes_in(op))), *operands])

    def store(self, result: _Result) -> int:
        """Has a part give a result, and returns the first phase after that."""
        self.results[level := self.levels.get(result.value, 0)][result] = None
        return level + 1

    def add(self, group: Sequence[ir.OpView], results: Iterable[_Result], captures: Iterable[ir.Value]) -> None:
        """Places some host ops that belong together."""
        attributes = "into", "choices", "fact", "sizes", "assignments", "position"
        symbols = [each for op in group for each in (*_symbols(op, attributes), *symbols_in(ops.sizes_in(op)))]
        read = (self.levels[each] + (not _is_given(each)) for each in captures if each in self.levels)
        phase = max([self._knowing(symbols), *map(self.store, results), *read])
        self.phases[phase] += group
        self._known_from |= {each.name: phase for op in group for each in _given_symbols(op)}
        self.levels |= {result: phase for op in group for result in op.results}


class _Splitter:
    def __init__(self, module: ir.Module) -> None:
        self._module, self._main = module, main_of(module)
        arguments, returned = body_of(self._main).arguments, body_of(self._main).operations[-1].operands
        inputs = ports_of(self._main, "inputs", [describe(each.type) for each in arguments])
        self._inputs = dict(zip(arguments, inputs, strict=True))
        self._outputs = ports_of(self._main, "outputs", [describe(each.type) for each in returned])
        self._order: dict[ir.Value, int] = {}
        self._constants: set[ir.Value] = set()
        self._copied: set[ir.Value] = set()
        """These are the constants and the views."""
        self._calls: list[ir.OpView] = []
        self._passed: dict[ir.Value, ir.Value] = {}
        """Each tensor that a part gives to later ones, with the result of its call."""

    def run(self) -> None:
        self._split(body_of(self._main))
        for call in self._calls:
            for position, value in enumerate(call.operands):
                call.operands[position] = self._passed.get(value, value)
        for value in reversed(self._order):
            if next(iter(value.uses), None) is None:
                value.owner.erase()
            else:  # It is an empty tensor, which needs no slot until its one user.
                value.owner.move_before(next(iter(value.uses)).owner)

    def _note(self, op: ir.OpView) -> None:
        self._order[op.result] = len(self._order)
        if self._constants.issuperset(ops.tensor_inputs(op)) and not ops.is_anchor(op):
            self._constants.add(op.result)
        if op.result in self._constants or ops.only_moves(op):
            self._copied.add(op.result)

    def _results_for(self, op: ir.OpView) -> list[_Result]:
        """Returns what parts must give to a host op. What `host.carry` and `host.append` give goes on as it is."""
        name, operands = ops.name_of(op), list(enumerate(op.operands))
        if name not in ("host.read", "host.carry", "host.append", "func.return"):
            return []
        wanted = (each for each in operands[name == "host.append" :] if not ops.producer(each[1], "tensor.empty"))
        return [_Result(value, op, position) for position, value in wanted]

    def _split(self, block: ir.Block) -> dict[ir.Value, None]:
        """Returns the tensors of outer blocks that the block's parts read."""
        schedule, inner_captures, group = _Schedule(), dict[ir.Value, None](), []
        listed = list(block.operations)
        hosts = [op for op in listed[:-1] if program.is_of_host(op)]
        closing = itertools.takewhile(lambda op: ops.name_of(op) in _CLOSING, reversed(hosts))
        last = [*reversed(list(closing)), listed[-1]]
        for op in listed:
            name = ops.name_of(op)
            readers = [ops.name_of(user) for result in op.results for user in ops.users(result)]
            if op in last:
                for result in self._results_for(op):
                    schedule.store(result)
            elif not program.is_of_host(op):
                self._note(op)
                schedule.place(op)
            elif name in _CLOSING or (name == "host.positive" and readers == ["scf.if"]):
                group.append(op)
            else:
                captures = [value for inner in program.blocks_in(op) for value in self._split(inner)]
                group.append(op)
                schedule.add(group, [result for each in group for result in self._results_for(each)], captures)
                inner_captures |= dict.fromkeys(captures)
                group = []
        return self._in_parts(block, schedule, last, inner_captures)

    def _in_parts(
        self, block: ir.Block, schedule: _Schedule, last: list[ir.OpView], inner_captures: Iterable[ir.Value]
    ) -> dict[ir.Value, None]:
        """Works back from the last part, since each tells the earlier ones what they must give."""
        captures: dict[ir.Value, None] = {}

        def provide(values: Iterable[ir.Value]) -> None:
            for value in values:
                if (value.owner if isinstance(value.owner, ir.Block) else value.owner.operation.block) != block:
                    captures[value] = None
                elif not _is_given(value):
                    schedule.store(_Result(value))

        provide(inner_captures)
        for op in last[:-1]:
            op.move_before(last[-1])
        following = last[0]
        for level in reversed(range(max([*schedule.results, *schedule.phases], default=-1) + 1)):
            if results := list(schedule.results[level]):
                inputs, members = self._closure(results, lambda value: schedule.levels.get(value) == level)
                provide(inputs)
                with ir.InsertionPoint(following):
                    following = self._call(inputs, members, results)
            reads_first = sorted(schedule.phases[level], key=lambda each: ops.name_of(each) != "host.read")
            for op in reversed(reads_first):
                op.move_before(following)
                following = op
        return captures

    def _closure(self, results: Sequence[_Result], is_own: Callable[[ir.Value], bool]) -> tuple[list, list]:
        """Returns the values that a part takes from slots, and those that it computes, in order."""
        inputs: dict[ir.Value, None] = {}
        members: set[ir.Value] = set()
        waiting = [each.value for each in results]
        while waiting:
            value = waiting.pop()
            if _is_given(value) or not (value in self._copied or is_own(value)):
                inputs[value] = None
            elif value not in members:
                members.add(value)
                waiting += ops.tensor_inputs(value.owner)
        return list(inputs), sorted(members, key=self._order.__getitem__)

    def _call(self, inputs: Sequence[ir.Value], members: Sequence[ir.Value], results: Sequence[_Result]) -> ir.OpView:
        types = [each.value.type for each in results]
        call = program.create_leaf_call(self._part(inputs, members, results), inputs, types)
        for result, value in zip(results, call.results, strict=True):
            if result.user is None:
                self._passed[result.value] = value
            else:
                result.user.operands[result.position] = value
        self._calls.append(call)
        return call

    def _part(self, inputs: Sequence[ir.Value], members: Sequence[ir.Value], results: Sequence[_Result]) -> Any:
        leaf = program.create_leaf(self._module, f"unnumbered{len(self._calls)}")
        with ir.InsertionPoint(body_of(leaf)):
            main = create_function(MAIN, [each.type for each in inputs], [each.value.type for each in results])
        copies = dict(zip(inputs, body_of(main).arguments, strict=True))
        with ir.InsertionPoint(body_of(main)):
            for value in members:
                copy_op(value.owner, copies)
            create_return([copies[each.value] for each in results])

        def hidden(number: int, value: ir.Value) -> Port:
            shape, dtype = describe(value.type)
            return Port(f"{HIDDEN}{number}", dtype, shape)

        def output(number: int, result: _Result) -> Port:
            is_public = result.user is not None and ops.name_of(result.user) == "func.return"
            return self._outputs[result.position] if is_public else hidden(number, result.value)

        taken = [self._inputs.get(value) or hidden(number, value) for number, value in enumerate(inputs)]
        set_ports(main, taken, [output(*each) for each in enumerate(results, len(inputs))])
        if STATE in self._main.attributes:
            main.attributes[STATE] = self._main.attributes[STATE]
        if symbols := symbols_in([*(size for value in inputs for size in shape_of(value)), *ops.sizes_in(main)]):
            whole, names = generality_of(self._module), [each.name for each in symbols]
            typical = {name: whole.typical[name] for name in names if name in whole.typical}
            serves_all = whole.serves_all and not any(name.startswith(COMPUTED) for name in names)
            put(leaf, GENERALITY, Generality(typical, (), serves_all))
        return leaf


def _number_in_order(module: ir.Module) -> None:
    main, leaves = main_of(module), {program.name_of(each): each for each in program.leaves_of(module)}
    declarations = functions(module)
    for number, call in enumerate(filter(program.is_leaf_call, program.walk(main))):
        old, name = get(call, "callee"), f"part{number}"
        put(call, "callee", ir.FlatSymbolRefAttr.get(name))
        for op, attribute in (declarations[old], "sym_name"), (leaves[old], LEAF):
            put(op, attribute, name)
            op.move_before(main)


def run(module: ir.Module) -> None:
    if program.has_host_ops(module) and any(each is module for each in program.leaves_of(module)):
        _Splitter(module).run()
        _number_in_order(module)
