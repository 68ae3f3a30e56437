"""Forms one dispatch for each kernel: an anchor op with its pointwise and indexing neighbours.

    %c = nn.conv(%x, %w)
    %r = linalg.generic relu(%c)      ->    %r = call @dispatch_0(%x, %w)

An anchor first takes its epilogue, the consumers that use each of its elements once. What is left is computed where
it is read, if that costs little, or else becomes a dispatch with no anchor. Only anchors with no epilogue give
a dispatch several results, so no grouping can make a cycle.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from math import inf

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import fused_location, remark
from texelc.compiler.ir.module import (
    body_of,
    create_call,
    create_function,
    create_return,
    is_short_of_memory,
    main_of,
    ports_of,
)
from texelc.compiler.ir.rewriting import copy_op, erase_unused
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.ir.traits import Traits
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.custom import definition_of
from texelc.dialects.types import bits, describe, dtype_of, itemsize, shape_of
from texelc.runtime.format.plan import Port, Texture
from texelc.runtime.sizes.dim import lower, upper

MAX_OPS = 48
"""Bounds the size of a kernel and the depth of its views."""
MAX_INPUTS = 32
"""Drivers limit a kernel's arguments."""

_NOT_WORK = ("nn.weight", "nn.derive", "arith.constant", "tensor.empty", "func.return")


