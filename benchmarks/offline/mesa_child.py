"""Builds each OpenCL C file on the command line with Mesa, which prints its figures between our marks.

Mali's compiler runs under an emulator with a bare Python, so this uses only the standard library.
"""

import ctypes
import os
import sys
import time
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p
from pathlib import Path

MARK = "=== texelc:"
_ANY_DEVICE, _BUILD_LOG, _PRIVATE_MEMORY = 0xFFFFFFFF, 0x1183, 0x11B4


def _say(text: str) -> None:
    ctypes.CDLL(None).fflush(None)
    print(f"\n{text}", flush=True)


def _stop_caching() -> None:
    """Mesa's cache saves it half a minute of start-up under the emulator, but a cached kernel prints no figures."""
    link = Path(os.environ["MESA_SHADER_CACHE_DIR"])
    # Another thread writes the library of built-in functions, which is the one large entry.
    while all(entry.stat().st_size < 100_000 for entry in link.glob("mesa_shader_cache/??/*[0-9a-f]")):
        time.sleep(0.1)
    link.unlink()


def main(files: list[str]) -> None:
    cl = ctypes.CDLL("libOpenCL.so.1")
    cl.clCreateContext.restype = cl.clCreateProgramWithSource.restype = c_void_p
    platform, device, kernel, private = c_void_p(), c_void_p(), c_void_p(), c_uint64()
    cl.clGetPlatformIDs(1, byref(platform), None)
    if cl.clGetDeviceIDs(platform, c_uint64(_ANY_DEVICE), 1, byref(device), None):
        sys.exit("Mesa offers no device")
    context = c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, None))
    _stop_caching()
    for file in files:
        _say(f"{MARK}{file}")
        program = c_void_p(cl.clCreateProgramWithSource(context, 1, byref(c_char_p(Path(file).read_bytes())), 0, None))
        if cl.clBuildProgram(program, 1, byref(device), b"-cl-std=CL1.2", None, None):
            log = ctypes.create_string_buffer(1 << 16)
            cl.clGetProgramBuildInfo(program, device, _BUILD_LOG, c_size_t(len(log)), log, None)
            _say(log.value.decode())
        else:
            cl.clCreateKernelsInProgram(program, 1, byref(kernel), None)
            cl.clGetKernelWorkGroupInfo(kernel, device, _PRIVATE_MEMORY, c_size_t(8), byref(private), None)
            _say(f"private memory: {private.value}")


if __name__ == "__main__":
    main(sys.argv[1:])
