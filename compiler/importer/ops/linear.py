"""Matrix products."""

import operator
from math import prod

from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import check, check_rank, op
from texelc.compiler.importer.lowering.values import Value, dtype_of, pointwise, reshape, size_of, tensor
from texelc.compiler.importer.reading.limits import checked_shape
from texelc.compiler.ir import tensors
from texelc.dialects.types import is_float


def multiply(a: Value, b: Value, dtype: str | None = None) -> Value:
    """As numpy's `matmul`. Integers are widened to `dtype` as signed numbers."""
    dtype = dtype or dtype_of(a)
    problem = f"cannot multiply {list(a.shape)} by {list(b.shape)}"
    check(a.shape and b.shape, problem)
    lhs = a if len(a.shape) > 1 else reshape(a, (1, *a.shape))
    rhs = b if len(b.shape) > 1 else reshape(b, (*b.shape, 1))
    check(lhs.shape[-1] == rhs.shape[-2], problem)
    batch = values.broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])
    shape = checked_shape((*batch, lhs.shape[-2], rhs.shape[-1]))
    result: Value
    if not (size_of(a) and size_of(b)):
        result = values.full(shape, 0, dtype)
    elif arrays := values.constants(prod(shape) * lhs.shape[-1], [lhs, rhs]):
        result = arrays[0].astype(dtype) @ arrays[1].astype(dtype)
    else:
        result = tensors.build("nn.matmul", shape, dtype, [tensor(lhs), tensor(rhs)])
    return reshape(result, (*batch, *a.shape[-2:-1], *b.shape[1:][-1:]))


def swap_last(x: Value) -> Value:
    """Transposes matrices. A weight keeps its identity, so it is neither copied nor hashed again."""
    rank = len(x.shape)
    return values.transpose(tensor(x) if size_of(x) else x, [*range(rank - 2), rank - 1, rank - 2])


@op("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return multiply(a, b)


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    dtype = dtype_of(x) if is_float(dtype_of(x)) or factor.is_integer() else "float64"
    return pointwise(lambda element: element * factor, values.widened(values.cast(x, dtype)))


@op("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    check_rank(a, "A", 1)
    check_rank(b, "B", 2, 2)
    result = _scaled(multiply(swap_last(a) if transA and len(a.shape) > 1 else a, swap_last(b) if transB else b), alpha)
    if c is not None and beta:
        fits = values.broadcast_shapes(c.shape, result.shape) == result.shape
        check(fits, f"C of shape {list(c.shape)} does not broadcast to {list(result.shape)}")
        terms = sorted([result, _scaled(c, beta)], key=lambda term: not is_float(dtype_of(term)))
        result = pointwise(operator.add, *terms)
    return values.cast(result, dtype_of(a))
