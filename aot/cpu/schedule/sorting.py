"""The schedules of a sort of keys. `include/sorting/` has the routines behind its statements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aot.cpu.nodes import SortRanks, SplitKeys, Vectors
from aot.cpu.schedule.base import THREADS, Schedule
from aot.cpu.schedule.variants import Variant
from aot.cpu.target import Target
from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, TRUE, at_least, index_value, load, select
from aot.ir.index import ZERO, Index, Indirect, Size, as_index, minimum, product
from aot.ir.sort import KeySort
from aot.ir.tensor import Buffer, temporary
from aot.loops.builder import Builder
from aot.loops.statements import Statement

# A long row is split so many times over, and its parts are sorted side by side.
_LEVELS = 5
_PARTS = 1 << _LEVELS
_LONG_ROW = 1 << 16
_THREADS = Size("sorting threads")


def sort_variants(sort: KeySort, operands: Sequence[Buffer], target: Target) -> list[Variant]:
    keys, *first = operands
    by_rows = _SortRows(target, keys, first[0] if first else None, sort.count)
    is_long = at_least(by_rows.length, _LONG_ROW) & at_least(target.few_tasks - 1, by_rows.rows)
    variants = [Variant("a row to a task", TRUE, (by_rows,))]
    if sort.count is by_rows.length and is_long is not FALSE:
        splits = (_SplitParts(target, keys, level) for level in range(_LEVELS))
        variants.insert(0, Variant("in parts", is_long, (*splits, _SortParts(target, keys))))
    return variants


def _run(out: Builder, statement: Statement) -> None:
    """Its indices hold loaded values, which need a width."""
    out.add(Vectors((statement,), 1, DType.int64.itemsize))


@dataclass(frozen=True)
class _OnRows(Schedule):
    keys: Buffer

    @property
    def rows(self) -> Index:
        return product(self.keys.shape[:-1])

    @property
    def length(self) -> Index:
        return self.keys.shape[-1]

    @property
    def nanoseconds(self) -> Index:
        return self.rows * self.length * self.keys.dtype.itemsize * 24 // self.target.register_bytes

    @property
    def _splits(self) -> Buffer:
        """Where each part of each row starts, but the first."""
        return temporary(DType.int64, "splits", self.rows * _PARTS)

    def _start_of(self, row: Index, part: Index) -> Index:
        is_first, is_past = at_least(0, part), at_least(part, _PARTS)
        split = load(self._splits, (row * _PARTS + part,), ~is_first & ~is_past)
        start = select(is_first, 0, select(is_past, index_value(self.length), split))
        return as_index(Indirect(start, self.length + 1))


@dataclass(frozen=True)
class _SortRows(_OnRows):
    first: Buffer | None
    count: Index

    @property
    def grid(self) -> Sequence[Index]:
        return [self.rows]

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        (row,) = task
        first = (
            as_index(Indirect(load(self.first, (row,)), self.length + 1)) if self.first else ZERO
        )
        _run(out, SortRanks(self.keys, row * self.length, self.length, first, first + self.count))

    def __str__(self) -> str:
        return "quicksort of each row"


@dataclass(frozen=True)
class _SplitParts(_OnRows):
    level: int

    @property
    def grid(self) -> Sequence[Index]:
        return [self.rows, as_index(1 << self.level)]

    @property
    def sizes(self) -> Mapping[Size, Index]:
        return {_THREADS: as_index(THREADS)}

    @property
    def nanoseconds(self) -> Index:
        return super().nanoseconds // 12

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        (row, piece), span = task, _PARTS >> self.level
        start, end = self._start_of(row, piece * span), self._start_of(row, (piece + 1) * span)
        middle = row * _PARTS + piece * span + span // 2
        # One thread leaves the row whole, as its own recursion makes better use of the cache.
        start += (end - start) * (1 - minimum(_THREADS - 1, 1))
        _run(out, SplitKeys(self.keys, row * self.length, start, end, self._splits, middle))

    def __str__(self) -> str:
        return f"each row into {2 << self.level} parts"


@dataclass(frozen=True)
class _SortParts(_OnRows):
    @property
    def grid(self) -> Sequence[Index]:
        return [self.rows, as_index(_PARTS)]

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        row, part = task
        start, end = self._start_of(row, part), self._start_of(row, part + 1)
        _run(out, SortRanks(self.keys, row * self.length + start, end - start, ZERO, end - start))

    def __str__(self) -> str:
        return "quicksort of each part"
