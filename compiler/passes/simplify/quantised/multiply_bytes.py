"""Turns a product of a quantised activation and a quantised weight into a product of bytes.

    conv(dequantize(x), dequantize(w))    ->    (conv(x, w) - zero · sum(w)) · scales

Dot-product instructions take unsigned bytes times signed ones, so activations become unsigned, and weights signed.
Padding holds the activation's zero point. A depthwise convolution has no sum over channels: it multiplies the codes
less their zero points as floats, which is as exact.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from texelc.compiler.builder.control import holds
from texelc.compiler.builder.index import Index, within
from texelc.compiler.builder.values import Val, select
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.geometry import Geometry, is_depthwise, weight_axes
from texelc.compiler.ir.quantized import Quantized, number
from texelc.compiler.ir.rewriting import operands_of, replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import describe, dtype_of, shape_of
from texelc.runtime.sizes.dim import larger

_SIGN = 128
_EXACT_TAPS = (1 << 24) // 255**2
"""Float32 holds any sum of so many products of codes."""


def _flipped(codes: Tensor) -> Tensor:
    """Returns signed bytes plus 128 as unsigned ones, or the other way round."""
    if nn.is_constant(codes.value):
        return tensors.derive("add", codes.shape, codes, number(-_SIGN, len(codes.shape), "int8"))
    for source, mask in operands_of(codes.value, "arith.xori"):
        if mask == -_SIGN and shape_of(source) == codes.shape:
            return Tensor.of(source)
    return tensors.pointwise(lambda code: code ^ _SIGN, codes)


def _with_sign(x: Quantized, signed: bool) -> Quantized:
    if x.signed == signed:
        return x
    zero = x.zero if x.zeros else x.zero + (-_SIGN if signed else _SIGN)
    return replace(x, codes=_flipped(x.codes), zeros=x.zeros and _flipped(x.zeros), zero=zero, signed=signed)


def _activation(value: ir.Value) -> Quantized | None:
    x = Quantized.of(value)
    if x is None or nn.is_constant(x.codes.value) or x.codes.dtype != "int8":
        return None
    return x if all(prod(each.shape) == 1 for each in x.parameters) and _has_byte_zeros(x) else None


def _has_byte_zeros(x: Quantized) -> bool:
    return x.zeros is None or (x.zeros.dtype == "int8" and not x.zero)


def _unsigned(op: ir.OpView) -> Tensor | None:
    """Makes an activation unsigned where it is made and where it is read. The flips between the two then cancel."""
    if isinstance(op, nn.QuantizeOp) and get(op, "signed"):
        with replacing(op):
            attributes = {"scale": op.scale, "zero": get(op, "zero") + _SIGN, "signed": 0}
            return _flipped(
                tensors.build("nn.quantize", *describe(op.result.type), [Tensor.of(op.input)], **attributes)
            )
    if (x := _activation(op.result)) and x.signed:
        with replacing(op):
            return _with_sign(x, signed=False).build()
    return None


def _obstacle(op: ir.OpView, weight: Quantized) -> str | None:
    order, _ = weight_axes(op)
    is_conv, shape = isinstance(op, nn.ConvOp), weight.codes.shape
    if weight.codes.dtype != "int8" or not _has_byte_zeros(weight):
        return "its weight or that one's zero points are not bytes"
    if max(weight.blocks) > 1 or any(map(weight.varies_along, order[2:] if is_conv else (*order[:-2], order[-1]))):
        return "its weight has more than one scale for each output channel"
    if is_conv and is_depthwise(op):
        return None if prod(shape[3:]) <= _EXACT_TAPS else f"it is depthwise, with over {_EXACT_TAPS} taps"
    if is_conv and shape[0] > 1 and shape[2] % 4:
        return "the input channels of its groups are no multiple of 4"
    return None if is_conv or len(shape) == 2 else "its weight has batches"


def _padded(x: Quantized, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Returns the codes, surrounded by their zero point."""
    if x.zeros is None or not any((*before, *after)):
        return tensors.pad(x.codes, before, after, x.zero)

    def element(coords: Sequence[Index], zero: Val) -> Val:
        at = list(map(operator.sub, coords, before))
        return select(holds(within(at, x.codes.shape)), x.codes.at(*at), zero)

    return tensors.indexed(list(map(sum, zip(before, x.codes.shape, after, strict=True))), "int8", element, x.zeros)


