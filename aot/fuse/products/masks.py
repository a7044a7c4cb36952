"""Masks that an author computes from `arange`, as conditions whose blocks a schedule can skip."""

from collections.abc import Set

from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Const, Expr, IndexValue, at_least
from aot.ir.index import Index, as_index
from aot.ir.kernel import Kernel
from aot.ir.node import Node, rewrite
from aot.ir.ops import Op

# Tensors' integers wrap, and indices do not. No loop that ends has 2 ** 56 trips, so within these
# limits a linear function of its positions and extents stays inside int64.
_MOST_FACTORS, _LARGEST_CONSTANT = 32, 1 << 60
# How deeply the sums in a comparison may nest.
_DEPTH = 4


def with_conditions_on_indices(kernel: Kernel) -> Kernel:
    axes = (*kernel.outer, *kernel.inner)
    bounded = {*axes, *(axis.extent.atom for axis in axes)}

    def rule(node: Node) -> Node:
        match node:
            case Apply(_, Op.LT | Op.LE as op, (left, right)) if left.dtype is DType.int64:
                low, high = (_as_index(x, bounded, _DEPTH) for x in (left, right))
                if low and high:
                    return at_least(high, low + (op is Op.LT))
        return node

    return rewrite(kernel, rule)


def _as_index(value: Expr, bounded: Set[Node | None], depth: int) -> Index | None:
    """If it is a small linear function of positions and sizes."""
    index = None
    match value:
        case Const(_, number):
            index = as_index(int(number))
        case IndexValue():
            index = value.index
        case Apply(_, Op.ADD | Op.SUB as op, (left, right)) if depth:
            if (a := _as_index(left, bounded, depth - 1)) and (
                b := _as_index(right, bounded, depth - 1)
            ):
                index = a + b if op is Op.ADD else a - b
    return index if index and {*index.atoms} <= bounded and _is_small(index) else None


def _is_small(index: Index) -> bool:
    is_linear = all(len(atoms) < 2 for atoms, _ in index.terms)
    factors = sum(abs(n) for atoms, n in index.terms if atoms)
    return (
        is_linear
        and factors <= _MOST_FACTORS
        and all(abs(n) <= _LARGEST_CONSTANT for _, n in index.terms)
    )
