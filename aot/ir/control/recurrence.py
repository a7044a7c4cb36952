"""A loop inside one kernel. Each outer point has a state of its own, of a few scalars."""

from __future__ import annotations

from typing import Any

from aot.ir.control.steps import Control
from aot.ir.expr import TRUE, Expr, Tensor
from aot.ir.index import Axis, Index
from aot.ir.kernel import Kernel, Plan
from aot.ir.node import Node, find
from aot.ir.reduce import Fold, Values, renamed_axes


class Carry(Expr):
    """One scalar of the state, as a step finds it."""

    name: str
    # The outer point that it belongs to, so that what reads it is seen to vary with that.
    place: Index

    def find_free(self) -> frozenset[Node]:
        return super().find_free() | {self}


class Recurrence(Node):
    """Its values are read through `Final` and `During`."""

    step: Axis
    is_reversed: bool
    state: tuple[Carry, ...]
    initial: Values
    next: Values
    # Where this is false, `next` is the state itself, and so no later step need be taken.
    proceeds: Expr

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return cls(renamed_axes(fields[:1])[0], *fields[1:])

    @property
    def bound(self) -> tuple[Node, ...]:
        return self.state


class Final(Expr):
    """One scalar of the state after the last step."""

    recurrence: Recurrence
    position: int

    @property
    def bound(self) -> tuple[Node, ...]:
        return (self.recurrence.step,)


class During(Expr):
    """A value of the state at the current step."""

    recurrence: Recurrence
    value: Expr

    @property
    def bound(self) -> tuple[Node, ...]:
        return self.recurrence.state


class Recurred(Tensor):
    """One of the buffers that a kernel with a recurrence fills. Its loads are still of tensors."""

    kernel: Kernel
    position: int

    @property
    def siblings(self) -> list[Recurred]:
        forms = enumerate(self.kernel.writes)
        return [Recurred(x.dtype, x.shape, self.kernel, position) for position, x in forms]


def recurrence_of(kernel: Kernel) -> Recurrence | None:
    return next(iter(find(Recurrence, kernel)), None)


def has_loops(plan: Plan) -> bool:
    """Of either kind. Its time is then no longer bounded by the sizes of its arrays."""
    kernels = (step for step in plan.steps if isinstance(step, Kernel))
    return any(isinstance(x, Control) for x in plan.steps) or any(map(recurrence_of, kernels))


def is_one_loop(kernel: Kernel) -> bool:
    """Whether a kernel with a recurrence needs no other loop, and its points may run at once."""
    recurrence, *others = find(Recurrence, kernel)
    each_step = [store for store in kernel.stores if store.axes]
    is_misplaced = any([find(Final, *each_step), find(During, *kernel.outer_stores)])
    return (
        not any([others, find(Fold, kernel), is_misplaced])
        and kernel.inner in ((), (recurrence.step,))
        and (recurrence.proceeds is TRUE or not each_step)
        and kernel.writes_once(*kernel.stores)
    )
