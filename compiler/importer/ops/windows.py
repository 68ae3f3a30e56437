"""The geometry of a sliding window, which convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

from texelc.compiler.importer.lowering.registry import check, check_choice
from texelc.compiler.importer.lowering.scalars import Scalar, unravel
from texelc.compiler.importer.reading.limits import checked_shape
from texelc.dialects.types import Shape
from texelc.runtime.sizes.dim import larger


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each spatial axis."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    output: Shape

    @property
    def attributes(self) -> dict[str, Shape]:
        """As `nn.conv` and `nn.pool` take them."""
        return {"strides": self.strides, "dilations": self.dilations, "pads": self.before}

    def overhangs(self, space: Shape) -> bool:
        """Whether a last window reaches past the trailing padding."""
        axes = zip(self.output, self.strides, self.kernel, self.dilations, strict=True)
        ends = ((count - 1) * stride + (taps - 1) * dilation for count, stride, taps, dilation in axes)
        return any(end >= sum(sizes) for end, *sizes in zip(ends, self.before, space, self.after, strict=True))

    def source(self, at: Sequence[Scalar], tap: Scalar) -> list[Scalar]:
        """Where the window at an output position reads its tap with this row-major number."""
        axes = zip(at, unravel(tap, self.kernel), self.strides, self.dilations, self.before, strict=True)
        return [coord * stride + step * dilation - before for coord, step, stride, dilation, before in axes]


def per_axis(name: str, given: Sequence[int] | None, count: int, least: int) -> Shape:
    """An attribute that defaults to its least value."""
    items = tuple(given or [least] * count)
    fits = len(items) == count and all(least <= item < 2**31 for item in items)
    check(fits, f"{name} is {list(items)}, but must be {count} numbers of at least {least}")
    return items


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def is_same(auto_pad: str) -> bool:
    check_choice("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    return auto_pad.startswith("SAME")


def window(
    space: Shape,
    kernel_shape: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Window:
    rank = len(space)
    kernel = per_axis("kernel_shape", kernel_shape, rank, 1)
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0)
    axes = []
    for axis, (size, stride) in enumerate(zip(space, strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis::rank]
        if is_same(auto_pad):
            before, after = split_padding(larger(0, (size - 1) // stride * stride + span - size), auto_pad)
        room = before + size + after - span
        count = room // stride + 1
        # Rounding up adds a window, unless that would start in the trailing padding.
        if ceil_mode and auto_pad != "VALID":
            count = -(-room // stride) + 1
            count -= (count - 1) * stride >= before + size
        check(count >= 0, f"a window of {span} does not fit an axis of {size} with pads {before} and {after}")
        checked_shape([before + size + after + stride])
        axes.append((before, after, count))
    return Window(checked_shape(kernel), strides, dilations, *map(tuple, zip(*axes, strict=True)))
