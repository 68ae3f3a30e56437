"""Lays out quantised weights: their codes in words, and their scales and zero points to match.

    memref<576x960xi4>    ->    memref<576x960xi4, #mem.layout<{order = [1, 0], axis = 1, block = 8, run = 32, ...}>>

On a CPU a vector holds one word of each of several outputs. On a GPU one 128-bit load, or one texel, holds consecutive
terms of one output's sum. No config changes these layouts, so the plans for all shapes share one copy of a weight.
"""

from dataclasses import replace
from math import prod

from texelc.compiler.builder.rounding import power_above
from texelc.compiler.ir.dataflow import Dataflow, first_calls
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.geometry import channels_last, is_depthwise, weight_axes
from texelc.compiler.ir.module import options_of, target_of
from texelc.compiler.kernels.views.packed import WORD
from texelc.compiler.memory import textures
from texelc.compiler.settings.options import Options
from texelc.dialects import mem, nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import bits, dtype_of, shape_of
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import is_long

GPU_PANEL = 8
"""On a GPU, so many outputs lie side by side, which fills a cache line."""


def _along(tensor: ir.Value, order: tuple[int, ...], axis: int) -> Layout:
    """Returns the layout in which neighbours along `axis` are neighbours in memory."""
    order = channels_last(order, axis)
    return Layout(order=order, run_axis=axis, run=WORD // 4) if dtype_of(tensor) == "int4" else Layout(order=order)


def _for_product(anchor: ir.OpView, op: ir.OpView, target: Target) -> dict[ir.Value, Layout]:
    order, outputs = weight_axes(anchor)
    if isinstance(anchor, nn.ConvOp) and is_depthwise(anchor):
        return {tensor: _along(tensor, order, outputs) for tensor in op.operands}
    shape, per_word = shape_of(op.codes), WORD // bits(dtype_of(op.codes))
    widest = max(TEXEL, min(16, target.vector_width)) if target.kind == "cpu" else GPU_PANEL
    panel = Layout(order=order, axis=outputs, block=max(TEXEL, min(widest, power_above(shape[outputs]))))
    is_wide = target.kind != "cpu" and shape[order[-1]] % (per_word * TEXEL) == 0
    layouts = {op.codes: replace(panel, run_axis=order[-1], run=per_word * TEXEL if is_wide else per_word)}
    for tensor in list(op.operands)[1:]:
        if dtype_of(tensor) == "int4":
            layouts[tensor] = Layout(order=order, run_axis=outputs, run=max(WORD // 4, panel.block))
        elif is_long(shape_of(tensor)[outputs]):
            layouts[tensor] = panel
    return layouts


def _as_texture(codes: ir.Value, layout: Layout, target: Target) -> Layout | None:
    """Gives each panel a row of the image, if that fits."""
    texel = WORD // bits(dtype_of(codes)) * TEXEL
    layout = replace(layout, space="texture:weight", texel=texel)
    row = prod(layout.stored_shape(shape_of(codes))[layout.order.index(layout.axis) + 1 :]) // texel
    layouts = (replace(layout, width=width) for width in (row, target.max_image_width))
    return next((each for each in layouts if textures.fits(each, shape_of(codes), target)), None)


def _wants_textures(call: ir.OpView, options: Options, target: Target) -> bool:
    """Streamed weights pass through buffers."""
    gains = options.memory == "auto" and target.texture_cost < 1 and get(call, "texelc.region") is not None
    return bool(target.max_image_width) and options.weight_budget is None and (gains or options.memory == "texture")


def _layouts(dispatch: Dispatch, call: ir.OpView, options: Options, target: Target) -> dict[ir.Value, Layout]:
    layouts: dict[ir.Value, Layout] = {}
    readers = {product.operands[1]: product for product in dispatch.products}
    for op in (op for op in dispatch.ops if isinstance(op, nn.DequantizeOp)):
        axes = tuple(range(len(shape_of(op.result))))
        if (anchor := readers.get(op.result)) is None:
            layouts = {each: _along(each, axes, axes[-1]) for each in op.operands if dtype_of(each) == "int4"} | layouts
            continue
        layouts |= _for_product(anchor, op, target)
        if layouts[op.codes].block > 1 and _wants_textures(call, options, target):
            if texture := _as_texture(op.codes, layouts[op.codes], target):
                layouts[op.codes] = texture
            else:
                remark(call, "the weight stays in a buffer: it exceeds the target's largest image")
    return layouts


def run(module: ir.Module) -> None:
    target, options, flow = target_of(module), options_of(module), Dataflow(module)
    for dispatch, call in first_calls(flow).items():
        for tensor, layout in _layouts(dispatch, call, options, target).items():
            if tensor in dispatch.reads and isinstance(
                (memory := call.operands[dispatch.reads[tensor]]).owner, mem.PackOp
            ):
                flow.retype(memory, layout)
