"""The index algebra: integer polynomials over atoms whose ranges are known.

There is no remainder atom: `a % b` is `a - b * (a // b)`, so a reshape and its inverse cancel by
plain arithmetic. Division rounds down, and a divisor must be positive wherever its result is used.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from aot.ir.node import Node, walk

Monomial: TypeAlias = "tuple[Atom, ...]"
IndexLike: TypeAlias = "Index | Atom | int"


class Arithmetic(Node):
    """Python's operators, for polynomials and their atoms."""

    def __add__(self, other: IndexLike) -> Index:
        return _add(self, other)

    def __mul__(self, other: IndexLike) -> Index:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, other: IndexLike) -> Index:
        return _floor_divide(as_index(self), as_index(other))

    def __mod__(self, other: IndexLike) -> Index:
        return self - self // other * other


class Atom(Arithmetic):
    pass


class Variable(Atom):
    name: str

    def find_free(self) -> frozenset[Node]:
        return super().find_free() | {self}


class Symbol(Variable):
    """An integer of any sign that is fixed during a call: an `int` argument, a stride."""


class Size(Symbol):
    """A symbol that is never negative."""


class Axis(Variable):
    """A loop variable, in [0, extent)."""

    extent: Index


class Quotient(Atom):
    dividend: Index
    divisor: Index

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return _floor_divide(*fields)


class Minimum(Atom):
    left: Index
    right: Index

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return minimum(*fields)


class Indirect(Atom):
    """An int64 value used as an index. It is in [0, limit) wherever its access is not masked."""

    value: Node
    limit: Index


class Index(Arithmetic):
    terms: tuple[tuple[Monomial, int], ...]

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return total(product(atoms) * factor for atoms, factor in fields[0])

    def find_children(self) -> tuple[Node, ...]:
        return tuple({atom: None for atoms, _ in self.terms for atom in atoms})

    @property
    def constant(self) -> int | None:
        """The value, if it is known at build time."""
        return None if self.children else sum(factor for _, factor in self.terms)

    @property
    def atom(self) -> Atom | None:
        """The one atom that this is, if it is nothing more."""
        match self.terms:
            case (((atom,), 1),):
                return atom
        return None

    @property
    def atoms(self) -> list[Atom]:
        return [atom for atom in self.children if isinstance(atom, Atom)]

    def linear_in(self, atom: Atom) -> tuple[Index, Index] | None:
        """(slope, rest) such that this is `slope * atom + rest`, with the atom in neither."""
        if any(atoms.count(atom) > 1 for atoms, _ in self.terms):
            return None
        slope = ((_without(atoms, [atom]), n) for atoms, n in self.terms if atom in atoms)
        return _polynomial(slope), Index(tuple(t for t in self.terms if atom not in t[0]))

    def stride(self, axis: Axis) -> Index | None:
        """How much a step along the axis adds, or None if that varies along it."""
        return _stride(self, axis)


@functools.lru_cache(maxsize=1 << 14)
def _stride(index: Index, axis: Axis) -> Index | None:
    parts = index.linear_in(axis)
    return parts[0] if parts and all(axis not in part.free for part in parts) else None


ZERO = Index(())
ONE = Index((((), 1),))


def as_index(value: Arithmetic | int) -> Index:
    if isinstance(value, Index):
        return value
    if isinstance(value, Atom):
        return Index((((value,), 1),))
    assert isinstance(value, int), value
    return Index((((), int(value)),)) if value else ZERO


# The same few sums and products recur throughout a build. `typed` keeps 1.0 from passing for 1.
@functools.lru_cache(maxsize=1 << 15, typed=True)
def _add(left: Arithmetic, right: IndexLike) -> Index:
    return _polynomial(as_index(left).terms + as_index(right).terms)


@functools.lru_cache(maxsize=1 << 15, typed=True)
def _multiply(left: Arithmetic, right: IndexLike) -> Index:
    pairs = itertools.product(as_index(left).terms, as_index(right).terms)
    return _polynomial((_sorted(a + b), m * n) for (a, m), (b, n) in pairs)


def total(values: Iterable[IndexLike]) -> Index:
    return _polynomial(term for value in values for term in as_index(value).terms)


def product(values: Iterable[IndexLike]) -> Index:
    return functools.reduce(Index.__mul__, values, ONE)


def minimum(left: IndexLike, right: IndexLike) -> Index:
    left, right = sorted((as_index(left), as_index(right)), key=lambda index: index.digest)
    if is_nonnegative(right - left):
        return left
    if is_nonnegative(left - right):
        return right
    return _unnested(left, right) or _unnested(right, left) or as_index(Minimum(left, right))


def _unnested(low: Index, high: Index) -> Index | None:
    """min(a, n - min(b, n)) as min(a + b, n) - min(b, n), so that slices of slices do not nest."""
    for inner in high.atoms:
        if isinstance(inner, Minimum) and low.constant is not None and low.constant >= 0:
            for whole, part in (inner.fields, inner.fields[::-1]):
                if high is whole - inner:
                    return minimum(low + part, whole) - inner
    return None


