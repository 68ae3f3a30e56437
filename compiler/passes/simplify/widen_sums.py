"""In a float16 model, keeps sums in float32, with the products that they add and the statistics made from them.

    s = f16(sum(f32(x·x)));  y = x / sqrt(s + ε)    ->    s = sum(f32(x)·f32(x));  y = f16(f32(x) / sqrt(s + ε))

An element of 256 is enough for a square to pass float16's range, and a norm that is spelled out would then give zeros.
A statistic stays wide until it is broadcast over a larger tensor, or is read by anything but a pointwise op.
"""

import operator

from texelc.compiler.builder.values import Val, constant, create
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.module import body_of
from texelc.compiler.ir.rewriting import operands_of, replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, shape_of

_CASTS = ("arith.extf", "arith.truncf")
_STEPS_FROM_HALF = 3
"""An op such as ReduceSumSquare has a few steps of its own between its cast and its sum."""


def _wide(dtype: str) -> str:
    return "float32" if dtype == "float16" else dtype


def _cast(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else tensors.pointwise(lambda element: element, x, dtype=dtype)


def _cast_source(value: ir.Value, name: str) -> ir.Value | None:
    return next((x for (x,) in operands_of(value, name) if shape_of(x) == shape_of(value)), None)


def _is_sum(op: ir.OpView) -> bool:
    return ops.is_reduction(op) and ops.body_names(op) == ["arith.addf"]


def _comes_from_half(value: ir.Value) -> bool:
    for _ in range(_STEPS_FROM_HALF):
        if (op := ops.producer(value, ops.GENERIC)) is None:
            return False
        if dtype_of(value := op.operands[0]) == "float16":
            return True
    return False


def _is_arithmetic(op: ir.OpView) -> bool:
    return all(name.startswith(("arith.", "math.")) and name != "arith.bitcast" for name in ops.body_names(op))


def _in_float32(op: ir.OpView, inputs: list[Tensor]) -> Tensor:
    """Returns a copy of a pointwise op that computes on `inputs`, with float32 wherever it had float16."""

    def body(*elements: Val) -> Val:
        known = dict(zip(body_of(op).arguments, elements, strict=True))

        def val(value: ir.Value) -> Val:
            number = ops.scalar_constant(value)
            return known[value] if number is None else constant(number, _wide(dtype_of(value)))

        for inner in list(body_of(op).operations)[:-1]:
            name, dtype, operands = ops.name_of(inner), _wide(dtype_of(inner.result)), list(map(val, inner.operands))
            if name in _CASTS:
                known[inner.result] = operands[0].cast(dtype)
            elif name != "arith.constant":
                attributes = {key: inner.attributes[key] for key in inner.attributes}
                known[inner.result] = create(name, dtype, 1, operands, **attributes)
        return val(ops.yielded(op))

    *maps, output = ops.axis_maps(op)
    empty = tensors.build("tensor.empty", shape_of(op.result), "float32")
    return tensors.generic(len(output), list(zip(inputs, maps, strict=True)), (empty, output), body)


class _Widening:
    def __init__(self) -> None:
        self._statistics: set[ir.Value] = set()
        """These are the float32 sums of float16 elements, and what has been computed from them so far."""

    def _unrounded(self, value: ir.Value) -> ir.Value | None:
        """Returns the statistic that `value` rounds to float16, if there is one."""
        source = _cast_source(value, "arith.truncf")
        return source if source in self._statistics else None

    def _widened(self, value: ir.Value) -> Tensor:
        return _cast(Tensor.of(self._unrounded(value) or value), _wide(dtype_of(value)))

    def _note(self, result: ir.Value, inputs: list[ir.Value]) -> None:
        if any(each in self._statistics and ops.elements(each) >= ops.elements(result) for each in inputs):
            self._statistics.add(result)

    def _from_half(self, op: ir.OpView, source: ir.Value) -> Tensor | None:
        """Returns what a cast to float32 should read in place of a rounded statistic or a product that it sums."""
        if (statistic := self._unrounded(source)) is not None:
            return Tensor.of(statistic)
        factors = next(iter(operands_of(source, "arith.mulf")), [])
        if factors and all(isinstance(each, ir.Value) for each in factors) and any(map(_is_sum, ops.users(op.result))):
            with replacing(op, [source.owner]):
                wide = {each: self._widened(each) for each in dict.fromkeys(factors)}
                return tensors.pointwise(operator.mul, *(wide[each] for each in factors), shape=shape_of(source))
        return None

    def __call__(self, op: ir.OpView) -> Tensor | None:
        name = ops.name_of(op)
        if name not in (ops.GENERIC, "nn.reshape") or dtype_of(op.result) not in ("float16", "float32"):
            return None
        inputs = list(op.operands)[: -1 if name == ops.GENERIC else None]
        if ops.is_reduction(op):
            if _is_sum(op) and (inputs[0] in self._statistics or _comes_from_half(inputs[0])):
                self._statistics.add(op.result)
            return None
        if dtype_of(op.result) == "float32":
            self._note(op.result, inputs)
            source = _cast_source(op.result, "arith.extf")
            return None if source is None else self._from_half(op, source)
        if all(self._unrounded(each) is None for each in inputs) or not _is_arithmetic(op):
            return None
        with replacing(op):
            wide = [self._widened(each) for each in inputs]
            result = _in_float32(op, wide) if name == ops.GENERIC else tensors.reshape(wide[0], shape_of(op.result))
            self._note(result.value, [each.value for each in wide])
            return _cast(result, "float16")


def run(module: ir.Module) -> None:
    rewrite(module, _Widening())
