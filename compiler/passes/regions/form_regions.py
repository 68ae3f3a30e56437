"""Groups ACL-friendly dispatches into maximal convex regions: no path leaves a region and comes back.

%a = call @conv(%x)
%b = call @pool(%a)         ->    %b = call @region_0(%x)
%c = call @cos(%b)                %c = call @cos(%b)
"""

import heapq
from collections import deque
from dataclasses import dataclass, field

from texelc.compiler.ir import ops
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.module import (
    body_of,
    callee_of,
    calls_in,
    create_call,
    create_function,
    create_return,
    functions,
    main_of,
)
from texelc.compiler.ir.rewriting import copy_op
from texelc.compiler.regions import acl
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir


@dataclass(eq=False)
class _Part:
    """A region, or one dispatch outside all regions."""

    calls: list[tuple[int, ir.OpView]]
    friendly: bool
    level: int
    """The most dispatches that are not friendly on any path to it."""
    successors: dict["_Part", None] = field(default_factory=dict)
    predecessors: dict["_Part", None] = field(default_factory=dict)
    merged: bool = False

    def absorb(self, other: "_Part") -> None:
        self.calls += other.calls
        other.merged = True
        for successor in other.successors:
            del successor.predecessors[other]
            _link(self, successor)
        for predecessor in other.predecessors:
            del predecessor.successors[other]
            _link(predecessor, self)


def _link(source: _Part, target: _Part) -> None:
    if source is not target:
        source.successors[target] = target.predecessors[source] = None


def _has_detour(source: _Part, target: _Part) -> bool:
    """Whether a path leads from `source` to `target` through some other part."""
    seen = {part for part in target.predecessors if part is not source}
    queue = deque(part for part in target.predecessors if part in seen)
    while queue:
        for part in queue.popleft().predecessors:
            if part is source:
                return True
            if part not in seen:
                seen.add(part)
                queue.append(part)
    return False


def _merge(parts: list[_Part], same_level: bool) -> bool:
    """Merges neighbouring friendly parts. Those of one level cannot have a detour that stays outside."""
    changed = False
    for part in parts:
        for source in list(part.predecessors):
            if part.merged or source.merged or not (part.friendly and source.friendly):
                continue
            if source.level == part.level if same_level else not _has_detour(source, part):
                part, smaller = sorted((part, source), key=lambda p: -len(p.calls))
                part.absorb(smaller)
                changed = True
    return changed


def _partition(module: ir.Module) -> list[_Part]:
    callees = functions(module)
    parts: dict[ir.Value, _Part] = {}
    for position, call in enumerate(calls_in(main_of(module))):
        reason = acl.rejection(Dispatch(callees[callee_of(call)]).ops)
        if reason:
            remark(call, f"outside the ACL regions: {reason}")
        sources = [parts[value] for value in call.operands if value in parts]
        level = max((source.level for source in sources), default=0) + bool(reason)
        part = _Part([(position, call)], not reason, level)
        parts.update(dict.fromkeys(call.results, part))
        for source in sources:
            _link(source, part)
    every = list(dict.fromkeys(parts.values()))
    while _merge(every, same_level=True):
        pass
    while _merge(every, same_level=False):
        pass
    return [part for part in every if not part.merged]


def _in_order(parts: list[_Part]) -> list[_Part]:
    for part in parts:
        part.calls.sort(key=lambda entry: entry[0])
    missing = {part: len(part.predecessors) for part in parts}
    ready = sorted((part.calls[0][0], part) for part in parts if not part.predecessors)
    ordered = []
    while ready:
        ordered.append(heapq.heappop(ready)[1])
        for successor in ordered[-1].successors:
            missing[successor] -= 1
            if not missing[successor]:
                heapq.heappush(ready, (successor.calls[0][0], successor))
    return ordered


def _outline(calls: list[ir.OpView], name: str, main: ir.OpView, terminator: ir.OpView) -> None:
    inside = {result for call in calls for result in call.results}
    members = set(calls)
    inputs = list(dict.fromkeys(value for call in calls for value in call.operands if value not in inside))
    results = [each for call in calls for each in call.results if not members.issuperset(ops.users(each))]
    types = [value.type for value in results]
    with ir.InsertionPoint(main):
        region = create_function(name, [value.type for value in inputs], types)
    put(region, "texelc.region", ir.UnitAttr.get())
    copies = dict(zip(inputs, body_of(region).arguments, strict=True))
    with ir.InsertionPoint(body_of(region)):
        for call in calls:
            copy_op(call, copies)
        create_return([copies[value] for value in results])
    with ir.InsertionPoint(terminator):
        for old, new in zip(results, create_call(name, inputs, types).results, strict=True):
            old.replace_all_uses_with(new)
    for call in reversed(calls):
        call.erase()


def run(module: ir.Module) -> None:
    main = main_of(module)
    terminator = body_of(main).operations[-1]
    count = 0
    for part in _in_order(_partition(module)):
        calls = [call for _, call in part.calls]
        if part.friendly:
            _outline(calls, f"region_{count}", main, terminator)
            count += 1
        else:
            calls[0].move_before(terminator)