def maximum(left: IndexLike, right: IndexLike) -> Index:
    return -minimum(-left, -right)


def ceil_divide(dividend: IndexLike, divisor: IndexLike) -> Index:
    return (as_index(dividend) + divisor - 1) // divisor


def row_major_strides(shape: Sequence[IndexLike]) -> tuple[Index, ...]:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


def ravel(index: Sequence[IndexLike], shape: Sequence[IndexLike]) -> Index:
    return total(step * at for at, step in zip(index, row_major_strides(shape), strict=True))


def unravel(flat: IndexLike, shape: Sequence[IndexLike]) -> tuple[Index, ...]:
    """The inverse of `ravel`, for a position inside the shape."""
    counts = [as_index(flat) // step for step in row_major_strides(shape)]
    return tuple(n - counts[dim - 1] * shape[dim] if dim else n for dim, n in enumerate(counts))


def points_in(axes: Iterable[Axis]) -> Index:
    return product(axis.extent for axis in axes)


def place_in(axes: Sequence[Axis]) -> Index:
    """How many points of the axes come before the current one, in row-major order."""
    return ravel(axes, [axis.extent for axis in axes])


def exact_quotient(dividend: Index, divisor: Index) -> Index | None:
    quotient, rest = _long_divide(dividend, divisor)
    return quotient if rest is ZERO else None


def axes_of(*nodes: Node) -> list[Axis]:
    """The free axes, in a stable order."""
    return list(_axes_among(frozenset().union(*[node.free for node in nodes])))


@functools.lru_cache(maxsize=1 << 12)
def _axes_among(variables: frozenset[Node]) -> list[Axis]:
    return sorted((x for x in variables if isinstance(x, Axis)), key=_atom_order)


# A reduction axis up to this long is written out, so that a window costs no loop.
_SHORT_AXIS = 7


def is_short(extent: Index) -> bool:
    return extent.constant is not None and extent.constant <= _SHORT_AXIS


def written_length(index: Index) -> int:
    """How many atoms it has when written out. That may double with each nested quotient."""
    lengths: dict[Node, int] = {}
    for node in walk(
        index, into=lambda x: () if isinstance(x, Variable | Indirect) else x.children
    ):
        if isinstance(node, Index):
            lengths[node] = sum(lengths[atom] for atoms, _ in node.terms for atom in atoms)
        elif isinstance(node, Quotient | Minimum):
            lengths[node] = 1 + sum(lengths[side] for side in node.fields)
        else:
            lengths[node] = 1
    return lengths[index]


def evaluate(index: Index | Atom, values: Mapping[str, int]) -> int:
    """The value, given each variable's by name. As in generated code, `n // 0` is 0."""
    return Valuation(values)[index]


class Valuation(dict[Node, int]):
    """The value of each index, found once however many others hold it."""

    def __init__(self, variables: Mapping[str, int]) -> None:
        self._variables = variables

    def __missing__(self, index: Node) -> int:
        if isinstance(index, Index):
            value = sum([math.prod(map(self.__getitem__, x), start=n) for x, n in index.terms])
        elif isinstance(index, Variable):
            value = self._variables[index.name]
        elif isinstance(index, Quotient):
            value = self[index.dividend] // by if (by := self[index.divisor]) else 0
        elif isinstance(index, Minimum):
            value = min(self[index.left], self[index.right])
        else:
            raise TypeError(f"{index!r} depends on data")
        self[index] = value
        return value


def _atom_order(atom: Atom) -> tuple[bool, str, int]:
    return isinstance(atom, Symbol), atom.name if isinstance(atom, Variable) else "~", atom.digest


def _sorted(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=_atom_order))


def _without(atoms: Monomial, removed: Iterable[Atom]) -> Monomial:
    left = list(atoms)
    for atom in removed:
        if atom in left:
            left.remove(atom)
    return tuple(left)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Index:
    factors: dict[Monomial, int] = {}
    for atoms, factor in terms:
        factors[atoms] = factors.get(atoms, 0) + factor
    order = sorted(factors, key=_monomial_order)
    return Index(tuple([(atoms, factors[atoms]) for atoms in order if factors[atoms]]))


@functools.lru_cache(maxsize=1 << 14)
def _monomial_order(atoms: Monomial) -> tuple[int, list[tuple[bool, str, int]]]:
    """Highest degree first, then by name. Long division needs such an order to end."""
    return -len(atoms), [*map(_atom_order, atoms)]


