"""A generated kernel's parameters. Whatever is fixed during a call is worked out by the host."""

import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

from aot.cuda.nodes import Descriptor
from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Cast, Const, Expr, IndexValue, NonNegative, Parameter
from aot.ir.index import Atom, Index, Indirect, Monomial, Symbol, Variable, total
from aot.ir.ops import Op
from aot.ir.tensor import Buffer

# What the host can compute, as C++. Generated kernels leave it the arithmetic alone.
_ARITHMETIC = {
    Op.ADD: "{} + {}",
    Op.SUB: "{} - {}",
    Op.MUL: "{} * {}",
    Op.DIV: "{} / {}",
    Op.NEG: "-{}",
}
HOST_FORMATS = _ARITHMETIC | {
    Op.SQRT: "__builtin_sqrt({})",
    Op.RSQRT: "1 / __builtin_sqrt({})",
    Op.POW: "__builtin_pow({}, {})",
    Op.EXP: "__builtin_exp({})",
    Op.LOG: "__builtin_log({})",
    Op.LOG2: "__builtin_log2({})",
    Op.ABS: "__builtin_fabs({})",
}
_HOST_DEPTH = 8


@dataclass(frozen=True)
class Integer:
    """The low bits of an index's value."""

    index: Index
    bits: int


@dataclass(frozen=True)
class Multiplier:
    """With `Shift`, turns a division by this divisor into a multiplication."""

    divisor: Index
    bits: int


@dataclass(frozen=True)
class Shift:
    divisor: Index
    bits: int


@dataclass(frozen=True)
class Offset:
    buffer: Buffer
    elements: Index


@dataclass(frozen=True)
class Flag:
    """A condition on sizes."""

    condition: Expr


Argument = Descriptor | Buffer | Offset | Flag | Expr | Integer | Multiplier | Shift


def words_of(arguments: Iterable[Argument]) -> Iterator[Argument]:
    """With each descriptor as the words that a launch takes for it."""
    for argument in arguments:
        if isinstance(argument, Descriptor):
            yield Offset(argument.buffer, argument.start)
            yield from (Integer(x, 64) for x in (*argument.shape, *argument.strides))
        else:
            yield argument


def buffers_of(arguments: Iterable[Argument]) -> Iterator[Buffer]:
    for argument in arguments:
        if isinstance(argument, Buffer | Offset | Descriptor):
            yield argument if isinstance(argument, Buffer) else argument.buffer


def is_fixed(node: Index | Atom) -> bool:
    """Whether it depends on the call's sizes, strides and integers alone."""
    if isinstance(node, Variable | Indirect):
        return isinstance(node, Symbol)
    return all(is_fixed(child) for child in node.children if isinstance(child, Index | Atom))


@functools.lru_cache(maxsize=1 << 12)
def coefficients(index: Index) -> Mapping[Monomial, Index]:
    """The index as a sum of varying atoms' products, each with its fixed factor."""
    terms: dict[Monomial, list[Index]] = {}
    for atoms, factor in index.terms:
        varying = tuple(atom for atom in atoms if not is_fixed(atom))
        fixed = tuple(atom for atom in atoms if atom not in varying)
        terms.setdefault(varying, []).append(Index(((fixed, factor),)))
    return {varying: total(parts) for varying, parts in terms.items()}


def is_host_value(value: Expr, ops: Container[Op] = _ARITHMETIC, depth: int = _HOST_DEPTH) -> bool:
    """Whether it is a short floating-point formula of a call's scalars and sizes."""
    if depth == 0 or value.dtype not in (DType.float32, DType.float64):
        return False
    match value:
        case Const() | Parameter():
            return True
        case IndexValue(_, index) | Cast(_, IndexValue(DType.int64, index)):
            return is_fixed(index)
        case Cast(_, operand):
            return is_host_value(operand, ops, depth - 1)
        case Apply(_, op, operands) if op in ops:
            return all(is_host_value(operand, ops, depth - 1) for operand in operands)
    return False


def is_computable(value: Expr) -> bool:
    """Whether the host can work it out at all."""
    match value:
        case Const() | NonNegative():
            return True
        case Apply(DType.bool, Op.AND | Op.OR | Op.NOT, operands):
            return all(map(is_computable, operands))
    return is_host_value(value, HOST_FORMATS, 2 * _HOST_DEPTH)
