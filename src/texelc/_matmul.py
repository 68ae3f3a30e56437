"""`texelc.matmul`: batched matrix products, compiled for each shape."""

import functools
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from texelc._compile import compile, importing_compiler
from texelc.runtime.common import forks
from texelc.runtime.common.errors import InputError
from texelc.runtime.common.files import PathLike, as_path
from texelc.runtime.execute.executable import Executable
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format.layouts import dense_strides
from texelc.runtime.format.plan import Input, Output, Request, Strided
from texelc.runtime.model import Model
from texelc.runtime.opencl import devices, failures
from texelc.runtime.opencl.events import enqueue_wait

if TYPE_CHECKING:
    import onnx

CACHED_SHAPES = 256

Form = tuple[tuple[int, ...], tuple[int, ...], int, np.dtype]
"""A device array's shape, strides, offset and type."""

_lock = threading.Lock()


def product_model(dtype: np.dtype) -> "onnx.ModelProto":
    """An ONNX model that multiplies `a` by `b` into `out`, at any shapes."""
    with importing_compiler():
        from onnx import helper

    a, b, out = (
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(dtype), None) for n in ("a", "b", "out")
    )
    graph = helper.make_graph([helper.make_node("MatMul", ["a", "b"], ["out"], "matmul")], "matmul", [a, b], [out])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _check_types(a: np.dtype, b: np.dtype) -> None:
    if a != b or a.name not in ("float16", "float32", "float64", "int32", "int64"):
        raise InputError(f"matmul needs two arrays of one float type, int32 or int64, not {a} and {b}")


class _Product(Executable):
    """A plan whose inputs and output change from run to run, so that it keeps no caller's memory alive."""

    last_event: cl.Event | None = None

    def point_at(self, buffers: tuple[Any, ...]) -> None:
        for kernel, number, port in self._places:
            kernel.set_arg(number, buffers[port])

    @functools.cached_property
    def _places(self) -> list[tuple[cl.Kernel, int, int]]:
        return [
            (kernel, number, argument.index if isinstance(argument, Input) else 2)
            for (kernel, _, _), launch in zip(self._calls, self._launches, strict=True)
            for number, argument in enumerate(launch.arguments)
            if isinstance(argument, Input | Output)
        ]


@functools.lru_cache(maxsize=CACHED_SHAPES)
def _on_device(queue: cl.CommandQueue, a: Form, b: Form, out: Form | None, tuning: str | None) -> _Product:
    with importing_compiler():
        from texelc.compiler.driver import Compiler

    _check_types(a[3], b[3])
    layouts = {}
    for name, (shape, strides, offset, dtype) in ({"a": a, "b": b} | ({"out": out} if out else {})).items():
        if any(step < 0 or step % dtype.itemsize for step in (*strides, offset)):
            raise InputError(f"{name} has negative or misaligned strides {strides}: copy it first")
        if offset or strides != dense_strides(shape, dtype.itemsize):
            layouts[name] = Strided(strides, offset)
    workspace = Workspace(devices.select(queue))
    compiler = Compiler(product_model(a[3]), workspace.target, tuning=tuning, memory="buffer")
    program = compiler.specialise(Request({"a": a[0], "b": b[0]}, layouts=layouts))
    shape = program.plan.outputs[0].shape
    if out and (out[0], out[3]) != (shape, a[3]):
        raise InputError(f"out must be {a[3]} of shape {shape}, not {out[3]} of shape {out[0]}")
    product = _Product(program, workspace, [None, None], [None])
    forks.never_free_in_child(product)
    return product


@functools.lru_cache(maxsize=16)
def _on_host(dtype: np.dtype, device: devices.DeviceChoice, tuning: str | None) -> Model:
    return compile(product_model(dtype), device, tuning=tuning, memory="buffer")


def _form(array: Array) -> Form:
    return array.shape, array.strides, array.offset, array.dtype


def _device_product(a: Array, b: Array, out: Array | None, tuning: str | None) -> Array:
    queue = a.queue
    if queue is None or b.context != a.context or (out is not None and out.context != a.context):
        raise InputError("the arrays must belong to one context, and the first needs a queue")
    if out is not None and out.size and (out.base_data == a.base_data or out.base_data == b.base_data):
        raise InputError("out shares its buffer with an operand")
    try:
        with _lock:
            product = _on_device(queue, _form(a), _form(b), None if out is None else _form(out), tuning)
            if out is None:
                out = Array(queue, product.plan.outputs[0].shape, a.dtype, allocator=a.allocator)
            if events := [event for event in (*a.events, *b.events, *out.events) if event is not product.last_event]:
                enqueue_wait(queue, events)
            product.point_at((a.base_data, b.base_data, out.base_data))
            if (event := product.enqueue()) is not None:
                out.events[:] = [event]
                product.last_event = event
    except (cl.Error, MemoryError) as error:
        raise failures.translate(error) from error
    return out


def matmul(
    a: Any, b: Any, *, out: Any = None, device: devices.DeviceChoice = None, tuning: PathLike | None = None
) -> Any:
    """`a @ b` as numpy defines it, with broadcast batches. Each shape compiles on first use.

    Two `pyopencl.array.Array`s, which may be transposed or sliced views, are multiplied in place on the first one's
    queue without waiting, into an `Array`. Anything else is copied to `device`, and gives a numpy array.
    """
    forks.check_driver()
    records = tuning if tuning is None or isinstance(tuning, str) else str(as_path(tuning))  # a Path takes long to make
    on_device = isinstance(a, Array), isinstance(b, Array)
    if on_device == (True, True) and (out is None or isinstance(out, Array)):
        return _device_product(a, b, out, records)
    if any(on_device) or not (out is None or isinstance(out, np.ndarray)):
        raise InputError("a, b and out must all be pyopencl arrays, or all be on the host")
    try:
        a, b = np.asarray(a), np.asarray(b)
    except (ValueError, TypeError) as error:
        raise InputError(f"a and b must be arrays: {error}") from None
    if out is not None and not out.flags.writeable:
        raise InputError("out is a read-only array")
    _check_types(a.dtype, b.dtype)
    devices.check_choice(device)
    result = _on_host(a.dtype, device, records).run({"a": a, "b": b})["out"]
    if out is None:
        return result
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        raise InputError(f"out must be {result.dtype} of shape {result.shape}, not {out.dtype} of shape {out.shape}")
    out[...] = result
    return out
