"""`texelc.matmul`: batched matrix products. General plans serve any shape, and one that recurs gets its own."""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array, to_device

from texelc._compile import importing_compiler, open_compiler
from texelc._product_shapes import Family, Form, member_of
from texelc.plans.catalogue import Catalogue
from texelc.runtime.common import forks
from texelc.runtime.common.errors import InputError
from texelc.runtime.common.files import PathLike, as_path
from texelc.runtime.entries import Entry
from texelc.runtime.execute.runner import Runner
from texelc.runtime.execute.status import StatusBuffer
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format import general
from texelc.runtime.format.layouts import Shape
from texelc.runtime.format.plan import Input, Output, Program, Strided
from texelc.runtime.format.request import Request
from texelc.runtime.opencl import devices, failures
from texelc.runtime.opencl.events import enqueue_wait

if TYPE_CHECKING:
    import onnx

CACHED_SHAPES = 256

_PORTS: tuple[Input | Output, ...] = Input(0), Input(1), Output(0)

_lock = threading.Lock()


def product_model(dtype: np.dtype, family: Family | None = None) -> "onnx.ModelProto":
    """Returns an ONNX model that multiplies `a` by `b` into `out`: for the shapes of a family, or else for any."""
    with importing_compiler():
        from onnx import helper

    code, nodes, operands = helper.np_dtype_to_tensor_dtype(dtype), [], ["a", "b"]
    shapes = family.declared() if family else (None, None)
    for number, name in enumerate("ab"):
        if family and family.transposed[number]:
            *batch, rows, columns = range(len(family.batches) + 2)
            operands[number] = f"{name} transposed"
            nodes.append(helper.make_node("Transpose", [name], [operands[number]], perm=[*batch, columns, rows]))
    nodes.append(helper.make_node("MatMul", operands, ["out"], "matmul"))
    a, b, out = map(helper.make_tensor_value_info, ("a", "b", "out"), [code] * 3, (*shapes, None))
    graph = helper.make_graph(nodes, "matmul", [a, b], [out])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _check_types(a: np.dtype, b: np.dtype) -> None:
    if a != b or a.name not in ("float16", "float32", "float64", "int32", "int64"):
        raise InputError(f"matmul needs two arrays of one float type, int32 or int64, not {a} and {b}")


class _Recurrence:
    """Decides when a shape has come often enough to get its exact plan.

    Each one that does raises the bar for the next, so the time spent on compiling grows slower than the calls.
    """

    def __init__(self) -> None:
        self._bar = 1

    def is_due(self, calls: int) -> bool:
        if calls < self._bar:
            return False
        self._bar = max(3, self._bar + 1)
        return True


_recurrence = _Recurrence()


class _Product:
    """It runs one plan on memory that changes from call to call, and keeps no caller's memory alive."""

    def __init__(self, program: Program, workspace: Workspace) -> None:
        self.plan, self._runner = program.plan, Runner(program, workspace, StatusBuffer(workspace.queue, ()))
        self._sizes: general.Sizes | None = None
        self.last_event: cl.Event | None = None
        forks.never_free_in_child(self)

    def enqueue(self, sizes: general.Sizes, buffers: Sequence[Any]) -> cl.Event | None:
        if sizes != self._sizes:
            self._sizes = None
            self._runner.resize(sizes)
            self._sizes = sizes
        for port, buffer in zip(_PORTS, buffers, strict=True):
            self._runner.point_at(port, buffer)
        self.last_event = self._runner.enqueue()
        for port in _PORTS:
            self._runner.forget(port)
        return self.last_event


class _GeneralProducts:
    """These are the general plans of one family on one queue."""

    def __init__(self, queue: cl.CommandQueue, dtype: np.dtype, family: Family) -> None:
        self._workspace = Workspace(devices.select(queue))
        compiler = open_compiler(product_model(dtype, family), self._workspace.target, memory="buffer")
        self._catalogue = Catalogue(compiler.signature, compiler)
        self._products: weakref.WeakKeyDictionary[Entry, _Product] = weakref.WeakKeyDictionary()

    def at(self, a: Shape, b: Shape) -> tuple[_Product, general.Sizes]:
        entry = self._catalogue.any_layout({"a": a, "b": b}, {})
        if entry not in self._products:
            self._products[entry] = _Product(entry.program, self._workspace)
        return self._products[entry], entry.sizes


