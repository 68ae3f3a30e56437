"""GridSample, which reads an image at computed positions."""

import functools
import itertools
import operator
from dataclasses import dataclass

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering.registry import check_choice, check_rank, check_shape, op
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, dtype_of, indexed
from texelc.compiler.importer.ops.resize import cubic_weight

_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}
_CUBIC_A = -0.75


@dataclass(frozen=True)
class _Sampler:
    mode: str
    padding: str
    align_corners: int

    def _reflect(self, place: Scalar, size: int) -> Scalar:
        low, span = (0, size - 1) if self.align_corners else (-0.5, size)
        phase = abs(place - low) % (2 * span or 1)
        return s.minimum(phase, 2 * span - phase) + low

    def taps(self, normal: Scalar, size: int) -> list[tuple[Scalar, Scalar]]:
        """The indices to read along one axis, and their weights, for a position from -1 to 1."""
        place = (normal + 1) / 2 * (size - 1) if self.align_corners else ((normal + 1) * size - 1) / 2
        if self.padding != "zeros" and self.mode != "cubic":
            place = s.clip(self._reflect(place, size) if self.padding == "reflection" else place, 0, size - 1)
        base = s.floor(place)
        if self.mode == "nearest":
            taps = [(s.round_even(place), s.as_scalar(1, place.dtype))]
        elif self.mode == "linear":
            taps = [(base, 1 - (place - base)), (base + 1, place - base)]
        else:
            taps = [(base + step, cubic_weight(abs(place - base - step), _CUBIC_A)) for step in range(-1, 3)]
            if self.padding == "reflection":
                taps = [(self._reflect(index, size), weight) for index, weight in taps]
        return [(s.clip(index, -1, size).cast("index"), weight) for index, weight in taps]


@op("GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    check_choice("mode", mode, _MODES)
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    check_rank(x, "the input", 3, 6)
    check_rank(grid, "the grid", len(x.shape), len(x.shape))
    space, sampler = x.shape[2:], _Sampler(_MODES[mode], padding_mode, align_corners)
    check_shape(grid, "the grid", (x.shape[0], *grid.shape[1:-1], len(space)))
    dtype = "float64" if "float64" in (dtype_of(x), dtype_of(grid)) else "float32"

    def body(at: list[Scalar], read: Reader, read_grid: Reader) -> Scalar:
        # The grid lists the fastest axis first.
        normals = [read_grid(at[0], *at[2:], axis).cast(dtype) for axis in reversed(range(len(space)))]
        terms = []
        for corner in itertools.product(*map(sampler.taps, normals, space)):
            indices, weights = zip(*corner, strict=True)
            element = read(*at[:2], *indices)
            element = select(s.inside(indices, space), element, 0) if padding_mode == "zeros" else element
            terms.append(element if mode == "nearest" else functools.reduce(operator.mul, weights) * element)
        return functools.reduce(operator.add, terms)

    return indexed((*x.shape[:2], *grid.shape[1:-1]), dtype_of(x), body, x, grid)
