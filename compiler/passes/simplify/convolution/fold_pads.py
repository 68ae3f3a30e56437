"""Makes zero padding of the spatial axes part of the convolution that reads it.

conv(pad(x, 1), w) {pads = [0, 0]}    ->    conv(x, w) {pads = [1, 1]}
"""

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.rewriting import replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import describe


def _fold(op: ir.OpView) -> Tensor | None:
    if ops.name_of(op) != "nn.conv" or (pad := ops.producer(op.input, "tensor.pad")) is None:
        return None
    before, after = get(pad, "static_low"), get(pad, "static_high")
    if ops.scalar_constant(ops.yielded(pad)) != 0 or any(before[:2] + after[:2]):
        remark(pad, "not folded into the convolution: only zeros around the spatial axes are")
        return None
    with replacing(op, [pad]):
        return tensors.build(
            "nn.conv",
            *describe(op.result.type),
            [Tensor.of(pad.operands[0]), Tensor.of(op.weight)],
            strides=op.strides,
            dilations=op.dilations,
            pads=[own + more for own, more in zip(get(op, "pads"), before[2:], strict=True)],
        )


def run(module: ir.Module) -> None:
    rewrite(module, _fold)
