"""Integers that are in the order of the values that they stand for."""

from dataclasses import dataclass

from aot.ir.dtypes import DType, Kind, signed
from aot.ir.expr import Expr, bitcast, cast, const, select

_LOW_WORD = 0xFFFFFFFF


@dataclass(frozen=True)
class Keys:
    """Every NaN has the one largest key. -0.0 has a smaller one than 0.0."""

    dtype: DType
    descending: bool

    def of(self, value: Expr) -> Expr:
        """A key of the value's own width."""
        if self.dtype.is_float:
            bits = bitcast(value, signed(self.dtype.itemsize))
            value = select(value.ne(value), bits.dtype.highest, _magnitudes_turned(bits))
        elif self.dtype is DType.bool:
            value = cast(value, DType.uint8)
        elif self.dtype is DType.uint32:
            value = bitcast(value, DType.int32) ^ DType.int32.lowest
        return ~value if self.descending else value

    def of_equals(self, value: Expr) -> Expr:
        """As `of`, but with one key for 0.0 and -0.0."""
        return self.of(value + 0.0 if self.dtype.is_float else value)

    def value(self, key: Expr) -> Expr:
        """The inverse of `of`. The key may have been widened."""
        key = cast(key, self.of(const(0, self.dtype)).dtype)
        key = ~key if self.descending else key
        if self.dtype.is_float:
            return bitcast(_magnitudes_turned(key), self.dtype)
        if self.dtype is DType.uint32:
            return bitcast(key ^ DType.int32.lowest, self.dtype)
        return cast(key, self.dtype)

    def with_place(self, value: Expr, place: Expr) -> Expr:
        """An int64 that orders equal values, of up to 32 bits, by place. It keeps a zero's sign."""
        low = place << 1
        if self.dtype.is_float:
            low |= cast((bitcast(value, DType.int32) >> 31) & 1, DType.int64)
        return paired(self.of_equals(value), low)

    def value_and_place(self, pair: Expr) -> tuple[Expr, Expr]:
        value = self.value(pair >> 32)
        if self.dtype.is_float:
            sign = cast(pair, DType.int32) << 31
            value = bitcast(bitcast(value, DType.int32) | sign, self.dtype)
        return value, low_word(pair) >> 1


def _magnitudes_turned(bits: Expr) -> Expr:
    """Inverts all but the sign bit of a negative number. It is its own inverse."""
    assert bits.dtype.kind is Kind.SIGNED
    return bits ^ ((bits >> bits.dtype.bits - 1) & bits.dtype.highest)


def sortable(key: Expr) -> Expr:
    return cast(key, DType.int32) if key.dtype.itemsize < 4 else key


def paired(high: Expr, low: Expr) -> Expr:
    """Only the low 32 bits of `high` count, with their sign."""
    return (cast(high, DType.int64) << 32) | low


def low_word(pair: Expr) -> Expr:
    return pair & _LOW_WORD
