"""A loop in a program. Its body is ordinary tensors, which read its state and its step's number.

So a pass that visits every tensor of a program visits each body too, and once. Only what runs a
program needs to know which tensors are inside.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

from aot.ir.expr import TRUE, Expr, Tensor, load
from aot.ir.index import ONE, ZERO, Index, Size, as_index
from aot.ir.node import postorder
from aot.ir.tensor import Buffer, Region, Role, compute, inputs_of

# The count of a loop that only its condition ends.
ENDLESS = as_index(1 << 62)


class StepNumber(Size):
    """Which step a loop is at. No two loops of a program have the same one."""


class Carried(Buffer):
    """One tensor of a loop's state, as a step finds it."""

    step: StepNumber


def carried(like: Tensor, step: StepNumber, position: int) -> Carried:
    return Carried(
        like.dtype, like.shape, f"{step.name} state{position}", Role.TEMPORARY, None, step
    )


class Loop(Region):
    """Takes a step for each number below the count, which may be negative."""

    step: StepNumber
    count: Index
    is_reversed: bool
    state: tuple[Carried, ...]
    initial: tuple[Tensor, ...]
    next: tuple[Tensor, ...]
    # What each step gives besides its state, to be stacked. Never with a condition.
    outputs: tuple[Tensor, ...]
    # Booleans that broadcast to each tensor of the state, and do not read the step's number. Where
    # they are false a step leaves the state as it is, and once all are, the loop ends.
    condition: Tensor | None

    @property
    def body(self) -> tuple[Tensor, ...]:
        return (*self.next, *self.outputs, *filter(None, [self.condition]))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.initial, *self.state, *self.body)

    @property
    def results(self) -> list[LoopResult]:
        """The final state, and then each output of all steps, along a new first dimension."""
        forms = [(x.dtype, x.shape) for x in self.state]
        forms += [(x.dtype, (self.count, *x.shape)) for x in self.outputs]
        return [LoopResult(*form, self, position) for position, form in enumerate(forms)]


class LoopResult(Tensor):
    loop: Loop
    position: int

    def only_if(self, is_needed: Expr) -> LoopResult:
        """With `is_needed` joined to the loop's condition, so that it cannot hang for nothing."""
        loop, old = self.loop, self.loop.condition
        if old is None or is_needed is TRUE:
            return self
        condition = compute(old.shape, lambda at: load(old, at) & is_needed)
        parts = loop.state, loop.initial, loop.next, loop.outputs, condition
        return Loop(loop.step, loop.count, loop.is_reversed, *parts).results[self.position]


def broadcast_load(tensor: Tensor, index: tuple[Index, ...]) -> Expr:
    own = zip(index[len(index) - len(tensor.shape) :], tensor.shape, strict=True)
    return load(tensor, tuple(ZERO if extent is ONE else at for at, extent in own))


def open_steps(roots: Iterable[Tensor]) -> dict[Tensor, frozenset[StepNumber]]:
    """For each tensor, the step numbers that it depends on, directly or through the state."""
    steps: dict[Tensor, frozenset[StepNumber]] = {}
    for tensor in postorder(roots, inputs_of):
        own = frozenset(x for x in tensor.free if isinstance(x, StepNumber))
        found = own.union(*map(steps.__getitem__, inputs_of(tensor)))
        steps[tensor] = found - {tensor.loop.step} if isinstance(tensor, LoopResult) else found
    return steps


def inputs_outside(
    steps: Mapping[Tensor, frozenset[StepNumber]], running: Collection[StepNumber] = ()
) -> Callable[[Tensor], list[Tensor]]:
    """An `inputs_of` that passes over the bodies of loops, to what they read from outside."""

    def is_inside(tensor: Tensor) -> bool:
        return not steps[tensor].issubset(running)

    def inputs(tensor: Tensor) -> list[Tensor]:
        reached = postorder(inputs_of(tensor), lambda x: inputs_of(x) if is_inside(x) else ())
        return [x for x in reached if not is_inside(x)]

    return inputs
