"""Joins runs of layers inside a region into one dispatch each, where that is faster or saves needed memory.

    %a = call @expand(%x)
    %b = call @depthwise(%a)        ->    %c = call @expand_depthwise_project(%x)
    %c = call @project(%b, %x)

The target's cost model weighs the halos that each tile computes again against the traffic and the launches saved.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from texelc.compiler.builder.summation import SERIAL_PRODUCTS
from texelc.compiler.chains import eligibility
from texelc.compiler.ir import ops
from texelc.compiler.ir.diagnostics import fused_location, remark
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.module import (
    body_of,
    callee_of,
    calls_in,
    create_call,
    create_function,
    create_return,
    functions,
    is_short_of_memory,
    is_turned_off,
    main_of,
    options_of,
    target_of,
)
from texelc.compiler.ir.rewriting import copy_op
from texelc.compiler.kernels.layers import costs, runs
from texelc.compiler.kernels.tiles.units import units_of
from texelc.dialects import nn
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, shape_of
from texelc.dialects.typical import estimating
from texelc.runtime.common.byte_counts import format_size

MARGIN = 0.95
"""One kernel must promise so much less time than its layers apart, since the estimates are rough."""
MARGIN_FOR_MEMORY = 1.5
"""Where memory is short it may take so much longer, since stripes would cost more."""
MAX_INPUTS = 32
_LONGEST = 3
COSTLY_MATH = {"math.exp", "math.tanh", "math.erf"}
"""Between two layers, these would make a mobile GPU spill registers."""


def _is_pointwise(op: ir.OpView, operand: ir.Value) -> bool:
    """Tells whether an op uses each element of `operand` just where it lies."""
    if ops.name_of(op) != ops.GENERIC or shape_of(op.result) != shape_of(operand) or operand in ops.gathered(op):
        return False
    *maps, output = ops.axis_maps(op)
    return all(axes == output for value, axes in zip(op.operands, maps, strict=False) if value == operand)


def _has_weights(dispatch: Dispatch, constants: set[ir.Value]) -> bool:
    """Tells whether it is a pool, or a product whose weight is constant."""
    if dispatch.anchor is None or dispatch.traits.stripes not in ("space", "rows") or dispatch.has_loops:
        return False
    if not dispatch.traits.is_product:
        return True
    if dispatch.norm is not None or dispatch.has_gate:
        return False
    weight = dispatch.anchor.operands[1]
    is_packed = isinstance(weight.owner, nn.DequantizeOp) and runs.is_window(dispatch.anchor)
    return constants.issuperset(weight.owner.operands if is_packed else [weight])


def _feeds_anchor(dispatch: Dispatch, tensor: ir.Value) -> bool:
    """Tells whether `tensor` becomes the anchor's input through pointwise ops alone, and nothing else reads it."""
    while len(users := ops.users(tensor)) == 1:
        if users[0] == dispatch.anchor:
            return list(users[0].operands).count(tensor) == 1 and users[0].operands[0] == tensor
        if ops.is_anchor(users[0]) or not _is_pointwise(users[0], tensor):
            return False
        tensor = users[0].result
    return False


@dataclass(frozen=True)
class _Verdict:
    calls: Sequence[ir.OpView]
    gain: float
    """This is in nanoseconds, and positive if the calls are to be joined."""
    reason: str


