"""Values: typed scalar expressions of indices.

Operands of an operation share one dtype; nothing is promoted implicitly. Builders simplify only
where the bits of the result stay the same, for NaNs, infinities and signed zeros too.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, ClassVar, TypeAlias

from aot.ir import constants
from aot.ir.dtypes import DType
from aot.ir.index import Index, IndexLike, as_index, is_nonnegative
from aot.ir.node import Node, postorder
from aot.ir.ops import COMPARISONS, Op

ExprLike: TypeAlias = "Expr | float"

_LONGEST_CHAIN = 16


class Expr(Node):
    """Operators build nodes; a Python number takes the other operand's dtype. `==` is identity."""

    dtype: DType

    def __add__(self, other: ExprLike) -> Expr:
        return apply(Op.ADD, self, other)

    def __radd__(self, other: float) -> Expr:
        return apply(Op.ADD, self, other)

    def __sub__(self, other: ExprLike) -> Expr:
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply(Op.SUB, other, self)

    def __mul__(self, other: ExprLike) -> Expr:
        return apply(Op.MUL, self, other)

    def __rmul__(self, other: float) -> Expr:
        return apply(Op.MUL, self, other)

    def __truediv__(self, other: ExprLike) -> Expr:
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply(Op.DIV, other, self)

    def __neg__(self) -> Expr:
        return apply(Op.NEG, self)

    def __abs__(self) -> Expr:
        return apply(Op.ABS, self)

    def __and__(self, other: ExprLike) -> Expr:
        return apply(Op.AND, self, other)

    def __or__(self, other: ExprLike) -> Expr:
        return apply(Op.OR, self, other)

    def __xor__(self, other: ExprLike) -> Expr:
        return apply(Op.XOR, self, other)

    def __invert__(self) -> Expr:
        return apply(Op.NOT, self)

    def __lshift__(self, other: ExprLike) -> Expr:
        return apply(Op.SHL, self, other)

    def __rshift__(self, other: ExprLike) -> Expr:
        return apply(Op.SHR, self, other)

    def __lt__(self, other: ExprLike) -> Expr:
        return apply(Op.LT, self, other)

    def __le__(self, other: ExprLike) -> Expr:
        return apply(Op.LE, self, other)

    def __gt__(self, other: ExprLike) -> Expr:
        return apply(Op.LT, other, self)

    def __ge__(self, other: ExprLike) -> Expr:
        return apply(Op.LE, other, self)

    def eq(self, other: ExprLike) -> Expr:
        return apply(Op.EQ, self, other)

    def ne(self, other: ExprLike) -> Expr:
        return apply(Op.NE, self, other)


class Const(Expr):
    """A value that the dtype holds exactly."""

    value: float


class Unspecified(Const):
    """Any value will do, so memory that holds only these need not be written."""


class Parameter(Expr):
    """A value from outside: a call's `float` argument, or an operand of a combiner."""

    name: str

    def find_free(self) -> frozenset[Node]:
        return frozenset([self])


class IndexValue(Expr):
    index: Index

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return index_value(fields[1], fields[0])


class NonNegative(Expr):
    """Whether `index >= 0`: the one condition on indices, so that ranges can settle it."""

    index: Index

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return at_least(fields[1], 0)


class Cast(Expr):
    """Converts as C does, to nearest even between floats. Narrow floats go through float32."""

    operand: Expr

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return cast(fields[1], fields[0])


class Bitcast(Expr):
    operand: Expr

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return bitcast(fields[1], fields[0])


class Round(Expr):
    """A float32 rounded to the nearest value of a narrow float, and still held as float32."""

    operand: Expr
    precision: DType

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return round_to(*fields[1:])


class OptionalRound(Round):
    """One that eager makes between two ops. `passes/precision.py` keeps it or drops it."""

    @classmethod
    def build(cls, *fields: Any) -> Node:
        rounded = round_to(*fields[1:])
        return cls(*fields) if isinstance(rounded, Round) and rounded is not fields[1] else rounded


class Leeway(Enum):
    """The cheaper form that an operation takes, in every kernel, on a target that has it."""

    NONE = auto()
    # A product that a sum takes unrounded.
    FUSED = auto()
    # A division by way of the divisor's reciprocal.
    RECIPROCAL = auto()
    # A short form: of a division, within 2 ULP; of anything else, good for 16-bit results.
    APPROXIMATE = auto()


