"""A kernel seen as a batch of matrix products."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Cast, Const, Expr, Load, Round, cast, fused_factors
from aot.ir.index import Axis, Index, as_index
from aot.ir.kernel import Kernel
from aot.ir.node import Node, find, substitute, walk
from aot.ir.ops import Op
from aot.ir.reduce import Contract, Reduce, is_elementary
from aot.passes.narrow import narrow_float_of
from aot.passes.reindex import reindex

Side = frozenset[Node]


@dataclass(frozen=True)
class Product:
    """Each term of each reduction is a function of row operands and column operands.

    Those expressions are the prologue, and the kernel's stores are the epilogue. The kernel's
    last outer axis that is not a batch axis is a column axis.
    """

    kernel: Kernel
    # The outer axes that both sides depend on, or only one. There may be no rows.
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    row_operands: tuple[Expr, ...]
    column_operands: tuple[Expr, ...]

    @property
    def summed(self) -> tuple[Axis, ...]:
        return self.kernel.inner

    @property
    def reductions(self) -> tuple[Reduce, ...]:
        return self.kernel.passes[0].reductions

    @property
    def transposed(self) -> Product:
        operands = self.column_operands, self.row_operands
        return Product(self.kernel, self.batch, self.columns, self.rows, *operands)

    @property
    def is_symmetric(self) -> bool:
        """Whether it is one matrix times its own transpose."""
        if not len(self.rows) == len(self.columns) == len(self.reductions) == 1:
            return False
        (row,), (column,), factors = self.rows, self.columns, self.factors(self.reductions[0])
        if not factors or row.extent is not column.extent:
            return False
        return substitute(factors[0], {row: as_index(column)}) is factors[1]

    def at(self, positions: Mapping[Axis, Index]) -> Product:
        """At one point of the batch's axes, and maybe of some of the columns'."""
        summed = [Axis(x.name, substitute(x.extent, positions)) for x in self.summed]
        values = {**positions, **dict(zip(self.summed, map(as_index, summed), strict=True))}
        outer = [axis for axis in self.kernel.outer if axis not in positions]
        operands = (
            tuple(substitute(x, values) for x in side)
            for side in (self.row_operands, self.column_operands)
        )
        kernel = reindex(self.kernel, values, outer, summed)
        columns = tuple(axis for axis in self.columns if axis not in positions)
        return Product(kernel, (), self.rows, columns, *operands)

    def factors(self, reduce: Reduce) -> tuple[Expr, Expr] | None:
        """The row and the column operand, if a matrix unit may sum their unrounded products."""
        match term := reduce.operands[0]:
            case Apply(dtype, Op.MUL, pair) if fused_factors(term) or dtype.is_integer:
                for left, right in (pair, pair[::-1]):
                    is_pair = left in self.row_operands and right in self.column_operands
                    if is_pair and is_elementary(reduce, Op.ADD):
                        return left, right
        return None


def narrowed(operand: Expr) -> Expr:
    """The same numbers in the narrowest dtype that is known to hold them."""
    match operand:
        case Cast(DType.int32, source) if source.dtype is DType.int8:
            return source
    return cast(operand, narrow_float_of(operand) or operand.dtype)


def product_of(kernel: Kernel) -> Product | None:
    """For a kernel of `Contract` nodes, or of dot products of one vector with many."""
    if len(kernel.passes) != 1 or kernel.passes[0].stores:
        return None
    reductions, outer = kernel.passes[0].reductions, frozenset(kernel.outer)
    if any(not x.extent.free.isdisjoint(outer) for x in kernel.outer):
        return None
    terms = [term for reduce in reductions for term in reduce.operands]
    used = [x.free & outer for x in find(Load, *terms) if not x.free.isdisjoint(kernel.inner)]
    if len(sides := widest(used)) == 1 and all(fused_factors(term) for term in terms):
        sides.append(frozenset().union(*(x for x in used if x != sides[0])))
    elif not all(isinstance(reduce, Contract) for reduce in reductions):
        return None
    if len(sides) != 2 or len({*used}) < 2 or len(terms) != len(reductions):
        return None
    own = [x for x in kernel.outer if (x in sides[0]) != (x in sides[1])]
    if not own or any(not x.extent.free.isdisjoint(own) for x in kernel.inner):
        return None
    row_side, column_side = sides[::-1] if own[-1] in sides[0] else sides
    rows, columns = (tuple(x for x in own if x in side) for side in (row_side, column_side))
    if not (operands := _operands(terms, rows, columns)):
        return None
    batch = tuple(axis for axis in kernel.outer if axis not in own)
    return Product(kernel, batch, rows, columns, *operands)


def widest(sides: Iterable[Side]) -> list[Side]:
    """Those that no other holds."""
    distinct = list(dict.fromkeys(sides))
    return [side for side in distinct if not any(side < other for other in distinct)]


def _operands(
    terms: Sequence[Expr], rows: Collection[Axis], columns: Collection[Axis]
) -> tuple[tuple[Expr, ...], tuple[Expr, ...]] | None:
    """The largest parts of the terms that depend on one side alone."""

    def is_mixed(node: Node) -> bool:
        is_term = node in terms and isinstance(node, Apply)
        return is_term or not (node.free.isdisjoint(rows) or node.free.isdisjoint(columns))

    nodes = walk(*terms, into=lambda node: node.children if is_mixed(node) else ())
    if not all(isinstance(x, Apply | Cast | Round) for x in nodes if is_mixed(x)):
        return None
    parts = [x for x in nodes if isinstance(x, Expr) and not (is_mixed(x) or isinstance(x, Const))]
    of_rows = tuple(x for x in parts if x.free.isdisjoint(columns))
    of_columns = tuple(x for x in parts if x not in of_rows)
    return (of_rows, of_columns) if of_rows and of_columns else None
