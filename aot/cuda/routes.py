"""A route is one way to carry out a plan's step: its launches, and the calls that may take it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from aot.cuda.arguments import Argument
from aot.cuda.compile import Compilable, Compiler
from aot.ir.expr import TRUE, Apply, Expr, NonNegative
from aot.ir.index import ONE, Index, Size
from aot.ir.ops import Op
from aot.ir.printer import index_text
from aot.ir.tensor import Buffer

# How many steps of its loop each part of a split row takes.
STEPS_PER_PART = Size("steps per part")


@dataclass(frozen=True)
class Launch:
    source: Compilable
    arguments: tuple[Argument, ...]
    grid: tuple[Index, Index, Index]
    # What a call must prove: a condition on sizes, what divides some, and arrays' alignments.
    condition: Expr
    multiples: Mapping[Index, int]
    aligned: Mapping[Buffer, int]


@dataclass(frozen=True)
class Route:
    schedule: str
    launches: tuple[Launch, ...]
    # The sizes that it is meant for.
    when: Expr
    # Those, and what it needs to be right. Its launches may ask for alignment too.
    condition: Expr
    # For a split: the partial results, and the value of STEPS_PER_PART.
    scratch: tuple[Buffer, ...] = ()
    steps_per_part: Index = ONE
    # The one target that it is built for, if it is not for all.
    target: str | None = None
    # The steps that it carries out, from its own on.
    covers: int = 1
    # Pairs that the plan lets a call give as one array, and that this route does not.
    distinct: tuple[tuple[Buffer, Buffer], ...] = ()

    def describe(self) -> str:
        """The calls that may take it, in words."""
        needs = [] if self.when is TRUE else [_condition_text(self.when)]
        needs += [f"on {self.target}"] * bool(self.target)
        needs += ["aligned"] * any(launch.aligned for launch in self.launches)
        return ", ".join(needs) or "any size"


Wanted = Callable[[Route], bool]


class Step(ABC):
    """A kernel of a plan: one that fusion made, or the author's own."""

    # In the plan.
    position: int

    @property
    @abstractmethod
    def key(self) -> str:
        """A digest of what it computes."""

    @property
    @abstractmethod
    def shape(self) -> tuple[Index, Index]:
        """Two sizes that tell one tuned case from another: its rows, and their length."""

    @abstractmethod
    def default_routes(self, compiler: Compiler, wanted: Wanted = bool) -> Iterator[Route]:
        """In the order that a call tries them. One that is not wanted is not compiled."""

    def joint_routes(self, compiler: Compiler, wanted: Wanted = bool) -> Iterator[Route]:
        """Those that carry out the next step too. A call tries them before all others."""
        return iter(())

    @abstractmethod
    def candidates(self, rows: int, length: int) -> Sequence[str]:
        """The schedules that are worth timing at one shape."""

    @abstractmethod
    def routes(self, schedule: str, when: Expr, target: str) -> Sequence[Route]:
        """For a candidate. A call may fit none of them."""


def _condition_text(condition: Expr) -> str:
    if isinstance(condition, Apply):
        parts = map(_condition_text, condition.operands)
        return " and ".join(parts) if condition.op is Op.AND else f"({' or '.join(parts)})"
    assert isinstance(condition, NonNegative)
    larger = Index(tuple(term for term in condition.index.terms if term[1] > 0))
    return f"{index_text(larger - condition.index)} <= {index_text(larger)}"
