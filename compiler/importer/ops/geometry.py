"""AffineGrid and CenterCropPad. The standard defines both by function bodies that fail on some valid inputs."""

from collections.abc import Sequence

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import axes_of, check, check_shape, numbers, op
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, dtype_of


@op("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    """With `align_corners`, an axis of one element lies at -1."""
    sizes = numbers(size)
    check(len(sizes) in (4, 5), f"size has {len(sizes)} numbers, but needs 4 or 5")
    (batch, _, *space), dtype = sizes, s.wide(dtype_of(theta))
    check_shape(theta, "theta", (batch, len(space), len(space) + 1))

    def position(coord: Scalar, length: int) -> Scalar:
        count = s.as_scalar(length, dtype)
        if align_corners:
            return coord.cast(dtype) * 2 / s.maximum(count - 1, 1) - 1
        return (coord.cast(dtype) * 2 + 1) / count - 1

    def body(at: list[Scalar], read: Reader) -> Scalar:
        entry, *coords, row = at
        total = s.widen(read(entry, row, len(space)))
        for column, pair in enumerate(zip(coords[::-1], space[::-1], strict=True)):
            total += s.widen(read(entry, row, column)) * position(*pair)
        return total

    return values.indexed((batch, *space, len(space)), dtype_of(theta), body, theta)


@op("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    """An odd difference takes or adds its last element at the end of the axis."""
    chosen, lengths = axes_of(axes or range(len(x.shape)), len(x.shape)), numbers(shape)
    check(len(lengths) == len(chosen), f"shape has {len(lengths)} numbers, but there are {len(chosen)} axes")
    wanted: dict[int, int] = dict(zip(chosen, lengths, strict=True))
    shape_after = [wanted.get(axis, size) for axis, size in enumerate(x.shape)]

    def body(at: list[Scalar], read: Reader) -> Scalar:
        for axis, length in wanted.items():
            at = values.replaced(at, axis, at[axis] + s.as_scalar(x.shape[axis] - length, "index") / 2)
        return select(s.inside(at, x.shape), read(*at), 0)

    return values.indexed(shape_after, dtype_of(x), body, x)
