"""Spells out a small depthwise convolution, so that it fuses into the 1×1 convolution that reads it.

    conv(relu(depthwise(x, d)), w)    ->    conv(relu(slice(x)·d[0] + slice(x)·d[1] + ...), w)

Each tile of the second convolution then computes the part it needs again. That pays only where a launch takes longer
than the repeated arithmetic: on a desktop GPU at a small batch, unless it can chain launches.
"""

import functools
import itertools
from math import prod

from texelc.compiler.builder.values import Val, multiply_add
from texelc.compiler.chains import eligibility
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.geometry import Geometry, is_depthwise
from texelc.compiler.ir.module import options_of, target_of
from texelc.compiler.ir.rewriting import replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import nn
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, is_float, shape_of
from texelc.runtime.format.target import Target

MAX_TAPS = 9
TILE_COLUMNS = 16
"""Output channels of the second convolution that share one evaluation."""
SHARE_OF_PEAK = 0.2
"""Of the target's arithmetic rate, for a kernel that is bound by its loads."""


def _pointwise_reader(value: ir.Value) -> ir.OpView | None:
    """The 1×1 convolution that alone reads `value`, through nothing but a cheap bias and activation."""
    cost = 0
    while len(users := ops.users(value)) == 1:
        (user,) = users
        if ops.name_of(user) == "nn.conv":
            is_pointwise = prod(Geometry.of(user).kernel) == 1 and shape_of(user.weight)[0] == 1
            return user if is_pointwise and user.input == value else None
        if ops.name_of(user) != ops.GENERIC or ops.is_reduction(user) or shape_of(user.result) != shape_of(value):
            return None
        cost += ops.recompute_cost(user)
        if cost > ops.MAX_RECOMPUTE_COST:
            return None
        value = user.result
    return None


def _weighted_sum(*elements: Val) -> Val:
    (x, w), *others = zip(elements[::2], elements[1::2], strict=True)
    return functools.reduce(lambda total, pair: multiply_add(pair[0], pair[1], total), others, x * w)


def _obstacle(target: Target, op: ir.OpView) -> str | None:
    """Returns why a depthwise convolution keeps a kernel of its own, or None if it need not."""
    window, reader = Geometry.of(op), _pointwise_reader(op.result)
    if reader is None:
        return "no 1×1 convolution alone reads it"
    if not nn.is_constant(op.weight) or shape_of(op.weight)[1] > 1 or not is_float(dtype_of(op.result)):
        return "its weight is not one constant filter of floats for each channel"
    if prod(window.kernel) > MAX_TAPS or min(window.pads) < 0:
        return f"it has more than {MAX_TAPS} taps, or negative pads"
    flops = 2 * prod(window.kernel) * ops.elements(op.result) * max(1, shape_of(reader.result)[1] / TILE_COLUMNS)
    if flops / (target.gflops * 1e3 * SHARE_OF_PEAK) > target.launch_us:
        return "the repeated arithmetic would take longer than a launch"
    return None


def _inline(target: Target, op: ir.OpView) -> Tensor | None:
    if ops.name_of(op) != "nn.conv" or not is_depthwise(op):
        return None
    if obstacle := _obstacle(target, op):
        remark(op, f"not fused into its reader: {obstacle}")
        return None
    window, channels, shape = Geometry.of(op), shape_of(op.weight)[0], shape_of(op.result)
    taps = prod(window.kernel)
    with replacing(op):
        source = Tensor.of(op.input)
        axes = zip(
            shape[2:], window.strides, window.kernel, window.dilations, window.pads, source.shape[2:], strict=True
        )
        after = [max(0, (n - 1) * stride + (k - 1) * step + 1 - pad - size) for n, stride, k, step, pad, size in axes]
        padded = tensors.pad(source, (0, 0, *window.pads), (0, 0, *after), 0)
        weights = tensors.transpose(tensors.reshape(Tensor.of(op.weight), (channels, taps)), (1, 0))
        operands = []
        for number, tap in enumerate(itertools.product(*map(range, window.kernel))):
            starts = [offset * step for offset, step in zip(tap, window.dilations, strict=True)]
            operands.append(tensors.extract(padded, (0, 0, *starts), shape, (1, 1, *window.strides)))
            operands.append(tensors.extract(weights, (number, 0), (1, channels)))
        loops = tuple(range(len(shape)))
        inputs = list(zip(operands, itertools.cycle([loops, (None, 1)])))
        output = tensors.build("tensor.empty", shape, source.dtype), loops
        result = tensors.generic(len(shape), inputs, output, lambda *elements: _weighted_sum(*elements[:-1]))
    put(result.value.owner, ops.RECOMPUTE, ir.UnitAttr.get())
    return result


def run(module: ir.Module) -> None:
    target, options = target_of(module), options_of(module)
    chains = eligibility.can_chain(module) and options.memory != "texture"
    if target.kind == "desktop" and not chains and options.memory_budget is None and options.optimize == "performance":
        rewrite(module, functools.partial(_inline, target))
