"""The Philox generators of Salmon, Moraes, Dror and Shaw (2011), in the IR's integer operations.

A word has 32 bits, and is held in the low half of a uint64 whose high half means nothing. A vector
unit then multiplies words with no shuffles.
"""

from collections.abc import Sequence

from aot.ir.dtypes import DType
from aot.ir.expr import Expr, bitcast, const

_ROUNDS = 10
_LOW = 0xFFFFFFFF
_MULTIPLIER_2X32 = 0xD256D193
_MULTIPLIERS_4X32 = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox_2x32(counter: Sequence[Expr], key: Expr) -> tuple[Expr, Expr]:
    left, right = counter
    for turn in range(_ROUNDS):
        product = (left & _LOW) * _MULTIPLIER_2X32
        left, right = (product >> 32) ^ (right ^ (key + turn * _KEY_STEPS[0])), product
    return left & _LOW, right & _LOW


def philox_4x32(counter: Sequence[Expr], key: Sequence[Expr]) -> tuple[Expr, ...]:
    a, b, c, d = counter
    for turn in range(_ROUNDS):
        first, second = (a & _LOW) * _MULTIPLIERS_4X32[0], (c & _LOW) * _MULTIPLIERS_4X32[1]
        keys = [word + turn * step for word, step in zip(key, _KEY_STEPS, strict=True)]
        a, b, c, d = (second >> 32) ^ b ^ keys[0], second, (first >> 32) ^ d ^ keys[1], first
    return tuple(word & _LOW for word in (a, b, c, d))


def stream_words(seed: Expr, number: int) -> tuple[Expr, ...]:
    """What tells one draw from all others: a key, and two words that offset its counters."""
    counter = [const(word, DType.uint64) for word in (number, 0, 0, 0)]
    return philox_4x32(counter, _words(seed))[:3]


def random_bits(stream: Sequence[Expr], place: Expr) -> Expr:
    """64 bits for the element at a place, as an int64."""
    key, *offsets = stream
    counter = [word ^ offset for word, offset in zip(_words(place), offsets, strict=True)]
    high, low = philox_2x32(counter, key)
    return bitcast((high << 32) | low, DType.int64)


def _words(value: Expr) -> tuple[Expr, Expr]:
    """Of an int64, the low one first."""
    bits = bitcast(value, DType.uint64)
    return bits, bits >> 32
