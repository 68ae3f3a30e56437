"""Works out what the caller's memory holds, and refuses memory that a kernel could not safely use."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from texelc.runtime.common.errors import InputError
from texelc.runtime.entries import Entry, Values
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format import feeds, layouts, steps
from texelc.runtime.format.layouts import Layout, Padded, Shape
from texelc.runtime.format.plan import Output, Plan, Port, PortLayout, Strided, Texture
from texelc.runtime.format.signature import Declared
from texelc.runtime.opencl import host_memory, images, imports, queries
from texelc.runtime.plan_set import PlanSet

Shapes = Mapping[str, Shape]


@dataclass(frozen=True)
class View:
    """A `cl.Buffer` or `cl.Image` with the shape and layout of the tensor in it."""

    memory: cl.MemoryObjectHolder
    shape: Shape | None = None
    """The ONNX shape, whatever the order in memory. Needed only where the model leaves it open."""
    layout: Layout | None = None
    """The default is the layout given at compile time, or else dense."""


@dataclass(frozen=True)
class Borrowed:
    """One input or output in the caller's memory."""

    name: str
    output: bool
    memory: cl.MemoryObjectHolder | np.ndarray | None
    shape: Shape | None
    dtype: np.dtype | None = None
    layout: Layout | None = None
    """None leaves the choice to the model."""
    start: int = 0
    """The byte at which a sub-buffer for the kernels has to start."""

    def __str__(self) -> str:
        return f'{"output" if self.output else "input"} "{self.name}"'


def match(
    plans: PlanSet, workspace: Workspace, inputs: Any, outputs: Any, with_state: Callable[[Shapes], Shapes]
) -> tuple[Entry, list[Borrowed]]:
    """Returns the specialisation for the caller's memory, and that memory once it has passed every check.

    `with_state` adds the shapes of any state to those of the caller's inputs.
    """
    signature, queue, alignment = plans.signature.without_state(), workspace.queue, workspace.target.alignment
    feeds.check_known(inputs, signature.inputs, "input")
    feeds.check_known(outputs, signature.outputs, "output")
    feeds.check_complete(signature, inputs)
    tensors = [
        _inspect(declared, given[declared.name], output, queue.context)
        for output, given, side in ((False, inputs, signature.inputs), (True, outputs, signature.outputs))
        for declared in side
        if declared.name in given
    ]
    shapes = with_state(_input_shapes(plans, [tensor for tensor in tensors if not tensor.output]))
    values = {each.name: each.memory for each in tensors if isinstance(each.memory, np.ndarray) and not each.output}
    placed = [_place(plans, tensor, shapes, values, alignment) for tensor in tensors]
    chosen: dict[str, PortLayout | None] = {}
    for tensor, layout in placed:
        if chosen.setdefault(tensor.name, layout) != layout:
            raise InputError(f'"{tensor.name}" is an input and an output: bind both in the same layout')
    for name in plans.declared.keys() - chosen.keys():
        chosen[name] = plans.resolve(name, plans.declared[name], shapes, values)
    entry = plans.laid_out(shapes, values, {name: each for name, each in chosen.items() if each})
    tensors = [tensor for tensor, _ in placed]
    for tensor in tensors:
        _check_fit(tensor, entry.port(tensor.name), entry.program.plan)
    _check_disjoint(tensors, entry)
    return entry, tensors


def _inspect(declared: Declared, given: Any, output: bool, context: cl.Context) -> Borrowed:
    tensor = Borrowed(declared.name, output, None, None)
    if isinstance(given, np.ndarray | Array):
        offset = given.offset if isinstance(given, Array) else 0
        tensor = replace(tensor, shape=given.shape, dtype=given.dtype, layout=Strided(tuple(given.strides), offset))
        if not output:
            feeds.check_dtype(declared, given.dtype)
    if isinstance(given, np.ndarray):
        if not given.flags.c_contiguous:
            raise InputError(f"{tensor} is not contiguous: bind np.ascontiguousarray of it, or use Model.run")
        if output and not given.flags.writeable:
            raise InputError(f"{tensor} is a read-only array")
        return replace(tensor, memory=given)
    if isinstance(given, Array):
        if not given.size:
            return tensor
        given = given.base_data
    elif isinstance(given, View):
        shape = None if given.shape is None else feeds.as_shape(declared.name, given.shape)
        tensor, given = replace(tensor, shape=shape, layout=given.layout), given.memory
    return _inspect_memory(tensor, given, context)


def _inspect_memory(tensor: Borrowed, memory: Any, context: cl.Context) -> Borrowed:
    if not isinstance(memory, cl.MemoryObjectHolder):
        raise InputError(
            f"{tensor} must be a numpy or pyopencl array, a cl.Buffer, a cl.Image or a texelc.View of one, "
            f"not {type(memory).__name__}"
        )
    if memory.context != context:
        raise InputError(
            f"{tensor} belongs to another OpenCL context: "
            "pass your queue as device=, or allocate in model.queue.context"
        )
    if memory.flags & (cl.mem_flags.READ_ONLY if tensor.output else cl.mem_flags.WRITE_ONLY):
        raise InputError(f"{tensor} is {'read' if tensor.output else 'write'}-only memory")
    if isinstance(memory, cl.Image):
        texture = Texture(images.texel_type(memory, str(tensor)))
        if tensor.layout not in (None, texture):
            raise InputError(f"{tensor} is an image of {texture.dtype}, but its layout is {tensor.layout}")
        return replace(tensor, memory=memory, layout=texture)
    if isinstance(tensor.layout, Texture):
        raise InputError(f"{tensor} is a buffer, but its layout is {tensor.layout}")
    return replace(tensor, memory=memory)


