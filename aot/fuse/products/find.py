"""Finds a program's products from their structure, however the author spelled them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aot.fuse.products.sides import Side, widest
from aot.ir.dtypes import DType
from aot.ir.expr import Expr, Load, Round, Tensor
from aot.ir.index import Axis, Indirect, Quotient, axes_of, points_in
from aot.ir.node import Node, find, postorder, walk
from aot.ir.node import replace as replace_nodes
from aot.ir.reduce import Component, Contract, Reduce
from aot.ir.tensor import Computed, Program, inputs_of, sources_of
from aot.passes.inline import Bodies

# With no more terms, or no more rows or columns, loops that are written out do better.
_FEW_TERMS, _FEW_ROWS = 8, 3
# How many ops may stand between the factors and their sum.
_MOST_OPS_IN_A_TERM = 6


def with_contracts(program: Program) -> Program:
    """Makes each product's `Reduce` a `Contract`."""
    nodes, bodies = program.nodes(), Bodies()
    products = {x for x in nodes if type(x) is Reduce and _is_product(x, bodies)}
    if not products:
        return program
    new: dict[Node, Any] = {}
    for node in nodes:
        new[node] = result = node.with_fields(new)
        if node in products:
            new[node] = Contract(*result.fields)
    return replace(program, outputs={out: new[x] for out, x in program.outputs.items()})


def _is_product(reduce: Reduce, bodies: Bodies) -> bool:
    """Inlines the term's pointwise operands until its loads fall into two sides."""
    outer = frozenset(axes_of(reduce))
    if len(reduce.operands) > 1 or len(outer) < 2 or _is_few(reduce.axes, _FEW_TERMS):
        return False
    (term,) = reduce.operands
    for _ in range(_MOST_OPS_IN_A_TERM):
        loads = {x: _axes_read(x) & outer for x in find(Load, term) if x.free & {*reduce.axes}}
        if len(sides := widest(loads.values())) == 2:
            own = (axes_of(*(a - b)) for a, b in (sides, sides[::-1]))
            return not any(_is_few([x for x in axes if x in outer], _FEW_ROWS) for axes in own)
        wide: dict[Load, Expr] = {
            x: bodies.expand(x)
            for x, side in loads.items()
            if side in sides and _is_pointwise(x.tensor)
        }
        if not wide:
            break
        term = replace_nodes(term, wide)
    return False


def _is_pointwise(tensor: Tensor) -> bool:
    return isinstance(tensor, Computed) and not isinstance(tensor.body, Component)


def _axes_read(access: Load) -> Side:
    """Those inside a quotient do not count, as a head's does not where heads share their keys."""
    nodes = walk(*access.index, into=lambda x: () if isinstance(x, Quotient) else x.children)
    return frozenset(node for node in nodes if isinstance(node, Axis))


def _is_few(axes: Sequence[Axis], most: int) -> bool:
    count = points_in(axes).constant
    return count is not None and count <= most


def picks_from_product(value: Expr) -> bool:
    """Whether it reads one column in each row of a product, or of a pointwise function of one."""
    rank = len(axes_of(value))
    picks = (x for x in find(Load, value) if len(x.index) > rank)
    sources = [x.tensor for x in picks if isinstance(x.index[-1].atom, Indirect)]
    reached = postorder(sources, lambda x: inputs_of(x) if _is_pointwise(x) else ())
    return any(isinstance(x, Computed) and find(Contract, x.body) for x in reached)


def rounded_products(program: Program) -> dict[Tensor, DType]:
    """The products that every reader rounds to one narrow float, which may be stored as that."""
    nodes = program.nodes()
    # For each node, what its readers round it to. None stands for any other use.
    roundings: dict[Node, set[DType | None]] = {x: {None} for x in program.outputs.values()}
    for node in reversed(nodes):
        is_move = isinstance(node, Load | Computed)
        passed = (
            roundings[node] if is_move else {node.precision if isinstance(node, Round) else None}
        )
        for source in sources_of(node):
            roundings.setdefault(source, set()).update(passed)
    products = (x for x in nodes if isinstance(x, Computed) and find(Contract, x.body))
    return {
        x: dtype for x in products for dtype in roundings[x] if dtype and len(roundings[x]) == 1
    }