class Apply(Expr):
    op: Op
    operands: tuple[Expr, ...]
    # `passes/precision.py` grants it, wherever it changes any bits.
    leeway: Leeway = Leeway.NONE

    @classmethod
    def build(cls, *fields: Any) -> Node:
        value = apply(fields[1], *fields[2])
        is_same = isinstance(value, Apply) and value.fields[1:] == fields[1:3]
        return cls(value.dtype, *fields[1:]) if is_same and len(fields) > 3 else value


def with_leeway(value: Apply, leeway: Leeway) -> Apply:
    return Apply(value.dtype, value.op, value.operands, leeway)


def fused_factors(term: Expr) -> tuple[Expr, ...]:
    """The factors of a product that a sum takes unrounded. Any other term has none."""
    return term.operands if isinstance(term, Apply) and term.leeway is Leeway.FUSED else ()


class Fault(Enum):
    INDEX_OUT_OF_RANGE = auto()
    DIVISION_BY_ZERO = auto()
    VALUE_OUT_OF_DOMAIN = auto()


class Checked(Expr):
    """The operand, which must be safe to use either way. The call fails if `ok` is ever false."""

    operand: Expr
    ok: Expr
    fault: Fault
    # For the message, and all parts of `ok`, so that they cost nothing. Of an index: its value, its
    # dimension's extent, and whether that was added to a negative one. Or else a `float` argument.
    shown: tuple[Expr, ...] = ()
    # The arguments to name, which `passes/blame.py` finds.
    about: str = ""

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return checked(*fields[1:])

    def unless(self, excused: Expr) -> Expr:
        return checked(self.operand, self.ok | excused, *self.fields[3:])


class Tensor(Node):
    """Something to load from; `aot.ir.tensor` has the kinds."""

    closed: ClassVar[bool] = True
    dtype: DType
    shape: tuple[Index, ...]


class Load(Expr):
    """An element. Where the mask is false, nothing is read and the value is unspecified."""

    tensor: Tensor
    index: tuple[Index, ...]
    mask: Expr

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return load(*fields[1:])


def const(value: float, dtype: DType) -> Const:
    return Const(dtype, constants.convert(value, dtype))


TRUE: Expr = const(True, DType.bool)
FALSE: Expr = const(False, DType.bool)


def load(tensor: Tensor, index: tuple[IndexLike, ...], mask: Expr = TRUE) -> Expr:
    if mask is FALSE:
        return const(0, tensor.dtype)
    return Load(tensor.dtype, tensor, tuple(map(as_index, index)), mask)


def index_value(index: IndexLike, dtype: DType = DType.int64) -> Expr:
    index = as_index(index)
    return IndexValue(dtype, index) if index.constant is None else const(index.constant, dtype)


def at_least(index: IndexLike, low: IndexLike) -> Expr:
    margin = as_index(index) - low
    if is_nonnegative(margin):
        return TRUE
    return FALSE if is_nonnegative(-margin - 1) else NonNegative(DType.bool, margin)


def within(index: IndexLike, low: IndexLike, high: IndexLike) -> Expr:
    """Whether `low <= index < high`."""
    return at_least(index, low) & at_least(high - 1, index)


def same_index(left: IndexLike, right: IndexLike) -> Expr:
    return at_least(left, right) & at_least(right, left)


def checked(
    operand: Expr, ok: Expr, fault: Fault, shown: tuple[Expr, ...] = (), about: str = ""
) -> Expr:
    return operand if ok is TRUE else Checked(operand.dtype, operand, ok, fault, shown, about)


def cast(operand: Expr, dtype: DType) -> Expr:
    source = operand.dtype
    if source is dtype:
        return operand
    if DType.float32 not in (source, dtype) and (source.is_narrow_float or dtype.is_narrow_float):
        return cast(cast(operand, DType.float32), dtype)
    if dtype is DType.bool:
        return operand.ne(0)
    match operand:
        case Const(_, value):
            return const(value, dtype)
        case Cast(_, inner) if inner.dtype.is_float and source.is_float:
            if inner.dtype is dtype and source.itemsize > dtype.itemsize:
                return inner
            if source.is_narrow_float:
                return round_to(inner, source)
        case Round(_, inner, precision) if precision is dtype:
            return cast(inner, dtype)
        case Apply(_, Op.SELECT, (condition, a, b)) if _is_exact(a, dtype) and _is_exact(b, dtype):
            return select(condition, cast(a, dtype), cast(b, dtype))
    return Cast(dtype, operand)


