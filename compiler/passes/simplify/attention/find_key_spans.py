"""Finds the keys that a mask lets each query see, so that attention can skip the blocks that it hides.

    attention(q, k, v, mask: 2048x2048)    ->    attention(q, k, v, mask, spans: 128x4)

The device finds them from the mask's values, once for all heads and layers. So it does not matter how the exporter
spelled a causal or windowed mask, or whether an input adds padding to it. A mask that is a short formula of
the positions is never stored: it is marked `texelc.recompute`. The spans of a band are such a formula too, and take
no launch.
"""

import operator
from collections.abc import Sequence
from functools import partial
from math import prod

from texelc.compiler.builder.control import clamp, holds
from texelc.compiler.builder.index import Index, as_index
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.values import Val, as_val, constant, maximum, select
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.module import generality_of
from texelc.compiler.ir.rewriting import replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.kernels.attention.bands import Band, band_of
from texelc.dialects import nn
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of
from texelc.dialects.typical import assuming, typical
from texelc.runtime.sizes.dim import divides, is_long, upper

LEAST_QUERIES, LEAST_KEYS = 256, 512
"""With fewer, attention has too few blocks to pay for three more launches."""
RUN = 32
"""Keys are judged in runs of so many."""
MAX_FORMULA_OPS = 24
_SEEN, _BIASED = (1 << nn.SPAN_QUERIES) - 1, 1 << nn.SPAN_QUERIES
"""The flags of a run have a bit for each query of a group that sees one of its keys, and one for any bias."""


def _number(index: Index) -> Val:
    return as_val(index).cast("int32")


def _choose(which: Index, values: Sequence[Val]) -> Val:
    return values[0] if len(values) == 1 else select(holds([which - 1]), _choose(which - 1, values[1:]), values[0])


def _flags(bias: Tensor) -> Tensor:
    """Returns those of each run of keys, for each group of queries. This alone reads the whole bias."""
    *batch, queries, keys = bias.shape
    members = nn.SPAN_QUERIES if is_long(queries) else 1

    def padded(coords: Sequence[Index]) -> Val:
        *head, group, member, run, key = coords
        return bias.at(*head, clamp(group * members + member, 0, queries - 1), clamp(run * RUN + key, 0, keys - 1))

    def for_all(element: Val) -> Val:
        shown = select((own := element.cast("float32")).eq(0), constant(_SEEN, "int32"), _SEEN | _BIASED)
        return select(own <= nn.HIDING, constant(_BIASED, "int32"), shown)

    def for_own(coords: Sequence[Index], flags: Val) -> Val:
        return flags & (constant(1, "int32") << _number(coords[-3]) | _BIASED) if members > 1 else flags

    shape = *batch, ceil_div(queries, members), members, ceil_div(keys, RUN), RUN
    is_whole = divides(members, queries) and divides(RUN, keys)
    blocks = tensors.reshape(bias, shape) if is_whole else tensors.indexed(shape, bias.dtype, padded)
    flags = tensors.indexed(shape, "int32", for_own, tensors.pointwise(for_all, blocks, dtype="int32"))
    return tensors.reduce(flags, [len(shape) - 3, len(shape) - 1], 0, operator.or_)


def _searched(bias: Tensor) -> Tensor:
    keys, flags = bias.shape[-1], _flags(bias)
    *groups, runs = flags.shape
    of_any_run = tensors.reduce(flags, [len(groups)], 0, operator.or_)

    def claim(coords: Sequence[Index]) -> Val:
        """A query that sees no key weighs them all alike. The zeros are the last stretch of runs without a bias."""
        *group, which, run = coords
        own, before = (flags.at(*group, each) for each in (run, clamp(run - 1, 0, runs - 1)))
        start, end = run * RUN, clamp((run + 1) * RUN, 0, keys)
        is_needed = (own & _SEEN).ne(0) | (of_any_run.at(*group) & _SEEN).ne(_SEEN)
        visible = [select(is_needed, _number(each), 0) for each in (keys - start, end)]
        zeros = [select(own.eq(_SEEN) & before.ne(_SEEN), _number(start), 0), select(own.eq(_SEEN), _number(end), 0)]
        return _choose(which, [*visible, *zeros])

    return tensors.reduce(tensors.indexed((*groups, 4, runs), "int32", claim), [len(groups) + 1], 0, maximum)


def _of_band(bias: Tensor, band: Band) -> Tensor:
    *batch, queries, keys = bias.shape

    def span(coords: Sequence[Index]) -> Val:
        first = coords[-2] * nn.SPAN_QUERIES
        last = clamp(first + (nn.SPAN_QUERIES - 1), 0, queries - 1)
        start, zeros_start = (clamp(query + band.least, 0, keys) for query in (first, last))
        zeros_end, end = (clamp(query + (band.most + 1), 0, keys) for query in (first, last))
        all_see = (_number(start) < _number(zeros_end)) & (_number(zeros_start) < _number(end))
        visible = [select(all_see, _number(each), _number(as_index(keys))) for each in (keys - start, end)]
        return _choose(coords[-1], [*visible, _number(zeros_start), _number(zeros_end)])

    spans = tensors.indexed((*batch, ceil_div(queries, nn.SPAN_QUERIES), 4), "int32", span)
    put(spans.value.owner, ops.RECOMPUTE, ir.UnitAttr.get())
    return spans


def _formula(bias: ir.Value) -> list[ir.OpView]:
    """Returns the ops that make a bias from far smaller tensors, if they cost little. Otherwise it returns none."""
    found: list[ir.OpView] = []
    waiting, small = [bias], upper(ops.elements(bias)) // RUN
    while waiting:
        op = waiting.pop().owner
        if ops.name_of(op) not in (ops.GENERIC, "nn.reshape") or ops.is_anchor(op):
            return []
        if op not in found:
            found.append(op)
            waiting += [each for each in ops.tensor_inputs(op) if upper(ops.elements(each)) > small]
    names = [name for op in found for name in ops.body_names(op)]
    is_slow = any(name.startswith(("math.", "scf.", "nn.", "arith.divf")) for name in names)
    return [] if is_slow or len(names) > MAX_FORMULA_OPS else found


def _with_spans(known: dict[ir.Value, Tensor], op: ir.OpView) -> Tensor | None:
    if ops.name_of(op) != "nn.attention" or op.bias is None or op.spans is not None or len(shape_of(op.bias)) < 2:
        return None
    bias, result = Tensor.of(op.bias), Tensor.of(op.result)
    is_shared = upper(prod(bias.shape[:-1])) < upper(prod(result.shape[:-1]))  # One for each head is seldom a mask.
    if typical(result.shape[-2]) < LEAST_QUERIES or upper(bias.shape[-1]) < LEAST_KEYS or not is_shared:
        return None
    with replacing(op):
        if op.bias not in known:
            known[op.bias] = _of_band(bias, band) if (band := band_of(op.bias)) else _searched(bias)
            for each in _formula(op.bias):
                put(each, ops.RECOMPUTE, ir.UnitAttr.get())
        operands = [*map(Tensor.of, op.operands), known[op.bias]]
        kept = {name: get(op, name) for name in ("scale", nn.GUARDED, nn.MASKED, nn.CAP) if name in op.attributes}
        return tensors.build("nn.attention", result.shape, result.dtype, operands, **kept)


def run(module: ir.Module) -> None:
    with assuming(generality_of(module).largest):
        rewrite(module, partial(_with_spans, {}))
