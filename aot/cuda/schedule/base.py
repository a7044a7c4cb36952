"""What all schedules of a block share: the shape of its tile, its text, and its stores."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from aot.cuda.nodes import Lowered, PipelinedFor, Pipelining, write
from aot.cuda.schedule import access, width
from aot.cuda.schedule.lanes import Cover, Run, Tile, Vectors, run_of
from aot.cuda.schedule.vectors import AlongFastLanes
from aot.ir.expr import FALSE, TRUE, Expr, const
from aot.ir.index import Axis, Index, IndexLike, Indirect, as_index, product, unravel
from aot.ir.kernel import Kernel, Store, combined
from aot.ir.node import Node, find
from aot.ir.reduce import combiner, elementary
from aot.loops.builder import Builder
from aot.loops.statements import Barrier, Write
from aot.loops.tiles import lanes_of

MAX_WARPS = 32
# In the order of a schedule's text, which tuning files hold.
FLAGS = ("resident", "peeled", "split", "joint", "words", "stacked", "dense", "wide", "magic_zero")


@dataclass(frozen=True)
class Schedule(ABC):
    """A block works on a tile of `slow` x `fast` x `vector` points at a time."""

    name: ClassVar[str]

    slow: int = 1
    fast: int = 128
    # The elements in one load or store. More than one needs alignment, which the call must prove.
    vector: int = 1
    warps: int = 4
    # How many tiles a block has on their way at once.
    unroll: int = 1
    _: dataclasses.KW_ONLY
    # Every array is contiguous.
    dense: bool = False
    # Indices are 64 bits wide.
    wide: bool = False

    @abstractmethod
    def is_legal(self, kernel: Kernel) -> bool:
        """Whether it can run an addressed kernel at some sizes."""

    @abstractmethod
    def lower(self, kernel: Kernel, in_place: bool) -> Lowered:
        """`in_place` says that the kernel may read memory that it writes."""

    def relieved(self) -> Iterator[Schedule]:
        """What to try in turn for the same calls, if it runs out of registers."""
        threads = self.slow * self.fast
        if threads > 32 * self.warps:
            yield dataclasses.replace(self, warps=min(threads // 32, 8))

    def has(self, flag: str) -> bool:
        return bool(getattr(self, flag, False))

    def __str__(self) -> str:
        words = [self.name, f"{self.slow}x{self.fast}x{self.vector}", f"warps={self.warps}"]
        words += [f"unroll={self.unroll}"] * (self.unroll > 1)
        return " ".join([*words, *filter(self.has, FLAGS)])


class BlockBuilder(Builder):
    """Writes the routine that each block of a launch runs."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = as_index(1)

    def grid(self, *counts: IndexLike) -> Sequence[Index]:
        """Has one block for each tuple of numbers below the counts, and gives this block's."""
        self.blocks = product(counts)
        return unravel(self.block, counts)

    @property
    def block(self) -> Axis:
        return Axis("block", self.blocks)

    @contextmanager
    def pipelined(
        self, prefix: str, extent: IndexLike, stages: int, is_flattened: bool = False
    ) -> Iterator[Index]:
        axis, how = Axis(self.fresh(prefix), as_index(extent)), Pipelining(stages, is_flattened)
        with self.nested(lambda body: [PipelinedFor(body, axis, 1, how)]):
            yield as_index(axis)

    def hold(self, values: Sequence[Expr]) -> tuple[Expr, ...]:
        """The values as they are here, whatever is stored or assigned later."""
        return tuple(self.declare("value", [x], lanes_of(x))[0] for x in values)


class Block(BlockBuilder):
    """Lowers one kernel by one schedule."""

    def __init__(
        self, kernel: Kernel, schedule: Schedule, in_place: bool, fast: Vectors | None = None
    ) -> None:
        super().__init__()
        self.kernel, self._schedule, self._in_place = kernel, schedule, in_place
        self.slow = Vectors.along("slow", schedule.slow)
        self.fast = fast or Vectors.along("fast", schedule.fast, schedule.vector)
        self.vectorizer = AlongFastLanes(self.fast)
        self.condition: Expr = TRUE

    def lowered(self) -> Lowered:
        schedule, vectorizer = self._schedule, self.vectorizer
        routine, condition = vectorizer(self.routine([self.block])), self.condition
        if not schedule.wide:
            by_rows = vectorizer.has_wide_rows
            indices = [
                *width.dividends(routine),
                *(width.narrow_offsets(routine) if by_rows else ()),
            ]
            condition &= width.fits_32_bits(self.kernel, not by_rows, indices)
        needs = condition, vectorizer.multiples, vectorizer.aligned
        return Lowered(routine, schedule.warps, 64 if schedule.wide else 32, *needs)

    def grid_over(self, axes: Sequence[Axis], *counts: Index) -> tuple[Cover, Sequence[Index]]:
        """Gives each block one point of the axes, and one number below each count."""
        at = self.grid(*(axis.extent for axis in axes), *counts)
        return Cover(dict(zip(axes, at[: len(axes)], strict=True))), at[len(axes) :]

    def outer_run(self, without: Sequence[Axis] = ()) -> Run:
        fastest = access.fastest_outer(self.kernel)
        axes = [axis for axis in self.kernel.outer if axis not in without]
        return run_of(sorted(axes, key=lambda axis: axis is fastest))

    def aligned(
        self, run: Run, vectors: Vectors, first: Index, guard: Index | None = None
    ) -> Cover:
        """As `Run.aligned`, with its condition left to the call."""
        if vectors.size > 1 and not (
            run.axes and self.vectorizer.require_multiple(run.extents[-1], vectors.size)
        ):
            self.condition = FALSE
        return run.aligned(vectors, first, guard)

    def load_first(self, values: Sequence[Expr], tiles: Sequence[Tile]) -> None:
        """Triton keeps loads in order, so all are issued before the first is waited for."""
        self.let(*(tile(load) for load in access.plain_loads(values) for tile in tiles))

    def barrier(self) -> None:
        """Several threads may load an element that one of them then stores."""
        if self._in_place:
            self.add(Barrier())

    def store_tiles(
        self, stores: Sequence[Store], tiles: Sequence[Tile], after_loads: bool = False
    ) -> None:
        self.load_first([store.value for store in stores], tiles)
        writes = [placed_write(store, tile) for tile in tiles for store in stores]
        self.let(*_inputs(writes))
        if after_loads or len(stores) > 1:
            self.barrier()
        self.store(*writes)


def placed_write(store: Store, tile: Tile) -> Write:
    parts = store.buffer, tile(store.index[0]), tile(store.value), tile(store.mask) & tile.inside
    if (op := store.combine) is None:
        return write(*parts)
    dtype = store.buffer.dtype
    identity = const(elementary(op, dtype.widened).identity[0].value, dtype)
    return Write(*parts, tile.lanes, combiner([identity], lambda a, b: (combined(op, *a, *b),)))


def _inputs(writes: Iterable[Write]) -> Iterator[Node]:
    """All that may load."""
    for each in writes:
        yield from (each.value, each.mask, *(x.value for x in find(Indirect, each.offset)))
