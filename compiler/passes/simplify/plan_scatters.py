"""Has a scatter read one position for a whole row where it can, and sorts many updates on a GPU.

    scatter(x, broadcast(rows): 1x9999x64, u)    ->    scatter(x, rows: 1x9999x1, u)
    scatter(x, rows, u)                          ->    x + the sum of u over each row's stretch of sort(rows)

The schedule takes a column's updates one after the other, which leaves a GPU idle if the columns are few and long.
After a stable sort, each element finds its own updates by a binary search, and still takes them in order.
"""

from collections.abc import Sequence
from functools import partial
from math import prod

from texelc.compiler.builder.control import fold
from texelc.compiler.builder.index import Index, flatten, unflatten, variable
from texelc.compiler.builder.values import Val, as_val, constant, select
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.module import generality_of, target_of
from texelc.compiler.ir.rewriting import repeats, replacing, rewrite
from texelc.compiler.ir.sorting import RUN, least_keys
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.kernels.scatter import COMBINE
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.typical import assuming, typical
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import is_long, lower, upper

COLUMNS_PER_UNIT = 256
"""So many columns keep a compute unit busy without a sort."""


def _sorted_keys(positions: Tensor) -> Tensor:
    """Returns a row for each column. A key has the position of an update above its number."""
    *batch, count, columns = positions.shape

    def key(at: Sequence[Index]) -> Val:
        *outer, column = unflatten(at[0], [*batch, columns])
        return positions.at(*outer, at[1], column).cast("int64") << 32 | as_val(at[1]).cast("int64")

    return least_keys(tensors.indexed((prod(batch) * columns, count), "int64", key), count)


def _starts(keys: Tensor, rows: int) -> Tensor:
    """Returns how many keys of a column have a lesser position, for each position up to and including `rows`."""

    def search(at: Sequence[Index]) -> Val:
        least = as_val(at[1]).cast("int64") << 32

        def halve(_: Index, ends: list[Val]) -> list[Val]:
            low, high = ends
            middle = low + ((high - low) >> 1)
            is_before = (low < high) & (keys.at(at[0], middle) < least)
            return [select(is_before, middle + 1, low), select(is_before, high, middle)]

        count = keys.shape[1]
        return fold(upper(count).bit_length(), [constant(0, "int32"), as_val(count).cast("int32")], halve)[0]

    return tensors.indexed((keys.shape[0], rows + 1), "int32", search)


def _by_sorting(source: Tensor, positions: Tensor, updates: Tensor, kind: str) -> Tensor:
    *batch, count, columns = positions.shape
    if lower(count) == 0:  # One more update, which lands nowhere, gives the searches something to read.
        before, after = [0] * len(positions.shape), [*[0] * len(batch), 1, 0]
        positions, updates = tensors.pad(positions, before, after, -1), tensors.pad(updates, before, after, 0)
    keys = _sorted_keys(positions)
    starts = _starts(keys, source.shape[-2])

    def element(at: Sequence[Index], old: Val) -> Val:
        *outer, row, column = at
        line = flatten([*outer, column if is_long(columns) else Index()], [*batch, columns])
        start, end = starts.at(line, row), starts.at(line, row + 1)

        def update(place: Val) -> Val:
            return updates.at(*outer, keys.at(line, place).cast("int32"), column)

        def combine(turn: Index, totals: list[Val]) -> list[Val]:
            return [COMBINE[kind](totals[0], update(start + as_val(turn).cast("int32")))]

        if kind == "set":
            return select(end > start, update(end - 1), old)
        return fold(variable((end - start).cast("index"), 0, upper(count)), [old], combine)[0]

    return tensors.indexed(source.shape, source.dtype, element, source)


def _plan(target: Target, op: ir.OpView) -> Tensor | None:
    if ops.name_of(op) != "nn.scatter":
        return None
    source, given, updates = map(Tensor.of, op.operands)
    positions, (*batch, count, columns) = given, updates.shape
    with replacing(op):
        if is_long(given.shape[-1]) and repeats(given.value, len(batch) + 1):
            positions = tensors.indexed((*batch, count, 1), "int32", lambda at: given.at(*at[:-1], 0))
        is_idle = typical(prod(batch) * columns) < COLUMNS_PER_UNIT * target.compute_units
        if target.kind != "cpu" and is_idle and typical(count) > RUN:
            return _by_sorting(source, positions, updates, get(op, "kind"))
    op.operands[1] = positions.value
    return None


def run(module: ir.Module) -> None:
    with assuming(generality_of(module).largest):
        rewrite(module, partial(_plan, target_of(module)))
