"""Says what the plan calls each value of `@main`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from texelc.compiler.emit.constants import image_of, packed_weight
from texelc.compiler.ir import ops
from texelc.compiler.ir.module import body_of
from texelc.compiler.ir.weights import WeightStore
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.runtime.format import plan
from texelc.runtime.sizes.dim import is_open


class Places:
    """What the plan calls each value of `@main`."""

    def __init__(self, main: ir.OpView, store: WeightStore) -> None:
        inputs = len(get(main, "texelc.inputs", ()))
        self.weights: dict[str, Callable[[], np.ndarray]] = {}
        self.arenas: dict[ir.Value, int] = {}
        self.images: dict[ir.Value, int] = {}
        self.arguments: dict[ir.Value, plan.Argument] = {
            argument: plan.Input(number) if number < inputs else plan.Output(number - inputs)
            for number, argument in enumerate(body_of(main).arguments)
        }
        for op in body_of(main).operations:
            if isinstance(op, mem.ArenaOp):
                self.arenas[op.output] = len(self.arenas)
            elif isinstance(op, mem.ImageOp):
                self.images[op.output] = len(self.images)
            elif isinstance(op, mem.ViewOp):
                self.arguments[op.output] = self._view(op)
            elif isinstance(op, mem.PartOp):
                self.arguments[op.output] = self.arguments[op.whole]
            elif isinstance(op, mem.CornerOp):
                self.arguments[op.output] = plan.PooledImage(self.images[op.image])
            elif isinstance(op, mem.StatusOp):
                self.arguments[op.output] = plan.Status()
            elif isinstance(op, mem.PackOp):
                weight, evaluate = packed_weight(op, store)
                self.arguments[op.output], self.weights[weight.key] = weight, evaluate
            elif ops.name_of(op) in ("arith.constant", "size.value"):
                self.arguments[op.result] = plan.Scalar(get(op, "value"))

    def _view(self, op: ir.OpView) -> plan.Argument:
        arena, offset, room = self.arenas[op.arena], get(op, "offset"), get(op, mem.ROOM, op.size)
        if not mem.layout_of(op.output).is_texture:
            return plan.Slice(arena, offset, room)
        image, pitch = image_of(op.output), get(op, "pitch")
        return plan.ArenaImage(
            arena, offset, pitch, replace(image, height=room // pitch) if is_open(image.height) else image
        )
