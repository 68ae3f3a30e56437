"""Random numbers. Each is a hash of its position, its node, the seed and the count of earlier runs."""

import math
import zlib
from collections.abc import Callable, Sequence

from texelc.compiler.importer.lowering import flow, values
from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering.registry import check, check_rank, element_type, op
from texelc.compiler.importer.lowering.scalars import Scalar
from texelc.compiler.importer.lowering.values import Reader, Value, dtype_of, indexed, pointwise, reshape
from texelc.compiler.importer.ops.ordering import cumulative_sum
from texelc.dialects.types import is_float

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(counter: Sequence[Scalar], key: Sequence[Scalar]) -> tuple[Scalar, Scalar]:
    """Returns Threefry-2x32 with 20 rounds, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3"."""
    keys = [*key, key[0] ^ key[1] ^ _PARITY]
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a, b


def _drawn(shape: Sequence[int], dtype: str, seed: float | None, shaped: Callable[[Scalar, Scalar], Scalar]) -> Value:
    """Returns `shaped` of two independent numbers from 0 up to 1, at each position."""
    check(is_float(dtype), f"cannot draw numbers of type {dtype}")
    builder = flow.current()
    salt = zlib.crc32(builder.origin().encode(errors="backslashreplace"))

    def body(at: list[Scalar], read: Reader) -> Scalar:
        own = read(1) if seed is None else s.as_scalar(zlib.crc32(float(seed).hex().encode()), "uint32")
        position = s.as_scalar(s.ravel(at, shape) if at else 0, "uint32")
        words = threefry([position, read(0)], [own, s.as_scalar(salt, "uint32")])
        return shaped(*((word >> 8).cast(s.wide(dtype)) * 2.0**-24 for word in words))

    return indexed(shape, dtype, body, builder.draw())


@op("RandomUniform")
def uniform(
    *, shape: Sequence[int], dtype: int | str = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    name = dtype if isinstance(dtype, str) else element_type(dtype)
    return _drawn(shape, name, seed, lambda fraction, _: fraction * (high - low) + low)


@op("RandomNormal")
def normal(
    *, shape: Sequence[int], dtype: int | str = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    name = dtype if isinstance(dtype, str) else element_type(dtype)
    return _drawn(shape, name, seed, lambda a, b: s.sqrt(s.log1p(-a) * -2) * s.cos(b * math.tau) * scale + mean)


@op("RandomUniformLike")
def uniform_like(x: Value, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float | None = None) -> Value:
    return uniform(shape=x.shape, dtype=dtype or dtype_of(x), low=low, high=high, seed=seed)


@op("RandomNormalLike")
def normal_like(x: Value, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None) -> Value:
    return normal(shape=x.shape, dtype=dtype or dtype_of(x), mean=mean, scale=scale, seed=seed)


@op("Bernoulli")
def bernoulli(chances: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    fractions, result = uniform(shape=chances.shape, seed=seed), element_type(dtype) if dtype else dtype_of(chances)
    return pointwise(lambda fraction, chance: fraction < chance, fractions, chances, dtype=result)


@op("Multinomial")
def multinomial(logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    check_rank(logits, "the input", 2, 2)
    (batch, classes), logits = logits.shape, values.widened(logits)
    peaks = reshape(values.reduce(logits, [1], "max"), (batch, 1))
    running = cumulative_sum(pointwise(lambda logit, peak: s.exp(logit - peak), logits, peaks), 1)

    def is_passed(at: list[Scalar], read: Reader, read_fraction: Reader) -> Scalar:
        total, so_far = read(at[0], classes - 1), read(at[0], at[2])
        return (so_far <= total * read_fraction(*at[:2])) & (so_far < total)

    fractions = uniform(shape=(batch, sample_size), seed=seed)
    passed = indexed((batch, sample_size, classes), "int32", is_passed, running, fractions)
    return values.cast(values.reduce(passed, [2], "add"), element_type(dtype))
