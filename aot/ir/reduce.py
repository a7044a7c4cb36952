"""The one reduce node, the scan that shares its combiner, and the common combiners."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from aot.ir.dtypes import DType
from aot.ir.expr import Const, Expr, Parameter, apply, const, fused_factors, select
from aot.ir.index import Axis, Index
from aot.ir.node import Node, substitute
from aot.ir.ops import Op

Values = tuple[Expr, ...]


class Combiner(Node):
    """An associative function of two tuples, with its identity. It reads only its parameters."""

    closed: ClassVar[bool] = True
    identity: tuple[Const, ...]
    left: tuple[Parameter, ...]
    right: tuple[Parameter, ...]
    results: Values

    def __call__(self, left: Sequence[Expr], right: Sequence[Expr]) -> Values:
        values = dict(zip(self.left + self.right, (*left, *right), strict=True))
        return tuple(substitute(result, values) for result in self.results)


def combiner(identity: Sequence[Const], combine: Callable[[Values, Values], Values]) -> Combiner:
    left, right = (
        tuple(Parameter(value.dtype, f"{side}{at}") for at, value in enumerate(identity))
        for side in ("left", "right")
    )
    return Combiner(tuple(identity), left, right, combine(left, right))


class Fold(Node):
    """Combines the operands along some axes. Its values are read through `Component`."""

    axes: tuple[Axis, ...]
    operands: Values
    combiner: Combiner

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return cls(renamed_axes(fields[0]), *fields[1:])

    @property
    def components(self) -> Values:
        return tuple(Component(x.dtype, self, at) for at, x in enumerate(self.operands))


def renamed_axes(axes: Sequence[Axis | Index]) -> tuple[Axis, ...]:
    """A loop's axes after a substitution, which may rename them and do no more."""
    atoms = [axis.atom if isinstance(axis, Index) else axis for axis in axes]
    assert all(isinstance(atom, Axis) for atom in atoms)
    return tuple(atom for atom in atoms if isinstance(atom, Axis))


class Reduce(Fold):
    """All elements combined in any order, so the combiner must also commute."""

    @property
    def bound(self) -> tuple[Node, ...]:
        return self.axes


class Contract(Reduce):
    """One whose term joins a value of the row with one of the column, as a matrix product's does.

    `fuse/products` finds them, and their sides. It is never written out, and a back end that knows
    no better may run it as any other reduce.
    """


class Scan(Fold):
    """The elements of its one axis up to and including the current one, combined in order."""


class SerialProduct(Scan):
    """A running product taken strictly from the left, as a group of its floats could overflow."""


class SegmentSums(Node):
    """A callee of a `Call`, on rows of terms and rows of int64 bounds, which lie within the terms.

    It sums the terms between each two neighbouring bounds. A row whose bounds fall is unspecified.
    """

    closed: ClassVar[bool] = True


class Component(Expr):
    fold: Fold
    position: int


def elementary(op: Op, dtype: DType) -> Combiner:
    """The combiner of ADD, MUL, MIN, MAX, AND or OR."""
    identity = {Op.MUL: 1, Op.AND: -1, Op.MIN: dtype.highest, Op.MAX: dtype.lowest}.get(op, 0)
    return combiner([const(identity, dtype)], lambda a, b: (apply(op, a[0], b[0]),))


def is_elementary(fold: Fold, *ops: Op) -> bool:
    return any(fold.combiner is elementary(op, fold.operands[0].dtype) for op in ops)


def accumulated(how: Combiner, total: Values, term: Values) -> Values:
    """The running total after one more term."""
    if (factors := fused_factors(term[0])) and how is elementary(Op.ADD, term[0].dtype):
        return (apply(Op.FMA, *factors, *total),)
    return how(total, term)


def scanned_alone(how: Combiner, term: Values) -> Values:
    """A scan of one term. Eager's sums start from 0, which makes a negative zero positive."""
    return how(how.identity, term) if how is elementary(Op.ADD, term[0].dtype) else term


def arg_extremum(op: Op, dtype: DType) -> Combiner:
    """MAX or MIN over (value, int64 position): NaN wins, and ties go to the lowest position."""

    def combine(left: Values, right: Values) -> Values:
        (a, a_at), (b, b_at) = left, right
        better, tied = a > b if op is Op.MAX else a < b, a.eq(b)
        if dtype.is_float:
            better, tied = better | (a.ne(a) & b.eq(b)), tied | (a.ne(a) & b.ne(b))
        keep = better | (tied & (a_at < b_at))
        return select(keep, a, b), select(keep, a_at, b_at)

    last = const(DType.int64.highest, DType.int64)
    return combiner([*elementary(op, dtype).identity, last], combine)
