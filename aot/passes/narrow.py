"""Finds the float32 values that a narrow float holds exactly."""

from collections.abc import Sequence

from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Cast, Const, Expr, Round, round_to
from aot.ir.node import Node, walk
from aot.ir.ops import Op
from aot.ir.reduce import Component, is_elementary


def narrow_float_of(value: Expr) -> DType | None:
    """The dtype, if the value only picks among its numbers, as a ReLU or a max pool does."""
    leaves = [x for x in walk(value, into=_picked_from) if not _picked_from(x)]
    constants = [x for x in leaves if isinstance(x, Const)]
    dtypes = {_rounded_to(x) for x in leaves if x not in constants}
    if len(dtypes) != 1 or not (dtype := dtypes.pop()):
        return None
    return dtype if all(round_to(x, dtype) is x for x in constants) else None


def _picked_from(node: Node) -> Sequence[Expr]:
    match node:
        case Apply(DType.float32, Op.SELECT, (_, *choices)):
            return choices
        case Apply(DType.float32, Op.MIN | Op.MAX | Op.NEG | Op.ABS, operands):
            return operands
        case Component(DType.float32, fold) if is_elementary(fold, Op.MIN, Op.MAX):
            return (*fold.operands, *fold.combiner.identity)
    return ()


def _rounded_to(node: Node) -> DType | None:
    match node:
        case Round(_, _, precision):
            return precision
        case Cast(DType.float32, source) if source.dtype.is_narrow_float:
            return source.dtype
    return None
