"""Keeps the weights that exceed `weight_budget` on the host, and uploads each just before it is needed.

    call @a(%x, %t)                 %slot = mem.alloc
    call @b(%t, %w, %y)      ->     mem.prefetch(%w, %slot)
                                    call @a(%x, %t)
                                    call @b(%t, %slot, %y)

An upload starts while the previous reader of streamed weights still runs, so the two need a buffer each. Where the
budget has no room for both, it starts afterwards. What room is left keeps the smallest weights on the device.
All leaves share those, and the buffers for the uploads.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from texelc.compiler.builder.rounding import aligned
from texelc.compiler.ir import program
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.diagnostics import node_name, remark
from texelc.compiler.ir.module import body_of, options_of, target_of
from texelc.compiler.ir.rewriting import erase_unused
from texelc.compiler.memory import placement
from texelc.compiler.memory.live_ranges import LiveRange, Moment, moments_of
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.common.errors import OptionError
from texelc.runtime.format.target import Target

_Key = tuple[Hashable, ir.Type]
"""Packs of one constant to one type are one weight on the device, in whichever leaf."""
_Uses = dict[int, dict[_Key, ir.Value]]
"""The packed constants that each moment reads, one of each weight."""


@dataclass(frozen=True)
class _Streaming:
    slots: list[list[LiveRange]]
    """For each upload of each leaf, the constant, from the moment at which it starts to the moment that reads it."""
    size: int
    """Its `weight_bytes`."""


def _identity(constant: ir.Value) -> Hashable:
    op = constant.owner
    return constant.type, *(op.attributes[name] for name in op.attributes), *map(_identity, op.operands)


def _key(pack: ir.Value) -> _Key:
    return _identity(pack.owner.input), pack.type


def _packs(moment: Moment) -> list[ir.Value]:
    operands = dict.fromkeys(operand for call in moment for operand in call.operands)
    return [operand for operand in operands if isinstance(operand.owner, mem.PackOp) and mem.size_of(operand)]


def _load(packs: Sequence[ir.Value], target: Target) -> int:
    return sum(aligned(mem.size_of(pack), target.alignment) for pack in packs)


def _slots(uses: _Uses, resident: dict[_Key, int], room: int, target: Target) -> list[LiveRange]:
    """Two neighbours overlap if together they take at most `room` bytes."""
    rests = ((time, [pack for key, pack in packs.items() if key not in resident]) for time, packs in uses.items())
    streamed, slots = {time: rest for time, rest in rests if rest}, []
    for previous, time in pairwise([0, *streamed]):
        fits = _load([*streamed.get(previous, ()), *streamed[time]], target) <= room
        start = previous if fits else min(previous + 1, time)
        slots += [LiveRange(pack, mem.layout_of(pack), start, time) for pack in streamed[time]]
    return slots


def _streaming(uses: Sequence[_Uses], resident: dict[_Key, int], room: int, target: Target) -> _Streaming:
    slots = [_slots(each, resident, room, target) for each in uses]
    return _Streaming(slots, sum(resident.values()) + max(placement.arenas(each, target).size for each in slots))


def _choose(uses: Sequence[_Uses], weights: dict[_Key, int], budget: int, target: Target) -> _Streaming:
    """The most overlap that fits, then the most resident weights. If nothing fits, the smallest."""
    room = budget
    while (best := _streaming(uses, {}, room, target)).size > budget and room:
        room = room * 7 // 8 if room > budget // 4 else 0
    smallest_first = sorted(weights.items(), key=lambda entry: entry[1])
    fitting, too_many = 0, len(weights) if best.size <= budget else 0
    while too_many - fitting > 1:
        count = (fitting + too_many) // 2
        if (tried := _streaming(uses, dict(smallest_first[:count]), room, target)).size <= budget:
            fitting, best = count, tried
        else:
            too_many = count
    return best


def _upload(slot: LiveRange, moments: Sequence[Moment]) -> None:
    with ir.InsertionPoint(moments[slot.first][0]), slot.memory.owner.location:
        buffer = mem.AllocOp(slot.memory.type).output
        mem.PrefetchOp(slot.memory, buffer)
    readers = set(moments[slot.last])
    for pack in _packs(moments[slot.last]):
        if _key(pack) == _key(slot.memory):
            for use in [use for use in pack.uses if use.owner in readers]:
                use.owner.operands[use.operand_number] = buffer


def run(module: ir.Module) -> None:
    target, budget = target_of(module), options_of(module).weight_budget
    if budget is None:
        return
    flows = list(map(Dataflow, program.leaves_of(module)))
    moments = [moments_of(flow.main) for flow in flows]
    uses = [{time: {_key(pack): pack for pack in _packs(each)} for time, each in enumerate(own)} for own in moments]
    weights = {key: mem.size_of(pack) for own in uses for packs in own.values() for key, pack in packs.items()}
    if sum(weights.values()) <= budget:
        return
    streaming = _choose(uses, weights, budget, target)
    if streaming.size > budget:
        needed = min(streaming.size, sum(weights.values()))
        loads = (list(packs.values()) for own in uses for packs in own.values())
        heaviest = max(max(loads, key=lambda packs: _load(packs, target)), key=mem.size_of)
        raise OptionError(
            f"weight_budget of {format_size(budget)} is too small: the smallest plan needs {format_size(needed)} "
            f'({needed} bytes), peaking at "{node_name(heaviest.owner)}"'
        )
    for flow, own, slots in zip(flows, moments, streaming.slots, strict=True):
        flow.reorder(flow.calls)
        for slot in slots:
            _upload(slot, own)
        for time in dict.fromkeys(slot.last for slot in slots if 0 < slot.first == slot.last):
            remark(own[time][0], "it waits for its weights: weight_budget has no room to upload them earlier")
        erase_unused(body_of(flow.main))
