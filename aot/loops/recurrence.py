"""What a recurrence lowers to on every target. Schedules put their own loops round its step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from aot.ir.control.recurrence import During, Final, Recurrence, recurrence_of
from aot.ir.expr import Expr
from aot.ir.index import Index
from aot.ir.kernel import Kernel, Store
from aot.ir.node import find, replace
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.statements import Write
from aot.loops.tiles import Lane, Local

P = TypeVar("P", bound=Placement)


@dataclass(frozen=True)
class Steps:
    """A kernel's recurrence, and its stores in terms of the state."""

    recurrence: Recurrence
    at_each: tuple[Store, ...]
    at_end: tuple[Store, ...]

    @staticmethod
    def of(kernel: Kernel) -> "Steps":
        recurrence = recurrence_of(kernel)
        assert recurrence
        values = {x: x.value for x in find(During, kernel)}
        finals = {x: recurrence.state[x.position] for x in find(Final, kernel)}
        stores = replace(kernel, {**values, **finals}).stores
        at_each = tuple(store for store in stores if store.axes)
        return Steps(recurrence, at_each, tuple(store for store in stores if not store.axes))

    @property
    def repeated(self) -> list[Expr | Store]:
        """All that a step evaluates."""
        return [*self.recurrence.next, self.recurrence.proceeds, *self.at_each]

    def position(self, taken: Index, count: Index) -> Index:
        """The number of the next step, when `taken` of `count` are done."""
        return count - 1 - taken if self.recurrence.is_reversed else taken

    def begin(
        self, out: Builder, place: P, lanes: Sequence[Lane], values: Sequence[Expr] = ()
    ) -> P:
        """Declares the state, by default the initial one, and computes what no step changes."""
        out.let(*place.invariants(self.repeated))
        values = values or [place(x) for x in self.recurrence.initial]
        variables = out.declare("state", values, lanes)
        return place.within(dict(zip(self.recurrence.state, variables, strict=True)))

    def variables(self, place: Placement) -> list[Local]:
        return [x for x in map(place, self.recurrence.state) if isinstance(x, Local)]

    def take(
        self,
        out: Builder,
        place: Placement,
        lanes: Sequence[Lane],
        writes: Callable[[Sequence[Store], Placement], Sequence[Write]],
    ) -> None:
        """One step. All of it is computed first, as a store may overwrite what it reads."""
        following = out.declare("next", [place(x) for x in self.recurrence.next], lanes)
        out.store(*writes(self.at_each, place))
        out.assign(self.variables(place), following)
