"""Block weights: codes of 2, 4 or 8 bits, with a scale and a zero point for each block along K.

They are laid out once, in panels of columns, and every kernel that reads them unpacks what it needs.
A word is 32 bits of one column's codes. A field is the same bits of each of its four bytes. It holds four
consecutive codes, so that one shift and one mask give a pack for a packed dot product.
"""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant
from clinfer_server.backends.opencl.compiler.lowering.packing import in_panels

PACK = 4
"""The codes in a field."""
_UINT8, _WORD = np.dtype(np.uint8), np.dtype(np.uint32)


class BlockFormat(NamedTuple):
    columns: int
    length: int
    """K, which need not be a whole number of blocks."""
    block: int
    bits: int

    @property
    def blocks(self) -> int:
        return -(-self.length // self.block)

    @property
    def codes_per_word(self) -> int:
        return 32 // self.bits


class Source(NamedTuple):
    """A matrix with a row for each column of the weights. It is made only if the device lacks it."""

    key: Hashable
    dtype: DType
    make: Callable[[], Array]


class BlockWeights:
    """`codes` are unsigned, and packed in bytes from the low bits up. `zeros` may be one for all blocks."""

    def __init__(
        self,
        form: BlockFormat,
        codes: Source,
        scales: Source,
        zeros: Source | int,
        panel: int,
        *,
        allows_int8: bool = False,
    ) -> None:
        self.form, self.panel = form, panel
        self.allows_int8 = allows_int8
        """Whether the model lets what they multiply be rounded to 8 bits."""
        self.common_zero = zeros if isinstance(zeros, int) else None
        """The zero point of every block, which is zero or a power of two; None if each has its own."""
        count = -(-form.length // form.codes_per_word)
        words = Source((codes.key, form.bits), _WORD, lambda: _as_words(codes.make(), count, form.bits))
        self._words = self._in_panels(words, count, partial(_Words, self))
        self._scales = self._in_panels(scales, form.blocks, Constant)
        self._zeros = zeros if isinstance(zeros, int) else self._in_panels(zeros, form.blocks, Constant)

    def _in_panels(self, source: Source, length: int, kind: Callable[..., Constant]) -> Constant:
        panel, dtype = self.panel, source.dtype
        shape = (-(-self.form.columns // panel), length, panel)
        return kind(
            (source.key, shape), shape, dtype, lambda: in_panels(source.make()[None], panel, dtype)[0]
        )

    def _load(self, matrix: Constant, column: Size, position: Size) -> Expr:
        return matrix[column // self.panel, position, column % self.panel]

    def word(self, column: Size, k: Size) -> Expr:
        return self._load(self._words, column, k // self.form.codes_per_word)

    def scale(self, column: Size, k: Size) -> Expr:
        return self._load(self._scales, column, k // self.form.block)

    def zero(self, column: Size, k: Size) -> Expr:
        if isinstance(self._zeros, int):
            return ex.literal(self._zeros, ex.FLOAT32)
        return ex.cast(self._load(self._zeros, column, k // self.form.block), ex.FLOAT32)

    def _field_shift(self, k: Size) -> Size:
        return k % self.form.codes_per_word // PACK * self.form.bits

    def pack(self, column: Size, k: Size) -> Expr:
        """The four codes from `k` on, a byte each. `k` is a multiple of four."""
        field = self.word(column, k) >> ex.number(self._field_shift(k), _WORD)
        return ex.bits(field & 0x01010101 * (2**self.form.bits - 1), ex.INT32)

    def _code(self, column: Size, k: Size) -> Expr:
        shifted = self.word(column, k) >> ex.number(k % PACK * 8 + self._field_shift(k), _WORD)
        return ex.cast(ex.bits(shifted & 2**self.form.bits - 1, ex.INT32), ex.FLOAT32)

    def element(self, column: Size, k: Size) -> Expr:
        """With a common zero point, one multiply-add is exact."""
        code, scale, zero = self._code(column, k), self.scale(column, k), self.zero(column, k)
        return code * scale + scale * -zero if self.common_zero else (code - zero) * scale


class _Words(Constant):
    def __init__(
        self,
        weights: BlockWeights,
        key: Hashable,
        shape: tuple[int, ...],
        dtype: DType,
        make: Callable[[], Array],
    ) -> None:
        super().__init__(key, shape, dtype, make)
        self.weights = weights


def block_weights_in(expr: Expr) -> BlockWeights | None:
    """The first that the expression reads."""
    return next((load.tensor.weights for load in ex.loads_in(expr) if isinstance(load.tensor, _Words)), None)


def packed_codes(codes: Array, bits: int) -> Array:
    """Rows of codes, one to a byte, with several to a byte."""
    count = 8 // bits
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % count)])
    result = codes[:, ::count].copy()
    for place in range(1, count):
        result |= codes[:, place::count] << place * bits
    return result


def unpacked_codes(packed: Array, bits: int) -> Array:
    """The inverse of `packed_codes`."""
    codes: Array = packed[..., None] >> np.arange(0, 8, bits, dtype=_UINT8) & 2**bits - 1
    return codes.reshape(len(packed), -1)


def _as_words(codes: Array, count: int, bits: int) -> Array:
    """`count` words from each row of bytes."""
    codes = codes[:, : 4 * count]
    if missing := 4 * count - codes.shape[1]:
        codes = np.pad(codes, [(0, 0), (0, missing)])
    codes = np.ascontiguousarray(codes)
    if bits == 8:
        return codes.view(_WORD)
    halves, table = codes.view(np.uint16), _fields_of_halves(bits)
    words: Array = table.take(halves[:, 1::2], mode="wrap")
    words <<= 4
    words |= table.take(halves[:, ::2], mode="wrap")
    return words


@cache
def _fields_of_halves(bits: int) -> Array:
    """For every 16 bits of consecutive codes, a word that has them in the low half of each byte."""
    halves = np.arange(1 << 16, dtype=_WORD)
    table = np.zeros_like(halves)
    for k in range(16 // bits):
        table |= (halves >> k * bits & 2**bits - 1) << k % PACK * 8 + k // PACK * bits
    return table
