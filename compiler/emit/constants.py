"""Evaluates constants with numpy: the folding that the IR describes, then the cast and the layout."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from texelc.compiler.emit import codes
from texelc.compiler.ir.quantized import untransposed
from texelc.compiler.ir.weights import WeightStore
from texelc.dialects import mem, nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import WEAVE, WINOGRAD, Layout
from texelc.dialects.types import describe, dtype_of
from texelc.runtime.common.mapped import MappedFile, file_under
from texelc.runtime.common.threads import in_threads
from texelc.runtime.format.plan import ImageSpec, Weight

_ARITHMETIC = {"add": np.add, "mul": np.multiply, "div": np.divide}
_COPIED_AT_ONCE = 8 << 20


def _signed(array: np.ndarray) -> np.ndarray:
    """Integers are signless in the IR, and the store keeps the sign that the model gave them."""
    return array.view(array.dtype.name[1:]) if array.dtype.kind == "u" else array


def _host_type(dtype: str) -> str:
    return "int8" if dtype == "int4" else dtype


def _phases(weight: np.ndarray, factors: tuple[int, ...]) -> np.ndarray:
    """Returns the filter for each phase of a picture whose pixels repeat. Taps that meet one pixel are added."""
    filters = [weight.astype(np.result_type(weight, np.float32))]
    for axis, factor in enumerate(factors, -len(factors)):
        starts = [np.maximum(0, np.arange(-phase, weight.shape[axis], factor)) for phase in range(factor)]
        filters = [np.add.reduceat(each, own, axis) for each in filters for own in starts]
    return np.stack(filters)


def _interleaved(array: np.ndarray) -> np.ndarray:
    result = np.empty_like(array)  # It keeps the order in memory, so the columns of a transposed weight move whole.
    result[..., 0::2], result[..., 1::2] = np.split(array, 2, axis=-1)
    return result


def _woven(array: np.ndarray, axis: int) -> np.ndarray:
    result = np.empty_like(array)
    to, source = (each.reshape(*array.shape[:axis], -1, *WEAVE, *array.shape[axis + 1 :]) for each in (result, array))
    np.copyto(to, source.swapaxes(axis + 1, axis + 2))  # Splitting an axis always gives a view.
    return result


@dataclass(frozen=True)
class _Recipe:
    """How to make a constant. It holds no IR, so it can run after the module is gone."""

    kind: str
    detail: Any
    shape: tuple[int, ...]
    dtype: str
    parts: tuple["_Recipe", ...] = ()

    @staticmethod
    def of(constant: ir.Value) -> "_Recipe":
        op = constant.owner
        if isinstance(op, nn.WeightOp):
            return _Recipe("weight", get(op, "key"), *describe(constant.type))
        return _Recipe(get(op, "kind"), get(op, "axes"), *describe(constant.type), tuple(map(_Recipe.of, op.operands)))

    def files(self, store: WeightStore) -> list[MappedFile]:
        """Lists the mapped files that it reads."""
        own = file_under(store[self.detail]) if self.kind == "weight" else None
        return [file for part in self.parts for file in part.files(store)] if own is None else [own]

    def evaluate(self, store: WeightStore) -> np.ndarray:
        """The search for scales is slow, and the codes need them too."""
        return store.twice(self, partial(self._made, store)) if self.kind == "int4 scales" else self._made(store)

    def _made(self, store: WeightStore) -> np.ndarray:
        parts = [part.evaluate(store) for part in self.parts]
        stored, _, kind = self.kind.partition(" ")
        match self.kind, self.detail:
            case "weight", str(key):
                return store[key]
            case "reshape", _:
                return parts[0].reshape(self.shape)
            case "transpose", tuple(axes):
                return parts[0].transpose(axes)
            case "concat", (axis,):
                return np.concatenate([_signed(part) for part in parts], axis)
            case "interleave", _:
                return _interleaved(parts[0])
            case "number", (number,):
                return np.full(self.shape, number, self.dtype)
            case "broadcast", _:
                return np.broadcast_to(parts[0], self.shape)
            case "cast", _:
                return _signed(parts[0]).astype(_host_type(self.dtype), copy=False)
            case "sum", tuple(axes):
                return _signed(parts[0]).sum(axes, self.dtype).reshape(self.shape)
            case "phases", tuple(factors):
                return _phases(parts[0], factors).astype(self.dtype).reshape(self.shape)
            case "unpack", (bits,):
                return codes.unpacked(parts[0], bits, self.shape[-1])
            case _, levels if kind == "scales":
                return codes.scales_for(parts[0], self.shape, levels)
            case _ if kind == "codes":
                return codes.codes_for(parts[0], parts[1], stored)
        return _ARITHMETIC[self.kind](*map(_signed, parts))


def _contiguous(array: np.ndarray) -> np.ndarray:
    """Does as `np.ascontiguousarray`, on all cores if the array is large."""
    if array.flags.c_contiguous or array.nbytes < 2 * _COPIED_AT_ONCE:
        return np.ascontiguousarray(array)
    result, axis = np.empty(array.shape, array.dtype), int(np.argmax(array.shape))
    pieces = (np.array_split(each, array.nbytes // _COPIED_AT_ONCE, axis) for each in (result, array))
    list(in_threads(lambda pair: np.copyto(*pair), zip(*pieces, strict=True)))
    return result


def arrange(array: np.ndarray, layout: Layout) -> np.ndarray:
    """The elements in stored order, flat, with zeros as padding."""
    shape, order = array.shape, layout.permute(range(array.ndim))
    if layout.winograd:
        transform = np.kron(WINOGRAD, WINOGRAD).T.astype(array.dtype)
        array = np.einsum("nk,kt->nt", array.reshape(-1, 9), transform).reshape(*shape[:-2], 4, 4)
    missing = [(0, padded - size) for padded, size in zip(layout.padded_shape(shape), array.shape, strict=True)]
    if any(after for _, after in missing):
        array = np.pad(array, missing)
    if (axis := layout.woven_axis) >= 0:
        array = _woven(array, axis)
    for axis, inner in layout.splits:
        array = np.moveaxis(array.reshape(*array.shape[:axis], -1, inner, *array.shape[axis + 1 :]), axis + 1, -1)
        order.append(len(order))
    flat = _contiguous(array.transpose(order)).reshape(-1)
    if layout.is_texture:
        width, height = layout.image_size(shape)
        flat = np.pad(flat, (0, width * height * layout.texel - flat.size))
    return flat


def image_of(memory: ir.Value) -> ImageSpec:
    shape, dtype = describe(memory.type)
    layout = mem.layout_of(memory)
    return ImageSpec(*layout.image_size(shape), "uint32" if layout.run > 1 else dtype)


def packed_weight(pack: ir.OpView, store: WeightStore) -> tuple[Weight, Callable[[], np.ndarray]]:
    """A `mem.pack` as the plan names it, and what makes its bytes."""
    source, axes = untransposed(pack.input)  # a weight and its transpose can share one packing
    recipe, layout, dtype = _Recipe.of(source), mem.layout_of(pack.output).renamed(axes), dtype_of(pack.output)
    key = hashlib.blake2b(repr((recipe, layout, dtype)).encode(), digest_size=16).hexdigest()
    weight = Weight(key, mem.size_of(pack.output), image_of(pack.output) if layout.is_texture else None)

    def make() -> np.ndarray:
        for file in (files := recipe.files(store)):
            file.check()
        flat = arrange(_signed(recipe.evaluate(store)).astype(_host_type(dtype), copy=False), layout)
        flat = flat if file_under(flat) is None else flat.copy()  # A view would follow the file.
        for file in files:
            file.release()
            file.check()
        return codes.paired(flat) if dtype == "int4" else flat

    return weight, make