@dataclass(eq=False)
class _Node:
    op: ir.OpView
    position: int
    inputs: list[ir.Value]
    body: list[str]
    users: list["_Node"] = field(default_factory=list)
    is_output: bool = False
    is_read_in_words: bool = False
    """A product of bytes reads it, and would have to assemble its words if it were not stored."""
    groups: list["_Group"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return ops.name_of(self.op)

    @property
    def is_view(self) -> bool:
        """Whether it only changes indices."""
        return (
            self.name not in ("tensor.concat", "nn.norm", ops.RESULT) and not self.body and not ops.is_anchor(self.op)
        )

    @cached_property
    def cost(self) -> int:
        return ops.recompute_cost(self.op)

    @cached_property
    def widens(self) -> bool:
        """Whether it cheaply makes wider elements of bytes, so that its readers had better read the bytes."""
        large = [dtype_of(each) for each in self.inputs if shape_of(each) == shape_of(self.op.result)]
        return large == ["int8"] and bits(dtype_of(self.op.result)) > 8 and self.cost <= ops.MAX_RECOMPUTE_COST

    @property
    def keeps_words(self) -> bool:
        pads_space = self.name == "tensor.pad" and shape_of(self.op.result)[1] == shape_of(self.inputs[0])[1]
        return ops.only_moves(self.op) or (pads_space and all(user.name == "nn.conv" for user in self.users))

    def reads_once(self, value: ir.Value) -> bool:
        """Whether computing all of this op's result takes each element of `value` at most once."""
        if self.name == ops.GENERIC:
            broadcast = upper(ops.elements(value)) < upper(ops.elements(self.op.result))
            return not broadcast and value not in ops.gathered(self.op)
        return ops.traits_of(self.op).reads_once or not ops.is_anchor(self.op)

    def reads(self, value: ir.Value) -> float:
        """Returns how many elements of `value` one element of this op's result takes, at most."""
        if ops.is_anchor(self.op) or "scf.for" in self.body:
            return inf
        return [*self.op.operands, *ops.gathered(self.op)].count(value)


@dataclass(eq=False)
class _Group:
    root: _Node
    members: dict[_Node, bool] = field(default_factory=dict)
    """Each with whether its elements are computed more than once."""
    inputs: set[ir.Value] = field(default_factory=set)
    repeated_cost: int = 0
    evaluations: dict[_Node, float] = field(default_factory=dict)
    """So many elements of each member are computed, at most."""
    further: list[_Node] = field(default_factory=list)
    """The results after that of `root`."""

    @property
    def results(self) -> list[ir.Value]:
        return [node.op.result for node in (self.root, *self.further)]

    def add(self, node: _Node, repeated: bool = False) -> None:
        self.evaluations[node] = self._demand(node) or upper(ops.elements(node.op.result))
        self.members[node] = repeated
        self.inputs |= set(node.inputs)
        self.inputs -= {member.op.result for member in self.members}
        self.repeated_cost += node.cost if repeated and not node.is_view else 0
        node.groups.append(self)

    def has_room(self, node: _Node) -> bool:
        is_open = not ops.traits_of(self.root.op).is_custom and len(self.members) < MAX_OPS
        return is_open and len(self.inputs | set(node.inputs)) <= MAX_INPUTS

    def _demand(self, node: _Node) -> float:
        return sum(self.evaluations[user] * user.reads(node.op.result) for user in node.users if user in self.members)

    def repeats(self, node: _Node) -> bool:
        """Whether it would compute more elements of a node than that has. A downscale may skip most of them."""
        readers = [user for user in node.users if user in self.members]
        may_repeat = any(self.members[user] or not user.reads_once(node.op.result) for user in readers)
        return may_repeat and not self._demand(node) <= lower(ops.elements(node.op.result))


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
    for node in reversed(nodes.values()):
        if nn.BYTES in node.op.attributes or (node.is_read_in_words and node.keeps_words):
            for value in filter(nodes.__contains__, node.inputs):
                nodes[value].is_read_in_words = True
    return nodes


def _continues(node: _Node, inside: set[ir.Value], is_only_live: bool) -> bool:
    """Whether `node` can run on the accumulators. Elements may move only while a single value holds them."""
    if node.groups or ops.is_anchor(node.op) or "scf.for" in node.body:
        return False
    if node.name != ops.GENERIC:
        return node.name == "nn.reshape" or ops.is_crop(node.op)
    *maps, output = ops.axis_maps(node.op)
    used = {axes for value, axes in zip(node.op.operands, maps, strict=False) if value in inside}
    once = all(node.reads_once(value) for value in node.inputs if value in inside)
    return once and len(used) == 1 and (used == {output} or is_only_live)


def _keeps_channels(crop: _Node, anchor: Traits) -> bool:
    """Tells whether a crop leaves the vectors of a product whole."""
    before, after, axis = shape_of(crop.inputs[0]), shape_of(crop.op.result), anchor.channel_axis or 0
    return anchor.is_product and len(after) > 1 and before[axis] == after[axis]


def _feeds_gate(node: _Node, run: list[_Node]) -> bool:
    """Tells whether a node takes the even or the odd columns of a matmul, or of that with its bias, for a gate."""
    if node.groups or run[0].name != "nn.matmul" or nn.BYTES in run[0].op.attributes or ops.parity(node.op) is None:
        return False
    line = run[: [each.op.result for each in run].index(node.inputs[0]) + 1]
    is_straight = all(each.users == [after] and ops.is_pointwise(after.op) for each, after in pairwise(line))
    is_whole = all(shape_of(each.op.result) == shape_of(run[0].op.result) for each in line)
    return is_straight and is_whole and {ops.parity(each.op) for each in line[-1].users} == {0, 1}


def _with_epilogue(anchor: _Node, may_crop: bool) -> list[_Node]:
    """The longest run of consumers, in order, after which only the last one's result is still needed."""
    run, length = [anchor], 1
    inside, inputs = {anchor.op.result}, set(anchor.inputs)
    waiting = [(user.position, user) for user in anchor.users]
    traits = ops.traits_of(anchor.op)
    while waiting and len(run) < MAX_OPS // 2 and not run[-1].is_output:
        _, node = heapq.heappop(waiting)
        inputs |= set(node.inputs) - inside
        is_only_live = length == len(run) and not waiting
        moves = node.name != ops.GENERIC
        if not traits.takes_epilogue and not (node.name == "nn.reshape" and traits.takes_reshape):
            break
        if ops.is_crop(node.op) and not (may_crop and _keeps_channels(node, traits)):
            break
        continues = (is_only_live or not moves) and _continues(node, inside, is_only_live)
        if len(inputs) > MAX_INPUTS or not (continues or _feeds_gate(node, run)):
            break
        run.append(node)
        inside.add(node.op.result)
        length = length if waiting else len(run)
        waiting = sorted({*waiting, *((user.position, user) for user in node.users)})
    is_needlessly_wide = length > 1 and run[length - 1].widens and not run[length - 1].is_output
    return run[: length - is_needlessly_wide]


def _keeping_rows(run: list[_Node]) -> list[_Node]:
    """Cuts an epilogue before it interleaves the rows of a picture, as DepthToSpace does, so that it can be striped."""
    before, after = (shape_of(node.op.result) for node in (run[0], run[-1]))
    cuts = [number for number, node in enumerate(run) if node.name == "nn.reshape"]
    interleaves = len(before) == len(after) > 2 and before[2] != after[2]
    return run[: cuts[0]] if cuts and interleaves and ops.traits_of(run[0].op).stripes == "space" else run


def _further_results(anchor: _Node) -> list[_Node]:
    return sorted((user for user in anchor.users if user.name == ops.RESULT), key=lambda node: get(node.op, "number"))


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


def _obstacle(node: _Node, readers: list[_Group], nodes: dict[ir.Value, _Node]) -> str | None:
    """Returns why a node must be stored, or None if each of its readers can compute it as it reads."""
    if node.is_output:
        return "its result is an output of the model"
    if ops.PACKED in node.op.attributes:
        return "its reader wants it packed"
    if ops.STORED in node.op.attributes:
        return "its reader is a large product, which copies its operands"
    if "scf.for" in node.body:
        return "it has a loop"
    if not all(group.has_room(node) for group in readers):
        return "its reader is a custom op, or has as many ops or inputs as a kernel may"
    if node.is_read_in_words and not node.keeps_words:
        return "its reader takes four bytes at a time"
    if node.name == "nn.norm" and not all(any(each.name == "nn.matmul" for each in group.members) for group in readers):
        return "only a product computes a norm as it reads"
    if node.widens or ops.RECOMPUTE in node.op.attributes:
        return None
    repeated = any(group.repeats(node) for group in readers)
    if node.is_view:
        is_better_stored = repeated and _rearranges_stored_work(node, nodes)
        return "its reader takes each element several times" if is_better_stored else None
    if len(readers) != 1:
        return "several kernels read its result"
    if repeated and readers[0].repeated_cost + node.cost > ops.MAX_RECOMPUTE_COST:
        return "its reader takes each element several times, and it costs too much to repeat"
    return None


def _partition(nodes: dict[ir.Value, _Node], is_short: Callable[[int], bool]) -> list[_Group]:
    groups = []
    backwards = list(nodes.values())[::-1]
    for anchor in backwards:  # of two anchors that meet in one op, the later takes it
        if ops.is_anchor(anchor.op):
            may_need_stripes = is_short(4 * ops.elements(anchor.op.result))
            run = _with_epilogue(anchor, may_crop=not may_need_stripes)
            run = _keeping_rows(run) if may_need_stripes else run
            groups.append(_Group(run[-1]))
            groups[-1].further = _further_results(anchor)
            for node in run + groups[-1].further:
                groups[-1].add(node)
    for node in backwards:
        if node.groups:
            continue
        readers = list(dict.fromkeys(group for user in node.users for group in user.groups))
        if (obstacle := _obstacle(node, readers, nodes)) is None:
            for group in readers:
                group.add(node, group.repeats(node))
        else:
            if readers:
                remark(node.op, f"not fused into its reader: {obstacle}")
            if node.name == "nn.norm":
                del node.op.attributes[ops.RECOMPUTE]
            groups.append(_Group(node))
            groups[-1].add(node)
    return _paired(sorted(groups, key=lambda group: group.root.position))


def _is_pair(first: _Group, second: _Group) -> bool:
    """Tells whether two groups can be one. The first must have no reader before the second."""
    one, other = first.root, second.root
    if not ops.traits_of(one.op).pairs or one.name != other.name or first.further or second.further:
        return False
    alike = one.op.result.type == other.op.result.type and one.inputs[0].type == other.inputs[0].type
    is_unread = all(group.root.position > other.position for user in one.users for group in user.groups)
    return alike and is_unread and len(first.inputs | second.inputs) <= MAX_INPUTS


def _paired(groups: list[_Group]) -> list[_Group]:
    kept: list[_Group] = []
    waiting = None
    for group in groups:
        if waiting is not None and _is_pair(waiting, group):
            kept.remove(waiting)
            group.further = [waiting.root]
            for node, repeated in waiting.members.items():
                group.add(node, repeated)
        if ops.traits_of(group.root.op).pairs:
            waiting = group
        kept.append(group)
    return kept


def _is_rounded(port: Port) -> bool:
    """Tells whether a port's memory holds less than its tensor does."""
    return isinstance(port.layout, Texture) and itemsize(port.layout.dtype) < itemsize(port.dtype)


def _give_each_output_a_producer(main: ir.OpView) -> None:
    """Copies an output that is an input, a constant or an earlier output, or that its readers would find rounded."""
    terminator, seen = body_of(main).operations[-1], set()
    ports = ports_of(main, "outputs", [describe(value.type) for value in terminator.operands])
    for position, (value, port) in enumerate(zip(terminator.operands, ports, strict=True)):
        is_computed = ops.name_of(value.owner) not in ("", *_NOT_WORK)
        is_shared = value in seen or (_is_rounded(port) and len(list(value.uses)) > 1)
        if ops.elements(value) and (is_shared or not is_computed):
            with ir.InsertionPoint(terminator):
                terminator.operands[position] = tensors.pointwise(lambda x: x, Tensor.of(value)).value
        seen.add(terminator.operands[position])


def _name_every_result(block: ir.Block) -> None:
    """Gives each further output of a custom op one `nn.result`: its kernel writes even those that nothing reads."""
    for op in [op for op in block.operations if isinstance(op, nn.CustomOp)]:
        old = [user for user in ops.users(op.result) if isinstance(user, nn.ResultOp)]
        with ir.InsertionPoint.after(op), op.location:
            outputs = list(enumerate(definition_of(op).outputs))[1:]
            new = {n: tensors.result(Tensor.of(op.result), n, each.shape, each.dtype) for n, each in outputs}
        for user in old:
            user.result.replace_all_uses_with(new[get(user, "number")].value)
            user.erase()


def _outline(group: _Group, name: str, main: ir.OpView) -> tuple[list[ir.Value], ir.Location]:
    members = sorted(group.members, key=lambda node: node.position)
    inputs = list(dict.fromkeys(value for node in members for value in node.inputs if value in group.inputs))
    if is_custom := ops.traits_of(group.root.op).is_custom:  # it may want one tensor in two layouts
        inputs = ops.gathered(group.root.op)
    location = fused_location(node.op for node in sorted(members, key=lambda node: not ops.is_anchor(node.op)))
    with ir.InsertionPoint(main), location:
        body = body_of(create_function(name, [value.type for value in inputs], [each.type for each in group.results]))
        copies = dict(zip(inputs, body.arguments, strict=True))
        with ir.InsertionPoint(body):
            for node in members:
                copy_op(node.op, copies)
            create_return([copies[each] for each in group.results])
    for number, operand in enumerate(ops.nested(copies[group.root.op.result].owner) if is_custom else ()):
        operand.operands[0] = body.arguments[number]
    return inputs, location


def run(module: ir.Module) -> None:
    main = main_of(module)
    block = body_of(main)
    erase_unused(block)
    _name_every_result(block)
    _give_each_output_a_producer(main)
    groups = _partition(_graph(block), partial(is_short_of_memory, module))
    outlined = [_outline(group, f"dispatch_{number}", main) for number, group in enumerate(groups)]
    for number in reversed(range(len(groups))):  # a call is made before the values it reads are replaced
        group, (inputs, location) = groups[number], outlined[number]
        with ir.InsertionPoint(group.root.op), location:
            call = create_call(f"dispatch_{number}", inputs, [each.type for each in group.results])
        for old, new in zip(group.results, call.results, strict=True):
            old.replace_all_uses_with(new)
    erase_unused(block)
