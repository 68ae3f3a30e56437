"""Branches and loops. What is known at compile time picks a branch, or unrolls a short loop. The host does the rest."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from texelc.compiler.importer.lowering import flow, repetition, values
from texelc.compiler.importer.lowering.known import array_of, whole_numbers
from texelc.compiler.importer.lowering.registry import Site, axis_of, check, number, numbers, op, require_constants
from texelc.compiler.importer.lowering.repetition import Turn
from texelc.compiler.importer.lowering.values import Value, dtype_of, row
from texelc.compiler.importer.reading.limits import MAX_OPEN_LOOP, MAX_STEPS
from texelc.compiler.importer.reading.nodes import Graph
from texelc.runtime.common.errors import OutOfRange, UnsupportedError
from texelc.runtime.format.layouts import MAX_ELEMENTS
from texelc.runtime.sizes.dim import is_open, larger

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@op("If")
def if_(condition: Value, *, then_branch: Graph, else_branch: Graph, site: Site) -> list[Value]:
    check(values.size_of(condition) == 1, f"needs one condition, not {list(condition.shape)}")
    if is_open(truth := site.truth(condition)):
        return repetition.branch(truth, [functools.partial(site.run, each, []) for each in (then_branch, else_branch)])
    return site.run(then_branch if truth else else_branch, [])


def _are_tensors(states: Sequence[object]) -> bool:
    return all(isinstance(each, Value) for each in states)


def _is_short(count: int, states: Sequence[object], site: Site) -> bool:
    """Returns whether to unroll a loop. Only tensors can pass from turn to turn on the device."""
    return not is_open(count) and (count <= site.most_unrolled or not _are_tensors(states) or flow.current().is_pinned)


def _stacked(turns: Sequence[Sequence[Value]]) -> list[Value]:
    """Returns each scan output, from its value at each turn."""
    outputs = list(zip(*turns, strict=True))
    for output in outputs:
        check(len({(each.shape, dtype_of(each)) for each in output}) == 1, "a scan output changes its type or shape")
    return [values.stack(output, 0) for output in outputs]


def _no_rows(rows: Sequence[Value]) -> list[Value]:
    return [values.full((0, *each.shape), 0, dtype_of(each)) for each in rows]


def _is_steady(body: Graph) -> bool:
    """Whether a loop's condition depends on neither the turn nor the states, so that what held once holds for ever."""
    turn, _, *states = body.inputs
    return body.sources_of(body.outputs[0]).isdisjoint([turn, *states])


def _may_end(body: Graph) -> bool:
    """Tells whether a loop's condition compares two different values, of which some turn may give one that ends it."""
    sources = body.sources_of(body.outputs[0])
    tests = (node for node in body.nodes if node.op_type in _COMPARISONS and not sources.isdisjoint(node.outputs))
    return not _is_steady(body) and any(len(set(node.inputs)) > 1 for node in tests)


@op("Loop")
def loop(trips: Value | None = None, go: Value | None = None, *carried: Value, body: Graph, site: Site) -> list[Value]:
    require_constants(trips)
    check(trips is not None or go is not None, "has neither a trip count nor a condition, so it never ends")
    limit = None if trips is None else larger(0, number(trips))
    # Exporters give a loop that its condition ends the largest trip count there is.
    is_endless = limit is None or (go is not None and not is_open(limit) and limit > MAX_ELEMENTS - 1)

    def turn(count: int, states: list[Value]) -> tuple[int, list[Value], list[Value]]:
        condition, *results = site.run(body, [whole_numbers(array_of(count)), np.array(True), *states])
        # A plan for the value of each input that the loop computes with would serve no other run.
        goes_on = 1 if go is None else site.truth(condition, by_value=not _are_tensors(states))
        return goes_on, results[: len(carried)], results[len(carried) :]

    goes = 1 if go is None else site.truth(go)
    if not is_open(goes) and (is_endless or not goes or _is_short(limit or 0, carried, site)):
        unrolled = _unrolled(None if is_endless else limit, goes, list(carried), turn, body, site)
        if unrolled is not None:
            return unrolled
    states, stacks = repetition.repeat(None if is_endless else limit, goes, carried, turn)
    return states + stacks


