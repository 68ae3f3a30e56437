"""Builds each dispatch's kernel by its schedule and config. Identical dispatches share one.

call @dispatch(%x, %y)    ->    gpu.launch_func @kernel_0::@conv blocks in (...) threads in (...) args(%x, %y)

A kernel that checks anything also takes the status buffer, and the first of its words there. Some kernels get twins
that take the same arguments: a portable one beside a kernel that must pass a self-test, and one for small work-groups,
since a mobile driver may allow a kernel fewer work-items than its target does.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import floordiv

from texelc.compiler.builder.values import building
from texelc.compiler.builder.widths import Widths, guards_for
from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.diagnostics import node_name, remark
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.launches import ALTERNATIVES, ANY_GROUP, ESTIMATE, MAX_REGISTERS, announce, declare_kernel
from texelc.compiler.ir.module import (
    CHECKS,
    body_of,
    checks_of,
    create_index,
    generality_of,
    main_of,
    require,
    root_of,
    target_of,
    update_signature,
)
from texelc.compiler.kernels import fallbacks
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.selection import Choice, configured
from texelc.compiler.kernels.tiles import self_tests
from texelc.compiler.kernels.views.status import status_type
from texelc.compiler.settings.custom_source import symbols_of
from texelc.dialects import mem, ocl
from texelc.dialects.attributes import get, put, to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.custom import Definition, definition_of
from texelc.dialects.types import dtype_of, itemsize, shape_of
from texelc.dialects.typical import typical
from texelc.runtime.common.errors import UnsupportedError
from texelc.runtime.format.checks import Check
from texelc.runtime.format.layouts import MAX_ELEMENTS
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import Size, Symbol, is_open, lower, symbol, text_of, upper

_SOLITARY = frozenset(
    (
        *("gpu.block_id", "gpu.thread_id", "gpu.return", "ocl.exit_unless", "ocl.dot", "ocl.pack_halves"),
        *("ocl.load", "ocl.load_words", "ocl.store", "ocl.read_image", "ocl.read_words", "ocl.write_image"),
        *("ocl.prefetch", "ocl.address", "ocl.memory_at", "ocl.view", "ocl.dot_pairs", "ocl.add_halves"),
    )
)
"""Of the ops of these two dialects, only these are known to involve no other work-item."""


_Word = tuple[str, int | None]
"""A status word has a kind, and may have a position among the dispatch's `checks`."""


@dataclass(frozen=True)
class _Built:
    function: ir.OpView
    symbol: ir.Attribute
    groups: tuple[int, ...]
    items: tuple[int, ...]
    flops: int
    sizes: list[Symbol]
    words: Sequence[_Word] = ()
    guarded: Iterable[Size] = ()
    """It is right only where each of these fits in 32 bits."""


def _parameters(dispatch: Dispatch, sizes: list[Symbol]) -> list[ir.Type]:
    return [*(each.type for each in dispatch.arguments), *[ir.IndexType.get()] * len(sizes)]


def _build(dispatch: Dispatch, name: str, target: Target, may_guard: bool, with_twins: bool) -> _Built:
    if dispatch.anchor is not None and dispatch.traits.is_custom:
        return _adopt(dispatch, name, definition_of(dispatch.anchor))
    kernels = _build_choices(configured(dispatch, target), name, may_guard, with_twins, reserved=())
    if any(each.words != kernels[0].words for each in kernels):
        for each in kernels:
            each.function.operation.parent.erase()
        words = [word for each in kernels for word in each.words]
        kernels = _build_choices(configured(dispatch, target), name, may_guard, with_twins, words)
    entries = [
        {"kernel": f"{name}_{number}", "groups": each.groups[0], "items": each.items[0]}
        for number, each in enumerate(kernels[1:], 1)
    ]
    if entries:
        put(kernels[0].function, ALTERNATIVES, entries)
    announce(kernels[0].function)
    return replace(kernels[0], guarded=[size for each in kernels for size in each.guarded])