_general_products = functools.lru_cache(maxsize=32)(_GeneralProducts)


class _DeviceCall:
    """It multiplies device arrays of one set of shapes and strides."""

    def __init__(self, queue: cl.CommandQueue, a: Form, b: Form, out: Form | None, tuning: str | None) -> None:
        _check_types(a.dtype, b.dtype)
        self._queue, self._tuning, self._calls = queue, tuning, 0
        self._forms = {"a": a, "b": b} | ({"out": out} if out else {})
        for name, form in self._forms.items():
            if any(step < 0 or step % form.dtype.itemsize for step in (*form.strides, form.offset)):
                raise InputError(f"{name} has negative or misaligned strides {form.strides}: copy it first")
        self._member = member_of(a, b) if tuning is None and (out is None or out.is_dense) else None
        self._product: tuple[_Product, general.Sizes] | None = None
        self.shape = self._member.result if self._member else self._compile().plan.outputs[0].shape
        if out and (out.shape, out.dtype) != (self.shape, a.dtype):
            raise InputError(f"out must be {a.dtype} of shape {self.shape}, not {out.dtype} of shape {out.shape}")

    def _compile(self) -> _Product:
        forms, workspace = self._forms, Workspace(devices.select(self._queue))
        layouts = {name: Strided(form.strides, form.offset) for name, form in forms.items() if not form.is_dense}
        tuning = None if self._tuning is None else as_path(self._tuning)
        compiler = open_compiler(product_model(forms["a"].dtype), workspace.target, tuning=tuning, memory="buffer")
        program = compiler.specialise(Request({name: forms[name].shape for name in "ab"}, layouts=layouts))
        self._member, self._product = None, (product := _Product(program, workspace), {})
        return product

    def product(self) -> tuple[_Product, general.Sizes]:
        self._calls += 1
        if self._member and _recurrence.is_due(self._calls):
            self._compile()
        if self._product is None:
            assert self._member
            products = _general_products(self._queue, self._forms["a"].dtype, self._member.family)
            self._product = products.at(*self._member.shapes)
        return self._product


_device_call = functools.lru_cache(maxsize=CACHED_SHAPES)(_DeviceCall)


def _form(array: Array) -> Form:
    return Form(array.shape, array.strides, array.offset, array.dtype)


def _device_product(a: Array, b: Array, out: Array | None, tuning: str | None) -> Array:
    queue = a.queue
    if queue is None or b.context != a.context or (out is not None and out.context != a.context):
        raise InputError("the arrays must belong to one context, and the first needs a queue")
    if out is not None and out.size and (out.base_data == a.base_data or out.base_data == b.base_data):
        raise InputError("out shares its buffer with an operand")
    try:
        with _lock:
            call = _device_call(queue, _form(a), _form(b), None if out is None else _form(out), tuning)
            product, sizes = call.product()
            if out is None:
                out = Array(queue, call.shape, a.dtype, allocator=a.allocator)
            if events := [event for event in (*a.events, *b.events, *out.events) if event is not product.last_event]:
                enqueue_wait(queue, events)
            if (event := product.enqueue(sizes, (a.base_data, b.base_data, out.base_data))) is not None:
                out.events[:] = [event]
    except (cl.Error, MemoryError) as error:
        raise failures.translate(error) from error
    return out


_queue_of = functools.lru_cache(maxsize=16)(devices.select)


def _host_product(a: np.ndarray, b: np.ndarray, device: devices.DeviceChoice, tuning: str | None) -> np.ndarray:
    queue = _queue_of(device)
    try:
        left, right = (to_device(queue, np.require(each, requirements="C")) for each in (a, b))
        return _device_product(left, right, None, tuning).get()
    except (cl.Error, MemoryError) as error:
        raise failures.translate(error) from error


def matmul(
    a: Any, b: Any, *, out: Any = None, device: devices.DeviceChoice = None, tuning: PathLike | None = None
) -> Any:
    """`a @ b` as numpy defines it, with broadcast batches. A new shape seldom needs a new kernel.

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
    result = _host_product(a, b, device, records)
    if out is None:
        return result
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        raise InputError(f"out must be {result.dtype} of shape {result.shape}, not {out.dtype} of shape {out.shape}")
    out[...] = result
    return out
