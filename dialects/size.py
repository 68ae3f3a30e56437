"""The `size` dialect: formulas of sizes that are known only at run time.

A shaped type holds the capacity of each axis, and lists its extents if any is a formula. A tensor does so in its
encoding, and a memref in its layout:

    tensor<8x384xf32, [#size.dim<"batch[1:8]">, 384]>
"""

import functools

from texelc.dialects.bindings import ext, ir
from texelc.dialects.verify import Complaints, verifier
from texelc.runtime.sizes.dim import Size
from texelc.runtime.sizes.formulas import parse


class Dialect(ext.Dialect, name="size"):
    pass


class DimAttr(Dialect.Attribute, name="dim"):
    """A formula, with the bounds of each symbol."""

    text: ir.StringAttr


@functools.lru_cache(maxsize=1 << 12)
def formula_of(attribute: ir.Attribute) -> Size:
    """Raises ValueError if the attribute's text is no formula."""
    return parse(ir.StringAttr(attribute.text).value)


def is_size(op: ir.Operation, name: str) -> bool:
    """Returns whether an op has a formula as its attribute of this name."""
    return name in op.attributes and isinstance(op.attributes[name], DimAttr)


class ValueOp(Dialect.Operation, name="value", traits=[ext.Pure]):
    """The value of a formula, in the body of a `linalg.generic` or as an operand of a launch."""

    value: DimAttr
    output: ext.Result[ir.IndexType]

    @verifier
    def verify_invariants(self) -> Complaints:
        try:
            formula_of(self.attributes["value"])
        except ValueError as error:
            yield str(error)