def _build_choices(
    choice: Choice, name: str, may_guard: bool, with_twins: bool, reserved: Sequence[_Word]
) -> list[_Built]:
    """Returns a kernel and its twins, the best first."""
    kernels = [_build_choice(choice, name, may_guard, reserved)]
    if not with_twins:
        return kernels
    if self_tests.attach(kernels[0].function, choice[0].target):
        kernels.append(_build_choice(choice := fallbacks.portable(*choice), f"{name}_1", may_guard, reserved))
    if choice[0].target.kind != "mobile":
        return kernels
    if _shares_nothing(kernels[-1].function):
        put(kernels[-1].function, ANY_GROUP, ir.UnitAttr.get())
    elif (items := kernels[-1].items[0]) > fallbacks.SMALL_GROUP:
        if other := fallbacks.in_small_groups(*choice):
            kernels.append(_build_choice(other, f"{name}_{len(kernels)}", may_guard, reserved))
        else:
            remark(choice[0].dispatch.function, f"it has no fallback for a driver that allows it under {items} items")
    return kernels


def _shares_nothing(function: ir.OpView) -> bool:
    """Tells whether the work-items of a kernel never wait for each other, nor exchange values."""
    for op in ops.nested(function):
        name = ops.name_of(op)
        if name.startswith(("gpu.", "ocl.")) and name not in _SOLITARY:
            return False
        if name == "memref.alloca" and ocl.is_local(op.result):
            return False
    return True


def _build_choice(choice: Choice, name: str, may_guard: bool, reserved: Sequence[_Word]) -> _Built:
    schedule, config = choice
    dispatch, target = schedule.dispatch, schedule.target
    function, symbol = declare_kernel(name, dispatch.traits.kind, _parameters(dispatch, dispatch.symbols))
    tensors = [*dispatch.reads, *(op.result for op in dispatch.ops)] if may_guard else []
    widths = Widths(list(map(shape_of, tensors)))
    with building(body_of(function)):
        kernel = Kernel(dispatch, body_of(function), target, widths)
        schedule.build(kernel, config)
        made = kernel.finish([(kind, None if at is None else dispatch.checks[at]) for kind, at in reserved])
        words = [(kind, None if op is None else dispatch.checks.index(op)) for kind, op in made]
    update_signature(function)
    put(function, "known_block_size", ir.DenseI32ArrayAttr.get([kernel.items, 1, 1]))
    # Any width turns off a driver's vectoriser, which a lone work-item cannot use and on which Intel's can crash.
    put(function, "ocl.vector", max(schedule.explicit_lanes(config), 2 if kernel.items == 1 else 1))
    if target.has("fp16"):
        put(function, "ocl.half", ir.UnitAttr.get())
    if target.kind == "mobile":
        put(function, "ocl.hidden_counts", ir.UnitAttr.get())
    if "arena_offsets" in target.features:
        put(function, "ocl.offsets", ir.UnitAttr.get())
    if "ptx_chains" in target.features:
        with schedule.at_typical_sizes() as usual:
            pace = [round(nanoseconds) for nanoseconds in usual.pace(config, max(1, typical(kernel.groups)))]
            put(function, ESTIMATE, {"registers": usual.registers(config), "pace": pace})
    with schedule.at_typical_sizes() as usual:
        if target.has("ptx_wgmma") and (registers := usual.max_registers(config)):
            put(function, MAX_REGISTERS, registers)
    if dispatch.signature.ties:
        put(function, "ocl.aliased", ir.UnitAttr.get())
    grid = (kernel.groups,), (kernel.items,)
    return _Built(function, symbol, *grid, schedule.flops, dispatch.symbols, words, widths.guarded)


def _adopt(dispatch: Dispatch, name: str, definition: Definition) -> _Built:
    """A custom op's `gpu.func` has a definition in place of a body."""
    symbols = symbols_of(definition)
    function, symbol = declare_kernel(name, definition.kernel or "python", _parameters(dispatch, symbols))
    put(function, "definition", definition)
    ir.Operation.create("gpu.return", ip=ir.InsertionPoint(body_of(function)))
    items = definition.local_size or (1,) * len(definition.global_size)
    return _Built(function, symbol, tuple(map(floordiv, definition.global_size, items)), items, 0, symbols)


def _work(call: ir.OpView, dispatch: Dispatch, built: _Built) -> tuple[int, int]:
    """The flops and the bytes of one launch. A stripe has its share of the rows, and all of the weights."""
    tensors = dispatch.memories
    sizes = [ops.elements(tensor) * itemsize(dtype_of(tensor)) for tensor in tensors]
    if not dispatch.stripe:
        return built.flops, sum(sizes)
    rows = len(dispatch.rows_of(call) or ())
    weights = sum(sizes[number] for number in dispatch.constants)
    share = (sum(sizes) - weights) * rows // shape_of(dispatch.computed)[dispatch.stripe.axis]
    return built.flops * rows // dispatch.stripe.rows, weights + share