def _is_exact(value: Expr, narrow: DType, depth: int = 8) -> bool:
    """Whether a float32 is only a widened narrow float, as far as so many selects show."""
    match value:
        case Cast(_, inner):
            return inner.dtype is narrow and narrow.is_narrow_float
        case Const():
            return narrow.is_narrow_float and round_to(value, narrow) is value
        case Apply(_, Op.SELECT, (_, a, b)) if depth:
            return _is_exact(a, narrow, depth - 1) and _is_exact(b, narrow, depth - 1)
    return False


def round_to(operand: Expr, precision: DType) -> Expr:
    if isinstance(operand, Const):
        return const(constants.convert(operand.value, precision), DType.float32)
    if isinstance(operand, Round) and operand.precision is precision:
        operand = operand.operand
    if _is_exact(operand, precision):
        return operand
    return Round(DType.float32, operand, precision)


def bitcast(operand: Expr, dtype: DType) -> Expr:
    assert operand.dtype.itemsize == dtype.itemsize
    if isinstance(operand, Bitcast):
        operand = operand.operand
    return operand if operand.dtype is dtype else Bitcast(dtype, operand)


def select(condition: Expr, if_true: ExprLike, if_false: ExprLike) -> Expr:
    return apply(Op.SELECT, condition, if_true, if_false)


def fma(a: Expr, b: ExprLike, c: ExprLike) -> Expr:
    """`a * b + c`, where floats are rounded once."""
    product = a * b
    is_rounded = isinstance(product, Apply) and product not in (a, b) and a.dtype.is_float
    return apply(Op.FMA, a, b, c) if is_rounded else c + product


def all_of(*conditions: Expr) -> Expr:
    return joined(Op.AND, [TRUE, *conditions])


def joined(op: Op, parts: Sequence[Expr]) -> Expr:
    """A chain of an associative operation. A long one is a tree, so that it stays shallow."""
    if len(parts) > _LONGEST_CHAIN:
        parts = [joined(op, parts[: len(parts) // 2]), joined(op, parts[len(parts) // 2 :])]
    return functools.reduce(functools.partial(apply, op), parts)


def links(op: Op, chain: Expr) -> list[Expr]:
    """The distinct operands of a chain of one operation, from the left."""

    def inside(node: Expr) -> tuple[Expr, ...]:
        return node.operands if isinstance(node, Apply) and node.op is op else ()

    return [node for node in postorder([chain], inside) if not inside(node)]


def apply(op: Op, *arguments: ExprLike) -> Expr:
    data = arguments[1:] if op is Op.SELECT else arguments
    (dtype,) = {argument.dtype for argument in data if isinstance(argument, Expr)}
    operands = tuple(x if isinstance(x, Expr) else const(x, dtype) for x in arguments)
    result = DType.bool if op in COMPARISONS else dtype
    values = [operand.value for operand in operands if isinstance(operand, Const)]
    if len(values) == len(operands) and (folded := constants.fold(op, values)) is not None:
        return const(folded, result)
    return _simplified(op, operands) or Apply(result, op, operands)


def _simplified(op: Op, operands: tuple[Expr, ...]) -> Expr | None:
    match op, operands:
        case Op.SELECT, (condition, if_true, if_false):
            if condition is TRUE or if_true is if_false:
                return if_true
            return if_false if condition is FALSE else None
        case ((Op.AND | Op.OR), (left, right)) if left.dtype is DType.bool:
            neutral = TRUE if op is Op.AND else FALSE
            for one, other in ((left, right), (right, left)):
                if isinstance(one, Const) or one is other:
                    return other if one is neutral else one
        case Op.NOT, (NonNegative(_, index),):
            return at_least(-1, index)
        case ((Op.NOT | Op.NEG), (Apply(_, inner, (operand,)),)) if inner is op:
            return operand
        case ((Op.MUL | Op.DIV), (operand, Const(_, 1))) | (Op.MUL, (Const(_, 1), operand)):
            return operand
        case Op.ADD, ((operand, Const(dtype, 0)) | (Const(dtype, 0), operand)) if dtype.is_integer:
            return operand
    return None
