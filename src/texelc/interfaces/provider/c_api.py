"""onnxruntime's C interface, through ctypes: calls into its tables, and tables of callbacks for it to call.

Every argument is a pointer or an integer, and is passed as one word. The positions below are those of
onnxruntime_c_api.h and onnxruntime_ep_c_api.h, whose tables only ever grow at the end.
"""

import _thread
import atexit
import ctypes
import dis
import threading
import traceback
from collections.abc import Callable, Mapping
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, ClassVar

import pyopencl as cl

from texelc.runtime.common.errors import DeviceError, Error, InputError, OptionError
from texelc.runtime.format.layouts import Shape
from texelc.runtime.opencl import failures

VERSION = 24
"""This is the version of the interface that the provider uses. onnxruntime 1.24 and later offer it."""

# fmt: off
_API = {
    "CreateStatus": 0, "GetErrorMessage": 2, "CloneSessionOptions": 12, "CreateTensorWithDataAsOrtValue": 49,
    "GetTensorMutableData": 51, "CastTypeInfoToTensorInfo": 55, "GetTensorElementType": 60, "GetDimensionsCount": 61,
    "GetDimensions": 62, "GetSymbolicDimensions": 63, "CreateCpuMemoryInfo": 69, "KernelContext_GetInput": 90,
    "KernelContext_GetOutput": 91, "ReleaseStatus": 93, "ReleaseValue": 96, "ReleaseSessionOptions": 100,
    "AddInitializer": 150, "Logger_LogMessage": 247, "ReadOpAttr": 272, "GetValueInfoName": 289,
    "GetValueInfoTypeInfo": 290, "GetKeyValuePairs": 298, "ReleaseKeyValuePairs": 300, "GetEpApi": 317,
    "GetTensorSizeInBytes": 318, "CreateMemoryInfo_V2": 320, "ValueInfo_GetInitializerValue": 326,
    "ValueInfo_IsConstantInitializer": 331, "ValueInfo_IsFromOuterScope": 332, "Graph_GetOnnxIRVersion": 335,
    "Graph_GetNumOperatorSets": 336, "Graph_GetOperatorSets": 337, "Graph_GetNumInputs": 338, "Graph_GetInputs": 339,
    "Graph_GetNumOutputs": 340, "Graph_GetOutputs": 341, "Graph_GetNumInitializers": 342, "Graph_GetInitializers": 343,
    "Graph_GetNumNodes": 344, "Graph_GetNodes": 345, "Graph_GetParentNode": 346, "Node_GetId": 348, "Node_GetName": 349,
    "Node_GetOperatorType": 350, "Node_GetDomain": 351, "Node_GetNumInputs": 353, "Node_GetInputs": 354,
    "Node_GetNumOutputs": 355, "Node_GetOutputs": 356, "Node_GetNumImplicitInputs": 357, "Node_GetImplicitInputs": 358,
    "Node_GetNumAttributes": 359, "Node_GetAttributes": 360, "OpAttr_GetTensorAttributeAsOrtValue": 362,
    "OpAttr_GetType": 363, "OpAttr_GetName": 364, "Node_GetNumSubgraphs": 365, "Node_GetSubgraphs": 366,
    "Node_GetEpName": 368, "GetSessionOptionsConfigEntries": 379, "TensorTypeAndShape_HasShape": 390,
    "GetTensorElementTypeAndShapeDataReference": 414,
}
_EP_API = {
    "CreateEpDevice": 0, "EpGraphSupportInfo_AddNodesToFuse": 2, "EpDevice_AddAllocatorInfo": 5,
    "MemoryInfo_GetMemoryDevice": 6, "Value_GetMemoryDevice": 7, "MemoryDevice_AreEqual": 8,
    "MemoryDevice_GetDeviceType": 9, "CreateHardwareDevice": 16,
}
_MEMBERS = {
    "OrtEpFactory": (
        "GetName", "GetVendor", "GetSupportedDevices", "CreateEp", "ReleaseEp", "GetVendorId", "GetVersion",
        "ValidateCompiledModelCompatibilityInfo", "CreateAllocator", "ReleaseAllocator", "CreateDataTransfer",
        "IsStreamAware",
    ),
    "OrtEp": ("GetName", "GetCapability", "Compile", "ReleaseNodeComputeInfos"),
    "OrtNodeComputeInfo": ("CreateState", "Compute", "ReleaseState"),
    "OrtAllocator": ("Alloc", "Free", "Info"),
    "OrtDataTransferImpl": ("Release", "CanCopy", "CopyTensors"),
}
# fmt: on
_STRUCT_WORDS = 32
"""A struct has room for more members than this version defines. They stay null."""
_WORDS = c_size_t * (1 << 32)
_FAIL, _INVALID_ARGUMENT = 1, 2
_CALLS_BACK = ("KernelContext_GetOutput",)
"""These functions may wait for another thread's callback, so they must let go of the GIL."""


