"""Rewrites a kernel's values into the operations that the C++ headers have."""

import math
from collections.abc import Mapping
from typing import Generic, TypeVar, cast

from aot.cpu.math import convert
from aot.cpu.math.floats import extremum
from aot.cpu.math.functions import Functions, Range
from aot.cpu.nodes import InOrder, Search
from aot.cpu.target import Target
from aot.ir import expr
from aot.ir.dtypes import DType, Kind
from aot.ir.expr import Apply, Cast, Const, Expr, Leeway, Round, select
from aot.ir.index import Axis, place_in
from aot.ir.kernel import Kernel
from aot.ir.node import Node, find, walk
from aot.ir.ops import MATH_FUNCTIONS, Op
from aot.ir.reduce import Component, Reduce, Values, arg_extremum, combiner, elementary
from aot.passes.division import times_reciprocal
from aot.passes.precision import erf_argument

N = TypeVar("N", bound=Node)


def legalized(root: N, target: Target, vector: Axis | None = None) -> N:
    """A kernel or a value. What does not vary along the vector axis is taken to cost nothing."""
    divisions = (x for x in find(Apply, root) if x.leeway is Leeway.RECIPROCAL)
    root = _expand(root, {x: _as_product(*x.operands) for x in divisions})
    return _Legalizing(root, vector, target).run()


def _as_product(dividend: Expr, divisor: Expr) -> Expr:
    match divisor:
        # A softmax's sum is 0, NaN or at least 1, so its reciprocal needs no scaling.
        case Component(dtype, Reduce(_, (Apply(_, Op.EXP, (power,)),), how)):
            if how is elementary(Op.ADD, dtype) and _is_below_peak(power):
                return dividend * (1 / divisor)
    return times_reciprocal(dividend, divisor)


def with_narrow_positions(kernel: Kernel, vector: Axis | None) -> Kernel:
    """Keeps the positions of an argmax in 32-bit lanes, so there must be fewer than 2 ** 31."""
    found: dict[Node, Expr] = {}
    local = place_in(kernel.inner)
    for reduce in find(Reduce, kernel):
        value, position = reduce.operands[0], reduce.operands[-1]
        for op in (Op.MAX, Op.MIN):
            if not isinstance(position, expr.IndexValue) or value.dtype is DType.bool:
                continue
            start = position.index - local
            counts_up = start.free.isdisjoint(reduce.axes)
            if counts_up and reduce.combiner is arg_extremum(op, value.dtype):
                way = _then_searched if vector in kernel.inner else _first_best
                best, first = way(op, reduce.axes, value, expr.index_value(local, DType.int32))
                whole = expr.cast(first, DType.int64) + expr.index_value(start)
                found |= zip(reduce.components, (best, whole), strict=True)
    return _expand(kernel, found)


def _then_searched(op: Op, axes: tuple[Axis, ...], value: Expr, position: Expr) -> Values:
    """Along a row: the best value, and then a search for it."""
    (best,) = (whole := Reduce(axes, (value,), elementary(op, value.dtype))).components
    hit = value.eq(best) | value.ne(value) if value.dtype.is_float else value.eq(best)
    at = select(hit, position, DType.int32.highest)
    return best, *Search(axes, (at,), elementary(Op.MIN, DType.int32), whole).components


def _first_best(op: Op, axes: tuple[Axis, ...], value: Expr, position: Expr) -> Values:
    """Down a column: a later term has to be better, and nothing is better than a NaN."""

    def combine(earlier: Values, later: Values) -> Values:
        a, b = earlier[0], later[0]
        stays = b <= a if op is Op.MAX else a <= b
        if value.dtype.is_float:
            stays |= a.ne(a)
        return tuple(select(stays, *pair) for pair in zip(earlier, later, strict=True))

    identity = *elementary(op, value.dtype).identity, expr.const(0, DType.int32)
    return InOrder(axes, (value, position), combiner(identity, combine)).components


def with_signs_shown(kernel: Kernel) -> Kernel:
    """Each `exp(x - max)` as `exp(-abs(x - max))`, for kernels that will load the maximum."""
    shown: dict[Node, Expr] = {
        x: Apply(x.dtype, Op.EXP, (-abs(x.operands[0]),), x.leeway)
        for x in find(Apply, kernel)
        if x.op is Op.EXP and _is_below_peak(x.operands[0])
    }
    return _expand(kernel, shown)


def _expand(root: N, definitions: Mapping[Node, Expr]) -> N:
    """Swap nodes for their definitions, whose own operands may be swapped in turn."""

    def inputs(node: Node) -> tuple[Node, ...]:
        return (definitions[node],) if node in definitions else node.children

    new: dict[Node, Node] = {}
    for node in walk(root, into=inputs):
        new[node] = new[definitions[node]] if node in definitions else node.with_children(new)
    return cast(N, new[root])


