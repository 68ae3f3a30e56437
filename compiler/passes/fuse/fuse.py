"""Forms one dispatch for each kernel: an anchor op with its pointwise and indexing neighbours.

    %c = nn.conv(%x, %w)
    %r = linalg.generic relu(%c)      ->    %r = call @dispatch_0(%x, %w)

An anchor first takes its epilogue, the consumers that use each of its elements once. What is left is computed where
it is read, if that costs little, or else becomes a dispatch with no anchor. A dispatch has one result, so no grouping
can make a cycle.
"""

import heapq
from dataclasses import dataclass, field
from functools import cached_property

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import fused_location
from texelc.compiler.ir.module import body_of, create_call, create_function, create_return, main_of
from texelc.compiler.ir.rewriting import copy_op, erase_unused
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.bindings import ir

MAX_OPS = 48
"""Bounds the size of a kernel and the depth of its views."""
MAX_INPUTS = 32
"""Drivers limit a kernel's arguments."""

_NOT_WORK = ("nn.weight", "nn.derive", "arith.constant", "tensor.empty", "func.return")
_NO_EPILOGUE = ("nn.scatter", ops.CUSTOM)


@dataclass(eq=False)
class _Node:
    op: ir.OpView
    position: int
    inputs: list[ir.Value]
    body: list[str]
    users: list["_Node"] = field(default_factory=list)
    is_output: bool = False
    groups: list["_Group"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return ops.name_of(self.op)

    @property
    def is_view(self) -> bool:
        """Whether it only changes indices."""
        return self.name != "tensor.concat" and not self.body and not ops.is_anchor(self.op)

    @cached_property
    def cost(self) -> int:
        return ops.recompute_cost(self.op)

    def reads_once(self, value: ir.Value) -> bool:
        """Whether computing all of this op's result takes each element of `value` at most once."""
        if self.name == ops.GENERIC:
            broadcast = ops.elements(value) < ops.elements(self.op.result)
            return not broadcast and value not in ops.gathered(self.op)
        return self.name in ("nn.softmax", "nn.norm") or not ops.is_anchor(self.op)


@dataclass(eq=False)
class _Group:
    root: _Node
    members: dict[_Node, bool] = field(default_factory=dict)
    """Each with whether its elements are computed more than once."""
    inputs: set[ir.Value] = field(default_factory=set)
    repeated_cost: int = 0

    def add(self, node: _Node, repeated: bool = False) -> None:
        self.members[node] = repeated
        self.inputs |= set(node.inputs)
        self.inputs -= {member.op.result for member in self.members}
        self.repeated_cost += node.cost if repeated and not node.is_view else 0
        node.groups.append(self)

    def has_room(self, node: _Node) -> bool:
        is_open = self.root.name != ops.CUSTOM and len(self.members) < MAX_OPS
        return is_open and len(self.inputs | set(node.inputs)) <= MAX_INPUTS

    def repeats(self, node: _Node) -> bool:
        readers = [user for user in node.users if user in self.members]
        return any(self.members[user] or not user.reads_once(node.op.result) for user in readers)


def _graph(block: ir.Block) -> dict[ir.Value, _Node]:
    nodes: dict[ir.Value, _Node] = {}
    for position, op in enumerate(block.operations):
        if ops.name_of(op) not in _NOT_WORK:
            node = nodes[op.result] = _Node(op, position, ops.tensor_inputs(op), ops.body_names(op))
            for value in node.inputs:
                if value in nodes:
                    nodes[value].users.append(node)
    for value in block.operations[-1].operands:
        if value in nodes:
            nodes[value].is_output = True
    return nodes


def _continues(node: _Node, inside: set[ir.Value], is_only_live: bool) -> bool:
    """Whether `node` can run on the accumulators. Elements may move only while a single value holds them."""
    if node.groups or ops.is_anchor(node.op) or "scf.for" in node.body:
        return False
    if node.name != ops.GENERIC:
        return node.name == "nn.reshape"
    *maps, output = ops.axis_maps(node.op)
    used = {axes for value, axes in zip(node.op.operands, maps, strict=False) if value in inside}
    once = all(node.reads_once(value) for value in node.inputs if value in inside)
    return once and len(used) == 1 and (used == {output} or is_only_live)


def _with_epilogue(anchor: _Node) -> list[_Node]:
    """The longest run of consumers, in order, after which only the last one's result is still needed."""
    run, length = [anchor], 1
    inside, inputs = {anchor.op.result}, set(anchor.inputs)
    waiting = [(user.position, user) for user in anchor.users]
    while waiting and len(run) < MAX_OPS // 2 and not run[-1].is_output and anchor.name not in _NO_EPILOGUE:
        _, node = heapq.heappop(waiting)
        inputs |= set(node.inputs) - inside
        is_only_live = length == len(run) and not waiting
        moves = node.name == "nn.reshape"
        if len(inputs) > MAX_INPUTS or (moves and not is_only_live) or not _continues(node, inside, is_only_live):
            break
        run.append(node)
        inside.add(node.op.result)
        length = length if waiting else len(run)
        waiting = sorted({*waiting, *((user.position, user) for user in node.users)})
    return run[:length]


def _rearranges_stored_work(node: _Node, nodes: dict[ir.Value, _Node]) -> bool:
    """Whether a view only reorders a result that will be stored anyway, and so is better applied at that store."""
    for _ in range(MAX_OPS):
        source = nodes.get(node.inputs[0]) if node.inputs else None
        if source is None or source.groups or len(source.users) > 1 or source.is_output:
            return False
        if ops.elements(source.op.result) != ops.elements(node.op.result):
            return False
        if not source.is_view:
            return source.cost > ops.MAX_RECOMPUTE_COST
        node = source
    return False


def _can_inline(node: _Node, readers: list[_Group], nodes: dict[ir.Value, _Node]) -> bool:
    if node.is_output or "scf.for" in node.body or not all(group.has_room(node) for group in readers):
        return False
    repeated = any(group.repeats(node) for group in readers)
    if node.is_view:
        return not (repeated and _rearranges_stored_work(node, nodes))
    return len(readers) == 1 and not (repeated and readers[0].repeated_cost + node.cost > ops.MAX_RECOMPUTE_COST)


def _partition(nodes: dict[ir.Value, _Node]) -> list[_Group]:
    groups = []
    backwards = list(nodes.values())[::-1]
    for anchor in backwards:  # of two anchors that meet in one op, the later takes it
        if ops.is_anchor(anchor.op):
            run = _with_epilogue(anchor)
            groups.append(_Group(run[-1]))
            for node in run:
                groups[-1].add(node)
    for node in backwards:
        if node.groups:
            continue
        readers = list(dict.fromkeys(group for user in node.users for group in user.groups))
        if _can_inline(node, readers, nodes):
            for group in readers:
                group.add(node, group.repeats(node))
        else:
            groups.append(_Group(node))
            groups[-1].add(node)
    return sorted(groups, key=lambda group: group.root.position)


def _give_each_output_a_producer(terminator: ir.OpView) -> None:
    """Copies an output that is an input, a constant or an earlier output."""
    seen = set()
    for position, value in enumerate(terminator.operands):
        is_computed = ops.name_of(value.owner) not in ("", *_NOT_WORK)
        if ops.elements(value) and (value in seen or not is_computed):
            with ir.InsertionPoint(terminator):
                terminator.operands[position] = tensors.pointwise(lambda x: x, Tensor.of(value)).value
        seen.add(value)


def _outline(group: _Group, name: str, main: ir.OpView) -> tuple[list[ir.Value], ir.Location]:
    members = sorted(group.members, key=lambda node: node.position)
    inputs = list(dict.fromkeys(value for node in members for value in node.inputs if value in group.inputs))
    if is_custom := group.root.name == ops.CUSTOM:  # it may want one tensor in two layouts
        inputs = ops.gathered(group.root.op)
    location = fused_location(node.op for node in sorted(members, key=lambda node: not ops.is_anchor(node.op)))
    with ir.InsertionPoint(main), location:
        body = body_of(create_function(name, [value.type for value in inputs], [group.root.op.result.type]))
        copies = dict(zip(inputs, body.arguments, strict=True))
        with ir.InsertionPoint(body):
            for node in members:
                copy_op(node.op, copies)
            create_return([copies[group.root.op.result]])
    for number, operand in enumerate(ops.nested(copies[group.root.op.result].owner) if is_custom else ()):
        operand.operands[0] = body.arguments[number]
    return inputs, location


def run(module: ir.Module) -> None:
    main = main_of(module)
    block = body_of(main)
    erase_unused(block)
    _give_each_output_a_producer(block.operations[-1])
    groups = _partition(_graph(block))
    outlined = [_outline(group, f"dispatch_{number}", main) for number, group in enumerate(groups)]
    for number in reversed(range(len(groups))):  # a call is made before the values it reads are replaced
        root, (inputs, location) = groups[number].root.op, outlined[number]
        with ir.InsertionPoint(root), location:
            root.result.replace_all_uses_with(create_call(f"dispatch_{number}", inputs, [root.result.type]).result)
    erase_unused(block)
