"""What a plan's steps and bytes mean, for the tools that explain a compilation. It changes nothing in the plan."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from texelc.compiler.driver import IN_PARTS, Compiler, run_passes
from texelc.compiler.emit.arguments import Places
from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.diagnostics import Remark, collecting_remarks, node_names
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.module import body_of
from texelc.compiler.ir.weights import WeightStore
from texelc.compiler.memory.live_ranges import CASCADE, live_ranges, steps_of
from texelc.compiler.pipeline import between
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.types import Shape, describe, dtype_of, itemsize
from texelc.runtime.common.errors import UnsupportedError
from texelc.runtime.common.progress import Progress
from texelc.runtime.format.plan import Argument, Program, Request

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


@dataclass(frozen=True)
class Explanation:
    program: Program
    layers: list[Layer]
    """In the order in which they finish."""
    blocks: list[Block]
    remarks: list[Remark]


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


class ExplainingCompiler(Compiler):
    """A compiler that also describes the specialisation that it made last."""

    explanation: Explanation

    def lower(self, module: ir.Module, progress: Progress | None) -> None:
        run_passes(module, between(stop=_LAST_PASS), progress)
        flow = Dataflow(module)
        self._found = _layers(flow), _blocks(flow.main)
        run_passes(module, between(start=_LAST_PASS))

    def specialise(self, request: Request, progress: Progress | None = None) -> Program:
        with collecting_remarks() as remarks:
            program = super().specialise(request, progress)
        if program.plan.flow:
            raise UnsupportedError(IN_PARTS)
        self.explanation = Explanation(program, *self._found, remarks)
        return program
