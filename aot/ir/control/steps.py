"""A loop over kernels. A plan stays flat: `Repeat` and `Again` bracket the steps of a body."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from aot.ir.expr import Tensor
from aot.ir.index import Index
from aot.ir.node import Node
from aot.ir.tensor import Buffer, Role

# What some kernels compute, each into its buffer. One with the role of an argument is updated.
Assignments: TypeAlias = tuple[tuple[Buffer, Tensor], ...]


class Repetition(Node):
    """The callee that stands for such a loop until its body has been planned."""

    closed: ClassVar[bool] = True
    count: Index
    # The buffers by which the four parts below refer to the call's operands and outputs.
    operands: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    start: Assignments
    # Assigns one boolean, and the loop ends when it is false. Empty if only the count ends it.
    test: Assignments
    body: Assignments
    # After each step, the two buffers of each pair change places.
    swaps: tuple[tuple[Buffer, Buffer], ...]
    finish: Assignments


class Alternating(Buffer):
    """One of two temporaries that exchange their memory at the end of each step of a loop."""

    loop: int
    is_next: bool

    @property
    def other(self) -> Alternating:
        name = self.name.removesuffix(" next") if self.is_next else f"{self.name} next"
        return Alternating(
            self.dtype, self.shape, name, self.role, None, self.loop, not self.is_next
        )


def alternating(like: Buffer, name: str, loop: int) -> Alternating:
    return Alternating(like.dtype, like.shape, name, Role.TEMPORARY, None, loop, False)


@dataclass(frozen=True)
class Control:
    """A step that launches nothing. No other may be moved past it."""

    # The loop's number in the plan.
    loop: int
    reads: tuple[Buffer, ...]

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return ()


@dataclass(frozen=True)
class Repeat(Control):
    """Begins a body that runs up to so many times. It reads all that outlasts a step."""

    count: Index


class Test(Control):
    """Ends the loop unless the boolean that it reads is true."""


class Again(Control):
    """Ends a body. It reads the same as its `Repeat`, so that those keep their memory."""
