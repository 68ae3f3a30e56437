"""Says what the plan calls each value of `@main`."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from texelc.compiler.emit import pools
from texelc.compiler.emit.constants import image_of, packed_weight
from texelc.compiler.ir import ops
from texelc.compiler.ir.launches import kernel_name
from texelc.compiler.ir.module import body_of
from texelc.compiler.ir.weights import WeightStore
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.runtime.format import plan
from texelc.runtime.sizes.dim import Size, is_open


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
        self._offsets: dict[ir.Value, int] = {}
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

    def pool(self, kernels: Mapping[str, ir.OpView]) -> None:
        """Puts the small constants of the kernels that take offsets in one buffer, which all tiers of a plan share."""

        def takes_offsets(op: ir.OpView) -> bool:
            return ops.name_of(op) == "gpu.launch_func" and "ocl.offsets" in kernels[kernel_name(op)].attributes

        weights = {value: each for value, each in self.arguments.items() if isinstance(each, plan.Weight)}
        small = {value: each for value, each in weights.items() if pools.is_small(each)}
        small = {value: each for value, each in small.items() if all(map(takes_offsets, ops.users(value)))}
        if len(set(small.values())) > 1:
            pool, make, offsets = pools.pooled({each: self.weights[each.key] for each in small.values()})
            self._offsets = {value: offsets[each] for value, each in small.items()}
            self.arguments |= dict.fromkeys(small, pool)
            apart = {each.key: self.weights[each.key] for value, each in weights.items() if value not in small}
            self.weights = apart | {pool.key: make}

    def in_whole(self, value: ir.Value) -> tuple[plan.Argument, Size]:
        """Returns the whole buffer in which a value lies, and its offset there."""
        own = self.arguments[value]
        if isinstance(own, plan.Slice):
            return plan.WholeArena(own.arena), own.offset
        return own, self._offsets.get(value, 0)

    def _view(self, op: ir.OpView) -> plan.Argument:
        arena, offset, room = self.arenas[op.arena], get(op, "offset"), get(op, mem.ROOM, op.size)
        if not mem.layout_of(op.output).is_texture:
            return plan.Slice(arena, offset, room)
        image, pitch = image_of(op.output), get(op, "pitch")
        return plan.ArenaImage(
            arena, offset, pitch, replace(image, height=room // pitch) if is_open(image.height) else image
        )
