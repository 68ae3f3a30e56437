"""Views of quantised weights: codes that are packed into 32-bit words, and the numbers that they stand for."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from texelc.compiler.builder.index import Coords, Index
from texelc.compiler.builder.values import Val, as_address, as_val, create, once, select
from texelc.compiler.kernels.views.arrays import Array
from texelc.compiler.kernels.views.storage import Stored, load_words
from texelc.compiler.kernels.views.view import View
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import TEXEL
from texelc.dialects.types import bits, dtype_of, is_float
from texelc.runtime.sizes.dim import is_long

WORD = 32
_MANTISSA = 23
_EXPONENT_BIAS = 127


class Words(Stored):
    """The words that hold a packed tensor, in a buffer or an image. Its run axis counts words, and not codes."""

    def __init__(self, tensor: ir.Value, memory: ir.Value, private: Callable[[int, str], Array]) -> None:
        super().__init__(tensor, memory, private)
        layout, per_word = self.layout, WORD // bits(dtype_of(memory))
        shape = list(self.shape)
        shape[layout.run_axis] = self._extent[layout.run_axis] = self._extent[layout.run_axis] // per_word
        self.shape, self.dtype, self.layout = tuple(shape), "uint32", replace(layout, run=layout.run // per_word)

    def _is_one_access(self, offset: Index) -> bool:
        if offset.lanes == 1 or not self.layout.is_texture:
            return super()._is_one_access(offset)
        return offset.lane_step == 1 and offset.lanes == TEXEL and offset.at_lane(0).is_multiple(TEXEL)

    def _consecutive(self, first: Index, lanes: int) -> Val:
        if self.layout.is_texture:
            memory = Val(self.memory, self.dtype)
            x, y = first // TEXEL % self.layout.width, first // TEXEL // self.layout.width
            return create("ocl.read_words", self.dtype, TEXEL, [memory, as_address(x), as_address(y)])
        return load_words(self.memory, self.dtype, first, lanes, aligned=first.is_multiple(lanes))

    def _read(self, offset: Index) -> Val:
        """A single word comes with its three neighbours if they are likely to be wanted too, or must."""
        place = offset % TEXEL
        if offset.lanes > 1 or not (self.layout.is_texture or (self.layout.run == TEXEL and not place.terms)):
            return self._consecutive(offset.at_lane(0), offset.lanes)
        first = offset // TEXEL * TEXEL
        four = once((self, "four", first.key), lambda: self._consecutive(first, TEXEL))
        word = four[place.low]
        for other in range(place.low + 1, place.high + 1):
            word = select(as_val(place).eq(other), four[other], word)
        return word


class Packed(View):
    """A constant of 4-bit or 8-bit codes whose layout has runs. A 4-bit code is read into the low half of a byte."""

    def __init__(self, tensor: ir.Value, memory: ir.Value, private: Callable[[int, str], Array]) -> None:
        super().__init__(tensor)
        self.dtype, self.bits, self.axis = "int8", bits(dtype_of(memory)), mem.layout_of(memory).run_axis
        self.words = Words(tensor, memory, private)

    def word_at(self, coords: Coords) -> Coords:
        """Returns the coordinates, in `words`, of the word that holds a code."""
        at = list(coords)
        at[self.axis] //= WORD // self.bits
        return at

    def locate(self, coords: Coords) -> tuple[Val, Index]:
        """Returns the word that holds a code, and the number of the code's lowest bit."""
        return self.words.load(self.word_at(coords)), coords[self.axis] % (WORD // self.bits) * self.bits

    def _load(self, coords: Coords) -> Val:
        word, bit = self.locate(coords)
        return (word >> bit & (1 << self.bits) - 1).cast("int8")


class Dequantize(View):
    """The result of an `nn.dequantize`. A schedule may read its two factors apart, to scale a whole sum at once."""

    def __init__(self, op: ir.OpView, views: Callable[[ir.Value], View]) -> None:
        super().__init__(op.result)
        self.fits_half = True  # A weight that does not makes a sum in half infinite, which is checked.
        self._codes, self._bits = views(op.codes), bits(dtype_of(op.codes))
        self._scales, self._zeros = (None if each is None else views(each) for each in (op.scales, op.zeros))
        self._zero, self._signed, self._blocks = (get(op, name) for name in ("zero", "signed", "blocks"))

    def _parameter(self, view: View, coords: Coords) -> Val:
        axes = zip(coords, self._blocks, view.shape, strict=True)
        return view.load([index // block if is_long(size) else Index() for index, block, size in axes])

    def _number(self, code: Val) -> Val:
        """Returns a code or a zero point in the type of the result."""
        if is_float(code.dtype):
            return code.cast(self.dtype)
        if self._signed and self._bits == 4:
            return ((code.cast("int32") ^ 8) - 8).cast(self.dtype)
        return code.cast(f"{'' if self._signed else 'u'}int{bits(code.dtype)}").cast("int32").cast(self.dtype)

    def unsigned_word(self, coords: Coords) -> Val:
        """Returns the word that holds a packed code. Signed codes are raised by half of their range."""
        word, _ = cast(Packed, self._codes).locate(coords)
        signs = sum(1 << end - 1 for end in range(self._bits, WORD + 1, self._bits))
        return once((word, "unsigned"), lambda: word ^ signs) if self._signed else word

    def zero_point(self, coords: Coords) -> Val | None:
        """Returns the zero point that varies, if there is one."""
        return None if self._zeros is None else self._number(self._parameter(self._zeros, coords))

    def _raised(self, codes: Packed, coords: Coords) -> tuple[Val, int]:
        """Returns a code plus a constant as a float, and that constant.

        The code's bits become part of a mantissa where they lie, which spares a shift and a slow conversion.
        """
        size, sign = self._bits, (1 << self._bits - 1) * self._signed
        word, bit = self.unsigned_word(coords), codes.locate(coords)[1]
        if bit.terms:
            word, bit = word >> bit, Index()
        elif bit.constant >= WORD // 2:
            word, bit = once((word, "high"), lambda: word >> WORD // 2), bit - WORD // 2
        power = _MANTISSA - bit.constant
        pattern = word & (1 << size) - 1 << bit.constant | _EXPONENT_BIAS + power << _MANTISSA
        return create("arith.bitcast", "float32", pattern.lanes, [pattern]), (1 << power) + sign

    def centred(self, coords: Coords) -> Val:
        """Returns a code less its zero point, exactly."""
        if isinstance(self._codes, Packed) and self.dtype == "float32":
            code, excess = self._raised(self._codes, coords)
        else:
            code, excess = self._number(self._codes.load(coords)), 0
        excess += self._zero
        if self._zeros is None:
            return code - excess if excess else code
        zero = self._parameter(self._zeros, coords)
        if is_float(zero.dtype):
            return code - excess - self._number(zero)
        return code - once((self, zero, excess), lambda: self._number(zero) + excess)

    def scale(self, coords: Coords) -> Val | None:
        return None if self._scales is None else self._parameter(self._scales, coords).cast(self.dtype)

    def _load(self, coords: Coords) -> Val:
        scale = self.scale(coords)
        return self.centred(coords) if scale is None else self.centred(coords) * scale
