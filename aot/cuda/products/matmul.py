"""A kernel as a batch of matrix products with an epilogue, in the terms that a schedule needs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from aot.cuda.products.formats import Format, Precision, format_for
from aot.fuse.products.sides import product_of
from aot.ir.expr import Expr, Load
from aot.ir.index import ZERO, Axis, Index, as_index, points_in
from aot.ir.kernel import Kernel, Store
from aot.ir.node import find, substitute
from aot.ir.node import replace as replace_nodes
from aot.ir.reduce import Contract, Reduce

Axes = tuple[Axis, ...]
# A row operand and a column operand.
Term = tuple[Expr, Expr]

# Each sum takes registers.
_MOST_SUMS = 4
# A word of 32 bits holds this many 4-bit codes.
_MOST_PHASES = 8


class Sum(Expr):
    """Stands for one of a product's results, at some place."""

    number: int
    place: tuple[Index, ...]


@dataclass(frozen=True)
class Matmul:
    batch: Axes
    rows: Axes
    columns: Axes
    summed: Axes
    # For each `Sum`, the terms that it adds up at each point of the summed axes.
    sums: tuple[tuple[Term, ...], ...]
    format: Format
    stores: tuple[Store, ...]
    # Reductions of the epilogue along the columns. If there are any, the stores are the rows' own.
    folds: tuple[Reduce, ...] = ()

    @property
    def transposed(self) -> Matmul:
        sums = tuple(tuple((b, a) for a, b in terms) for terms in self.sums)
        return replace(self, rows=self.columns, columns=self.rows, sums=sums)

    def operands(self, side: int) -> list[Expr]:
        """Those of the rows for 0, and of the columns for 1."""
        return list(dict.fromkeys(term[side] for terms in self.sums for term in terms))

    def with_operands(self, change: Callable[[Expr], Expr]) -> Matmul:
        sums = tuple(tuple((change(a), change(b)) for a, b in terms) for terms in self.sums)
        return replace(self, sums=sums)


def matmul_of(kernel: Kernel, precision: Precision) -> Matmul | None:
    """None unless it is made of products that tensor cores can do."""
    product = product_of(kernel) if find(Contract, kernel) else None
    if not (product and product.rows and product.columns and kernel.writes_once(*kernel.stores)):
        return None
    terms = [term for x in product.reductions if (term := product.factors(x))]
    if len(terms) != len(product.reductions) or len(terms) > _MOST_SUMS:
        return None
    if len({left.dtype for left, _ in terms}) > 1 or points_in(kernel.inner) is ZERO:
        return None
    is_seen_wide = not {*precision.seen_wide(kernel)}.isdisjoint(product.reductions)
    if not (form := format_for([*itertools.chain(*terms)], is_seen_wide, precision.allows_tf32)):
        return None
    place = tuple(map(as_index, kernel.outer))
    results = (x.components[0] for x in product.reductions)
    sums = {x: Sum(x.dtype, number, place) for number, x in enumerate(results)}
    stores = replace_nodes(kernel, sums).stores
    axes = product.batch, product.rows, product.columns, product.summed
    return Matmul(*axes, tuple((term,) for term in terms), form, stores)


def with_phases_apart(matmul: Matmul) -> Matmul:
    """Writes out a short summed axis that only picks a code from what the rows' operand loads.

    Each byte of packed weights is then loaded once, and gives one term for each code in it.
    """
    offsets = [at for x in find(Load, *matmul.operands(0)) for at in x.index]
    for axis in matmul.summed:
        count = axis.extent.constant or 0
        if 1 < count <= _MOST_PHASES and not any(axis in at.free for at in offsets):

            def phases(term: Term, axis: Axis = axis, count: int = count) -> Iterator[Term]:
                for at in map(as_index, range(count)):
                    yield substitute(term[0], {axis: at}), substitute(term[1], {axis: at})

            sums = tuple(tuple(x for term in terms for x in phases(term)) for terms in matmul.sums)
            summed = tuple(x for x in matmul.summed if x is not axis)
            return replace(matmul, summed=summed, sums=sums) if summed else matmul
    return matmul
