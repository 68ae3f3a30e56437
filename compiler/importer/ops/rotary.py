"""onnxruntime's rotary embedding, which GroupQueryAttention also applies."""

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.indices import Allowed
from texelc.compiler.importer.lowering.registry import check, check_rank, check_shape, op, refuse
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, dtype_of, reshape, size_of
from texelc.runtime.common.errors import UnsupportedError


def rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int, span: int, time_axis: int) -> Value:
    """Turns pairs among the first `span` elements of each head by the angles of its token's position.

    `x` has four axes, of which the first is the batch and the last a head. `positions` is `[batch, length]`.
    """
    check_rank(cos, "cos_cache", 2, 2)
    check_shape(sin, "sin_cache", cos.shape)
    depth, half = x.shape[3], span // 2
    check(0 < span <= min(depth, 2 * cos.shape[1]) and span % 2 == 0, f"cannot rotate {span} of {depth} elements")
    rows = cos.shape[0]
    positions = Allowed(0, rows - 1, f"is no position in a cos_cache of {rows} rows").all_of(positions)

    def body(at: list[Scalar], read: Reader, read_position: Reader, read_cos: Reader, read_sin: Reader) -> Scalar:
        column, position = at[3], read_position(at[0], at[time_axis])
        pair, side = (column // 2 % half, column % 2) if interleaved else (column % half, column // half % 2)
        partner = pair * 2 + 1 - side if interleaved else (column + half) % span
        own, other = s.widen(read(*at)), s.widen(read(*at[:3], partner))
        turned = own * read_cos(position, pair) + select(side.eq(0), -other, other) * read_sin(position, pair)
        return turned if span == depth else select(column < span, turned, own)

    return values.indexed(x.shape, dtype_of(x), body, x, positions, cos, sin)


def counting_from(starts: Value, length: int) -> Value:
    """Returns `[len(starts), length]` positions."""
    return values.indexed((starts.shape[0], length), "int32", lambda at, read: read(at[0]) + at[1], starts)


@op("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    check_rank(x, "the input", 3, 4)
    check_rank(cos_cache, "cos_cache", 2, 2)
    check(num_heads or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    heads, time_axis = x, 2
    if len(x.shape) == 3:
        depth = x.shape[2] // num_heads if rotary_embedding_dim else 2 * cos_cache.shape[1]
        heads, time_axis = reshape(x, (*x.shape[:2], x.shape[2] // depth, depth)), 1
    sizes = x.shape[0], heads.shape[time_axis]
    if len(position_ids.shape) < 2:
        check(size_of(position_ids) == 1, "position_ids must be one offset, or [batch, length]")
        position_ids = values.expand(counting_from(reshape(position_ids, [1]), sizes[1]), sizes)
    check_shape(position_ids, "position_ids", sizes)
    span = rotary_embedding_dim or heads.shape[3]
    if 2 * cos_cache.shape[1] > span:  # onnxruntime would read such a table as if its rows were shorter.
        raise UnsupportedError(f"a cos_cache of {cos_cache.shape[1]} columns is not supported for {span} elements")
    return reshape(rotated(heads, position_ids, cos_cache, sin_cache, interleaved == 1, span, time_axis), x.shape)
