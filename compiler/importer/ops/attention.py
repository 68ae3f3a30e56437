"""Attention, spelled out so that the pass that recognises it in any model also finds it here."""

import functools
import math
import operator

from texelc.compiler.importer.lowering import caches, values
from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering.indices import lengths_up_to
from texelc.compiler.importer.lowering.registry import Site, check, check_choice, check_rank, check_shape, op
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, cast, dtype_of, pointwise, reshape
from texelc.compiler.importer.ops.linear import multiply, swap_last
from texelc.compiler.importer.ops.norms import softmax_along
from texelc.compiler.importer.ops.reductions import keep_axes
from texelc.compiler.importer.reading.limits import checked_shape
from texelc.runtime.sizes.dim import is_long, upper

_MAX_STORED_MASK = 2**17
"""A mask of positions with more elements stays a formula: it then takes no memory, and tells which keys to skip."""


def split_heads(x: Value, name: str, heads: int) -> Value:
    """Returns `x` as `[batch, heads, length, depth]`."""
    check_rank(x, name, 3, 4)
    if len(x.shape) == 4:
        return x
    batch, length, width = x.shape
    check(heads > 0 and width % heads == 0, f"the width {width} of {name} cannot be split into {heads} heads")
    return values.transpose(reshape(x, (batch, length, heads, width // heads)), (0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
    """Undoes `split_heads`."""
    batch, heads, length, depth = x.shape
    return reshape(values.transpose(x, (0, 2, 1, 3)), (batch, length, heads * depth))


def _mask_bias(mask: Value, keys: int, dtype: str, opset: int) -> Value:
    """Returns a number to add to each score. Keys past the mask's end are hidden, but opset 23 broadcasts one key."""
    check_rank(mask, "attn_mask", 1, 4)
    check(mask.shape[-1] <= keys, f"attn_mask covers {mask.shape[-1]} keys, but there are {keys}")
    if dtype_of(mask) == "bool":
        mask = pointwise(lambda kept: select(kept, s.as_scalar(0, dtype), -math.inf), mask, dtype=dtype)
    rank, hidden = len(mask.shape), 0 if opset < 24 and mask.shape[-1] == 1 else keys - mask.shape[-1]
    return values.pad(cast(mask, dtype), [0] * rank, [*[0] * (rank - 1), hidden], -math.inf)


def position_bias(
    queries: int, keys: int, past: int, lengths: Value | None, left: int, right: int, dtype: str
) -> Value:
    """Hides keys that are padding, or more than `left` before or `right` after the query. -1 is no bound."""

    def body(at: list[Scalar], read_length: Reader | None = None) -> Scalar:
        batch, _, query, key = at
        length = None if read_length is None else read_length(batch).cast("index")
        ahead = key - query - (past if length is None else length - queries)
        tests = [] if length is None else [key < length]
        tests += [ahead >= -min(left, queries + keys)] if left >= 0 else []
        tests += [ahead <= min(right, queries + keys)] if right >= 0 else []
        return select(functools.reduce(operator.and_, tests), s.as_scalar(0, dtype), -math.inf)

    batch, sources = (1, []) if lengths is None else (lengths.shape[0], [lengths])
    shape = checked_shape((batch, 1, queries if max(left, right) >= 0 else 1, keys))
    is_large = all(shape) and upper(math.prod(shape)) > _MAX_STORED_MASK
    return (values.formula if is_large else values.indexed)(shape, dtype, body, *sources)


def _group_heads(x: Value, groups: int) -> Value:
    """Splits the heads into those that share a key and a value, so that these broadcast."""
    batch, heads, *matrix = (1,) * (4 - len(x.shape)) + tuple(x.shape)
    return reshape(x, (batch, *((groups, heads // groups) if is_long(heads) else (1, 1)), *matrix))


def _zero_hidden_rows(x: Value, bias: Value | None) -> Value:
    """A query that sees no key gives zeros, where softmax gives NaN."""
    if bias is None:
        return x
    axes = [len(bias.shape) - 1]
    hidden = pointwise(lambda peak: peak.eq(-math.inf), values.reduce(bias, axes, "max"), dtype="bool")
    if values.uniform(hidden) is False:
        return x
    return pointwise(lambda element, gone: select(gone, 0, element), x, keep_axes(hidden, bias, axes))


def attend(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    scale: float | None,
    softcap: float = 0.0,
    *,
    visible: Value | None = None,
    may_hide_rows: bool = False,
    stage: int | None = None,
) -> list[Value]:
    """Returns attention over `[batch, heads, length, depth]`, where several query heads may share one key head.

    Where `visible` is false a key is skipped, even if it is NaN. A bias of -inf would let that NaN through.
    A second result is the `stage` of the scores, if one is asked for: scaled, capped, biased or normalised.
    """
    (batch, heads, queries, depth), (_, groups, keys, _) = query.shape, key.shape
    check(groups and heads % groups == 0, f"{heads} query heads cannot share {groups} key heads")
    dtype = dtype_of(query)
    operands = [cast(each, s.wide(dtype)) for each in (query, key, value)]
    if groups not in (1, heads):
        operands = [_group_heads(each, groups) for each in operands]
        bias, visible = (None if each is None else _group_heads(each, groups) for each in (bias, visible))

    factor = 1 / math.sqrt(depth) if scale is None else scale
    scores = pointwise(lambda x: x * factor, multiply(operands[0], swap_last(operands[1])))
    capped = pointwise(lambda x: s.tanh(x / softcap) * softcap, scores) if softcap > 0 else scores
    biased = capped if bias is None else pointwise(operator.add, capped, bias)
    if visible is not None and values.uniform(visible) is not True:
        biased = pointwise(lambda x, seen: select(seen, x, -math.inf), biased, visible)
    weights, hiding = softmax_along(biased, len(biased.shape) - 1), bias if may_hide_rows else None
    y = cast(_zero_hidden_rows(multiply(weights, operands[2]), hiding), dtype)
    results = [reshape(y, (batch, heads, queries, value.shape[3]))]
    if stage is not None:
        shown = _zero_hidden_rows(weights, hiding) if stage == 3 else [scores, capped, biased][stage]
        results.append(reshape(cast(shown, dtype), (batch, heads, queries, keys)))
    return results


@op("Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    site: Site,
) -> list[Value]:
    """Softmax is never narrower than float32, whatever `softmax_precision` says."""
    check_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    check((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    query = split_heads(q, "Q", q_num_heads)
    key, value = split_heads(k, "K", kv_num_heads), split_heads(v, "V", kv_num_heads)
    new_keys = key.shape[2]
    if past_key is not None and past_value is not None:
        key, value = caches.concat([past_key, key], 2), caches.concat([past_value, value], 2)
    batch, queries, keys, dtype = query.shape[0], query.shape[2], key.shape[2], s.wide(dtype_of(q))

    bias, filled = None if mask is None else _mask_bias(mask, keys, dtype, site.opset), None
    right = 0 if is_causal else right_window_size
    if lengths is not None:
        check_shape(lengths, "nonpad_kv_seqlen", [batch])
        # The rest of a fixed cache may hold anything.
        checked = lengths_up_to(keys).all_of(lengths)
        filled = values.indexed((batch, 1, 1, keys), "bool", lambda at, read: at[3] < read(at[0]), checked)
    if lengths is not None or max(left_window_size, right) >= 0:
        placed = position_bias(queries, keys, keys - new_keys, lengths, left_window_size, right, dtype)
        bias = placed if bias is None else pointwise(operator.add, bias, placed)
    stage = qk_matmul_output_mode if site.wants(3) else None
    may_hide = mask is not None or lengths is not None or 0 <= left_window_size < upper(queries - new_keys)
    y, *shown = attend(query, key, value, bias, scale, softcap, visible=filled, may_hide_rows=may_hide, stage=stage)
    return [merge_heads(y) if len(q.shape) == 3 else y, key, value, *shown]