class _Region:
    def __init__(self, module: ir.Module, callees: Mapping[str, ir.OpView], outer_call: ir.OpView) -> None:
        self._target, self._options, function = target_of(module), options_of(module), callees[callee_of(outer_call)]
        self._dispatches = {call: Dispatch(callees[callee_of(call)]) for call in calls_in(function)}
        given = zip(body_of(function).arguments, outer_call.operands, strict=True)
        self._constants = {argument for argument, operand in given if nn.is_constant(operand)}
        self._module, self._launch_ns = module, eligibility.launch_nanoseconds(module)

    def _is_layer(self, call: ir.OpView) -> bool:
        dispatch = self._dispatches[call]
        given = zip(dispatch.arguments, call.operands, strict=True)
        return _has_weights(dispatch, {argument for argument, operand in given if operand in self._constants})

    def _next(self, call: ir.OpView) -> ir.OpView | None:
        """Returns the layer that alone reads a layer's result, as the input of its anchor."""
        uses = list(call.results[0].uses)
        if len(uses) != 1 or (reader := uses[0].owner) not in self._dispatches or not self._is_layer(reader):
            return None
        keeps_places = all(_is_pointwise(*step) for step in self._dispatches[call].epilogue)
        dispatch = self._dispatches[reader]
        return reader if keeps_places and _feeds_anchor(dispatch, dispatch.arguments[uses[0].operand_number]) else None

    def paths(self) -> Iterator[list[ir.OpView]]:
        """Yields the longest lines of layers in which each feeds only the next."""
        following = {call: self._next(call) for call in self._dispatches if self._is_layer(call)}
        followers = set(following.values())
        for start in (call for call in following if call not in followers):
            path = [start]
            while (call := following[path[-1]]) is not None:
                path.append(call)
            yield path

    def _obstacle(self, calls: Sequence[ir.OpView], anchors: Sequence[ir.OpView]) -> str | None:
        with estimating(False):
            obstacle = runs.obstacle(anchors)
        if obstacle:
            return obstacle
        if not all(nn.BYTES in op.attributes or dtype_of(op.result) in ("float32", "float16") for op in anchors):
            return "a layer computes neither on floats nor on bytes"
        if len({nn.BYTES in op.attributes for op in anchors if not runs.is_window(op)}) > 1:
            return "one product is of bytes, and the other of floats"
        run, budget = runs.Run.of(anchors), self._options.weight_budget
        if run.channels > SERIAL_PRODUCTS or sum(len(call.operands) for call in calls) > MAX_INPUTS:
            return "its sums are too long, or its inputs too many, for one kernel"
        if budget is not None and 4 * run.weights > budget // 4:
            return "its weights would take much of the weight_budget at once"
        return None

    def judge(self, calls: Sequence[ir.OpView]) -> _Verdict:
        anchors: list = [self._dispatches[call].anchor for call in calls]
        if obstacle := self._obstacle(calls, anchors):
            return _Verdict(calls, -1, obstacle)
        run, options = runs.Run.of(anchors), self._options
        model, in_halves = costs.Model(run, self._target), options.precision == "fp16"
        element_bytes = 1 if run.per_term > 1 else 2 if in_halves or dtype_of(anchors[0].result) == "float16" else 4
        units = units_of(self._target) if element_bytes < 4 else []  # A run does not use them.
        speed = units[-1].speedup if units else 1.0
        saved = sum(run.inner_elements) * element_bytes
        apart = (
            model.nanoseconds_apart() / speed + 2 * saved / self._target.bandwidth_gbs + len(calls) * self._launch_ns
        )
        with estimating(False):
            is_short = is_short_of_memory(self._module, sum(runs.Run.of(anchors).inner_elements) * element_bytes)
        names = (name for call in calls for op in self._dispatches[call].ops for name in ops.body_names(op))
        if self._target.kind == "mobile" and not is_short and not COSTLY_MATH.isdisjoint(names):
            return _Verdict(calls, -1, "its activations would take more registers than a mobile GPU has")
        allowed = apart * (MARGIN_FOR_MEMORY if is_short else MARGIN)
        if (least := model.least_nanoseconds() + self._launch_ns) >= allowed:  # This spares the search for a config.
            return _Verdict(calls, -1, f"it would take over {least / 1e3:.0f} µs in place of {apart / 1e3:.0f}")
        if not (configs := costs.ranked(run, self._target)):
            return _Verdict(calls, -1, "no tile fits in the target's local memory")
        joined = model.nanoseconds(configs[0]) + self._launch_ns
        gain, figures = allowed - joined, f"an estimated {joined / 1e3:.0f} µs in place of {apart / 1e3:.0f}"
        if gain <= 0:
            return _Verdict(calls, gain, f"it would take {figures}")
        return _Verdict(calls, gain, f"{format_size(saved)} of tensors stay in the kernel, which takes {figures}")

    def choose(self, path: Sequence[ir.OpView]) -> list[_Verdict]:
        """Cuts a line of layers into the runs that gain most together, and says why the others stay apart."""
        best: list[tuple[float, list[_Verdict]]] = [(0, [])]
        refusals: dict[ir.OpView, _Verdict] = {}
        for end in range(1, len(path) + 1):
            verdicts = {n: self.judge(path[end - n : end]) for n in range(2, min(end, _LONGEST) + 1)}
            ways = [(best[-n][0] + each.gain, [*best[-n][1], each]) for n, each in verdicts.items() if each.gain > 0]
            best.append(max([best[-1], *ways], key=lambda way: way[0]))
            if verdicts and verdicts[2].gain <= 0:
                refusals[path[end - 2]] = verdicts[2]
        joined = {call for verdict in best[-1][1] for call in verdict.calls}
        for call, verdict in refusals.items():
            if call not in joined:
                remark(call, f"not in one kernel with the next layer: {verdict.reason}")
        return [replace(verdict, calls=[*self._producers(verdict.calls[0]), *verdict.calls]) for verdict in best[-1][1]]

    def _producers(self, call: ir.OpView) -> list[ir.OpView]:
        """Returns the pointwise dispatch that makes a run's input, if any. A CPU computes that as it copies a tile."""
        dispatch = self._dispatches[call]
        if self._target.kind != "cpu" or runs.is_window(dispatch.anchor):
            return []
        given = zip(dispatch.arguments, call.operands, strict=True)
        inputs = (each for argument, each in given if _feeds_anchor(dispatch, argument) and len(list(each.uses)) == 1)
        for maker in (each.owner for each in inputs if each.owner in self._dispatches):
            if (
                not self._dispatches[maker].anchor
                and not self._dispatches[maker].has_loops
                and len(maker.operands) == 1
            ):
                return [maker]
        return []


