"""Proofs about sizes, by Fourier-Motzkin elimination over the integers.

Each product of atoms counts as one variable, and each disjunction is split into cases. Past a
budget, facts are dropped. That only ever widens an answer, so what is shown impossible is so.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, Apply, Expr, NonNegative, all_of, at_least
from aot.ir.index import (
    Atom,
    Index,
    IndexLike,
    Minimum,
    Monomial,
    Quotient,
    Size,
    as_index,
    product,
    total,
)
from aot.ir.node import Node, find
from aot.ir.ops import Op
from aot.trace.sizes.conditions import any_of, conjuncts, independent, negated

# The terms of a polynomial that is at least 0.
_Row = frozenset[tuple[Monomial, int]]

_MOST_CASES = 150
_MOST_ROWS = 200
_CONTRADICTION: _Row = frozenset([((), -1)])


def is_impossible(*conditions: Expr) -> bool:
    """True only where no values of the symbols meet them all."""
    return any(next(_Cases(group).feasible(), None) is None for group in independent(conditions))


def implies(facts: Iterable[Expr], condition: Expr) -> bool:
    known = [part for fact in facts for part in conjuncts(fact)]
    parts = (part for part in conjuncts(condition) if part not in known)
    return all(is_impossible(*known, negated(part)) for part in parts)


def projected(conditions: Sequence[Expr], hidden: Collection[Node]) -> Expr:
    """A condition on the other symbols, which holds wherever some hidden ones meet these."""

    def is_hidden(monomial: Monomial) -> bool:
        return any(not atom.free.isdisjoint(hidden) for atom in monomial)

    def in_case(rows: set[_Row]) -> Expr:
        margins = map(_polynomial, _eliminate(rows, is_hidden))
        return all_of(*(at_least(x, 0) for x in sorted(margins, key=lambda x: x.digest)))

    groups = (dict.fromkeys(map(in_case, _Cases(x).feasible())) for x in independent(conditions))
    return all_of(*(any_of(*cases) for cases in groups))


class _Cases:
    def __init__(self, conditions: Sequence[Expr]) -> None:
        definitions = [fact for atom in find(Atom, *conditions) for fact in _definition(atom)]
        indices = find(Index, *conditions, *definitions)
        self._products = dict.fromkeys(x for index in indices for x, _ in index.terms if len(x) > 1)
        self._facts = [*conditions, *definitions, *map(_sign_of_product, self._products)]
        self._budget = _MOST_CASES

    def feasible(self) -> Iterator[set[_Row]]:
        """Systems of inequalities that cover every solution, less those shown to have none."""
        return self._split(set(), self._facts)

    def _split(self, rows: set[_Row], facts: Sequence[Expr]) -> Iterator[set[_Row]]:
        parts = [part for fact in facts for part in _parts(fact)]
        if FALSE in parts:
            return
        rows = rows | {_row(x.index.terms) for x in parts if isinstance(x, NonNegative)}
        system = rows | self._multiples(rows)
        if self._budget >= 0 and _CONTRADICTION in _eliminate(system, bool):
            return
        self._budget -= 1
        either = (x for x in parts if isinstance(x, Apply) and x.op is Op.OR)
        choices = [x for x in either if not _is_plain_from(x, rows)]
        if not choices or self._budget < 0:
            yield system
            return
        for way in choices[0].operands:
            yield from self._split(rows, [way, *choices[1:]])

    def _multiples(self, rows: set[_Row]) -> set[_Row]:
        """The products of two linear rows that bring no new variable."""
        if not self._products:
            return set()
        factors = {atom for monomial in self._products for atom in monomial}
        linear = [x for x in rows if all(len(m) < 2 and factors.issuperset(m) for m, _ in x)]
        multiples = itertools.starmap(_times, itertools.combinations_with_replacement(linear, 2))
        return {x for x in multiples if all(len(m) < 2 or m in self._products for m, _ in x)}


def _parts(fact: Expr) -> Iterator[Expr]:
    """Its conjuncts, with each negation moved inward."""
    for part in conjuncts(fact):
        match part:
            case Apply(_, Op.NOT, (Apply(_, Op.AND | Op.OR) as operand,)):
                yield from _parts(negated(operand))
            case _:
                yield part


def _is_plain_from(condition: Expr, rows: set[_Row]) -> bool:
    if isinstance(condition, Apply) and condition.op is not Op.NOT:
        parts = (_is_plain_from(operand, rows) for operand in condition.operands)
        return any(parts) if condition.op is Op.OR else all(parts)
    return isinstance(condition, NonNegative) and _row(condition.index.terms) in rows


def _fact(margin: IndexLike) -> Expr:
    """`margin >= 0`, kept even where the atoms' ranges prove it."""
    return NonNegative(DType.bool, as_index(margin))


