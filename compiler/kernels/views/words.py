"""A view of bytes as 32-bit words, each of which holds four neighbours along one axis."""

import functools
import operator

from texelc.compiler.builder.index import Coords, Index, variable, within
from texelc.compiler.builder.values import Val
from texelc.compiler.kernels.views.packed import Packed
from texelc.compiler.kernels.views.producers import Pad, origin
from texelc.compiler.kernels.views.storage import Stored, load_words
from texelc.compiler.kernels.views.view import View

BYTES = 4


class _ByWord(Stored):
    """Reads a buffer of bytes at offsets that count words."""

    def __init__(self, stored: Stored) -> None:
        vars(self).update(vars(stored), dtype="int32")

    def _read(self, offset: Index) -> Val:
        first = offset.at_lane(0)
        return load_words(self.memory, self.dtype, first, offset.lanes, aligned=first.is_multiple(offset.lanes))


class InWords(View):
    """The first of the four is in the lowest bits. Words that lie whole in memory are read so, and others assembled."""

    def __init__(self, source: View, axis: int) -> None:
        self._source, self._axis = source, axis
        self.shape = tuple(size // BYTES if each == axis else size for each, size in enumerate(source.shape))
        self.dtype, self._is_rounded = "int32", False

    def _byte(self, coords: Coords, number: Index | int) -> list[Index]:
        return [index * BYTES + number if axis == self._axis else index for axis, index in enumerate(coords)]

    def location(self, coords: Coords) -> tuple[Stored, Index, list[Index]] | None:
        """Returns the buffer that holds words whole, their offset in words, and the bounds under which it is safe."""
        any_byte = variable(None, 0, BYTES - 1)
        (stored, first), (_, each) = (origin(self._source, self._byte(coords, number)) for number in (0, any_byte))
        if not isinstance(stored, Stored):
            return None
        offset = stored.offset(first)
        if not offset.is_multiple(BYTES) or (stored.offset(each) - any_byte).key != offset.key:
            return None
        return stored, offset // BYTES, stored.bounds(origin(self._source, self._byte(coords, BYTES - 1))[1])

    @functools.cached_property
    def _unpadded(self) -> "InWords | None":
        source = self._source
        if not isinstance(source, Pad) or source.sources[0].shape[self._axis] != source.shape[self._axis]:
            return None
        return InWords(source.sources[0], self._axis)

    def _load(self, coords: Coords) -> Val:
        source = self._source
        if isinstance(source, Packed) and source.axis == self._axis:
            return source.words.load(coords).cast(self.dtype)
        if isinstance(source, Pad) and self._unpadded:
            inner = source.inner(coords)
            return self._unpadded.masked(inner, within(inner, self._unpadded.shape), source.fill % 256 * 0x01010101)
        if found := self.location(coords):
            return _ByWord(found[0])._load_at(*found[1:])
        parts = (source.load(self._byte(coords, n)).cast("uint8").cast(self.dtype) << 8 * n for n in range(BYTES))
        return functools.reduce(operator.or_, parts)
