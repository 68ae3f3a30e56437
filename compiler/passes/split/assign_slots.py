"""Gives a slot to each tensor that passes between parts. Those whose lives do not meet share one.

    %a = call @part0(%x)    ->    %a = call @part0(%x) {texelc.slots = [2]}

The ports have the first slots. A tensor that leaves a branch or enters a loop is written straight to the slot of its
destination. Under a `memory_budget` each slot gets a limit, and the parts must do with the rest.
"""

from dataclasses import dataclass, field

from texelc.compiler.ir import ops, program
from texelc.compiler.ir.module import SLOT_LIMITS, body_of, generality_of, main_of, options_of
from texelc.dialects import host
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, itemsize
from texelc.dialects.typical import typical
from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.common.errors import OptionError
from texelc.runtime.format.ranges import COMPUTED
from texelc.runtime.sizes.dim import NotGeneral, Size, is_open, symbols_in, text_of, upper

SHARE_OF_BUDGET = 4
"""The slots whose sizes depend on data may take one part in so many of the budget that the others leave."""


@dataclass(eq=False)
class _Life:
    """Some tensors that must lie in one slot, from the host's op number `first` to `last`."""

    first: int
    last: int
    sizes: list[Size] = field(default_factory=list)
    values: list[ir.Value] = field(default_factory=list)


def _tensors(values: ir.OpResultList) -> list[ir.Value]:
    return [each for each in values if isinstance(each.type, ir.RankedTensorType)]


def _ends_turn(carry: ir.OpView) -> bool:
    (user,) = ops.users(carry.result)
    return ops.name_of(user) == "scf.yield" and user.operation.parent.name == "scf.while"


def _destination(value: ir.Value) -> ir.Value:
    """Returns the last of the tensors that lie where this one does."""
    if isinstance(value.owner, ir.Block):
        loop = value.owner.owner
        return value if ops.name_of(loop) == "func.func" else _destination(loop.results[value.arg_number])
    for use in value.uses:
        name, user = ops.name_of(use.owner), use.owner
        if name in ("scf.while", "host.append") and (name == "scf.while" or not use.operand_number):
            return _destination(user.results[use.operand_number])
        if name == "scf.yield":
            return _destination(user.operation.parent.results[use.operand_number])
        if name == "host.carry" and not _ends_turn(user):  # A turn still reads the old tensor as it writes the new one.
            return _destination(user.result)
    return value


def _lives(main: ir.OpView) -> dict[ir.Value, _Life]:
    listed = list(program.walk(main))
    times = {op: time for time, op in enumerate(listed)}
    loops = [(times[op], times[op] + len(list(program.walk(op)))) for op in listed if ops.name_of(op) == "scf.while"]
    lives: dict[ir.Value, _Life] = {}
    for time, op in enumerate(listed):
        for value in (*_tensors(op.results), *_tensors(op.operands)):
            life = lives.setdefault(_destination(value), _Life(time, time))
            life.last = max([life.last, time, *(end for start, end in loops if life.first <= start <= time <= end)])
        for value in _tensors(op.results):
            lives[_destination(value)].values.append(value)
            lives[_destination(value)].sizes.append(ops.elements(value) * itemsize(dtype_of(value)))
    return lives


def _shared(lives: list[_Life]) -> list[list[_Life]]:
    """Deals the lives to slots. One of an open size shares only with those of the same formula."""

    def kind(life: _Life) -> set[str]:
        return {text_of(size) for size in life.sizes if is_open(size)}

    slots: list[list[_Life]] = []
    for life in lives:
        free = (own for own in slots if own[-1].last < life.first and kind(own[-1]) == kind(life))
        own_size = max(map(upper, life.sizes))
        if slot := min(free, key=lambda own: abs(max(map(upper, own[-1].sizes)) - own_size), default=None):
            slot.append(life)
        else:
            slots.append([life])
    return slots


def _limits(module: ir.Module, slots: list[list[Size]], budget: int) -> list[int]:
    """A slot gets all that it may need, unless that is open and the plan need not serve it all."""

    def is_elastic(sizes: list[Size]) -> bool:
        serves_all = generality_of(module).serves_all
        return any(each.name.startswith(COMPUTED) or not serves_all for each in symbols_in(sizes))

    most, usual = ([max(map(measure, sizes)) for sizes in slots] for measure in (upper, typical))
    elastic = [number for number, sizes in enumerate(slots) if is_elastic(sizes)]
    rigid, expected = sum(most) - sum(most[number] for number in elastic), sum(usual[number] + 1 for number in elastic)
    if rigid > budget:
        raise OptionError(
            f"memory_budget of {format_size(budget)} is too small: the tensors that pass between the plan's parts "
            f"alone need {format_size(rigid)} ({rigid} bytes)"
        )
    if rigid + expected > budget + len(elastic):
        raise NotGeneral("at its usual sizes, the tensors that pass between its parts exceed the memory_budget")
    share = max(expected, (budget - rigid) // SHARE_OF_BUDGET)
    return [min(own, share * (usual[n] + 1) // expected) if n in elastic else own for n, own in enumerate(most)]


def run(module: ir.Module) -> None:
    if not program.has_host_ops(module):
        return
    main = main_of(module)
    ports = [*body_of(main).arguments, *body_of(main).operations[-1].operands]
    lives = _lives(main)
    numbers = {value: number for number, port in enumerate(ports) if port in lives for value in lives.pop(port).values}
    slots = _shared(list(lives.values()))
    numbers |= {value: number for number, own in enumerate(slots, len(ports)) for life in own for value in life.values}
    for op in program.walk(main):
        if results := _tensors(op.results):
            put(op, host.SLOTS, [numbers[each] for each in results])
    if (budget := options_of(module).memory_budget) is not None:
        sizes = [[size for life in own for size in life.sizes] for own in slots]
        put(module.operation, SLOT_LIMITS, _limits(module, sizes, budget))
