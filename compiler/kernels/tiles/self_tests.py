"""The kernel that a device must pass before it runs a matrix unit or an exchange that we have never run ourselves.

It multiplies small integers on the unit, as halves and as bytes, and again one term at a time. All sums are exact.
"""

import operator

from texelc.compiler.builder.control import fold, repeat, when
from texelc.compiler.builder.index import Index, as_index, lane, unflatten, variable, within
from texelc.compiler.builder.rounding import powers
from texelc.compiler.builder.values import Val, as_val, building, compare, constant, create, select, start_kernel
from texelc.compiler.builder.widths import Widths
from texelc.compiler.ir import ops
from texelc.compiler.ir.launches import SELF_TEST, declare_kernel
from texelc.compiler.ir.module import body_of
from texelc.compiler.kernels.base.cooperate import exchange, exchange_width
from texelc.compiler.kernels.tiles.fragments import SubGroup, layout_for
from texelc.compiler.kernels.tiles.local import VECTOR, LocalTile
from texelc.compiler.kernels.tiles.multiplier import Share
from texelc.compiler.kernels.tiles.streams import to_halves
from texelc.compiler.kernels.tiles.units import HALVES, TERMS, UNITS, MatrixUnit
from texelc.compiler.kernels.views.arrays import Array, allocate
from texelc.dialects import mem
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.runtime.format.target import SELF_TESTED, Target

ITEMS = 64
"""It runs as one work-group of several sub-groups."""
_HALVES = 2 * TERMS
"""A line of an operand holds this many halves, or twice as many bytes."""
_FORMS = {"ocl.mma": "unit", "ocl.exchange": "form"}
"""For each op that may need a test, this is the attribute that names its instruction."""


def _element(line: Index, term: Index, is_rhs: bool) -> Val:
    """Returns an unsigned byte for `lhs` and a signed one for `rhs`. No two lines and no two terms are alike."""
    i, k = (as_val(each).cast("int32") for each in (line, term))
    return ((i * (i + 37 + 2 * is_rhs) + k * (k * 3 + i + 10)) & 255) - 128 * is_rhs


def _words(line: Index, vector: Index, is_rhs: bool, in_bytes: bool) -> Val:
    """Returns 16 bytes of a line."""
    if not in_bytes:
        return to_halves(_element(line, vector * HALVES + lane(HALVES), is_rhs).cast("float32"))
    a, b, c, d = (
        (_element(line, (vector * VECTOR + lane(VECTOR)) * 4 + at, is_rhs) & 255) << 8 * at for at in range(4)
    )
    return a | b | c | d


def _operand(entry: ir.Block, unit: MatrixUnit, item: Index, lines: int, is_rhs: bool, in_bytes: bool) -> LocalTile:
    layout = layout_for(unit, lines, _HALVES, by_terms=False)
    tile = LocalTile(allocate(entry, layout.size, "int32", "workgroup"), Index(), layout, by_terms=False)

    def fill(turn: Index) -> None:
        line, vector = unflatten(turn * ITEMS + item, [lines, _HALVES // HALVES])
        tile.array[tile.offset(line, vector * HALVES) + lane(VECTOR)] = _words(line, vector, is_rhs, in_bytes)

    repeat(lines * _HALVES // HALVES // ITEMS, fill, unroll=1)
    return tile


def _product_faults(entry: ir.Block, target: Target, unit: MatrixUnit, item: Index, in_bytes: bool) -> list[Val]:
    count, dtype = ITEMS // unit.lanes, "int32" if in_bytes else "float32"
    lhs = _operand(entry, unit, item, count * unit.rows, False, in_bytes)
    rhs = _operand(entry, unit, item, 2 * unit.columns, True, in_bytes)
    ir.Operation.create("gpu.barrier")
    multiplier = SubGroup(target, unit, item % unit.lanes)
    own = multiplier.distribute(Share(item // unit.lanes, count, unit.rows), Share(Index(), 1, 2 * unit.columns))
    found = multiplier.product(lhs, rhs, own, dtype, _HALVES, unroll=_HALVES)

    def add_term(term: Index, sums: list[Val]) -> list[Val]:
        products = own.load(lambda row, columns: _element(row, term, False) * _element(columns, term, True))
        return list(map(operator.add, sums, products.values))

    expected = fold(_HALVES * (2 if in_bytes else 1), own.filled(0, "int32").values, add_term, unroll=1)
    pairs = zip(found.values, expected, strict=True)
    return [compare("ne", one[at], other[at].cast(dtype)) for one, other in pairs for at in range(one.lanes)]


def _exchange_faults(target: Target, item: Index) -> list[Val]:
    own, width = as_val(item).cast("int32"), exchange_width(target)
    return (
        [compare("ne", exchange(target, own, mask), own ^ mask) for mask in powers(1, width // 2)] if width > 1 else []
    )


def _build(entry: ir.Block, target: Target, unit: MatrixUnit | None) -> None:
    """Fills a kernel that takes a buffer of one int, and writes the number of wrong values there."""
    start_kernel({}, Widths([]))
    thread = create("gpu.thread_id", "index", 1, [], dimension=ir.Attribute.parse("#gpu<dim x>"))
    item, counts = variable(thread, 0, ITEMS - 1), allocate(entry, ITEMS, "int32", "workgroup")
    faults, zero = _exchange_faults(target, item), constant(0, "int32")
    for in_bytes in (False, True):
        faults += _product_faults(entry, target, unit, item, in_bytes) if unit else []
    counts[item] = sum((select(each, zero + 1, zero) for each in faults), zero)
    ir.Operation.create("gpu.barrier")
    with when(within([item], [1])):
        (total,) = fold(ITEMS, [zero], lambda number, sums: [sums[0] + counts[number]], unroll=1)
        Array(entry.arguments[0], "int32")[as_index(0)] = total
    ir.Operation.create("gpu.return")


def attach(function: ir.OpView, target: Target) -> bool:
    """Gives a kernel a self-test if it needs one, and tells whether it does. Kernels with one unit share theirs."""
    if SELF_TESTED.isdisjoint(target.features):
        return False
    used = {get(op, _FORMS[name]) for op in ops.nested(function) if (name := ops.name_of(op)) in _FORMS}
    unit = next((each for each in UNITS if each.name in used), None)
    if SELF_TESTED.isdisjoint(unit.features if unit else used):
        return False
    put(function, SELF_TEST, name := f"test_{unit.name if unit else 'exchange'}")
    if name not in ir.SymbolTable(function.operation.parent.parent):
        test, _ = declare_kernel(name, name, [mem.memref_type([1], "int32", Layout())])
        with building(body_of(test)):
            _build(body_of(test), target, unit)
        put(test, "known_block_size", ir.DenseI32ArrayAttr.get([ITEMS, 1, 1]))
    return True
