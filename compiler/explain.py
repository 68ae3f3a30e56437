"""What a plan's steps and bytes mean, for the tools that explain a compilation. It changes nothing in the plan."""

from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from texelc.compiler.driver import Compiler
from texelc.compiler.emit.arguments import Places
from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.diagnostics import Remark, collecting_remarks, node_names
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.module import body_of, main_of
from texelc.compiler.ir.program import has_host_ops, is_leaf_call, leaves_of, name_of, walk
from texelc.compiler.ir.weights import WeightStore
from texelc.compiler.memory.live_ranges import CASCADE, live_ranges, steps_of
from texelc.compiler.pipeline import between, run_passes
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.host import TIER
from texelc.dialects.layout import Layout
from texelc.dialects.types import Shape, describe, dtype_of, itemsize
from texelc.runtime.common.progress import Progress
from texelc.runtime.format import general, steps
from texelc.runtime.format.layouts import image_bytes
from texelc.runtime.format.plan import Argument, Launch, Plan, Program
from texelc.runtime.format.request import Request
from texelc.runtime.sizes.formulas import substituted

_LAST_PASS = "build-kernels"


@dataclass(frozen=True)
class Stored:
    """A tensor as memory holds it."""

    shape: Shape
    dtype: str
    layout: Layout

    @staticmethod
    def of(memory: ir.Value) -> "Stored":
        return Stored(*describe(memory.type), mem.layout_of(memory))

    def view(self, data: np.ndarray) -> np.ndarray:
        """The tensor within its flat elements. A ring gives the rows that it has room for, as they lie."""
        layout, shape = self.layout, list(self.shape)
        if layout.strides:
            strides = [stride * data.itemsize for stride in layout.strides]
            return np.ndarray(self.shape, data.dtype, data, layout.offset * data.itemsize, strides)
        if layout.ring:
            shape[layout.ring_axis] = layout.ring
        array = data[: layout.elements(self.shape)].reshape(layout.stored_shape(self.shape))
        array = array.transpose([*np.argsort(layout.axes(self.shape)), *range(len(shape), array.ndim)])
        if layout.block > 1:
            axis = layout.axis
            array = np.moveaxis(array, -1, axis + 1).reshape(*shape[:axis], -1, *shape[axis + 1 :])
        corner: Any = (*map(slice, shape), ...)
        return array[corner]


@dataclass(frozen=True)
class Layer:
    """A dispatch: some fused nodes, which run as one launch or in stripes."""

    kind: str
    nodes: tuple[str, ...]
    last_nodes: tuple[str, ...]
    """Those of the op that gives its result."""
    result: Stored
    place: Argument
    """Where the plan keeps the result."""
    steps: dict[int, range]
    """Its steps in the plan, each with the rows that it computes if it is a stripe."""
    row_axis: int | None
    """The axis of the result along which it runs in stripes."""
    region: int | None
    cascade: int | None
    config: dict[str, Any]
    inner_bytes: tuple[int, ...]
    """These are the sizes of the tensors between its layers, which never reach global memory."""
    leaf: int = 0
    """Its steps are those of this one among the plan's leaves."""
    is_conditional: bool = False
    """It lies in a branch or a loop that a run decides."""


@dataclass(frozen=True)
class Block:
    """A temporary, or a streamed weight, in its place from step `first` to step `last`."""

    tensor: Stored
    nodes: tuple[str, ...]
    is_pooled: bool
    home: int
    """The number of its arena, or of its pooled image."""
    offset: int
    size: int
    first: int
    last: int
    leaf: int = 0


@dataclass(frozen=True)
class Explanation:
    program: Program
    layers: list[Layer]
    """In the order in which they finish."""
    blocks: list[Block]
    remarks: list[Remark]

    def of_leaves(self, leaves: Container[int]) -> "Explanation":
        """Leaves out all but some leaves."""
        layers, blocks = ([each for each in side if each.leaf in leaves] for side in (self.layers, self.blocks))
        return replace(self, layers=layers, blocks=blocks)  # type: ignore[arg-type]

    def in_one_list(self, sizes: general.Sizes) -> tuple["Explanation", dict[int, int]]:
        """Returns this as if the leaves that it explains were one exact plan, in which each runs once.

        It also returns the number of each step there, by the identity of the present one.
        """
        merged = replace(self.program.plan, steps=(), kernels=(), arenas=(), images=())
        layers, blocks, numbers = [], [], dict[int, int]()
        explained = {each.leaf for each in self.layers}
        for number, leaf in (each for each in enumerate(steps.leaves_of(self.program.plan)) if each[0] in explained):
            own, start = general.stretched(leaf, {**general.least_sizes(leaf), **sizes}), len(merged.steps)
            for layer in (substituted(each, own) for each in self.layers if each.leaf == number):
                layers.append(replace(layer, steps={start + step: rows for step, rows in layer.steps.items()}))
            for block in (substituted(each, own) for each in self.blocks if each.leaf == number):
                blocks.append(replace(block, first=start + block.first, last=start + block.last))
            numbers |= {id(step): position for position, step in enumerate(steps.unchained(leaf), start)}
            merged = _followed_by(merged, general.exact_at(leaf, own))
        return Explanation(replace(self.program, plan=merged), layers, blocks, self.remarks), numbers


