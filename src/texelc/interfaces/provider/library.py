"""Makes a shared library whose exported functions are Python callbacks, without a C compiler.

onnxruntime loads a provider by opening a library and looking up two names. An ELF symbol may be absolute: its value
is then an address in this process, wherever the library is loaded. So the library needs no machine code.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Mapping
from pathlib import Path

from texelc.runtime.common.errors import UnsupportedError

_HEADER = struct.Struct("=16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("=IIQQQQQQ")
_SYMBOL = struct.Struct("=IBBHQQ")
_TAG = struct.Struct("=qQ")

_ET_DYN = 3
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_READ_WRITE = 6
_GLOBAL_FUNCTION = 0x12
_SHN_ABS = 0xFFF1
_LARGEST_PAGE = 1 << 16
_MFD_CLOEXEC = 1


def _image(functions: Mapping[str, int], interpreter: bytes) -> bytes:
    """Returns an ELF file for the same machine as the one that starts with the bytes `interpreter`."""
    strings, symbols = b"\0", [bytes(_SYMBOL.size)]
    for name, address in functions.items():
        symbols.append(_SYMBOL.pack(len(strings), _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0))
        strings += f"{name}\0".encode()
    # The hash table has one bucket. It leads to the last symbol, and each symbol to the one before it.
    words = [1, len(symbols), len(functions), 0, *range(len(functions))]
    tables = {_DT_SYMTAB: b"".join(symbols), _DT_HASH: struct.pack(f"={len(words)}I", *words), _DT_STRTAB: strings}
    body, places = b"", {}
    start = _HEADER.size + 3 * _SEGMENT.size
    for tag, table in tables.items():
        places[tag] = start + len(body)
        body += table + bytes(-len(table) % 8)
    tags = {**places, _DT_STRSZ: len(strings), _DT_SYMENT: _SYMBOL.size, _DT_NULL: 0}
    dynamic, dynamic_start = b"".join(_TAG.pack(*pair) for pair in tags.items()), start + len(body)
    segments = [
        _SEGMENT.pack(kind, _READ_WRITE, offset, offset, offset, size, size, alignment)
        for kind, offset, size, alignment in (
            (_PT_LOAD, 0, dynamic_start + len(dynamic), _LARGEST_PAGE),
            (_PT_DYNAMIC, dynamic_start, len(dynamic), 8),
            (_PT_GNU_STACK, 0, 0, 16),  # Without it, the loader would make the stack executable.
        )
    ]
    identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack(interpreter)
    sizes = _HEADER.size, _SEGMENT.size, len(segments), 0, 0, 0
    header = _HEADER.pack(identity, _ET_DYN, machine, version, 0, _HEADER.size, 0, flags, *sizes)
    return b"".join([header, *segments, body, dynamic])


def _refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"the execution provider cannot load: {reason}. texelc.InferenceSession and texelc.compile do not need it"
    )


def check_system() -> None:
    """Raises on a system that cannot open such a library. The provider's other modules may not even import there."""
    if sys.platform != "linux" or ctypes.sizeof(ctypes.c_void_p) != 8:
        raise _refusal(f"it needs a 64-bit Python on Linux, and this is {sys.platform}")


def create(functions: Mapping[str, int]) -> str:
    """Returns the path of a library that exports some addresses by name. It lives in memory, as long as the process."""
    check_system()
    try:
        with Path("/proc/self/exe").open("rb") as interpreter:
            image = _image(functions, interpreter.read(_HEADER.size))
        # Conda's Python lacks `os.memfd_create`.
        if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"texelc-provider", _MFD_CLOEXEC)) < 0:
            raise OSError(os.strerror(ctypes.get_errno()))
        os.write(descriptor, image)
        library = ctypes.CDLL(path := f"/proc/self/fd/{descriptor}")
        found = {name: ctypes.cast(library[name], ctypes.c_void_p).value for name in functions}
    except (OSError, AttributeError) as error:
        raise _refusal(f"this system does not open a library in memory ({error})") from None
    if found != functions:
        raise _refusal("this system's loader moves absolute symbols, as glibc did before 2.28")
    return path
