"""Sums of four products of bytes, in the best form that a target has."""

from texelc.compiler.builder.values import Val, create, join
from texelc.dialects.attributes import to_attribute
from texelc.dialects.ocl import DOT_FORMS
from texelc.runtime.format.target import Target


def dot_bytes(target: Target, unsigned: Val, signed: Val, total: Val) -> Val:
    """Adds to each lane of `total` the products of the bytes in two words."""
    form, lanes = next(filter(target.has, DOT_FORMS), "portable"), total.lanes
    widths = DOT_FORMS.get(form, (lanes,))
    if lanes < min(widths):
        form = "portable"
    elif lanes not in widths:
        width, operands = max(widths), [unsigned, signed, total]

        def part(value: Val, first: int) -> Val:
            return value if value.lanes == 1 else value.part(first, width)

        return join([dot_bytes(target, *(part(each, first) for each in operands)) for first in range(0, lanes, width)])
    operands = [unsigned.spread(lanes), signed.spread(lanes), total]
    return create("ocl.dot", "int32", lanes, operands, form=to_attribute(form))
