"""The launches that sort a plan's keys."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from aot.cuda.arguments import Argument, Integer, Multiplier, Shift
from aot.cuda.routes import Dispatch, Launch, Route, Wanted, launch_of
from aot.cuda.sorting import kernels as k
from aot.cuda.toolchain.compile import Compiler
from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, TRUE, Expr, at_least, joined, within
from aot.ir.index import ZERO, Index, Size, as_index, ceil_divide, maximum, minimum, product, total
from aot.ir.kernel import ExternalCall
from aot.ir.node import substitute
from aot.ir.ops import Op
from aot.ir.sort import LONGEST_ROW, KeySort
from aot.ir.tensor import Buffer, temporary

_Sizes = Mapping[Size, Index | int]


class SortDispatch(Dispatch):
    def __init__(self, position: int, call: ExternalCall, sort: KeySort) -> None:
        self.position, self.reads, self.writes = position, call.reads, call.writes
        self._keys, *first = call.reads
        self._kernels = k.Kernels(self._keys.dtype)
        self._rows, self._length = product(self._keys.shape[:-1]), self._keys.shape[-1]
        # The length of the sorted runs before each merge.
        self._runs = [1 << x for x in range(k.TILE_BITS, LONGEST_ROW.bit_length())]
        self._kept = self._length if first else sort.count

    def default_routes(self, compiler: Compiler, wanted: Wanted = bool) -> Iterator[Route]:
        fits = at_least(int(DType.int32.highest) - k.TILE, self._rows)
        routes = (replace(x, condition=x.condition & fits) for x in self._routes())
        return filter(wanted, (x for x in routes if x.condition is not FALSE))

    def _routes(self) -> Iterator[Route]:
        is_short, least = at_least(k.TILE, self._length), k.HELD_BITS
        more = {bits: self._exceeds(1 << bits) for bits in range(least, k.TILE_BITS)}
        width = total([1 << least, *(is_more * (1 << bits) for bits, is_more in more.items())])
        sizes = {k.WIDTH_BITS: total([least, *more.values()]), k.KEPT: self._kept}
        sizes[k.ROWS_IN_A_TILE] = as_index(k.TILE) // width
        yield Route("tiles", (self._launch("sort_tiles", sizes),), is_short, is_short)
        if is_short is not TRUE:
            # Merges go back and forth between two arrays, and the last must end in the keys.
            spans = (within(self._length, run + 1, 2 * run + 1) for run in self._runs[::2])
            yield self._merging(joined(Op.OR, [*spans]), starts_in_spare=True)
            yield self._merging(~is_short, starts_in_spare=False)

    def _exceeds(self, length: int) -> Index:
        """1 or 0."""
        return minimum(maximum(self._length - length, 0), 1)

    def _merging(self, condition: Expr, starts_in_spare: bool) -> Route:
        spare = temporary(self._keys.dtype, "spare", self._rows * self._length)
        splits = temporary(
            DType.int64, "splits", self._rows * ceil_divide(self._length, self._kernels.merged_tile)
        )
        source, target = (spare, self._keys) if starts_in_spare else (self._keys, spare)
        whole: _Sizes = {
            k.WIDTH_BITS: k.TILE_BITS,
            k.ROWS_IN_A_TILE: 1,
            k.KEPT: self._length,
        }
        launches = [self._launch("sort_tiles", whole, target=source)]
        for run in self._runs:
            # A merge that a row is too short for has no blocks.
            if (is_needed := self._exceeds(run)) is not ZERO:
                sizes: _Sizes = {
                    k.RUN: run // self._kernels.merged_tile,
                    k.ROWS: self._rows * is_needed,
                }
                for name in ("find_splits", "merge_runs"):
                    launches.append(self._launch(name, sizes, source, target, splits))
            source, target = target, source
        return Route("tiles and merges", tuple(launches), condition, condition, (spare, splits))

    def _launch(
        self,
        name: str,
        given: _Sizes,
        source: Buffer | None = None,
        target: Buffer | None = None,
        splits: Buffer | None = None,
    ) -> Launch:
        launch, kernels = _stand_in_launch(self._kernels, name), self._kernels
        sizes = {k.ROWS: self._rows, k.LENGTH: self._length} | {
            x: as_index(n) for x, n in given.items()
        }
        buffers = {kernels.source: source or self._keys, kernels.target: target or self._keys}
        buffers |= {self._kernels.splits: splits} if splits else {}

        def actual(argument: Argument) -> Argument:
            if isinstance(argument, Integer):
                return replace(argument, index=substitute(argument.index, sizes))
            if isinstance(argument, Multiplier | Shift):
                return replace(argument, divisor=substitute(argument.divisor, sizes))
            assert isinstance(argument, Buffer)
            return buffers[argument]

        stood_for: dict[Any, Any] = {**sizes}
        stood_for.update(buffers)
        grid = tuple(substitute(extent, sizes) for extent in launch.grid)
        return replace(
            launch,
            arguments=tuple(map(actual, launch.arguments)),
            grid=grid,
            stood_for=stood_for,
        )


@functools.cache
def _stand_in_launch(kernels: k.Kernels, name: str) -> Launch:
    return launch_of(getattr(kernels, name)(), name)