class _Table:
    """A table of onnxruntime's functions. Each becomes an attribute when it is first used."""

    def __init__(self, positions: Mapping[str, int]) -> None:
        self._positions = positions
        self.address = 0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        prototype = ctypes.CFUNCTYPE if name in _CALLS_BACK else ctypes.PYFUNCTYPE
        address = words(self.address)[self._positions[name]]

        def first_call(*arguments: Any) -> Any:
            setattr(self, name, function := prototype(c_void_p, *[c_void_p] * len(arguments))(address))
            return function(*arguments)

        return first_call


api, ep_api = _Table(_API), _Table(_EP_API)


def connect(base: int) -> None:
    """Finds the tables, given the `OrtApiBase` that onnxruntime passes to the library."""
    api.address = ctypes.PYFUNCTYPE(c_void_p, ctypes.c_uint32)(words(base)[0])(VERSION)
    ep_api.address = api.GetEpApi()


def words(address: int) -> Any:
    """Returns the array of pointers or sizes at an address, to read or to write."""
    return _WORDS.from_address(address)


def check(status: int | None) -> None:
    """Raises if a call has returned an error."""
    if status:
        message = ctypes.string_at(api.GetErrorMessage(status)).decode(errors="replace")
        api.ReleaseStatus(status)
        raise DeviceError(f"onnxruntime failed: {message}")


def succeeded(status: int | None) -> bool:
    """Tells whether a call that may well fail did not."""
    if status:
        api.ReleaseStatus(status)
    return not status


def get(function: Callable[..., Any], *arguments: Any, kind: Any = c_size_t) -> Any:
    """Calls a function that writes its result through its last argument."""
    result = kind()
    check(function(*arguments, byref(result)))
    return result.value


def get_text(function: Callable[..., Any], handle: int) -> str:
    return (get(function, handle, kind=c_char_p) or b"").decode(errors="backslashreplace")


def get_list(owner: str, what: str, handle: int) -> list[int]:
    """Returns the handles in one of a graph's or a node's lists, such as its "Inputs"."""
    items = (c_size_t * get(getattr(api, f"{owner}_GetNum{what}"), handle))()
    if items:
        check(getattr(api, f"{owner}_Get{what}")(handle, items, len(items)))
    return list(items)


def is_true(result: int | None) -> bool:
    """Reads a C `bool`, of whose register only the lowest byte counts."""
    return bool((result or 0) & 0xFF)


def describe(value: int) -> tuple[int, Shape, int]:
    """Returns the element type, the shape and the address of the tensor in an `OrtValue`."""
    code, sizes, rank = c_int(), ctypes.POINTER(c_int64)(), c_size_t()
    check(api.GetTensorElementTypeAndShapeDataReference(value, byref(code), byref(sizes), byref(rank)))
    return code.value, tuple(sizes[: rank.value]), get(api.GetTensorMutableData, value)


def config_entries(session_options: int) -> dict[str, str]:
    """Returns a session's configuration, which includes the options of its providers."""
    pairs = get(api.GetSessionOptionsConfigEntries, session_options)
    keys, values, count = ctypes.POINTER(c_char_p)(), ctypes.POINTER(c_char_p)(), c_size_t()
    api.GetKeyValuePairs(pairs, byref(keys), byref(values), byref(count))
    entries = {keys[n].decode(): values[n].decode() for n in range(count.value)}
    api.ReleaseKeyValuePairs(pairs)
    return entries


