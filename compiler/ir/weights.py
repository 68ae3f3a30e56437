"""The weight store: constants by content hash, so that the IR only names them."""

import hashlib
import weakref
import zipfile
from pathlib import Path

import numpy as np

from texelc.runtime.common.errors import ModelError

_fingerprints: dict[int, tuple[str, float]] = {}
"""By the identity of live arrays, so that each specialisation of a model does not hash its weights again."""


def fingerprint(array: np.ndarray) -> tuple[str, float]:
    """The key of an array that never changes, and its largest finite magnitude."""
    if id(array) not in _fingerprints:
        digest = hashlib.blake2b(f"{array.dtype.name}{array.shape}".encode(), digest_size=16)
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        extremes = np.array([array.min(initial=0), array.max(initial=0)], np.float64)
        if not np.isfinite(extremes).all():
            extremes = array[np.isfinite(array)]
        _fingerprints[id(array)] = digest.hexdigest(), float(np.abs(extremes).max(initial=0))
        weakref.finalize(array, _fingerprints.pop, id(array), None)
    return _fingerprints[id(array)]


class WeightStore(dict[str, np.ndarray]):
    def __missing__(self, key: str) -> np.ndarray:
        raise ModelError(f'the weight "{key}" is not in the store: pass the file written at import as --weights')

    @staticmethod
    def read(path: str | Path) -> "WeightStore":
        try:
            if isinstance(archive := np.load(path, mmap_mode="r", allow_pickle=False), np.ndarray):
                raise ValueError("it holds one array, and is not the file that the import wrote")
            with archive:
                return WeightStore(archive)
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ModelError(f"cannot read the weights {path}: {error}") from error