class _Legalizing(Generic[N]):
    def __init__(self, root: N, vector: Axis | None, target: Target) -> None:
        self._root = root
        self._target = target
        self._users: dict[Node, list[Node]] = {}
        for node in walk(root):
            for child in node.children:
                self._users.setdefault(child, []).append(node)
        self._plain_nans, self._to_make_plain = convert.plain_nans(root, vector)

    def run(self) -> N:
        new: dict[Node, Node] = {}
        for node in walk(self._root):
            operands = [cast(Expr, new[x]) for x in _operands(node)]
            lowered = self._lowered(node, operands) or node.with_children(new)
            if node in self._to_make_plain and isinstance(lowered, Expr):
                lowered = select(lowered.ne(lowered), math.nan, lowered)
            new[node] = lowered
        return cast(N, new[self._root])

    def _lowered(self, node: Node, operands: list[Expr]) -> Expr | None:
        match node:
            case Const(dtype, value) if dtype.is_narrow_float:
                wide = expr.const(value, DType.float32)
                return convert.narrow(wide, dtype, self._target, plain_nans=False)
            case Round(_, source, precision):
                return convert.round_like(
                    operands[0], precision, self._target, source in self._plain_nans
                )
            case Cast(dtype, source) if dtype.is_narrow_float:
                return convert.narrow(operands[0], dtype, self._target, source in self._plain_nans)
            case Cast(_, source) if source.dtype.is_narrow_float:
                return convert.widen(operands[0], self._target)
            case Cast(dtype, source) if dtype.is_integer and source.dtype.is_float:
                # Through a signed type that is wide enough, so that the result wraps as eager's.
                wide_type = (
                    DType.int32 if dtype.itemsize < 4 or dtype is DType.int32 else DType.int64
                )
                return expr.cast(expr.cast(operands[0], wide_type), dtype)
            case Cast(dtype, source) if dtype.is_float and source.dtype.itemsize < 4:
                return expr.cast(expr.cast(operands[0], DType.int32), dtype)
            case Apply(_, Op.MIN | Op.MAX as op):
                return extremum(op, *operands)
            case Apply(dtype, Op.DIV | Op.REM as op) if dtype.is_integer:
                # A lane that a tail or a mask leaves out may hold any divisor, and must not trap.
                dividend, divisor = operands
                return expr.apply(op, dividend, select(divisor.eq(0), 1, divisor))
            case Apply(dtype, Op.ABS) if not dtype.is_float:
                (x,) = operands
                return select(x < 0, -x, x) if dtype.kind is Kind.SIGNED else x
            case Apply(dtype, Op.ADD, _, Leeway.APPROXIMATE) if erf_argument(node):
                return Functions(dtype, self._target).one_plus_erf(*operands)
            case Apply(dtype, Op.EXP, _, leeway):
                coarse = leeway is Leeway.APPROXIMATE
                return Functions(dtype, self._target).exp(
                    operands[0], self._needed_range(node), coarse
                )
            case Apply(dtype, op) if dtype.is_float and op in _EXPANDED:
                return Functions(dtype, self._target).expand(op, *operands)
        return None

    def _needed_range(self, exponential: Apply) -> Range:
        match exponential.operands[0]:
            case x if _is_below_peak(x):
                return Range.UP_TO_ONE
            case Apply(_, Op.NEG, (Apply(_, Op.ABS),)):
                return Range.UP_TO_ONE
        users = self._users.get(exponential, ())
        return Range.NORMAL if users and all(map(_adds_ordinary_constant, users)) else Range.WHOLE


_EXPANDED = MATH_FUNCTIONS | {Op.ABS, Op.COPYSIGN, Op.FMA, Op.REM}


def _is_below_peak(x: Expr) -> bool:
    return isinstance(x, Apply) and x.op is Op.SUB and _is_maximum_of(x.operands[1], x.operands[0])


def _is_maximum_of(peak: Expr, x: Expr) -> bool:
    match peak:
        case Component(dtype, Reduce(_, (term,), how)):
            return term is x and how is elementary(Op.MAX, dtype)
        case Apply(_, Op.SELECT, (is_empty, Const(_, 0), maximum)):  # for a row that is all -inf
            return is_empty is maximum.eq(-math.inf) and _is_maximum_of(maximum, x)
    return False


def _operands(node: Node) -> tuple[Expr, ...]:
    if isinstance(node, Cast | Round):
        return (node.operand,)
    if isinstance(node, Apply) and node.leeway is Leeway.APPROXIMATE and (x := erf_argument(node)):
        return (x,)
    return node.operands if isinstance(node, Apply) else ()


def _adds_ordinary_constant(node: Node) -> bool:
    return (
        isinstance(node, Apply)
        and node.op in (Op.ADD, Op.SUB)
        and any(isinstance(x, Const) and abs(x.value) > 2.0**-60 for x in node.operands)
    )
