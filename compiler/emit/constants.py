"""Evaluates constants with numpy: the folding that the IR describes, then the cast and the layout."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from texelc.compiler.ir.weights import WeightStore
from texelc.dialects import mem, nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import describe, dtype_of, shape_of
from texelc.runtime.format.plan import ImageSpec, Weight


@dataclass(frozen=True)
class _Recipe:
    """How to make a constant. It holds no IR, so it can run after the module is gone."""

    kind: str
    detail: Any
    shape: tuple[int, ...]
    parts: tuple["_Recipe", ...] = ()

    @staticmethod
    def of(constant: ir.Value) -> "_Recipe":
        op = constant.owner
        if isinstance(op, nn.WeightOp):
            return _Recipe("weight", get(op, "key"), shape_of(constant))
        return _Recipe(get(op, "kind"), get(op, "axes"), shape_of(constant), tuple(map(_Recipe.of, op.operands)))

    def evaluate(self, store: WeightStore) -> np.ndarray:
        parts = [part.evaluate(store) for part in self.parts]
        match self.kind, self.detail:
            case "weight", str(key):
                return store[key]
            case "reshape", _:
                return parts[0].reshape(self.shape)
            case "transpose", tuple(axes):
                return parts[0].transpose(axes)
            case "concat", (axis,):
                return np.concatenate(parts, axis)
        return parts[0] + parts[1] if self.kind == "add" else parts[0] * parts[1]


def arrange(array: np.ndarray, layout: Layout) -> np.ndarray:
    """The elements in stored order, flat, with zeros as padding."""
    shape, order = array.shape, layout.permute(range(array.ndim))
    if layout.block > 1:
        axis, missing = layout.axis, -shape[layout.axis] % layout.block
        if missing:
            array = np.pad(array, [(0, missing if other == axis else 0) for other in range(array.ndim)])
        array = np.moveaxis(array.reshape(*shape[:axis], -1, layout.block, *shape[axis + 1 :]), axis + 1, -1)
        order.append(len(shape))
    flat = np.ascontiguousarray(array.transpose(order)).reshape(-1)
    if layout.is_texture:
        width, height = layout.image_size(shape)
        flat = np.pad(flat, (0, width * height * TEXEL - flat.size))
    return flat


def image_of(memory: ir.Value) -> ImageSpec:
    shape, dtype = describe(memory.type)
    return ImageSpec(*mem.layout_of(memory).image_size(shape), dtype)


def packed_weight(pack: ir.OpView, store: WeightStore) -> tuple[Weight, Callable[[], np.ndarray]]:
    """A `mem.pack` as the plan names it, and what makes its bytes."""
    recipe, layout, dtype = _Recipe.of(pack.input), mem.layout_of(pack.output), dtype_of(pack.output)
    key = hashlib.blake2b(repr((recipe, layout, dtype)).encode(), digest_size=16).hexdigest()
    weight = Weight(key, mem.size_of(pack.output), image_of(pack.output) if layout.is_texture else None)
    return weight, lambda: arrange(recipe.evaluate(store).astype(dtype, copy=False), layout)
