"""Finds the OpenCL drivers: the system's, a board's own, and Intel's CPU runtime where pip installed it."""

import ctypes
import functools
import itertools
import os
import site
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyopencl as cl

from texelc.runtime.common import forks
from texelc.runtime.common.errors import DeviceError

_ANDROID = (f"{root}/{lib}" for lib in ("lib64", "lib") for root in ("/vendor", "/system/vendor", "/system"))
_VENDORS = "libOpenCL.so", "egl/libGLES_mali.so", "libPVROCL.so"
LIBRARIES = (
    *("libOpenCL-pixel.so", "libOpenCL.so.1", "libOpenCL.so", "libmali.so", "libGLES_mali.so"),
    *(f"{folder}/{name}" for folder in _ANDROID for name in _VENDORS),
    *(f"/usr/lib{folder}/libmali.so" for folder in ("/aarch64-linux-gnu", "/arm-linux-gnueabihf", "")),
)
"""These are the usual names and places of an OpenCL library on Linux and Android."""

Function = Callable[..., Any]


@functools.cache
def _loader() -> ctypes.CDLL:
    """On Linux, pyopencl's module lends the functions of the loader that it is linked with. On Windows it does not."""
    bundled = sorted(Path(cl._cl.__file__).parent.glob(".libs/libOpenCL*"))
    for name in (cl._cl.__file__, "OpenCL.dll", *bundled, "libOpenCL.so.1"):
        with suppress(OSError):
            if hasattr(library := ctypes.CDLL(str(name)), "clGetDeviceInfo"):
                return library
    raise DeviceError("the OpenCL library that pyopencl uses cannot be opened")


def _typed(address: int | None, name: str, result: Any, parameters: Sequence[Any]) -> Function:
    if not address:
        raise DeviceError(f"the OpenCL driver lacks {name}")
    return ctypes.CFUNCTYPE(result, *parameters)(address)


@functools.cache
def function(name: str, result: Any = ctypes.c_int, *parameters: Any) -> Function:
    """Returns a function of OpenCL for ctypes to call. Without `parameters`, each argument must have its C type."""
    return _typed(ctypes.cast(getattr(_loader(), name, 0), ctypes.c_void_p).value, name, result, parameters)


def extension_function(device: cl.Device, name: str, result: Any = ctypes.c_int, *parameters: Any) -> Function:
    """Does as `function` does, for an extension of a device's driver."""
    find = function("clGetExtensionFunctionAddressForPlatform", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
    return _typed(find(device.platform.int_ptr, name.encode()), name, result, parameters)


@functools.cache
def _pip_runtime() -> Path | None:
    """The library of the `intel-opencl-rt` wheel, whose own `.icd` file names a path that does not exist."""
    # The wheel puts it in `lib/`, two levels above `site-packages`; `pip install --target` puts it inside.
    folders = [Path(sys.prefix, "lib"), Path(site.getuserbase(), "lib")]
    for entry in filter(None, sys.path):
        folders += [Path(entry).parent.parent, Path(entry, "lib")]
    libraries = (folder / "libintelocl.so" for folder in folders if folder.is_absolute())
    return next((library for library in libraries if os.path.isfile(library)), None)


def announce() -> None:
    """Names the pip-installed runtime to the ICD loader, so that the caller's own pyopencl code sees it."""
    library = _pip_runtime()
    named = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    if library is not None and str(library) not in named:
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([*named, str(library)])


@functools.cache
def _platform_of(library: Path) -> cl.Platform | None:
    """Asks a driver for its platform directly: a loader that has started already takes no new drivers."""
    try:
        find = ctypes.CDLL(str(library)).clGetExtensionFunctionAddress
    except (OSError, AttributeError):
        return None
    find.restype = ctypes.c_void_p
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, ctypes.c_void_p)
    address, handle = find(b"clIcdGetPlatformIDsKHR"), ctypes.c_void_p()
    if not address or prototype(address)(1, ctypes.byref(handle), None) != 0:
        return None
    return cl.Platform.from_int_ptr(handle.value)


def _has_gpu(platform: cl.Platform) -> bool:
    with suppress(cl.Error):
        return bool(platform.get_devices(cl.device_type.GPU))
    return False


def platforms() -> list[cl.Platform]:
    """Every platform once, with the pip-installed one first."""
    forks.start_driver()
    try:
        found = cl.get_platforms()
    except cl.Error:
        found = []
    library = _pip_runtime()
    if library is not None and (own := _platform_of(library)) is not None:
        found = [own, *found]
    if not any(map(_has_gpu, found)):  # A board's driver is often installed, but not registered with the loader.
        others = (_platform_of(Path(each)) for each in LIBRARIES if not each.startswith("libOpenCL"))
        found += itertools.islice(filter(None, others), 1)
    return list({platform.int_ptr: platform for platform in found}.values())