def _input_shapes(plans: PlanSet, inputs: list[Borrowed]) -> dict[str, Shape]:
    """Bare memory has the shape that the model implies, or the only one that it was compiled for."""
    shapes = {tensor.name: tensor.shape for tensor in inputs if tensor.shape is not None}
    names = {tensor.name for tensor in inputs}
    compiled = [
        entry.request.shapes
        for entry in plans.entries
        if entry.pinned and not entry.is_general and entry.request.shapes.keys() == names
        if shapes.items() <= entry.request.shapes.items()
    ]
    if compiled and all(each == compiled[0] for each in compiled):
        return dict(compiled[0])
    signature = plans.signature.without_state()
    symbols = feeds.check_shapes(signature, shapes)
    for declared in signature.inputs:
        if declared.name in names - shapes.keys() and feeds.known_shape(declared, symbols) is None:
            raise InputError(f'the shape of input "{declared.name}" is open: bind texelc.View(memory, shape)')
    return feeds.complete_shapes(signature, shapes, also=names)


def _place(
    plans: PlanSet, tensor: Borrowed, shapes: Mapping[str, Shape], values: Values, alignment: int
) -> tuple[Borrowed, PortLayout | None]:
    """Settles the layout that the kernels are compiled for."""
    default = plans.declared.get(tensor.name)
    if tensor.layout is None and not isinstance(default, Texture):
        tensor = replace(tensor, layout=default)
    if tensor.output and tensor.shape is not None:
        _check_type(tensor, plans.output(tensor.name, shapes, values))
    layout = plans.resolve(tensor.name, tensor.layout, shapes, values)
    if isinstance(layout, Strided) and layout != plans.resolve(tensor.name, default, shapes, values):
        # A sub-buffer makes an aligned dense tensor a plain one, so that all such offsets share one plan.
        dense = plans.resolve(tensor.name, Strided(layout.strides), shapes, values) is None
        if dense and layout.offset % alignment == 0 and _is_whole(tensor.memory):
            return replace(tensor, start=layout.offset), None
    return tensor, layout


def _is_whole(memory: cl.MemoryObjectHolder) -> bool:
    """OpenCL has no sub-buffer of a sub-buffer, and Arm's driver may have none of imported memory."""
    if queries.allocation_of(memory) != (memory.int_ptr, 0):
        return False
    if any("cl_arm_import_memory" in device.extensions.split() for device in memory.context.devices):
        try:
            cl.Buffer.from_int_ptr(memory.int_ptr).get_sub_region(0, 1)
        except cl.Error:
            return False
    return True


def _check_type(tensor: Borrowed, port: Port) -> None:
    if tensor.dtype is not None:
        feeds.check_dtype(port, tensor.dtype)
    if tensor.shape is not None and tensor.shape != port.shape:
        raise InputError(f"{tensor} must have the shape {list(port.shape)}, not {list(tensor.shape)}")


def _check_fit(tensor: Borrowed, port: Port, plan: Plan) -> None:
    _check_type(tensor, port)
    memory = tensor.memory
    if memory is None or isinstance(memory, np.ndarray):
        return
    if isinstance(memory, cl.Image):
        images.corner(memory, port.shape, f"the image for {tensor}")
    else:
        needed = tensor.start + layouts.byte_range(port)[1]
        if isinstance(tensor.layout, Padded):
            needed = tensor.layout.nbytes(port.shape, port.dtype)
        if memory.size < needed:
            raise InputError(f"the buffer for {tensor} is too small: it has {memory.size} bytes, and needs {needed}")
    if memory.flags & cl.mem_flags.WRITE_ONLY:
        slot = len(plan.inputs) + [each.name for each in plan.outputs].index(port.name)
        for call in (call for call in steps.calls(plan) if slot in call.outputs):
            argument = Output(call.outputs.index(slot))
            if len({launch.kernel for launch in steps.launches(call.plan) if argument in launch.arguments}) > 1:
                raise InputError(f"{tensor} is write-only memory, but the model may read it back: use READ_WRITE")


def _extent(tensor: Borrowed, port: Port) -> tuple[int | None, int, int]:
    """Which allocation a tensor is in (None for host memory), and its first and last byte there."""
    memory = tensor.memory
    if memory is None:
        return None, 0, 0
    if isinstance(memory, np.ndarray):
        return None, host_memory.address(memory), host_memory.address(memory) + memory.nbytes
    start, end = (0, max(memory.size, 1)) if isinstance(memory, cl.Image) else layouts.byte_range(port)
    root: int | None
    root, offset = queries.allocation_of(memory)
    has_address = memory.flags & cl.mem_flags.USE_HOST_PTR and not memory.flags & imports.QCOM_HOST_POINTER
    if has_address and not isinstance(memory, cl.Image):
        root, offset = None, host_memory.address(memory.get_host_array((memory.size,), np.uint8))
    return root, offset + tensor.start + start, offset + tensor.start + end


def _check_disjoint(tensors: list[Borrowed], entry: Entry) -> None:
    """Inputs may share memory with each other. An output shares it with nothing."""
    extents = [(tensor, *_extent(tensor, entry.port(tensor.name))) for tensor in tensors]
    for (a, a_root, a_start, a_end), (b, b_root, b_start, b_end) in itertools.combinations(extents, 2):
        if (a.output or b.output) and a_root == b_root and max(a_start, b_start) < min(a_end, b_end):
            raise InputError(f"{b} overlaps {a} in memory: give each output memory of its own")
