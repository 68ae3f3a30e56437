"""What the passes need to know about each kind of anchor: the op that gives a dispatch its schedule."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of


@dataclass(frozen=True)
class Traits:
    kind: str
    """It names the kernel and its tuning records. No pass tests it."""
    channel_axis: int | None = None
    """Its schedules always store vectors along this axis of the result. A negative one counts from the end."""
    vector_operands: int = 0
    """So many of its first operands are read in vectors along their own `channel_axis`."""
    streams_rhs: bool = False
    """Its inner loop reads the second operand, whose layout therefore matters most."""
    terms: Callable[[ir.OpView], int] | None = None
    """For a product, which sums its operands' products, this gives the length of each sum."""
    is_custom: bool = False
    """The user brings its kernel and chooses its layouts, so nothing fuses with it."""
    takes_epilogue: bool = True
    """Pointwise consumers can run on its results before they are stored."""
    takes_reshape: bool = False
    """It takes no epilogue, but can store its result in another shape."""
    reads_once: bool = False
    """A producer that is fused into it is not computed again and again."""
    stripes: Literal["any axis", "space", "rows"] | None = None
    """It can compute a part of its result along these axes, for a cascade."""
    can_overwrite: bool = False
    """The work-item that writes an element is the one that reads the epilogue's operands there."""
    updates_result: bool = False
    """It reads back what it has written, so its result is no texture and is not rounded to half."""
    gives_statistics: bool = False
    """Its result is a few numbers that stand for many, so it is no texture and is not rounded to half."""
    compares: bool = False
    """The least change in an operand may change its result by much, so those are not rounded to half."""
    rescales: bool = False
    """The size of its result says nothing of the size of its operands."""
    pairs: bool = False
    """Two such ops of one shape, of which neither needs the other, can be one launch."""
    is_in_acl: bool = True
    """The Arm Compute Library has an operator for it."""

    @property
    def is_product(self) -> bool:
        return self.terms is not None


MAP = Traits("map", stripes="any axis", can_overwrite=True)
"""These describe a dispatch that has no anchor."""
REDUCE = Traits("reduce", stripes="any axis")
"""These describe a `linalg.generic` with a reduction."""


def of_layers(last: Traits) -> Traits:
    """Returns the traits of a dispatch with several anchors, given those of its last."""
    return replace(last, kind="layers", terms=None, can_overwrite=False)


BY_NAME = {
    "nn.conv": Traits(
        "conv",
        channel_axis=1,
        vector_operands=1,
        terms=lambda op: prod(shape_of(op.weight)[2:]),
        stripes="space",
        can_overwrite=True,
        rescales=True,
    ),
    "nn.matmul": Traits(
        "matmul",
        channel_axis=-1,
        vector_operands=2,
        streams_rhs=True,
        terms=lambda op: shape_of(op.lhs)[-1],
        stripes="rows",
        can_overwrite=True,
        rescales=True,
    ),
    "nn.expert_matmul": Traits(
        "expert_matmul",
        channel_axis=-1,
        vector_operands=2,
        terms=lambda op: shape_of(op.lhs)[-1],
        rescales=True,
        is_in_acl=False,
    ),
    "nn.pool": Traits("pool", channel_axis=1, vector_operands=1, stripes="space", can_overwrite=True),
    "nn.softmax": Traits("softmax", reads_once=True, rescales=True),
    "nn.norm": Traits("norm", reads_once=True, rescales=True),
    "nn.summarise": Traits("summarise", takes_epilogue=False, reads_once=True, gives_statistics=True, rescales=True),
    "nn.merge_summaries": Traits("merge_summaries", takes_epilogue=False, gives_statistics=True, rescales=True),
    "nn.sort": Traits("sort", takes_epilogue=False, reads_once=True, is_in_acl=False),
    "nn.merge": Traits("merge", takes_epilogue=False, is_in_acl=False),
    "nn.attention": Traits("attention", channel_axis=-1, vector_operands=3, rescales=True, is_in_acl=False),
    "nn.ragged_attention": Traits(
        "ragged_attention", channel_axis=-1, vector_operands=3, rescales=True, is_in_acl=False
    ),
    "nn.scatter": Traits("scatter", takes_epilogue=False, takes_reshape=True, updates_result=True),
    "nn.recurrent": Traits("recurrent", channel_axis=-1, vector_operands=1, takes_epilogue=False, rescales=True),
    "nn.suppress": Traits("suppress", takes_epilogue=False, updates_result=True, compares=True, is_in_acl=False),
    "nn.write_rows": Traits("write_rows", takes_epilogue=False, reads_once=True, pairs=True, is_in_acl=False),
    "nn.write_lines": Traits("write_lines", takes_epilogue=False, reads_once=True, pairs=True, is_in_acl=False),
    "nn.custom": Traits("custom", is_custom=True, takes_epilogue=False, is_in_acl=False),
}
