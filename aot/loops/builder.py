"""Writes statements in order, with Python's `with` for their nesting."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count

from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, TRUE, Expr
from aot.ir.index import ONE, ZERO, Axis, Index, IndexLike, Size, as_index
from aot.ir.node import Node
from aot.loops.statements import (
    Allocate,
    Assign,
    Body,
    Declare,
    For,
    If,
    Let,
    Routine,
    Statement,
    Store,
    While,
    Write,
)
from aot.loops.tiles import Cursor, Lane, Local, Scratch, scratch


class Builder:
    def __init__(self) -> None:
        self._bodies: list[list[Statement]] = [[]]
        self._numbers = count()

    def routine(self, grid: Sequence[Axis], sizes: Mapping[Size, Index] | None = None) -> Routine:
        (body,) = self._bodies
        return Routine(tuple(grid), tuple(body), tuple((sizes or {}).items()))

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def add(self, *statements: Statement) -> None:
        self._bodies[-1] += statements

    @contextmanager
    def nested(self, wrap: Callable[[Body], Sequence[Statement]]) -> Iterator[None]:
        """Adds what `wrap` makes of the statements that are written meanwhile, if there are any."""
        self._bodies.append([])
        yield
        if body := tuple(self._bodies.pop()):
            self.add(*wrap(body))

    @contextmanager
    def loop(self, prefix: str, extent: IndexLike, unroll: int = 1) -> Iterator[Index]:
        """Yields the position. A loop of one trip is only its body."""
        axis = Axis(self.fresh(prefix), as_index(extent))
        if axis.extent is ONE:
            yield ZERO
            return
        hint = (unroll,) * (unroll > 1)
        with self.nested(lambda body: [For(body, axis, *hint)] * (axis.extent is not ZERO)):
            yield as_index(axis)

    def repeat_while(self, condition: Expr) -> AbstractContextManager[None]:
        return self.nested(lambda body: [] if condition is FALSE else [While(body, condition)])

    def only_if(self, condition: Expr) -> AbstractContextManager[None]:
        if condition is TRUE or condition is FALSE:
            return self.nested(lambda body: body * (condition is TRUE))
        return self.nested(lambda body: [If(body, condition)])

    def otherwise(self) -> AbstractContextManager[None]:
        """The other branch of the `If` just written."""
        choice = self._bodies[-1][-1]
        assert isinstance(choice, If) and not choice.otherwise

        def both(body: Body) -> list[Statement]:
            self._bodies[-1].pop()
            return [If(choice.body, choice.condition, body)]

        return self.nested(both)

    def let(self, *values: Node) -> None:
        if values:
            self.add(Let(values))

    def declare(
        self, prefix: str, values: Sequence[Expr], lanes: Sequence[Lane]
    ) -> tuple[Local, ...]:
        variables = tuple(Local(x.dtype, self.fresh(prefix), tuple(lanes)) for x in values)
        self.add(Declare(variables, tuple(values)))
        return variables

    def assign(self, variables: Sequence[Local], values: Sequence[Expr]) -> None:
        self.add(Assign(tuple(variables), tuple(values)))

    def cursor(self, prefix: str, start: IndexLike) -> Cursor:
        cursor = Cursor(self.fresh(prefix))
        self.add(Declare((cursor,), (as_index(start),)))
        return cursor

    def move(self, cursor: Cursor, to: IndexLike) -> None:
        self.add(Assign((cursor,), (as_index(to),)))

    def allocate(self, prefix: str, dtype: DType, size: IndexLike) -> Scratch:
        buffer = scratch(dtype, self.fresh(prefix), size)
        self.add(Allocate(buffer))
        return buffer

    def store(self, *writes: Write) -> None:
        if done := tuple(write for write in writes if write.mask is not FALSE):
            self.add(Store(done))