class _Product:
    """Builds the parts of one product's replacement."""

    def __init__(self, op: ir.OpView) -> None:
        self._op, self._shape, self._is_conv = op, shape_of(op.result), isinstance(op, nn.ConvOp)
        self._weight_shape, self._sum_axis = shape_of(op.operands[1]), weight_axes(op)[0][-1]
        self._summed = tuple(range(2, len(self._weight_shape))) if self._is_conv else (0,)
        self._window = {name: get(op, name) for name in ("strides", "dilations", "pads") if self._is_conv}

    def per_output(self, parameter: Tensor) -> Tensor:
        """Returns a constant with a number for each output of the weight, shaped to broadcast over the result."""
        if prod(parameter.shape) == 1 or not self._is_conv:
            return tensors.reshape(parameter, parameter.shape[-1:])
        whole = tensors.derive("broadcast", (*self._weight_shape[:2], *parameter.shape[2:]), parameter)
        return tensors.reshape(whole, (self._shape[1], *[1] * (len(self._shape) - 2)))

    def of_floats(self, x: Quantized, weight: Quantized) -> Tensor:
        operands = [replace(each, scales=None, dtype="float32").build() for each in (x, weight)]
        return tensors.build("nn.conv", self._shape, "float32", operands, **self._window)

    def _input(self, x: Quantized, missing: int) -> Tensor:
        """Pads the channels to whole words, and the space too unless its padding may hold zeros."""
        before, after = [0] * len(x.codes.shape), [0] * len(x.codes.shape)
        after[1 if self._is_conv else -1] = missing
        if self._is_conv and (x.zero or x.zeros):
            window = Geometry.of(self._op)
            axes = zip(self._shape[2:], x.codes.shape[2:], map(window.reach, range(len(window.kernel))), strict=True)
            before[2:] = [larger(0, pad) for pad in window.pads]
            after[2:] = [larger(0, (n - 1) * step + start + extent - size) for n, size, (step, start, extent) in axes]
            self._window["pads"] = list(map(operator.sub, window.pads, before[2:]))
        return _padded(x, before, after)

    def _bytes(self, lhs: Tensor, rhs: Tensor, missing: int, shape: Sequence[int]) -> Tensor:
        if missing:
            sizes = list(rhs.shape)
            sizes[self._sum_axis] = missing
            zeros = tensors.derive("broadcast", sizes, number(0, len(sizes), "int8"))
            sizes[self._sum_axis] += rhs.shape[self._sum_axis]
            rhs = tensors.derive("concat", sizes, rhs, zeros, (self._sum_axis,))
        attributes = self._window | {nn.BYTES: ir.UnitAttr.get()}
        return tensors.build(ops.name_of(self._op), shape, "int32", [lhs, rhs], **attributes)

    def _each_output(self) -> list[int]:
        return [1 if axis in self._summed else size for axis, size in enumerate(self._weight_shape)]

    def _less_zero(self, sums: Tensor, x: Quantized, factors: Tensor) -> Tensor:
        """Takes out of `sums` what the activation's zero point has added to them."""
        if x.zeros:
            return tensors.pointwise(
                lambda total, n, zero: total - n * (zero.cast("int32") & 255), sums, factors, x.zeros
            )
        if not x.zero:
            return sums
        excess = tensors.derive("mul", factors.shape, factors, number(x.zero, 0, "int32"))
        return tensors.pointwise(operator.sub, sums, excess)

    def _input_sums(self, x: Quantized, lhs: Tensor, missing: int) -> Tensor:
        """Returns, for each result, the sum of the inputs that it takes, less their zero point."""
        sizes, shape, channels = list(self._weight_shape), list(self._shape), 1 if self._is_conv else -1
        if not self._is_conv or sizes[0] == 1:  # All outputs take the same inputs.
            sizes[channels] = shape[channels] = 1
        ones = tensors.derive("broadcast", sizes, number(1, len(sizes), "int8"))
        terms = number(prod(sizes[axis] for axis in self._summed), 0, "int32")
        return self._less_zero(self._bytes(lhs, ones, missing, shape), x, terms)

    def of_bytes(self, x: Quantized, weight: Quantized) -> Tensor:
        missing = -self._weight_shape[self._sum_axis] % 4
        lhs = self._input(x, missing)
        totals = tensors.build(
            "nn.derive", self._each_output(), "int32", [weight.codes, None], kind="sum", axes=self._summed
        )
        sums = self._less_zero(self._bytes(lhs, weight.codes, missing, self._shape), x, self.per_output(totals))
        if not weight.zero and not weight.zeros:
            return sums
        zeros = self.per_output(weight.zeros) if weight.zeros else number(weight.zero, 0, "int32")
        inputs = self._input_sums(x, lhs, missing)
        return tensors.pointwise(lambda total, each, zero: total - each * zero.cast("int32"), sums, inputs, zeros)


def _multiply(op: ir.OpView) -> Tensor | None:
    if not isinstance(op, nn.ConvOp | nn.MatmulOp) or dtype_of(op.result) not in ("float32", "int32"):
        return None
    x, weight = _activation(op.operands[0]), Quantized.weight(op.operands[1])
    if x is None or weight is None:
        return None
    if obstacle := _obstacle(op, weight):
        remark(op, f"it does not multiply bytes: {obstacle}")
        return None
    with replacing(op):
        product = _Product(op)
        if isinstance(op, nn.ConvOp) and is_depthwise(op):
            sums = product.of_floats(x, weight)
        else:
            sums = product.of_bytes(x, _with_sign(weight, signed=True))
        dtype = dtype_of(op.result)
        result = sums if sums.dtype == dtype else tensors.pointwise(lambda total: total, sums, dtype=dtype)
        scales = [each for each in (weight.scales and product.per_output(weight.scales), x.scales) if each]
        if len(scales) == 2 and nn.is_constant(scales[1].value):
            scales = [tensors.derive("mul", scales[0].shape, scales[0], tensors.reshape(scales[1], ()))]
        for scale in scales:
            result = tensors.pointwise(operator.mul, result, scale)
        return result


def run(module: ir.Module) -> None:
    rewrite(module, _unsigned)
    rewrite(module, _multiply)
