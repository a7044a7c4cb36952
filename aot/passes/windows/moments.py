"""Sums of the distances from a centre that differs for each window, and of their squares.

A run of elements is summed about one of its own, which loses few bits whatever their mean is. Such
sums can be moved to any other centre, so runs can be joined.
"""

import math

from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Expr, cast, const, select
from aot.ir.kernel import Kernel, Plan
from aot.ir.node import find
from aot.ir.ops import Op
from aot.ir.reduce import Reduce, Scan, Values, combiner, is_elementary


def _is_finite(value: Expr) -> Expr:
    return abs(value) < math.inf


def _moved(run: Values, centre: Expr) -> Values:
    """The two sums about this centre. A run is (its centre, its length, and its two sums)."""
    origin, count, total, squares = run
    shift = origin - centre
    mixed = 2 * shift * total
    return (
        total + count * shift,
        squares + select(_is_finite(mixed), mixed, 0) + count * shift * shift,
    )


def _join(left: Values, right: Values) -> Values:
    centre = select(left[1].eq(0), right[0], left[0])
    total, squares = _moved(right, centre)
    return centre, left[1] + right[1], left[2] + total, left[3] + squares


JOINING = combiner([const(0, DType.float64)] * 4, _join)


def scans_moments(plan: Plan) -> bool:
    kernels = (step for step in plan.steps if isinstance(step, Kernel))
    return any(scan.combiner is JOINING for scan in find(Scan, *kernels))


def distances_in(fold: Reduce) -> tuple[Expr, Expr, int] | None:
    """If it sums `(element - centre) ** power`, for a power of 1 or 2, those three."""
    if not (fold.operands[0].dtype.is_float and is_elementary(fold, Op.ADD)):
        return None
    match fold.operands[0]:
        case Apply(_, Op.MUL, (left, right)) if left is right:
            distance, power = left, 2
        case distance:
            power = 1
    match distance:
        case Apply(_, Op.SUB, (element, centre)) if centre.free.isdisjoint(fold.axes):
            return element, centre, power
    return None


def run_of(element: Expr) -> Values:
    wide = cast(element, DType.float64)
    origin = select(_is_finite(wide), wide, 0)
    rest = wide - origin
    return origin, const(1, DType.float64), rest, abs(rest)


def sum_about(run: Values, centre: Expr, power: int) -> Expr:
    total, squares = _moved(run, cast(centre, DType.float64))
    squares = select(_is_finite(centre), squares, abs(total))
    return cast(select(run[1].eq(0), 0, total if power == 1 else squares), centre.dtype)
