"""Tells when the elements of a weight have changed, which a compiled model must not miss.

A tensor's version counter misses writes through `.data`, and inference tensors have none. So a storage is marked
copy-on-write, with no other owner: PyTorch clears that mark before any write, and copies nothing. A storage whose mark
has gone is hashed again. One that can be written behind PyTorch's back is compared with a copy at every call.
"""

import ctypes
import hashlib
import sys
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from texelc.interfaces.tensors import array_at

_memcmp = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


@dataclass(frozen=True)
class _Contents:
    digest: bytes
    copy: np.ndarray | None
    """A storage that bears the mark needs none."""


# All graphs share this table, since one that renews a mark would hide a change from the others.
_known: "weakref.WeakKeyDictionary[Any, _Contents]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def fingerprint(tensor: torch.Tensor) -> object:
    """Returns a value that differs for tensors of one shape, type and strides if their elements do."""
    storage = tensor.untyped_storage()
    with _lock:
        known = _known.get(storage)
        if known is None or not _still_holds(tensor, storage, known):
            data = array_at(storage.data_ptr(), np.dtype(np.uint8), (storage.nbytes(),))
            digest = hashlib.sha256(data.data).digest()
            known = _known[storage] = _Contents(digest, None if _mark(tensor, storage) else data.copy())
    return known.digest, tensor.storage_offset()


def _still_holds(tensor: torch.Tensor, storage: Any, known: _Contents) -> bool:
    if known.copy is None:
        return torch._C._is_cow_tensor(tensor)
    size = storage.nbytes()
    return size == known.copy.size and not _memcmp(storage.data_ptr(), known.copy.ctypes.data, size)


def _mark(tensor: torch.Tensor, storage: Any) -> bool:
    """Marks a storage, unless numpy, a file or another process shares it. PyTorch does not resize those."""
    if storage.resizable() and not storage.is_shared():
        with suppress(RuntimeError, AttributeError):
            torch._lazy_clone(tensor.detach())
            return torch._C._is_cow_tensor(tensor)
    return False
