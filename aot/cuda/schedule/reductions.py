"""Reductions and scans within a tile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from aot.cuda.schedule.online import exponential_sum, share_of, small_exp, welford
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Const, Expr, IndexValue, cast, const, index_value, select
from aot.ir.index import ONE, ZERO, Index, as_index, is_nonnegative
from aot.ir.node import substitute
from aot.ir.ops import Op
from aot.ir.reduce import Combiner, Reduce, Scan, Values, arg_extremum, elementary
from aot.loops.tiles import Lane, pick

_NOWHERE = 1 << 31


def gather(how: Combiner, items: Sequence[Values], lanes: Sequence[Lane]) -> Values:
    """Combines the items with each other, in pairs, and then across the lanes."""
    while len(items) > 1:
        pairs = zip(items[::2], items[1::2], strict=False)
        items = [*(how(*pair) for pair in pairs), *items[len(items) // 2 * 2 :]]
    return Reduce(tuple(lanes), tuple(items[0]), how).components if lanes else items[0]


def scanned(how: Combiner, values: Values, lanes: Sequence[Lane]) -> Values:
    return Scan(tuple(lanes), values, how).components if lanes else values


def in_last_lane(values: Values, lanes: Sequence[Lane]) -> Values:
    for lane in lanes:
        values = tuple(pick(value, lane, lane.count - 1) for value in values)
    return values


@dataclass(frozen=True)
class ThreadPart:
    """The points of one step that a thread holds: a vector's elements, in each of some tiles."""

    elements: tuple[Lane, ...]
    # For each tile, whether its vector is inside the domain.
    inside: Sequence[Expr]
    is_wide: bool

    def reduced(self, reduce: Reduce, operands: Sequence[Values]) -> Values:
        """Takes the operands in each tile. Knowing the combiner only makes this quicker."""
        dtype, xs = reduce.operands[0].dtype, [values[0] for values in operands]
        if dtype in (DType.float32, DType.float64):
            zero, one = const(0, dtype), const(1, dtype)
            if reduce.combiner is exponential_sum(dtype) and reduce.operands[1] is one:
                largest = self._fold(Op.MAX, xs)
                centre = select(abs(largest).eq(math.inf), 0, largest)
                return largest, self._fold(Op.ADD, [small_exp(x - centre) for x in xs])
            if reduce.combiner is welford(dtype) and reduce.operands[1:] == (zero, zero, one):
                count = self._fold(Op.ADD, [one] * len(xs))
                mean = self._fold(Op.ADD, xs) * share_of(one, count)  # dividing 0 takes a slow path
                squares = self._fold(Op.ADD, [(x - mean) * (x - mean) for x in xs])
                return mean, self._fold(Op.ADD, [x - mean for x in xs]), squares, count
        if not self.is_wide and (op := _extremum_sought(reduce)):
            return self._arg_extremum(op, xs, [values[1] for values in operands])
        return self._combined(reduce.combiner, operands)

    def _combined(self, how: Combiner, operands: Sequence[Values]) -> Values:
        vectors = [gather(how, [values], self.elements) for values in operands]
        return self._of_vectors(how, vectors)

    def _of_vectors(self, how: Combiner, vectors: Sequence[Values]) -> Values:
        masked = [
            tuple(select(inside, x, other) for x, other in zip(values, how.identity, strict=True))
            for values, inside in zip(vectors, self.inside, strict=True)
        ]
        return gather(how, masked, ())

    def _fold(self, op: Op, values: Sequence[Expr]) -> Expr:
        return self._combined(elementary(op, values[0].dtype), [(x,) for x in values])[0]

    def _arg_extremum(self, op: Op, xs: Sequence[Expr], positions: Sequence[Expr]) -> Values:
        """Finds the best value, and then its first place, counting in 32 bits."""
        best, lowest = self._fold(op, xs), elementary(Op.MIN, DType.uint32)
        places = []
        for x, position in zip(xs, positions, strict=True):
            start = substitute(position, dict.fromkeys(self.elements, ZERO))
            offset = index_value(_index_of(position) - _index_of(start), DType.uint32)
            found = select(x.eq(best) | x.ne(x), offset, _NOWHERE)
            (first,) = gather(lowest, [(found,)], self.elements)
            places.append((first + index_value(_index_of(start), DType.uint32),))
        (first,) = self._of_vectors(lowest, places)
        return best, select(first < _NOWHERE, cast(first, DType.int64), DType.int64.highest)


def _extremum_sought(reduce: Reduce) -> Op | None:
    """MAX or MIN, if it seeks that value's place, and places count up along the last axis."""
    dtype, axes = reduce.operands[0].dtype, reduce.axes
    position = reduce.operands[-1]
    if dtype is DType.bool or dtype.is_narrow_float or not isinstance(position, IndexValue):
        return None
    counts_up = position.index.stride(axes[-1]) is ONE and is_nonnegative(position.index)
    if not counts_up:
        return None
    return next((x for x in (Op.MAX, Op.MIN) if reduce.combiner is arg_extremum(x, dtype)), None)


def _index_of(position: Expr) -> Index:
    assert isinstance(position, IndexValue | Const)
    return position.index if isinstance(position, IndexValue) else as_index(int(position.value))


def reduced_across(
    reduce: Reduce, operands: Values, inside: Expr, lane: Lane, is_wide: bool
) -> Values:
    """Reduces the operands along one lane of a tile, where that is inside the domain."""
    how = reduce.combiner
    masked = tuple(select(inside, x, y) for x, y in zip(operands, how.identity, strict=True))
    if operands[0].dtype.is_float and how is exponential_sum(operands[0].dtype):
        return ThreadPart((lane,), [TRUE], is_wide).reduced(reduce, [masked])
    if _extremum_sought(reduce) and not is_wide:
        return ThreadPart((lane,), [TRUE], is_wide).reduced(reduce, [(masked[0], operands[1])])
    return gather(how, [masked], [lane])