class _StatusBuffer:
    """It gives each launch its words. The stripes of a layer share theirs, and so do the tiers of a plan."""

    def __init__(self, module: ir.Module) -> None:
        self._module, self.checks = module, checks_of(module)

    @cached_property
    def _memory(self) -> ir.Value:
        with ir.InsertionPoint.at_block_begin(body_of(main_of(self._module))):
            return mem.StatusOp(status_type()).output

    def operands(self, call: ir.OpView, dispatch: Dispatch, built: _Built) -> list[ir.Value]:
        def check(kind: str, position: int | None) -> Check:
            op = call if position is None else dispatch.checks[position]
            return Check(kind, node_name(op), get(op, "rule", ""))  # type: ignore[arg-type]

        if not (own := [check(*word) for word in built.words]):
            return []
        starts = (at for at, each in enumerate(self.checks) if each == own[0] and self.checks[at:][: len(own)] == own)
        if (start := next(starts, len(self.checks))) == len(self.checks):
            self.checks += own
        return [self._memory, create_index(start)]


def _require_32_bits(module: ir.Module, built: Mapping[Dispatch, _Built]) -> None:
    """Makes sure that each offset into a tensor, and each index that a kernel has not widened, fits."""
    stored = {mem.layout_of(each).elements(shape_of(each)): each for dispatch in built for each in dispatch.memories}
    for elements, memory in stored.items():
        if not is_open(elements) and elements > MAX_ELEMENTS:
            shape = list(shape_of(memory))
            raise UnsupportedError(f"with its padding, a tensor of shape {shape} has over {MAX_ELEMENTS} elements")
    sizes = {*stored, *(size for each in built.values() for size in each.guarded)}
    for fact in guards_for(sorted((size for size in sizes if upper(size) > MAX_ELEMENTS), key=text_of)):
        require(module, fact, f"a tensor has over {MAX_ELEMENTS} elements with its padding")


def _has_rows(call: ir.OpView, dispatch: Dispatch) -> Size:
    """Returns 0 at the sizes at which a launch is a stripe beyond the end of its axis, and else 1."""
    if not dispatch.stripe or (rows := dispatch.rows_of(call)) is None:
        return 1
    size = shape_of(dispatch.computed)[dispatch.stripe.axis]
    return 1 if rows.start < lower(size) else (size - rows.start - 1 + upper(size)) // upper(size)


def _launch(call: ir.OpView, dispatch: Dispatch, built: _Built, status: _StatusBuffer) -> None:
    one = create_index(1)
    groups = [count * _has_rows(call, dispatch) for count in built.groups]
    grid = [size for sizes in (groups, built.items) for size in [*map(create_index, sizes), one, one, one][:3]]
    flops, traffic = _work(call, dispatch, built)
    operands = [*call.operands, *(create_index(symbol(each.name, each.low, each.high)) for each in built.sizes)]
    operands += status.operands(call, dispatch, built)
    attributes = {
        "kernel": built.symbol,
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([0, *[1] * 6, 0, 0, 0, 0, len(operands), 0]),
        "texelc.flops": to_attribute(flops),
        "texelc.traffic": to_attribute(traffic),
    }
    ir.Operation.create("gpu.launch_func", operands=[*grid, *operands], attributes=attributes)


def run(module: ir.Module, with_alternatives: bool = True) -> None:
    target, flow = target_of(module), Dataflow(module)
    put(module.operation, "gpu.container_module", ir.UnitAttr.get())
    status, may_guard = _StatusBuffer(module), not generality_of(module).serves_all
    by_text: dict[str, _Built] = {}
    built: dict[Dispatch, _Built] = {}
    for call in flow.calls:
        dispatch = flow.dispatch(call)
        if dispatch not in built:
            if (text := dispatch.text) not in by_text:
                with ir.InsertionPoint(flow.main):
                    by_text[text] = _build(dispatch, f"kernel_{len(by_text)}", target, may_guard, with_alternatives)
            built[dispatch] = by_text[text]
        with ir.InsertionPoint(call), call.location:
            _launch(call, dispatch, built[dispatch], status)
    _require_32_bits(module, built)
    if status.checks:
        put(root_of(module).operation, CHECKS, status.checks)
    for op in (*flow.calls, *(dispatch.function for dispatch in built)):
        op.erase()
