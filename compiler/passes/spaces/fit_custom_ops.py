"""Gives each custom kernel or function the types and layouts that it declared.

    %t = mem.alloc : memref<1x8x4x4xf16, NHWC>    ->    %t = mem.alloc : memref<1x8x4x4xf32>
    call @custom(%t, %y)                                call @custom(%t, %y)

The neighbours convert as they load and store. Only memory that is not the compiler's to change costs a copy: the
caller's, or what another custom op needs otherwise.
"""

from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.diagnostics import node_name, remark
from texelc.compiler.ir.module import options_of, target_of
from texelc.compiler.memory import copies, textures
from texelc.compiler.memory.textures import writes_texels
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.custom import Parameter, definition_of
from texelc.dialects.layout import Layout
from texelc.dialects.types import Shape, dtype_of, shape_of
from texelc.runtime.common.errors import OptionError
from texelc.runtime.format.layouts import texel_axis
from texelc.runtime.sizes.dim import is_long


def _channels_last(shape: Shape) -> Layout:
    return Layout(order=(0, *range(2, len(shape)), 1)) if len(shape) > 2 else Layout()


def _accepts(parameter: Parameter, layout: Layout, shape: Shape) -> bool:
    if layout.is_texture:
        return "texture" in parameter.layouts and layout.axis == texel_axis(shape)

    def places(layout: Layout) -> list[int]:
        return [
            layout.offset,
            *(step for step, size in zip(layout.distances(shape), shape, strict=True) if is_long(size)),
        ]

    named = {"dense": Layout(), "channels-last": _channels_last(shape), "strided": layout}
    return any(places(named[name]) == places(layout) for name in parameter.layouts if name in named)


class _Fitter:
    def __init__(self, module: ir.Module) -> None:
        self.flow, self._target, self._memory = Dataflow(module), target_of(module), options_of(module).memory
        self._settled: set[ir.Value] = set()

    def _layout(self, call: ir.OpView, parameter: Parameter, memory: ir.Value) -> Layout:
        """The accepted layout that is most like the present one."""
        shape, present = shape_of(memory), mem.layout_of(memory)
        is_image = shape and parameter.dtype in ("float32", "float16") and self._memory != "buffer"
        texture = textures.for_activation(shape, texel_axis(shape), self._target) if is_image else None
        buffers = [_channels_last(shape), Layout()][:: 1 if present.fastest_axis(shape) == 1 else -1]
        for layout in [texture, *buffers] if present.is_texture else [*buffers, texture]:
            if layout is not None and _accepts(parameter, layout, shape):
                return layout
        reason = 'memory="buffer" rules out' if self._memory == "buffer" else "the target cannot have for it"
        raise OptionError(
            f'"{node_name(call)}": its custom op takes {parameter.name} ({parameter.dtype}{list(shape)}) '
            f"only as a texture, which {reason}"
        )

    def _can_change(self, memory: ir.Value, layout: Layout) -> bool:
        writers = ((self.flow.dispatch(call), self.flow.results(call)) for call in self.flow.writers[memory])
        writable = not layout.is_texture or all(
            memory in results and writes_texels(writer, layout.axis, results.index(memory))
            for writer, results in writers
        )
        return isinstance(memory.owner, mem.AllocOp | mem.PackOp) and memory not in self._settled and writable

    def fit(self, call: ir.OpView, parameter: Parameter, tensor: ir.Value) -> None:
        dispatch = self.flow.dispatch(call)
        memory = call.operands[(dispatch.reads | dispatch.writes)[tensor]]
        layout, dtype = mem.layout_of(memory), dtype_of(tensor)
        is_accepted = _accepts(parameter, layout, shape_of(memory))
        # The format of an image that the caller brings is the caller's choice.
        if not is_accepted or (dtype_of(memory) != dtype and ops.name_of(memory.owner)):
            layout = layout if is_accepted else self._layout(call, parameter, memory)
            if not self._can_change(memory, layout):
                remark(call, f"an extra launch copies {parameter.name}: the custom op cannot take it where it lies")
                memory = (
                    copies.read_through_copy(self.flow, call, tensor)
                    if tensor in dispatch.reads
                    else copies.write_through_copy(self.flow, call, tensor)
                )
            elif mem.layout_of(memory).is_texture and not layout.is_texture:
                remark(call, f"{parameter.name} stays in a buffer: the custom op takes no texture")
            self.flow.retype(memory, layout, dtype)
        self._settled.add(memory)


def run(module: ir.Module) -> None:
    fitter = _Fitter(module)
    for call in fitter.flow.calls:
        dispatch = fitter.flow.dispatch(call)
        if dispatch.anchor is not None and dispatch.traits.is_custom:
            definition = definition_of(dispatch.anchor)
            tensors = [*ops.gathered(dispatch.anchor), *dispatch.writes]
            for parameter, tensor in zip(definition.inputs + definition.outputs, tensors, strict=True):
                fitter.fit(call, parameter, tensor)
