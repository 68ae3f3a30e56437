"""The functions that onnxruntime calls in a provider's library. Their arguments are those of its C header."""

import ctypes
import functools

import onnxruntime

import texelc
from texelc.interfaces.options import PROVIDER
from texelc.interfaces.provider import c_api, library, memory
from texelc.interfaces.provider.c_api import RETURNS_NULL, Struct, api, callback, check, ep_api, get, is_true, words
from texelc.runtime.common.errors import UnsupportedError

_OLDEST = 1, 28
"""This is the oldest version of onnxruntime with which the tests pass."""
_GPU = 1
"""This is the value for a GPU in both `OrtHardwareDeviceType` and `OrtMemoryInfoDeviceType`."""
_NO_VENDOR = 0
"""With this vendor, the device is the one that onnxruntime's Python API calls "gpu"."""


@functools.cache
def library_path() -> str:
    """Returns the path of the library for onnxruntime to load."""
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _OLDEST:
        raise UnsupportedError(
            f"the execution provider needs onnxruntime {_OLDEST[0]}.{_OLDEST[1]} or later, and this is "
            f"{onnxruntime.__version__}: upgrade it, or use texelc.InferenceSession"
        )
    return library.create({"CreateEpFactories": callback(_create_factories), "ReleaseEpFactory": RETURNS_NULL})


def _text(text: str) -> int:
    """Returns a callback that gives a constant string."""
    address = ctypes.addressof(c_api.forever(ctypes.create_string_buffer(text.encode())))
    return callback(lambda this: address, has_status=False)


_name = _text(PROVIDER)


def _create_factories(name: int, base: int, logger: int, factories: int, room: int, count: int) -> None:
    c_api.connect(base)
    factory = Struct(
        "OrtEpFactory",
        GetName=_name,
        GetVendor=_text("texelc"),
        GetVendorId=RETURNS_NULL,
        GetVersion=_text(texelc.__version__),
        GetSupportedDevices=callback(_supported_devices),
        CreateEp=callback(_create_provider),
        ReleaseEp=callback(lambda this, provider: Struct.release(provider).close(), has_status=False),
        CreateAllocator=callback(_create_allocator),
        ReleaseAllocator=RETURNS_NULL,
        CreateDataTransfer=callback(_create_data_transfer),
        IsStreamAware=RETURNS_NULL,
    )
    words(factories)[0], words(count)[0] = factory.address, 1


def _supported_devices(factory: int, found: int, found_count: int, devices: int, room: int, count: int) -> None:
    """Offers one device, whatever onnxruntime has found. A session's option `device` says which OpenCL device it is."""
    hardware = get(ep_api.CreateHardwareDevice, _GPU, _NO_VENDOR, 0, b"OpenCL", None)
    device = get(ep_api.CreateEpDevice, factory, hardware, None, None)
    check(ep_api.EpDevice_AddAllocatorInfo(device, _memory_info()))
    words(devices)[0], words(count)[0] = device, 1


# The device's memory.


@functools.cache
def _memory_info() -> int:
    return get(api.CreateMemoryInfo_V2, b"Texelc", _GPU, _NO_VENDOR, 0, 0, 0, 0)


@functools.cache
def _allocator() -> Struct:
    return Struct(
        "OrtAllocator",
        Alloc=callback(lambda this, size: memory.allocate(size), has_status=False),
        Free=callback(lambda this, address: memory.free(address), has_status=False),
        Info=callback(lambda this: _memory_info(), has_status=False),
    )


def _create_allocator(factory: int, info: int, options: int, allocator: int) -> None:
    words(allocator)[0] = _allocator().address


@functools.cache
def _data_transfer() -> Struct:
    can_copy = callback(_can_copy, has_status=False)
    return Struct("OrtDataTransferImpl", Release=RETURNS_NULL, CanCopy=can_copy, CopyTensors=callback(_copy_tensors))


def _create_data_transfer(factory: int, transfer: int) -> None:
    words(transfer)[0] = _data_transfer().address


@functools.cache
def _our_device() -> int:
    return ep_api.MemoryInfo_GetMemoryDevice(_memory_info())


def _is_ours(device: int) -> bool:
    return is_true(ep_api.MemoryDevice_AreEqual(device, _our_device()))


def _is_host(device: int) -> bool:
    return not is_true(ep_api.MemoryDevice_GetDeviceType(device))


def _can_copy(this: int, source: int, to: int) -> int:
    return (_is_ours(to) or _is_host(to)) if _is_ours(source) else (_is_ours(to) and _is_host(source))


def _copy_tensors(this: int, sources: int, targets: int, streams: int, count: int) -> None:
    for source, target in zip(words(sources)[:count], words(targets)[:count], strict=True):
        memory.copy(
            get(api.GetTensorMutableData, target),
            get(api.GetTensorMutableData, source),
            get(api.GetTensorSizeInBytes, source),
            to_device=not _is_host(ep_api.Value_GetMemoryDevice(target)),
            from_device=not _is_host(ep_api.Value_GetMemoryDevice(source)),
        )


# A session's provider, and its parts.


def _create_provider(
    factory: int, devices: int, metadata: int, count: int, options: int, logger: int, out: int
) -> None:
    from texelc.interfaces.provider.provider import Provider  # It imports the compiler, which takes a second.

    words(out)[0] = Struct("OrtEp", Provider(options, logger), **_PROVIDER_MEMBERS).address


def _compile(this: int, graphs: int, nodes: int, count: int, infos: int, context_nodes: int) -> None:
    for n in range(count):
        fused = Struct.owner_of(this).compile(words(graphs)[n], words(nodes)[n])
        words(infos)[n] = Struct("OrtNodeComputeInfo", fused, **_PART_MEMBERS).address


def _release_parts(this: int, infos: int, count: int) -> None:
    for info in words(infos)[:count]:
        Struct.release(info).part.close()


_PROVIDER_MEMBERS = {
    "GetName": _name,
    "GetCapability": callback(lambda this, graph, support: Struct.owner_of(this).choose(graph, support)),
    "Compile": callback(_compile),
    "ReleaseNodeComputeInfos": callback(_release_parts, has_status=False),
}
_PART_MEMBERS = {
    "CreateState": RETURNS_NULL,
    "Compute": callback(lambda this, state, context: Struct.owner_of(this).compute(context)),
    "ReleaseState": RETURNS_NULL,
}
