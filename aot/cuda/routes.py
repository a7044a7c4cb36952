"""A route is one way to carry out some of a plan: its launches, and the calls that may take it."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from aot.cuda.arguments import Argument
from aot.cuda.emit.routine import emit
from aot.cuda.nodes import Lowered
from aot.cuda.toolchain.compile import Compilable, Compiler
from aot.ir.control.steps import Control
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Apply, Expr, NonNegative
from aot.ir.index import ONE, Index, Symbol, product
from aot.ir.kernel import Kernel, Plan
from aot.ir.ops import Op
from aot.ir.printer import index_text
from aot.ir.tensor import Buffer, Role, temporary
from aot.loops.statements import Routine


@dataclass(frozen=True)
class Launch:
    source: Compilable
    arguments: tuple[Argument, ...]
    grid: tuple[Index, ...]
    # What a call must prove: a condition on sizes, what divides some, and arrays' alignments.
    condition: Expr
    multiples: Mapping[Index, int]
    aligned: Mapping[Buffer, int]
    # The one target that it is built for, if it is not for all.
    target: str | None = None
    # What the source was printed from. An author's kernel has none.
    routine: Routine | None = None
    # If that names stand-ins: the arrays and sizes that this launch gives them.
    stood_for: Mapping[Buffer | Symbol, Buffer | Index] = field(default_factory=dict)


def launch_of(lowered: Lowered, family: str) -> Launch:
    """`family` becomes a part of the kernel's name."""
    source, arguments = emit(lowered, family)
    grid = (*(axis.extent for axis in lowered.routine.grid), ONE, ONE)[:3]
    # The workspace and the constants are always aligned.
    given = {x: n for x, n in lowered.aligned.items() if x.role in (Role.ARGUMENT, Role.RESULT)}
    needs = lowered.condition, lowered.multiples, given
    return Launch(source, arguments, grid, *needs, lowered.target, lowered.routine)


@dataclass(frozen=True)
class Route:
    schedule: str
    launches: tuple[Launch, ...]
    # The sizes that it is meant for.
    when: Expr
    # Those, and what it needs to be right. Its launches may ask for alignment too.
    condition: Expr
    # The temporaries between its launches.
    scratch: tuple[Buffer, ...] = ()
    # The values of the symbols that its schedule brings in.
    symbols: Mapping[Symbol, Index] = field(default_factory=dict)
    # Pairs that the plan lets a call give as one array, and that this route does not.
    distinct: tuple[tuple[Buffer, Buffer], ...] = ()

    @property
    def target(self) -> str | None:
        return next((launch.target for launch in self.launches if launch.target), None)

    @property
    def depends_on_sizes_alone(self) -> bool:
        """Whether a call's sizes and strides tell that it fits, with no pointer known."""
        return not (self.target or self.distinct or any(x.aligned for x in self.launches))

    def describe(self) -> str:
        """The calls that may take it, in words."""
        needs = [] if self.when is TRUE else [_condition_text(self.when)]
        needs += [f"on {self.target}"] * bool(self.target)
        needs += ["aligned"] * any(launch.aligned for launch in self.launches)
        return ", ".join(needs) or "any size"


def with_descriptor_memory(route: Route, compiler: Compiler) -> Route:
    """With the memory that each block of a kernel needs, if it makes tensor descriptors itself."""
    launches, scratch = [], list(route.scratch)
    for launch in route.launches:
        if size := compiler.compile(launch.source, launch.target).scratch_bytes:
            scratch.append(
                temporary(DType.uint8, f"maps{len(scratch)}", product(launch.grid) * size)
            )
            launch = replace(launch, arguments=(*launch.arguments, scratch[-1]))
        launches.append(launch)
    return replace(route, launches=tuple(launches), scratch=tuple(scratch))


Wanted = Callable[[Route], bool]


class Dispatch(ABC):
    """A point in a call at which it takes the first of some routes that it fits."""

    # That of its first step in the plan.
    position: int
    # What its routes touch, but for their scratch.
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    # A shortcut does the work of so many of the dispatches after it. A call that fits none of its
    # routes goes on to those.
    skips: int = 0
    # So few calls come to it that its most general route is enough.
    is_rare: bool = False

    @abstractmethod
    def default_routes(self, compiler: Compiler, wanted: Wanted = bool) -> Iterator[Route]:
        """In the order that a call tries them. One that is not wanted is not compiled."""

    @property
    def key(self) -> str:
        """A digest of what it computes, for a tuning file."""
        return ""

    @property
    def shape(self) -> tuple[Index, Index]:
        """Two sizes that tell one tuned case from another: its rows, and their length."""
        return ONE, ONE

    def candidates(self, rows: int, length: int) -> Sequence[str]:
        """The schedules that are worth timing at one shape."""
        return ()

    def routes(self, schedule: str, when: Expr, target: str) -> Sequence[Route]:
        """For a candidate. A call may fit none of them."""
        return ()


class KernelDispatch(Dispatch):
    """One kernel of the plan, or a chain of them, for which schedules generate code."""

    def __init__(
        self, position: int, steps: Sequence[Kernel], private: Set[Buffer], plan: Plan
    ) -> None:
        """Its routes do without the private buffers, which the steps pass to each other."""
        self.position, self.steps, self.private, self._plan = position, steps, private, plan
        self.reads = [x for step in steps for x in step.reads if x not in private]
        self.writes = [x for step in steps for x in step.writes if x not in private]
        self._in_place = any(
            plan.may_overlap(written, read)
            for step in steps
            for written, read in itertools.product(step.writes, step.reads)
        )


class ControlDispatch(Dispatch):
    """Where a loop over kernels begins, is tested or ends. The host does that."""

    def __init__(self, position: int, step: Control) -> None:
        self.position, self.step = position, step
        self.reads, self.writes = step.reads, step.writes

    def default_routes(self, compiler: Compiler, wanted: Wanted = bool) -> Iterator[Route]:
        return iter(())


def _condition_text(condition: Expr) -> str:
    if isinstance(condition, Apply):
        parts = [*map(_condition_text, condition.operands)]
        if condition.op is Op.NOT:
            return f"not ({parts[0]})"
        return " and ".join(parts) if condition.op is Op.AND else f"({' or '.join(parts)})"
    assert isinstance(condition, NonNegative)
    larger = Index(tuple(term for term in condition.index.terms if term[1] > 0))
    return f"{index_text(larger - condition.index)} <= {index_text(larger)}"
