"""A generated kernel's parameters. Whatever is fixed during a call is worked out by the host."""

from dataclasses import dataclass

from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Cast, Const, Expr, IndexValue, Parameter
from aot.ir.index import Atom, Axis, Index, Indirect, Monomial, Variable, total
from aot.ir.ops import Op
from aot.ir.tensor import Buffer

HOST_OPERATORS = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/"}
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


Argument = Buffer | Expr | Integer | Multiplier | Shift


def is_fixed(node: Index | Atom) -> bool:
    """Whether it depends on the call's sizes, strides and integers alone."""
    if isinstance(node, Variable | Indirect):
        return not isinstance(node, Axis | Indirect)
    return all(is_fixed(child) for child in node.children if isinstance(child, Index | Atom))


def coefficients(index: Index) -> dict[Monomial, Index]:
    """The index as a sum of varying atoms' products, each with its fixed factor."""
    terms: dict[Monomial, list[Index]] = {}
    for atoms, factor in index.terms:
        varying = tuple(atom for atom in atoms if not is_fixed(atom))
        fixed = tuple(atom for atom in atoms if atom not in varying)
        terms.setdefault(varying, []).append(Index(((fixed, factor),)))
    return {varying: total(parts) for varying, parts in terms.items()}


def is_host_value(value: Expr, depth: int = _HOST_DEPTH) -> bool:
    """Whether it is short floating-point arithmetic on a call's scalars and sizes."""
    if depth == 0 or value.dtype not in (DType.float32, DType.float64):
        return False
    match value:
        case Const() | Parameter():
            return True
        case Cast(_, IndexValue(DType.int64, index)):
            return is_fixed(index)
        case Cast(_, operand):
            return is_host_value(operand, depth - 1)
        case Apply(_, op, operands) if op in HOST_OPERATORS:
            return all(is_host_value(operand, depth - 1) for operand in operands)
    return False
