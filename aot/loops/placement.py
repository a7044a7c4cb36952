"""From a kernel's values, which hold anywhere in its domain, to those of one place in a loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar, cast

from aot.ir.control.recurrence import Carry
from aot.ir.expr import FALSE, TRUE, Apply, Checked, Const, Expr, Load, all_of, load
from aot.ir.index import Axis, Index, Indirect, Minimum, Quotient
from aot.ir.node import Node, walk
from aot.ir.ops import Op
from aot.ir.reduce import Fold
from aot.loops.tiles import Rarely, rarely

N = TypeVar("N", bound=Node)

# These have a value only once a schedule gives them one.
_Unplaced = Axis | Fold | Carry


class Placement:
    """Axes get positions, and other nodes, such as the results of folds, whatever holds them.

    A position may lie outside the domain in some lanes. Its axis then has a guard, which masks all
    that depends on the axis and could fail.
    """

    def __init__(
        self, known: Mapping[Any, Node] | None = None, guards: Mapping[Axis, Expr] | None = None
    ) -> None:
        self._placed: dict[Node, Node] = dict(known or {})
        self._guards = dict(guards or {})

    def within(self, known: Mapping[Any, Node], guards: Mapping[Axis, Expr] | None = None) -> Self:
        return type(self)({**self._placed, **known}, {**self._guards, **(guards or {})})

    def assuming(self, conditions: Sequence[Expr]) -> Self:
        """Where they hold. What was joined from them further out is joined again, without them."""
        known = dict.fromkeys(conditions, TRUE) | {~x: FALSE for x in conditions}
        place = self.within(known)
        for node in self._placed.keys() - known.keys():
            is_logic = isinstance(node, Apply) and node.op in (Op.AND, Op.OR, Op.NOT)
            is_rebuilt = is_logic and all(child in self._placed for child in node.children)
            if is_rebuilt and not known.keys().isdisjoint(walk(node)):
                del place._placed[node]
        return place

    @property
    def inside(self) -> Expr:
        """The lanes that are inside the domain."""
        return all_of(*self._guards.values())

    def __contains__(self, node: Node) -> bool:
        return node in self._placed

    def __call__(self, root: N) -> N:
        placed = self._placed
        for node in walk(root, into=lambda node: () if node in placed else node.children):
            if node not in placed:
                assert not isinstance(node, _Unplaced), f"{node!r} has no place here"
                placed[node] = self._guarded(node, node.with_children(placed))
        return cast(N, placed[root])

    def position(self, axis: Axis) -> Index:
        return self(axis + 0)

    def invariants(self, roots: Sequence[Node]) -> list[Node]:
        """The largest parts of the roots that have a place already, placed."""

        def inside(node: Node) -> Sequence[Node]:
            if node in self._placed or isinstance(node, _Unplaced):
                return ()
            return (node.condition, node.usual) if isinstance(node, Rarely) else node.children

        def reached(node: Node) -> Sequence[Node]:
            is_known = node in known and not isinstance(node, Index | Indirect)
            return () if is_known else inside(node)

        known: set[Node] = set()
        for node in walk(*roots, into=lambda x: () if x in self._placed else x.children):
            is_open = isinstance(node, _Unplaced) or not known.issuperset(node.children)
            if node in self._placed or not is_open:
                known.add(node)
        found = (x for x in walk(*roots, into=reached) if x in known)
        values = (self(x) for x in found if isinstance(x, Expr | Quotient | Minimum))
        return [x for x in dict.fromkeys(values) if not isinstance(x, Const)]

    def _guarded(self, original: Node, node: Node) -> Node:
        if type(node) is not type(original) or not isinstance(node, Load | Checked | Rarely):
            return node
        inside = all_of(*(x for axis, x in self._guards.items() if axis in original.free))
        if inside is TRUE:
            return node
        if isinstance(node, Load):
            return load(node.tensor, node.index, node.mask & inside)
        if isinstance(node, Checked):
            return node.unless(~inside)
        return rarely(node.condition & inside, node.rare, node.usual)