def _followed_by(first: Plan, second: Plan) -> Plan:
    """The two share their arenas and images, by their numbers."""
    later = (
        replace(step, kernel=step.kernel + len(first.kernels)) if isinstance(step, Launch) else step
        for step in steps.unchained(second)
    )
    arenas = (max(filter(None, pair), key=lambda each: each.size) for pair in zip_longest(first.arenas, second.arenas))
    images = (max(filter(None, pair), key=image_bytes) for pair in zip_longest(first.images, second.images))
    return replace(
        first,
        kernels=first.kernels + second.kernels,
        steps=(*first.steps, *later),
        arenas=tuple(arenas),
        images=tuple(images),
    )


def _layers(flow: Dataflow) -> list[Layer]:
    calls: dict[Dispatch, dict[int, ir.OpView]] = {}
    for number, step in enumerate(steps_of(flow.main)):
        if ops.name_of(step) == "func.call":
            calls.setdefault(flow.dispatch(step), {})[number] = step
    places = Places(flow.main, WeightStore())
    return sorted((_layer(*entry, flow, places) for entry in calls.items()), key=lambda layer: max(layer.steps))


def _layer(dispatch: Dispatch, calls: dict[int, ir.OpView], flow: Dataflow, places: Places) -> Layer:
    call, inner = next(iter(calls.values())), dispatch.layers[:-1] if dispatch.traits.kind == "layers" else ()
    return Layer(
        dispatch.traits.kind,
        node_names(call.location),
        node_names(dispatch.result.owner.location),
        Stored.of(dispatch.output),
        places.arguments[flow.written(call)],
        {number: (dispatch.stripe and dispatch.rows_of(each)) or range(0) for number, each in calls.items()},
        dispatch.output_axis(dispatch.stripe.axis) if dispatch.stripe else None,
        get(call, "texelc.region"),
        get(call, CASCADE),
        get(dispatch.function, "texelc.config", {}),
        tuple(ops.elements(each.result) * itemsize(dtype_of(each.result)) for each in inner),
    )


def _blocks(main: ir.OpView) -> list[Block]:
    homes: dict[ir.Value, int] = {}
    for kind in (mem.ArenaOp, mem.ImageOp):
        homes |= {op.output: n for n, op in enumerate(op for op in body_of(main).operations if isinstance(op, kind))}
    blocks = []
    for memory, live in live_ranges([[step] for step in steps_of(main)]).items():
        op, is_pooled = memory.owner, isinstance(memory.owner, mem.CornerOp)
        home, start, size = (op.image, 0, live.size) if is_pooled else (op.arena, get(op, "offset"), op.size)
        tensor, nodes = Stored.of(memory), node_names(op.location)
        blocks.append(Block(tensor, nodes, is_pooled, homes[home], start, size, live.first, live.last))
    return blocks


def _in_order_of_calls(module: ir.Module) -> list[tuple[ir.Module, bool]]:
    """Returns each leaf, and whether it lies in a branch or a loop that a run decides."""
    if not has_host_ops(module):
        return [(module, False)]
    body = list(walk(main_of(module)))
    decided = {inner for op in body if TIER not in op.attributes for inner in walk(op)}
    leaves = {name_of(each): each for each in leaves_of(module)}
    return [(leaves[get(op, "callee")], op in decided) for op in body if is_leaf_call(op)]


class ExplainingCompiler(Compiler):
    """A compiler that also describes the specialisation that it made last."""

    explanation: Explanation

    def lower(self, module: ir.Module, progress: Progress | None) -> None:
        run_passes(module, between(stop=_LAST_PASS), progress)
        self._found: tuple[list[Layer], list[Block]] = [], []
        for number, (leaf, is_conditional) in enumerate(_in_order_of_calls(module)):
            flow = Dataflow(leaf)
            self._found[0].extend(replace(each, leaf=number, is_conditional=is_conditional) for each in _layers(flow))
            self._found[1].extend(replace(each, leaf=number) for each in _blocks(flow.main))
        run_passes(module, between(start=_LAST_PASS))

    def specialise(self, request: Request, progress: Progress | None = None, may_draft: bool = False) -> Program:
        with collecting_remarks() as remarks:
            program = super().specialise(request, progress)
        self.explanation = Explanation(program, *self._found, remarks)
        return program
