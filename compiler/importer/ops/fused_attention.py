"""onnxruntime's attention ops, in the terms of the standard's Attention."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from texelc.compiler.importer.lowering import caches, values
from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering.indices import lengths_up_to
from texelc.compiler.importer.lowering.registry import Site, check, check_rank, check_shape, number, op, refuse
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, cast, dtype_of, pointwise, reshape, size_of
from texelc.compiler.importer.ops.attention import attend, merge_heads, split_heads
from texelc.compiler.importer.ops.linear import multiply
from texelc.compiler.importer.ops.norms import rms_norm
from texelc.compiler.importer.ops.quantized import matmul_integer
from texelc.compiler.importer.ops.rotary import counting_from, rotated
from texelc.dialects.nn import HIDING
from texelc.runtime.common.errors import ModelError, UnsupportedError
from texelc.runtime.sizes.dim import upper

_LOWEST = float(np.finfo(np.float32).min)


def _total(first: Value | None, second: Value | None) -> Value | None:
    given = [cast(bias, "float32") for bias in (first, second) if bias is not None]
    return pointwise(operator.add, *given) if len(given) == 2 else next(iter(given), None)


def _padding_bias(mask: Value | None, name: str, sizes: Sequence[int], filler: float) -> Value | None:
    """Returns `filler` for each key that a mask hides, and 0 for the others. `sizes` are batch, queries and keys."""
    if mask is None:
        return None
    (batch, queries, keys), zero = sizes, s.as_scalar(0, "float32")
    if len(mask.shape) in (2, 3):
        rows = mask.shape[1] if len(mask.shape) == 3 else 1
        if mask.shape in ((batch, 1), (1, 1)) and mask.shape != (batch, keys):
            return None  # onnxruntime takes one column for a placeholder, and does not read it.
        check_shape(mask, name, (batch, keys) if len(mask.shape) == 2 else (batch, queries, keys))
        bias = pointwise(lambda kept: select(kept > 0, zero, filler), mask, dtype="float32")
        return reshape(bias, (batch, 1, rows, mask.shape[-1]))
    if mask.shape not in ((batch,), (2 * batch,)):
        raise UnsupportedError(f"{name} of shape {list(mask.shape)} is not supported")

    def body(at: list[Scalar], read: Reader) -> Scalar:
        """The mask lists where each row of keys ends, and then perhaps where each starts."""
        start = 0 if mask.shape == (batch,) else read(at[0] + batch)
        return select((at[3] < read(at[0])) & (at[3] >= start), zero, filler)

    return values.indexed((batch, 1, 1, keys), "float32", body, lengths_up_to(keys).all_of(mask))


def _without_future(padding: Value | None, queries: int, keys: int, earlier: int, filler: float) -> Value:
    """Returns the `padding` bias with `filler` for the keys after each query, which has `earlier` keys before it.

    The last query sees every key, as in onnxruntime. That shows where there are more new keys than queries.
    """

    def body(at: list[Scalar]) -> Scalar:
        return (at[1] <= at[0] + earlier) | at[0].eq(queries - 1)

    visible = values.indexed((queries, keys), "bool", body)
    kept = values.full((), 0, "float32") if padding is None else padding
    return pointwise(lambda bias, seen: select(seen, bias, filler), kept, visible)


def _attend_with_past(
    heads: Sequence[Value],
    past: Sequence[Value],
    mask: tuple[Value | None, str, float],
    bias: Value | None,
    causal: int,
    scale: float,
) -> list[Value]:
    """Returns the result with its heads merged, and all keys and values. `mask` comes with its name and filler."""
    query, key, value = heads
    earlier = past[0].shape[2] if past else 0
    if past:
        key, value = caches.concat([past[0], key], 2), caches.concat([past[1], value], 2)
    queries, keys = query.shape[2], key.shape[2]
    padding = _padding_bias(mask[0], mask[1], (query.shape[0], queries, keys), mask[2])
    if causal == 1:
        # onnxruntime gives the future the lowest float. That differs from -inf, which half precision can hold, only
        # for a query whose other keys are all as low.
        may_hide_rows = bias is not None or (padding is not None and mask[2] <= HIDING)
        padding = _without_future(padding, queries, keys, earlier, _LOWEST if may_hide_rows else -math.inf)
    return [merge_heads(attend(query, key, value, _total(padding, bias), scale or None)[0]), key, value]


def _require_present(past_key: Value | None, site: Site) -> None:
    """It is enough that the node lists the outputs: nothing need read them."""
    if past_key is not None and len(site.outputs) < 3 and size_of(past_key):
        raise UnsupportedError(
            "past_key without the outputs present_key and present_value is not supported, since onnxruntime then "
            "ignores the past: add those outputs to the node"
        )


def _columns(x: Value, widths: Sequence[int], name: str) -> list[Value]:
    """Splits the last axis into queries, keys and values."""
    check(x.shape[-1] == sum(widths), f"{name} is {x.shape[-1]} wide, but must hold {' + '.join(map(str, widths))}")
    starts = 0, widths[0], widths[0] + widths[1]
    return [values.part(x, len(x.shape) - 1, at, at + width) for at, width in zip(starts, widths, strict=True)]


def _self_attention(
    projected: Value,
    widths: Sequence[int],
    past: Value | None,
    mask: tuple[Value | None, str, float],
    bias: Value | None,
    heads: int,
    causal: int,
    scale: float,
    site: Site,
) -> list[Value]:
    check_rank(projected, "the input", 3, 3)
    check(len(widths) in (0, 3), "qkv_hidden_sizes needs three numbers")
    parts = _columns(projected, widths or [projected.shape[2] // 3] * 3, "the weight")
    split = [split_heads(part, name, heads) for part, name in zip(parts, "QKV", strict=True)]
    if past is not None:
        check(len(past.shape) == 5 and past.shape[0] == 2, "past must be [2, batch, heads, length, depth]")
    earlier = [] if past is None else [values.row(past, 0), values.row(past, 1)]
    y, *present = _attend_with_past(split, earlier, mask, bias, causal, scale)
    return [y, values.stack(present, 0)] if site.wants(1) else [y]


@op("com.microsoft.Attention")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    site: Site,
) -> list[Value]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    refuse(past_sequence_length=past_sequence_length)
    projected = multiply(x, weights) if bias is None else pointwise(operator.add, multiply(x, weights), bias)
    mask = mask_index, "mask_index", mask_filter_value
    return _self_attention(
        projected, qkv_hidden_sizes, past, mask, attention_bias, num_heads, unidirectional, scale, site
    )


@op("com.microsoft.QAttention")
def quantized_attention(
    x: Value,
    weight: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    site: Site,
) -> list[Value]:
    """Only the projection is quantised."""
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    sums = cast(matmul_integer(x, weight, input_zero_point, weight_zero_point), dtype_of(bias))
    scaled = pointwise(operator.mul, sums, pointwise(operator.mul, input_scale, weight_scale))
    mask = mask_index, "mask_index", mask_filter_value
    projected = pointwise(operator.add, scaled, bias)
    return _self_attention(projected, (), past, mask, None, num_heads, unidirectional, scale, site)


def _unpacked(x: Value, count: int, name: str) -> list[Value]:
    """Splits `[batch, length, heads, count, depth]` into `count` tensors of `[batch, length, width]`."""
    check(len(x.shape) == 5 and x.shape[3] == count, f"{name} must be [batch, length, heads, {count}, depth]")
    return [reshape(values.row(x, index, 3), (*x.shape[:2], x.shape[2] * x.shape[4])) for index in range(count)]


@op("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    site: Site,
) -> list[Value]:
    """Keys and values that come split into heads were projected earlier, so the bias is not added to them again."""
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if site.wants(3):
        raise UnsupportedError("the output qk is not supported")
    check((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    _require_present(past_key, site)
    if key is None:
        parts = _unpacked(query, 3, "a query without a key")
    else:
        parts = [query, *(_unpacked(key, 2, "a key without a value") if value is None else (key, value))]
    if bias is not None:
        widths = [part.shape[-1] * (part.shape[1] if len(part.shape) == 4 else 1) for part in parts]
        pairs = zip(parts, _columns(bias, widths, "the bias"), strict=True)
        parts = [part if len(part.shape) == 4 else pointwise(operator.add, part, term) for part, term in pairs]
    split = [split_heads(part, name, num_heads) for part, name in zip(parts, ("query", "key", "value"), strict=True)]
    past = [each for each in (past_key, past_value) if each is not None]
    mask = key_padding_mask, "key_padding_mask", mask_filter_value
    return _attend_with_past(split, past, mask, attention_bias, unidirectional, scale)


def _appended(past: Value | None, new: Value, starts: Value, capacity: int) -> Value:
    """Returns a cache of `capacity` rows: for each batch entry, `starts` rows of `past`, those of `new`, and zeros."""
    batch, heads, length, depth = new.shape
    if past is None or not size_of(past):
        return values.pad(new, [0] * 4, [0, 0, capacity - length, 0], 0)
    check_shape(past, "the past", (batch, heads, past.shape[2], depth))
    if isinstance(past, caches.Cache) and size_of(new) and past.takes(2, capacity):
        return past.write_rows(new, 2, starts, capacity)

    def body(at: list[Scalar], read_past: Reader, read_new: Reader, read_start: Reader) -> Scalar:
        row = at[2] - read_start(at[0])
        return select(row < 0, read_past(*at), select(row < length, read_new(at[0], at[1], row, at[3]), 0))

    return values.indexed((batch, heads, capacity, depth), dtype_of(new), body, past, new, starts)


def _with_finite_padding(value: Value, lasts: Value, rows: int) -> Value:
    """Zeroes the NaN and infinities in the padding of a first prompt, which a weight of 0 would turn into NaN.

    The result is filled up with zeros to so many `rows`, which spares an empty cache a second launch.
    """
    batch, heads, length, depth = value.shape

    def body(at: list[Scalar], read: Reader, read_last: Reader) -> Scalar:
        element = read(*at)
        is_kept = (at[2] <= read_last(at[0])) | (abs(element) < math.inf)
        return select(is_kept & (at[2] < length), element, 0)

    shape = batch, heads, rows, depth
    return values.indexed(shape, dtype_of(value), body, value, lasts) if upper(length) > 1 else value


def _checked_lasts(lasts: Value, queries: int, total: int) -> Value:
    """Returns `seqlens_k` for readers that check it. They get the last of all keys in place of an invalid one.

    So a run that fails writes its rows where they do no harm. Only a first prompt may end before its queries do.
    """

    def body(last: Scalar) -> Scalar:
        is_first = s.as_scalar(total - queries, "int32").eq(0)
        is_valid = (last >= 0) & (last < total) & (is_first | (last >= queries - 1))
        rule = f"in seqlens_k is not the last of {queries} new tokens among at most {total}"
        return select(is_valid, s.checked_index(last, is_valid, rule), total - 1)

    return pointwise(body, lasts)


def _starts(lasts: Value, queries: int) -> Value:
    """Returns the place of the first new key. A first prompt may be padded on the right, and so end early."""
    return pointwise(lambda last: s.maximum(last + 1 - queries, 0), lasts)


def _visible_keys(starts: Value, lasts: Value, queries: int, keys: int, causal: int, window: int) -> Value:
    """Returns false for the keys past each batch entry's last, and outside the `window` that ends at a query."""

    def body(at: list[Scalar], read_start: Reader, read_last: Reader) -> Scalar:
        last = read_last(at[0])
        newest = s.minimum(read_start(at[0]) + at[2], last) if causal else last
        return (at[3] <= newest) & (at[3] > newest - window if window > 0 else True)

    return values.indexed((starts.shape[0], 1, queries if causal else 1, keys), "bool", body, starts, lasts)


