"""Sums of four products of bytes, in the best form that a target has."""

from texelc.compiler.builder.values import Val, create, join
from texelc.dialects.attributes import to_attribute
from texelc.dialects.ocl import DOT_FORMS
from texelc.runtime.format.target import Target


def dot_bytes(target: Target, unsigned: Val, signed: Val, total: Val) -> Val:
    """Adds to each lane of `total` the products of the bytes in two words."""
    form, lanes = next(filter(target.has, DOT_FORMS), "portable"), total.lanes
    if form == "x86_vnni" and lanes < 4:
        form = "portable"
    if form not in ("x86_vnni", "portable") and lanes > 1:
        return join([dot_bytes(target, unsigned[one], signed[one], total[one]) for one in range(lanes)])
    operands = [unsigned.spread(lanes), signed.spread(lanes), total]
    return create("ocl.dot", "int32", lanes, operands, form=to_attribute(form))
