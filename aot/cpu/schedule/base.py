"""What every CPU schedule is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from aot.cpu.target import Target
from aot.ir.index import Axis, Index, Size
from aot.ir.tensor import make_axes, positions
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.statements import Routine

# How many threads the call may use. It steers the sizes of blocks, and never the order of a sum.
THREADS = Size("thread count")


@dataclass(frozen=True)
class Schedule(ABC):
    """One way to lay work over tasks, loops and lanes."""

    target: Target

    def is_legal(self) -> bool:
        return True

    @property
    def sizes(self) -> Mapping[Size, Index]:
        """What the call works out for it, as in `Routine`."""
        return {}

    @property
    @abstractmethod
    def grid(self) -> Sequence[Index]:
        """How many tasks there are along each dimension. The last runs fastest."""

    @abstractmethod
    def write_task(self, out: Builder, task: Sequence[Index]) -> None: ...

    @property
    @abstractmethod
    def nanoseconds(self) -> Index:
        """Roughly how long one thread takes for all the tasks."""

    @abstractmethod
    def __str__(self) -> str: ...

    def lower(self) -> Routine:
        assert self.is_legal(), self
        out, grid = Builder(), make_axes("task", self.grid)
        self.write_task(out, positions(grid))
        return out.routine(grid, self.sizes)

    def write_serially(self, out: Builder) -> None:
        """All its tasks, within one of another schedule."""
        assert self.is_legal(), self
        with ExitStack() as stack:
            self.write_task(out, [stack.enter_context(out.loop("step", n)) for n in self.grid])


@contextmanager
def loops(out: Builder, place: Placement, axes: Sequence[Axis]) -> Iterator[Placement]:
    """A nest of scalar loops."""
    with ExitStack() as stack:
        for axis in axes:
            place = place.within({axis: stack.enter_context(out.loop("i", place(axis.extent)))})
        yield place
