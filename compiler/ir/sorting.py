"""Builds a merge sort of 64-bit keys out of `nn.sort` and `nn.merge`."""

from texelc.compiler.builder.rounding import ceil_div, power_above
from texelc.compiler.ir import tensors
from texelc.compiler.ir.tensors import Tensor
from texelc.runtime.sizes.dim import is_open, upper

RUN = 512
"""So many keys are sorted at once, in local memory or a core's first cache."""


def least_keys(keys: Tensor, count: int) -> Tensor:
    """Returns the `count` least keys of each row of a matrix, in order."""
    runs, kept = keys, 0
    while kept < upper(runs.shape[1]):
        rows, length = runs.shape
        # Where few keys are kept, sorting the survivors again takes fewer launches than merging them in pairs.
        name, run = ("nn.sort", min(RUN, power_above(upper(length)))) if kept <= RUN // 4 else ("nn.merge", 2 * kept)
        kept = min(upper(count), run)
        runs = tensors.build(name, (rows, ceil_div(length, run) * kept), "int64", [runs], run=run, keep=kept)
    if not is_open(count, *runs.shape):
        return runs
    return tensors.indexed((runs.shape[0], count), "int64", lambda at: runs.at(*at))
