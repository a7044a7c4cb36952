"""Replaces each ranking of a program by the cheapest way to the outputs that are used."""

from dataclasses import replace
from typing import Any

from aot.ir.expr import Const, Expr, Tensor, load
from aot.ir.node import Node
from aot.ir.sort import Ranking
from aot.ir.tensor import Call, Computed, Program, Returned, compute
from aot.passes.sorting.keys import Keys
from aot.passes.sorting.rows import Found, Position, Ranker, Rows

_VALUES, _PLACES = range(2)


def with_rankings_lowered(program: Program) -> Program:
    used = {
        (x.call, x.position)
        for x in program.tensors()
        if isinstance(x, Returned) and isinstance(x.call.callee, Ranking)
    }
    if not used:
        return program
    ranker, found, new = Ranker(), dict[Call, Found](), dict[Node, Any]()
    for node in program.nodes():
        new[node] = node.with_fields(new)
        if isinstance(node, Returned) and isinstance(order := node.call.callee, Ranking):
            if node.call not in found:
                with_places = order.orders_zeros or (node.call, _PLACES) in used
                found[node.call] = ranker.find(_rows(new[node], order), with_places)
            both = found[node.call]
            new[node] = compute(node.shape, both.value if node.position == _VALUES else both.place)
    return replace(program, outputs={out: new[x] for out, x in program.outputs.items()})


def _rows(output: Returned, order: Ranking) -> Rows:
    values, first = output.call.operands
    assert isinstance(values, Tensor) and isinstance(first, Computed)
    fixed = first.body if isinstance(first.body, Const) else None

    def first_of(row: Position) -> Expr:
        return fixed or load(first, row)

    return Rows(
        values.shape,
        lambda index, mask: load(values, index, mask),
        Keys(values.dtype, order.descending),
        None if fixed and not fixed.value else first_of,
        output.shape[-1],
    )