def _unrolled(limit: int | None, go: int, states: list[Value], turn: Turn, body: Graph, site: Site) -> list | None:
    """Returns the results of a loop, or None if it turns out to be long, or the device computes its condition."""
    if limit is not None and go:
        site.reserve(limit, body)
    start, turns = site.lowered(), []
    for count in itertools.islice(itertools.count(), limit):
        if not go:
            break
        if limit is None and not _is_short(count + 1, states, site) and _may_end(body):
            return None
        is_long = count == MAX_STEPS or site.lowered() - start > MAX_OPEN_LOOP
        if limit is None and (is_long or (count == 1 and _is_steady(body))):
            raise UnsupportedError(
                f"does not end within the limit of {MAX_STEPS} turns or {MAX_OPEN_LOOP} nodes: give it a trip count"
            )
        go, states, rows = turn(count, states)
        if is_open(go):
            return None
        turns.append(rows)
    if not turns and len(body.outputs) > 1 + len(states):  # A turn that is never taken tells the shapes of the rows.
        try:
            return states + _no_rows(turn(0, states)[2])
        except OutOfRange:  # The body reads row 0 of nothing. With a number that only the device knows, it may.
            return states + _no_rows(
                site.run(body, [values.tensor(np.array(0)), np.array(True), *states])[1 + len(states) :]
            )
    return states + _stacked(turns)


def counted(
    count: int, states: list[Value], turn: Turn, body: Graph | int, site: Site
) -> tuple[list[Value], list[Value]]:
    """Returns the states after some turns of a body, or of so many nodes, and each collection of rows."""
    if not _is_short(count, states, site):
        return repetition.repeat(count, 1, states, turn)
    site.reserve(count, body)
    turns = []
    for each in range(count):
        _, states, rows = turn(each, states)
        turns.append(rows)
    return states, _stacked(turns)


@op("Scan", since=9)
def scan(
    *operands: Value,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    site: Site,
) -> list[Value]:
    check(0 < num_scan_inputs <= len(operands), f"cannot scan {num_scan_inputs} of {len(operands)} inputs")
    states, sources = list(operands[:-num_scan_inputs]), operands[-num_scan_inputs:]
    zeros = [0] * len(sources)
    axes = [axis_of(axis, len(x.shape)) for axis, x in zip(scan_input_axes or zeros, sources, strict=True)]
    count, *others = {x.shape[axis] for x, axis in zip(sources, axes, strict=True)}
    check(not others, "the scanned inputs differ in length")

    def turn(number: int, before: list[Value]) -> tuple[int, list[Value], list[Value]]:
        scanned = zip(sources, axes, scan_input_directions or zeros, strict=True)
        rows = [row(x, count - 1 - number if backward else number, axis) for x, axis, backward in scanned]
        results = site.run(body, [*before, *rows])
        return 1, results[: len(before)], results[len(before) :]

    if count:
        states, outputs = counted(count, states, turn, body, site)
    else:  # A turn that is never taken tells the shapes of the rows.
        rows = [
            values.full(values.replaced(x.shape, axis), 0, dtype_of(x)) for x, axis in zip(sources, axes, strict=True)
        ]
        outputs = _no_rows(site.run(body, [*states, *rows])[len(states) :])
    unset = [0] * len(outputs)
    return states + list(
        itertools.starmap(
            _placed, zip(outputs, scan_output_axes or unset, scan_output_directions or unset, strict=True)
        )
    )


def _placed(stack: Value, axis: int, backward: int) -> Value:
    """Moves the first axis of a scan output to its place."""
    rank, count = len(stack.shape), stack.shape[0]
    order = list(range(1, rank))
    order.insert(axis_of(axis, rank), 0)
    return values.transpose(values.part(stack, 0, count - 1, -1, -1) if backward else stack, order)


@op("Scan")
def batched_scan(
    lengths: Value | None,
    *operands: Value,
    body: Graph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    site: Site,
) -> list[Value]:
    """Opset 8 gives every operand a leading batch axis."""
    batch, count = operands[-1].shape[:2]
    if set(numbers(lengths)) - {count}:
        raise UnsupportedError("sequence_lens is not supported: export the model for opset 9 or later")
    site.reserve(batch * count, body)
    results = [
        scan(
            *(row(operand, index) for operand in operands),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
            site=site,
        )
        for index in range(batch)
    ]
    return [values.stack(output, 0) for output in zip(*results, strict=True)]
