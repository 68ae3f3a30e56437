"""Branches and loops. Each is decided at compile time: a branch is chosen, and a loop unrolled."""

import itertools
from collections.abc import Sequence

import numpy as np

from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import Site, axis_of, check, number, numbers, op, require_constants
from texelc.compiler.importer.lowering.values import Value, dtype_of, row
from texelc.compiler.importer.reading.limits import MAX_OPEN_LOOP, MAX_STEPS
from texelc.compiler.importer.reading.nodes import Graph
from texelc.runtime.common.errors import UnsupportedError


@op("If")
def if_(condition: Value, *, then_branch: Graph, else_branch: Graph, site: Site) -> list[Value]:
    return site.run(then_branch if number(condition) else else_branch, [])


def _gathered(turns: Sequence[Sequence[Value]], body: Graph, states: int) -> list[Sequence[Value]]:
    """For each scan output, its value at each turn."""
    if not turns and len(body.outputs) > states:
        raise UnsupportedError("a loop of no turns leaves the shape of its scan outputs open")
    outputs = list(zip(*turns, strict=True))
    for output in outputs:
        check(len({(each.shape, dtype_of(each)) for each in output}) == 1, "a scan output changes its type or shape")
    return list(outputs)


def _is_steady(body: Graph) -> bool:
    """Whether a loop's condition depends on neither the turn nor the states, so that what held once holds for ever."""
    turn, _, *states = body.inputs
    return body.sources_of(body.outputs[0]).isdisjoint([turn, *states])


@op("Loop")
def loop(trips: Value | None = None, go: Value | None = None, *carried: Value, body: Graph, site: Site) -> list[Value]:
    require_constants(trips, go)
    check(trips is not None or go is not None, "has neither a trip count nor a condition, so it never ends")
    limit = None if trips is None else max(0, number(trips))
    # Exporters give a loop that its condition ends the largest trip count there is.
    is_open = limit is None or (go is not None and limit > MAX_STEPS)
    if limit is not None and not is_open:
        site.reserve(limit, body)
    condition: Value = np.array(True) if go is None else go
    states, start = list(carried), site.lowered()
    turns: list[list[Value]] = []
    for turn in itertools.islice(itertools.count(), limit):
        if go is not None and not number(condition):
            break
        if is_open and (
            turn == MAX_STEPS or site.lowered() - start > MAX_OPEN_LOOP or (turn == 1 and _is_steady(body))
        ):
            raise UnsupportedError(
                f"does not end within the limit of {MAX_STEPS} turns or {MAX_OPEN_LOOP} nodes: give it a trip count"
            )
        condition, *results = site.run(body, [np.array(turn, np.int64), condition, *states])
        states = results[: len(carried)]
        turns.append(results[len(carried) :])
    return [*states, *(values.stack(output, 0) for output in _gathered(turns, body, 1 + len(carried)))]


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
    site.reserve(count, body)
    turns = []
    for turn in range(count):
        scanned = zip(sources, axes, scan_input_directions or zeros, strict=True)
        rows = [row(x, count - 1 - turn if backward else turn, axis) for x, axis, backward in scanned]
        results = site.run(body, [*states, *rows])
        states = results[: len(states)]
        turns.append(results[len(states) :])
    outputs = _gathered(turns, body, len(states))
    zeros = [0] * len(outputs)
    placed = zip(outputs, scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    return states + [
        values.stack(output[::-1] if backward else output, axis_of(axis, len(output[0].shape) + 1))
        for output, axis, backward in placed
    ]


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
