"""Costly values that one pass along a row stores, and later passes load."""

from collections.abc import Sequence

from aot.ir.expr import Expr
from aot.ir.index import Axis
from aot.ir.kernel import Pass
from aot.ir.node import Node, walk
from aot.ir.reduce import Component, Scan

# Fewer operations than this are cheaper to do again than to keep.
_WORTH_KEEPING = 10


def values_worth_keeping(passes: Sequence[Pass], along: Axis) -> dict[Expr, int]:
    """Each with the number of the first pass that computes it."""
    kept: dict[Expr, int] = {}
    computed_in: dict[Node, int] = {}

    def inside(node: Node) -> list[Node]:
        """The operands that are computed at each inner point."""
        if isinstance(node, Component) and not isinstance(node.fold, Scan):
            return []
        return [x for x in node.children if along in x.free and x not in kept]

    for number, current in enumerate(passes):
        roots = [*current.reductions, *current.stores]
        for node in walk(*roots, into=lambda node: [] if node in computed_in else inside(node)):
            if node not in computed_in or not isinstance(node, Expr):
                continue
            if sum(isinstance(x, Expr) for x in walk(node, into=inside)) >= _WORTH_KEEPING:
                kept[node] = computed_in[node]
        for node in walk(*roots, into=inside):
            computed_in.setdefault(node, number)
    return kept