# Callbacks.

RETURNS_NULL: int = ctypes.cast(ctypes.CDLL(None).sched_yield, c_void_p).value or 0
"""This C function ignores its arguments and returns 0. Unlike a callback, it works after Python has shut down."""

_immortal: list[object] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_immortal))


def forever(thing: Any) -> Any:
    """Keeps an object until the process ends, since onnxruntime outlives the interpreter."""
    _immortal.append(thing)
    return thing


def _status_for(error: BaseException) -> int:
    if isinstance(error, cl.Error | MemoryError):
        error = failures.translate(error)
    if isinstance(error, KeyboardInterrupt):
        text = "the run was interrupted"
    else:
        text = str(error) if isinstance(error, Error) else "".join(traceback.format_exception(error))
    code = _INVALID_ARGUMENT if isinstance(error, InputError | OptionError) else _FAIL
    return api.CreateStatus(code, f"texelc: {text}".encode(errors="replace"))


def _interrupt_again() -> None:
    """No exception can pass through onnxruntime, so Ctrl-C is delivered anew once the call has had time to return."""
    timer = threading.Timer(0.05, _thread.interrupt_main)
    timer.daemon = True
    timer.start()


def callback(function: Callable[..., int | None], *, has_status: bool = True) -> int:
    """Returns the address of a C function that calls `function`. An exception becomes a status, or else null."""

    def guarded(*arguments: int) -> int | None:
        try:
            return function(*arguments)
        except BaseException as error:
            if is_interrupt := isinstance(error, KeyboardInterrupt):
                _interrupt_again()
            if has_status:
                return _status_for(error)
            return function(*arguments) if is_interrupt else None

    _defer_signals(guarded)
    prototype = ctypes.CFUNCTYPE(c_void_p, *[c_size_t] * function.__code__.co_argcount)
    return ctypes.cast(forever(prototype(guarded)), c_void_p).value or 0


def _defer_signals(function: Any) -> None:
    """Keeps a function from handling signals before its first statement.

    A Ctrl-C that came while onnxruntime was working would be raised there, outside the `try`, and ctypes would return
    garbage. The instruction that enters a function skips that check if it is marked as resuming after an `await`.
    """
    after_await, code = 3, bytearray(function.__code__.co_code)
    entry = next(each for each in dis.get_instructions(function) if each.opname == "RESUME")
    code[entry.offset + 1] = after_await
    function.__code__ = function.__code__.replace(co_code=bytes(code))


class Struct:
    """One of the structs of callbacks that a provider hands to onnxruntime. It lives until it is released."""

    _alive: ClassVar[dict[int, "Struct"]] = forever({})
    _is_exiting = False

    def __init__(self, kind: str, owner: Any = None, **members: int) -> None:
        self._owner, self._names = owner, _MEMBERS[kind]
        self._words = (c_size_t * _STRUCT_WORDS)(VERSION, *(members.get(name, 0) for name in self._names))
        self.address = ctypes.addressof(self._words)
        self._alive[self.address] = self
        if self._is_exiting:
            self._never_release()

    @classmethod
    def owner_of(cls, address: int) -> Any:
        """Returns the Python object that the struct at an address stands for."""
        return cls._alive[address]._owner

    @classmethod
    def release(cls, address: int) -> Any:
        """Frees a struct, and returns its owner."""
        return cls._alive.pop(address)._owner

    def _never_release(self) -> None:
        for position, name in enumerate(self._names, 1):
            if name.startswith(("Release", "Free")):
                self._words[position] = RETURNS_NULL

    @classmethod
    def prepare_for_exit(cls) -> None:
        """Sessions and tensors that are still alive may be freed when no Python code can run any more."""
        cls._is_exiting = True
        for struct in list(cls._alive.values()):
            struct._never_release()


atexit.register(Struct.prepare_for_exit)