def _long_divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """(quotient, rest) such that `dividend == quotient * divisor + rest`."""
    quotient = ZERO
    for leading, scale in divisor.terms[:1]:
        while steps := tuple(
            (_without(atoms, leading), factor // scale)
            for atoms, factor in dividend.terms
            if factor % scale == 0 and Counter(leading) <= Counter(atoms)
        ):
            step = _polynomial(steps[:1])
            quotient, dividend = quotient + step, dividend - step * divisor
    return quotient, dividend


@functools.lru_cache(maxsize=1 << 14)
def _floor_divide(dividend: Index, divisor: Index) -> Index:
    if divisor is ZERO:
        return ZERO
    if dividend.constant is not None and divisor.constant is not None:
        return as_index(dividend.constant // divisor.constant)
    whole, rest = _long_divide(dividend, divisor)
    if divisor.constant is not None and rest.terms and not rest.terms[-1][0]:
        carried = rest.terms[-1][1] // divisor.constant
        whole, rest = whole + carried, rest - divisor * carried
    for count in (0, -1, 1):
        if _is_below(rest - divisor * count, divisor):
            return whole + count
    for atom in rest.atoms:
        parts = rest.linear_in(atom)
        if parts is None:
            continue
        slope, others = parts
        if isinstance(atom, Quotient) and slope is ONE and others.constant is not None:
            joint = atom.divisor * divisor
            if not _may_be_huge(joint):
                return whole + (atom.dividend + others * atom.divisor) // joint
        # (g * u + v) // (g * w) is u // w while v stays inside [0, g).
        if slope is not ONE and is_nonnegative(slope) and not axes_of(slope):
            reduced, (high, low) = exact_quotient(divisor, slope), _long_divide(rest, slope)
            if reduced and _is_below(low, slope):
                return whole + high // reduced
    return whole + Quotient(rest, divisor)


def _may_be_huge(index: Index) -> bool:
    """Whether it holds an `int` argument, or a constant past int64. A divisor must not wrap."""
    symbols = (x for x in index.free if isinstance(x, Symbol) and not isinstance(x, Size))
    return any(symbols) or any(abs(factor) >> 63 for _, factor in index.terms)


def _is_below(index: Index, positive: Index) -> bool:
    known = frozenset([positive])
    return _proves(index, known, _DEPTH) and _proves(positive - 1 - index, known, _DEPTH)


_DEPTH = 6  # how many quotients and minima one proof may open
_MOST_EXPANDED = 5  # factors in a term, since multiplying out doubles the terms with each


def is_nonnegative(index: IndexLike) -> bool:
    """True only where the ranges of the atoms prove it."""
    return _proves(as_index(index), frozenset(), _DEPTH)


@functools.lru_cache(maxsize=1 << 16)
def _proves(index: Index, positive: frozenset[Index], depth: int) -> bool:
    """Prove `index >= 0` by replacing one atom after another with its worst case."""
    atoms = [atom for atom in index.atoms if not isinstance(atom, Size)]
    if not atoms:
        return _proves_of_sizes(index, positive)
    # An atom's bounds mention only variables inside it, so the largest goes first.
    atom = max(atoms, key=lambda a: (len(axes_of(a)), len(a.free), not isinstance(a, Variable)))
    parts = index.linear_in(atom)
    if parts is None or depth < 0:
        return False
    slope, rest = parts
    rises = _proves(slope, positive, depth - 1)
    falls = not rises and _proves(-slope, positive, depth - 1)
    match atom:
        case Axis(_, limit) | Indirect(_, limit) if rises or falls:
            return _proves(rest if rises else slope * (limit - 1) + rest, positive | {limit}, depth)
        case Quotient(dividend, divisor) if rises or falls:
            if rises and all(_proves(part, positive, depth - 1) for part in (dividend, rest)):
                return True
            # Scaled by the divisor, since divisor * quotient is in (dividend - divisor, dividend].
            worst = dividend - divisor + 1 if rises else dividend
            scaled = slope * worst + (rest + 1) * divisor - 1
            return _proves(scaled, positive | {divisor}, depth - 1)
        case Minimum(left, right):
            cases = (_proves(slope * side + rest, positive, depth - 1) for side in (left, right))
            return any(cases) if falls else all(cases)
    return False


def _proves_of_sizes(index: Index, positive: frozenset[Index]) -> bool:
    def plainly(candidate: Index) -> bool:
        return all(factor > 0 for _, factor in candidate.terms)

    if plainly(index):
        return True
    facts = [fact for fact in positive if all(isinstance(atom, Size) for atom in fact.atoms)]
    if any(plainly(index - fact + 1) for fact in facts):
        return True
    # Each factor of a positive product is at least 1.
    shifted = {size: size + 1 for fact in facts if len(fact.terms) == 1 for size in fact.atoms}
    if any(len(atoms) > _MOST_EXPANDED for atoms, _ in index.terms):
        return _outweighs_negatives(index, frozenset(shifted))
    return plainly(total(product(shifted.get(a, a) for a in ms) * n for ms, n in index.terms))


def _outweighs_negatives(index: Index, positive: frozenset[Atom]) -> bool:
    """Whether each negative term is paid for by others that are it times positive sizes."""
    funds = {atoms: n for atoms, n in reversed(index.terms) if n > 0}
    for atoms, debt in (term for term in index.terms if term[1] < 0):
        for payer, amount in funds.items():
            if Counter(atoms) <= Counter(payer) and positive.issuperset(_without(payer, atoms)):
                funds[payer], debt = max(amount + debt, 0), min(amount + debt, 0)
        if debt:
            return False
    return True
