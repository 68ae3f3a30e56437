"""The weight store: constants by content hash, so that the IR only names them."""

import hashlib
import weakref
import zipfile
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path

import numpy as np

from texelc.runtime.common import forks
from texelc.runtime.common.errors import ModelError
from texelc.runtime.common.mapped import file_under
from texelc.runtime.common.threads import in_threads

_LARGE = 1 << 20
_HASHED_AT_ONCE = 1 << 30
_PIECE = 1 << 22
"""A large array is hashed in pieces of so many elements, on all cores."""

_fingerprints: dict[object, tuple[str, float, bool]] = {}
"""They go by the places of live arrays, so that neither a transpose nor another specialisation is hashed again."""


def memory_order(array: np.ndarray) -> list[int]:
    """Returns the transpose that makes an array contiguous, or the axes as they are if it is or none does."""
    axes = list(range(array.ndim))
    order = sorted(axes, key=lambda axis: -array.strides[axis])
    return order if not array.flags.c_contiguous and array.transpose(order).flags.c_contiguous else axes


def _range(array: np.ndarray) -> tuple[float, bool]:
    """Returns the largest finite magnitude, and whether every element is finite."""
    if array.dtype == np.float16:  # Numpy compares halves slowly, and their bits are in the same order.
        extremes = np.array([array.view(kind).max(initial=0) for kind in (np.int16, np.uint16)], np.uint16).view(
            np.float16
        )
    else:
        extremes = np.array([array.min(initial=0), array.max(initial=0)], np.float64)
    is_finite = bool(np.isfinite(extremes).all())
    return float(np.abs(extremes if is_finite else array[np.isfinite(array)]).max(initial=0)), is_finite


def _of_piece(piece: np.ndarray) -> tuple[bytes, float, bool]:
    return hashlib.sha256(piece.view(np.uint8).data).digest(), *_range(piece)


def fingerprint(array: np.ndarray) -> tuple[str, float, bool]:
    """Returns the key of an array that never changes, taken in its `memory_order`, and its `_range`."""
    stored = array.transpose(memory_order(array))
    owner = array.base if isinstance(array.base, np.ndarray) else array
    place = id(owner), stored.ctypes.data, stored.shape, stored.strides, stored.dtype
    if place not in _fingerprints:
        flat = np.ascontiguousarray(stored).reshape(-1)
        pieces = np.split(flat, range(_PIECE, flat.size, _PIECE)) if flat.size > _PIECE else [flat]
        digests, largest, are_finite = zip(*in_threads(_of_piece, pieces), strict=True)
        digest = hashlib.sha256(f"{array.dtype.name}{stored.shape}".encode() + b"".join(digests))
        _fingerprints[place] = digest.hexdigest()[:32], max(largest), all(are_finite)
        if (file := file_under(array)) is not None:
            file.release()
        weakref.finalize(owner, _fingerprints.pop, place, None)
    return _fingerprints[place]


def fingerprint_all(arrays: Iterable[np.ndarray]) -> None:
    """Takes the fingerprints of the large ones among some arrays on all cores, before an import asks for each."""
    large = (each for each in arrays if each.nbytes >= _LARGE and each.dtype.kind in "fiu")
    list(
        in_threads(fingerprint, sorted(large, key=lambda each: -each.nbytes), lambda each: each.nbytes, _HASHED_AT_ONCE)
    )


class WeightStore(dict[str, np.ndarray]):
    def __init__(self, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        super().__init__(arrays or {})
        self._first_halves: dict[Hashable, Callable[[], np.ndarray]] = {}

    def twice(self, key: Hashable, make: Callable[[], np.ndarray]) -> np.ndarray:
        """Returns an array that two constants need. It is made for the first, and kept only until the second asks."""
        first = self._first_halves.setdefault(key, own := forks.once(make))
        if first is not own:
            self._first_halves.pop(key, None)
        return first()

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
