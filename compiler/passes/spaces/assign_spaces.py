"""Moves temporaries, and the weights of products, into textures.

    memref<1x6x8x8xf32>    ->    memref<1x6x8x8xf32, #mem.layout<{space = "texture", axis = 1, block = 4, ...}>>

`memory="texture"` does so wherever it is legal. `"auto"` does so inside regions, on a target that gains by it.
"""

import math

from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.geometry import weight_axes
from texelc.compiler.ir.module import body_of, options_of, target_of
from texelc.compiler.memory import copies, textures
from texelc.compiler.memory.textures import writes_texels
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.types import dtype_of, shape_of
from texelc.runtime.common.errors import OptionError
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import lower


def _is_float(memory: ir.Value) -> bool:
    return dtype_of(memory) in ("float32", "float16")


def _move_result(flow: Dataflow, call: ir.OpView, memory: ir.Value, target: Target) -> None:
    shape = shape_of(memory)
    axes = reversed(mem.layout_of(memory).axes(shape))
    ranked = sorted(axes, key=lambda axis: shape[axis] == 1)
    axis = next((axis for axis in ranked if writes_texels(flow.dispatch(call), axis)), None)
    if not _is_float(memory):
        remark(call, "the result stays in a buffer: textures hold f32 and f16")
    elif lower(math.prod(shape)) == 0:
        remark(call, "the result stays in a buffer: it may be empty, which an image cannot")
    elif axis is None:
        remark(call, "the result stays in a buffer: its kernel cannot write whole texels")
    elif layout := textures.for_activation(shape, axis, target):
        flow.retype(memory, layout)
    else:
        remark(call, "the result stays in a buffer: it exceeds the target's largest image")


def _weights(dispatch: Dispatch) -> dict[ir.Value, tuple[tuple[int, ...], int]]:
    """The tensors that are weights if they are constant, each with its order and its axis of output channels."""
    return {product.operands[1]: weight_axes(product) for product in dispatch.products}


def _move_weights(flow: Dataflow, call: ir.OpView, target: Target) -> None:
    dispatch = flow.dispatch(call)
    for tensor, axes in _weights(dispatch).items():
        memory = call.operands[dispatch.reads[tensor]] if tensor in dispatch.reads else None
        if memory is None or not isinstance(memory.owner, mem.PackOp) or not _is_float(memory):
            continue
        if layout := textures.for_weight(shape_of(memory), *axes, target):
            flow.retype(memory, layout)
        else:
            remark(call, "the weight stays in a buffer: it exceeds the target's largest image")


def _fill_image(flow: Dataflow, call: ir.OpView, image: ir.Value) -> None:
    """If `call` cannot write an output image itself, it gets a buffer to write, and a copy fills the image."""
    dispatch, result = flow.dispatch(call), flow.results(call).index(image)
    if not writes_texels(dispatch, mem.layout_of(image).axis, result):
        remark(call, "an extra launch fills the output image: this kernel cannot write whole texels")
        tensor = list(dispatch.writes)[result]
        flow.retype(copies.write_through_copy(flow, call, tensor), Layout(), dtype_of(tensor))


def run(module: ir.Module) -> None:
    target, choice = target_of(module), options_of(module).memory
    flow = Dataflow(module)
    images = [port for port in body_of(flow.main).arguments if mem.layout_of(port).is_texture]
    if not target.max_image_width and (choice == "texture" or images):
        raise OptionError(f'the target "{target.name}" has no images: use memory="auto" or "buffer", and bind buffers')
    for call in flow.calls if choice != "buffer" and target.max_image_width else []:
        region, memory = get(call, "texelc.region"), flow.written(call)
        if choice == "auto" and (target.texture_cost >= 1 or region is None):
            continue
        if options_of(module).weight_budget is None:  # streamed weights pass through buffers
            _move_weights(flow, call, target)
        is_inside = all(get(reader, "texelc.region") == region for reader, _ in flow.readers[memory])
        if isinstance(memory.owner, mem.AllocOp) and (choice == "texture" or is_inside):
            _move_result(flow, call, memory, target)
    for image in images:
        for call in flow.writers[image]:
            _fill_image(flow, call, image)