def _definition(atom: Atom) -> list[Expr]:
    match atom:
        case Size():
            return [_fact(atom)]
        case Minimum(left, right):
            is_one_of_them = _fact(atom - left) | _fact(atom - right)
            return [_fact(left - atom), _fact(right - atom), is_one_of_them]
        case Quotient(dividend, divisor):
            rest = dividend - divisor * atom
            bounds = _fact(rest) & _fact(divisor - 1 - rest)
            if divisor.constant is not None and divisor.constant > 0:
                return [bounds]
            keeps_sign = _fact(-dividend - 1) | _fact(atom)
            return [_fact(-divisor) | (_fact(divisor - 1) & bounds & keeps_sign)]
    return []


def _sign_of_product(atoms: Monomial) -> Expr:
    """A product of sizes is 0 along with one of them, or else no less than any."""
    whole = product(atoms)
    if not all(isinstance(atom, Size) for atom in atoms):
        return _fact(0)
    is_zero = _fact(whole) & _fact(-whole) & any_of(*(_fact(-atom) for atom in atoms))
    return is_zero | all_of(*(_fact(atom - 1) & _fact(whole - atom) for atom in atoms))


def _row(terms: Iterable[tuple[Monomial, int]]) -> _Row:
    """In lowest terms. Rounding the constant down is what integers add to the reals."""
    factors = {monomial: n for monomial, n in terms if n}
    constant = factors.pop((), 0)
    if not factors:
        return _CONTRADICTION if constant < 0 else frozenset()
    divisor = math.gcd(*factors.values())
    return frozenset((monomial, n // divisor) for monomial, n in (*factors.items(), ((), constant)))


def _polynomial(row: _Row) -> Index:
    return total(product(monomial) * n for monomial, n in row)


@functools.lru_cache(maxsize=1 << 12)
def _times(left: _Row, right: _Row) -> _Row:
    return _row((_polynomial(left) * _polynomial(right)).terms)


def _eliminate(rows: set[_Row], goes: Callable[[Monomial], bool]) -> set[_Row]:
    """What the rows imply about the variables that stay."""
    while _CONTRADICTION not in rows:
        signs = Counter((x, n > 0) for row in rows for x, n in row if x and goes(x))
        if not signs:
            return rows
        # Where one side's slopes are all 1, no integer solution is gained. Those go first.
        steep = {(x, n > 0) for row in rows for x, n in row if abs(n) > 1}
        variable, _ = min(
            signs,
            key=lambda x: (
                x in steep and (x[0], not x[1]) in steep,
                signs[x] * signs[x[0], not x[1]],
                _order(x[0]),
            ),
        )
        slopes = {row: dict(row).get(variable, 0) for row in rows}
        lows, highs = ([row for row in rows if slopes[row] * sign > 0] for sign in (1, -1))
        rows = {row for row in rows if not slopes[row]}
        if len(lows) * len(highs) <= _MOST_ROWS:
            rows |= {_sum(a, -slopes[b], b, slopes[a]) for a in lows for b in highs}
        rows = _tightest(rows)
    return {_CONTRADICTION}


def _order(monomial: Monomial) -> list[int]:
    """The same in every process, so that builds repeat."""
    return [atom.digest for atom in monomial]


def _sum(left: _Row, left_scale: int, right: _Row, right_scale: int) -> _Row:
    factors = {monomial: n * left_scale for monomial, n in left}
    for monomial, n in right:
        factors[monomial] = factors.get(monomial, 0) + n * right_scale
    return _row(factors.items())


def _tightest(rows: set[_Row]) -> set[_Row]:
    """Of rows that differ only in their constant, the one that says most."""
    constants: dict[_Row, int] = {}
    for row in filter(None, rows):
        slopes, constant = frozenset(term for term in row if term[0]), dict(row)[()]
        constants[slopes] = min(constant, constants.get(slopes, constant))
    return {slopes | {((), constant)} for slopes, constant in constants.items()}
