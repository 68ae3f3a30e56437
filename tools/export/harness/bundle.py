"""The file `harness.data`: blobs of bytes, and then the 64-bit words that `templates/harness.c` reads in order."""

import hashlib
import struct
from collections.abc import Iterable, Iterator

import numpy as np

from texelc.tools.export.ownership import HARNESS_MAGIC

_ALIGNMENT = 128

Words = list[int]


def real(number: float) -> int:
    """Returns the word that holds a double."""
    return int(struct.unpack("<Q", struct.pack("<d", number))[0])


def element_type(dtype: np.typing.DTypeLike) -> int:
    """Returns a type's letter, "f", "i" or "u", times 256 plus its bytes."""
    dtype = np.dtype(dtype)
    return ord("u" if dtype.kind == "b" else dtype.kind) << 8 | dtype.itemsize


def listed(items: Iterable[Words]) -> Words:
    """Returns the number of items, and then each with its length in front, so that a reader can skip it."""
    items = list(items)
    return [len(items), *(word for item in items for word in (len(item), *item))]


class Bundle:
    """It stores equal blobs once."""

    def __init__(self) -> None:
        self._blobs: list[bytes] = [HARNESS_MAGIC]
        self._offsets: dict[bytes, int] = {}
        self._end = _ALIGNMENT

    def blob(self, data: bytes | np.ndarray) -> Words:
        """Returns the offset and the size of some bytes."""
        data = data if isinstance(data, bytes) else data.tobytes()
        if (key := hashlib.sha256(data).digest()) not in self._offsets:
            self._offsets[key] = self._end
            self._blobs.append(data)
            self._end += len(data) + -len(data) % _ALIGNMENT
        return [self._offsets[key], len(data)]

    def text(self, text: str) -> Words:
        return self.blob(text.encode(errors="backslashreplace") + b"\0")

    def pieces(self, words: Words) -> Iterator[bytes]:
        """Yields the file. Its last word says where the words start."""
        data = np.array(words, "<u8").tobytes()
        data += bytes(-(len(data) + 8) % _ALIGNMENT) + struct.pack("<Q", self._end)
        yield from (each + bytes(-len(each) % _ALIGNMENT) for each in (*self._blobs, data))