def _with_sink(key: Value, value: Value, visible: Value, bias: Value | None, sink: Value, heads: int) -> list[Value]:
    """Adds a key and a value of zeros, whose score for each head is `sink`: that only enlarges softmax's divisor."""
    bias = values.full((1, 1, 1, key.shape[2]), 0, "float32") if bias is None else bias
    rows = (bias.shape[0], heads, bias.shape[2])
    column = values.expand(reshape(cast(sink, "float32"), (size_of(sink), 1, 1)), (*rows, 1))
    padded = [values.pad(each, [0] * 4, [0, 0, 1, 0], 0) for each in (key, value)]
    biases = values.concat([values.expand(bias, (*rows, key.shape[2])), column], 3)
    return [*padded, values.pad(visible, [0] * 4, [0, 0, 0, 1], True), biases]


@op("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
    site: Site,
) -> list[Value]:
    """`seqlens_k` holds the place of each batch entry's last key. A cache may have room beyond that.

    A layer that shares another's cache brings no keys of its own, and finds those of its queries in the past.
    """
    refuse(k_scale=k_scale, v_scale=v_scale, k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    refuse(query_seqlens=query_seqlens, qk_output=qk_output, sliding_window_cache=sliding_window_cache)
    check((key is None) == (value is None), "key and value must be given together")
    check((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    if site.wants(3):
        raise UnsupportedError("the output output_qk is not supported")
    if local_window_size == 0:
        raise UnsupportedError("a local_window_size of 0 is not supported: -1 means no window")
    check(causal or local_window_size < 0, "local_window_size needs causal attention")
    check_rank(query, "the query", 3, 3)
    batch, queries, width = query.shape
    if key is None or value is None:
        depth = width // (num_heads + 2 * kv_num_heads)
        query, key, value = _columns(query, [num_heads * depth, *[kv_num_heads * depth] * 2], "a packed query")
    query = split_heads(query, "the query", num_heads)
    key, value = split_heads(key, "the key", kv_num_heads), split_heads(value, "the value", kv_num_heads)
    check_shape(value, "the value", key.shape)
    if (is_shared := not size_of(key)) and past_key is None:
        raise UnsupportedError("a key of length 0 is not supported without past_key")
    if not is_shared and key.shape[2] != queries:
        raise UnsupportedError(f"{key.shape[2]} new keys for {queries} queries are not supported")
    if not is_shared:
        _require_present(past_key, site)
    if q_norm_weight is not None:
        query = rms_norm(query, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None and not is_shared:
        key = rms_norm(key, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)

    total, lasts = number(total_sequence_length), reshape(seqlens_k, [batch])
    check(total >= queries, f"total_sequence_length is {total}, but there are {queries} new tokens")
    check(past_key is not None or total == queries, f"total_sequence_length is {total}, but there is no past_key")
    # Whatever appends to the cache checks `seqlens_k`, which keeps the check out of the loop over keys.
    checked = _checked_lasts(lasts, queries, total)
    lasts = lasts if past_key is not None and size_of(past_key) else checked
    starts = _starts(lasts, queries)
    if do_rotary == 1:
        if cos_cache is None or sin_cache is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        positions = counting_from(starts, queries) if position_ids is None else position_ids
        if position_ids is not None and total == queries:
            first = values.part(reshape(position_ids, [size_of(position_ids)]), 0, 0, 1)
            positions = values.expand(counting_from(first, queries), (batch, queries))
        check_shape(positions, "position_ids", (batch, queries))
        angles = positions, cos_cache, sin_cache, rotary_interleaved == 1, 2 * cos_cache.shape[-1]
        query, key = rotated(query, *angles, time_axis=2), rotated(key, *angles, time_axis=2)
    capacity = total if past_key is None else max(total, past_key.shape[2])
    check(not is_shared or past_key is None or capacity == past_key.shape[2], f"past_key lacks some of {total} keys")
    kept = pointwise(lambda last: last + 1, checked) if is_shared else _starts(checked, queries)
    value = _with_finite_padding(value, lasts, queries if past_value is not None and size_of(past_value) else capacity)
    present = [_appended(past, new, kept, capacity) for past, new in ((past_key, key), (past_value, value))]

    key, value = (values.part(each, 2, 0, total) for each in present)
    visible, bias = _visible_keys(starts, lasts, queries, total, causal, local_window_size), None
    if attention_bias is not None:
        check_rank(attention_bias, "attention_bias", 4, 4)
        bias = cast(attention_bias, "float32")
    if head_sink is not None or smooth_softmax == 1:
        sink = values.full([1], 0, "float32") if head_sink is None else head_sink
        key, value, visible, bias = _with_sink(key, value, visible, bias, sink, num_heads)
    return [merge_heads(attend(query, key, value, bias, scale or None, softcap, visible=visible)[0]), *present]
