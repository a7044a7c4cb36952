"""Sizes that depend on data, and the most that an index made of them can be."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from aot.errors import Origin
from aot.ir.expr import Tensor
from aot.ir.index import (
    ONE,
    ZERO,
    Atom,
    Index,
    Minimum,
    Quotient,
    Size,
    as_index,
    is_nonnegative,
    maximum,
    minimum,
    total,
)
from aot.manifest.model import DataSizes

# The least and the greatest value.
Span = tuple[Index, Index]


class NeedsDataSizes(BaseException):
    """Ends the trace of an op that was given less than this, whatever the author catches."""

    def __init__(self, level: DataSizes) -> None:
        self.level = level


@dataclass(frozen=True)
class Count:
    # An int64 with no dimensions.
    value: Tensor
    # None if the arguments' shapes do not bound it.
    bound: Index | None
    origin: Origin | None


class Capacities:
    def __init__(self, limits: Mapping[Size, Index]) -> None:
        """Each count is from 0 to its limit, which may hold earlier counts."""
        self._limits = limits

    def __call__(self, index: Index) -> Index:
        """With no count in it, and never below it."""
        is_fixed = index.free.isdisjoint(self._limits)
        return index if is_fixed else maximum(self._span(index)[1], 0)

    def _span(self, index: Index) -> Span:
        if index.free.isdisjoint(self._limits):
            return index, index
        terms = []
        for atoms, factor in index.terms:
            low, high = functools.reduce(_product, map(self._span_of_atom, atoms), (ONE, ONE))
            terms.append((low * factor, high * factor)[:: 1 if factor > 0 else -1])
        return total(low for low, _ in terms), total(high for _, high in terms)

    def _span_of_atom(self, atom: Atom) -> Span:
        if atom.free.isdisjoint(self._limits):
            return as_index(atom), as_index(atom)
        match atom:
            case Size():
                return ZERO, self(self._limits[atom])
            case Minimum(left, right):
                (a, b), (c, d) = self._span(left), self._span(right)
                return minimum(a, c), minimum(b, d)
        assert isinstance(atom, Quotient)
        low, high = self._span(atom.dividend)
        if atom.divisor.free.isdisjoint(self._limits):
            return low // atom.divisor, high // atom.divisor
        return minimum(low, 0), maximum(high, 0)


def _product(left: Span, right: Span) -> Span:
    if is_nonnegative(left[0]) and is_nonnegative(right[0]):
        return left[0] * right[0], left[1] * right[1]
    corners = [a * b for a in left for b in right]
    return functools.reduce(minimum, corners), functools.reduce(maximum, corners)
