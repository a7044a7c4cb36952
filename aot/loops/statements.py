"""The statements of the loop IR.

A statement evaluates its expressions when it runs, from the variables and the memory as they are
then. An emitter may reuse a value for as long as nothing that it reads has changed.
"""

from __future__ import annotations

import functools
from typing import TypeAlias

from aot.ir.expr import Expr, Load
from aot.ir.index import Axis, Index, Size
from aot.ir.node import Node, walk
from aot.ir.reduce import Combiner
from aot.ir.tensor import Buffer
from aot.loops.tiles import Cursor, Lane, Local, Scratch, memory_of

Body: TypeAlias = "tuple[Statement, ...]"
# What a statement can change.
State: TypeAlias = Local | Cursor | Buffer


class Statement(Node):
    @property
    def bodies(self) -> tuple[Body, ...]:
        return ()

    @functools.cached_property
    def changes(self) -> frozenset[State]:
        return frozenset(x for body in self.bodies for inner in body for x in inner.changes)


class Let(Statement):
    """Computes values here, so that the loops which follow need not."""

    values: tuple[Node, ...]


class Assign(Statement):
    """Gives variables new values, all at once."""

    variables: tuple[Local | Cursor, ...]
    values: tuple[Expr | Index, ...]

    @functools.cached_property
    def changes(self) -> frozenset[State]:
        return frozenset(self.variables)


class Declare(Assign):
    """Makes variables, which last to the end of the enclosing body."""


class Allocate(Statement):
    """Makes memory, which lasts to the end of the enclosing body. Its size is fixed in a call."""

    buffer: Scratch

    @functools.cached_property
    def changes(self) -> frozenset[State]:
        return frozenset([self.buffer])


class Write(Node):
    """One element at each point of the lanes where the mask holds. Later points win."""

    buffer: Buffer
    offset: Index
    value: Expr
    mask: Expr
    lanes: tuple[Lane, ...]
    # Joins the element that is there, on the left, with the value. On a GPU that is atomic.
    merge: Combiner | None = None


class Store(Statement):
    """Evaluates all its writes, and then does them in order."""

    writes: tuple[Write, ...]

    @functools.cached_property
    def changes(self) -> frozenset[State]:
        return frozenset(memory_of(write.buffer) for write in self.writes)


class Block(Statement):
    """Runs its body once."""

    body: Body

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)


class For(Block):
    """Runs its body for each value of the axis, in order."""

    axis: Axis
    # How many trips the emitted loop takes at a time.
    unroll: int = 1

    @property
    def bound(self) -> tuple[Node, ...]:
        return (self.axis,)


class While(Block):
    """Repeats its body while the condition holds in any lane."""

    condition: Expr


class If(Block):
    """Runs its body if the condition holds in any lane."""

    condition: Expr
    otherwise: Body = ()

    @property
    def bodies(self) -> tuple[Body, ...]:
        return self.body, self.otherwise


class Break(Statement):
    """Leaves the innermost loop."""


class Barrier(Statement):
    """Every thread of a GPU's block finishes its loads and stores before any goes on."""


class Primitive(Statement):
    """A statement that one back end has a routine or an instruction for."""

    @property
    def meaning(self) -> Body:
        """The same effect in plain statements, for the checker and the interpreter."""
        raise NotImplementedError

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.meaning,)


class Routine(Node):
    """A parallel loop: one task for each point of the grid, in any order or all at once."""

    grid: tuple[Axis, ...]
    body: Body
    # Such as the lengths of blocks. The caller works them out in order, and makes each at least 1.
    sizes: tuple[tuple[Size, Index], ...] = ()

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """Everything in it, inputs first, with what its primitives mean and its sizes."""
        return walk(*self.grid, *self.body, into=_parts)

    @functools.cached_property
    def writes(self) -> list[Buffer]:
        return _shared([x.buffer for x in self.nodes if isinstance(x, Write)])

    @functools.cached_property
    def reads(self) -> list[Buffer]:
        return _shared([x.tensor for x in self.nodes if isinstance(x, Load)])


def _parts(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Primitive):
        return *node.children, *node.meaning
    return node.buffer.shape if isinstance(node, Allocate) else node.children


def _shared(buffers: list[Node]) -> list[Buffer]:
    return [x for x in dict.fromkeys(map(memory_of, buffers)) if not isinstance(x, Scratch)]