def _join(verdict: _Verdict, callees: Mapping[str, ir.OpView]) -> None:
    calls, last = verdict.calls, verdict.calls[-1]
    inner = {call.results[0] for call in calls}
    inputs = list(dict.fromkeys(value for call in calls for value in call.operands if value not in inner))
    name, types, location = f"{callee_of(last)}_joined", [last.results[0].type], fused_location(calls)
    with ir.InsertionPoint(callees[callee_of(last)]), location:
        body = body_of(create_function(name, [value.type for value in inputs], types))
    values = dict(zip(inputs, body.arguments, strict=True))
    with ir.InsertionPoint(body), location:
        for call in calls:
            dispatch = Dispatch(callees[callee_of(call)])
            copies = dict(zip(dispatch.arguments, map(values.__getitem__, call.operands), strict=True))
            for op in dispatch.ops:
                copy_op(op, copies)
            values[call.results[0]] = copies[dispatch.result]
        create_return([values[last.results[0]]])
    with ir.InsertionPoint(last), location:
        joined = create_call(name, inputs, types)
    remark(joined, f"{len(calls)} launches are one: {verdict.reason}")
    last.results[0].replace_all_uses_with(joined.results[0])
    for call in reversed(calls):
        function = callees[callee_of(call)]
        call.erase()
        function.erase()


def run(module: ir.Module) -> None:
    if is_turned_off(module, "layers"):
        return
    callees = functions(module)
    outer = [call for call in calls_in(main_of(module)) if "texelc.region" in callees[callee_of(call)].attributes]
    for call in outer:
        region = _Region(module, callees, call)
        paths = [path for path in region.paths() if len(path) > 1]
        with estimating():
            verdicts = [verdict for path in paths for verdict in region.choose(path)]
        for verdict in verdicts:
            _join(verdict, callees)
