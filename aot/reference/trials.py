"""The calls that check one variant: their sizes, values and layouts."""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, Const
from aot.ir.index import Index, Size, evaluate
from aot.ir.node import find, substitute
from aot.ir.reduce import Fold
from aot.ir.tensor import LEADING, is_external, is_sorted
from aot.manifest.forms import Form, leading_sizes
from aot.manifest.model import ArrayType
from aot.manifest.signature import named_integers
from aot.reference.costs import Costs
from aot.reference.forms import form_symbols, gradients_of, in_form
from aot.reference.interpret import constant_value
from aot.reference.schedules import Schedule, sizes_reaching
from aot.trace.hard_values import KINDS, MODERATE, hard_values, moderate_limit
from aot.trace.model import TracedOp, Variant
from aot.trace.samples import (
    array_shape,
    draw,
    example_reals,
    halved,
    sample_arguments,
    shrunk,
    variant_sizes,
)
from aot.trace.sizes.conditions import Sizes, is_met

# From the last size back: past two vectors of any tier with a tail, then short odd ones.
_RAGGED = (147, 19, 3, 5, 2)
_SMALL_ELEMENTS = 1 << 15
_THREADED_ELEMENTS = 1 << 17
_MOST_ELEMENTS = 1 << 21
# A variant whose every call costs more is not run.
MOST_COST = 1 << 26
# For all calls on hard values, in elements that eager's ops give. Starting one op costs as many as
_HARD_WORK, _OP_OVERHEAD = 1 << 24, 1 << 11
# An op with more weights gets few calls, and no hard values, which take dozens of eager runs.
_MODEL_WEIGHTS = 1 << 24
_MOST_CAPTURED_LANDMARKS = 64


@dataclass(frozen=True)
class HardValues:
    # The extents that a row spans. Each row holds one kind of value, from the `first` on.
    row: frozenset[Index] = frozenset()
    first: int = 0
    # Whether each array's elements are then put in an order of its own.
    shuffled: bool = False


@dataclass(frozen=True)
class Trial:
    sizes: Mapping[str, int]
    hard: HardValues | None = None
    # Besides contiguous arrays.
    padded: bool = False
    transposed: bool = False


class Trials:
    """Its calls all have one form: by default, the one that the variant was traced in."""

    def __init__(self, traced: TracedOp, variant: Variant, form: Form | None = None) -> None:
        self.variant = variant
        self.form = form or variant.form
        self._traced = traced
        self._in_form = in_form(traced, variant, self.form)
        self._symbols = form_symbols(self.form, traced.declaration.args)
        self._declaration = self.form.declared(traced.declaration)
        self._tensors = variant.program.tensors()
        self._folds = find(Fold, *self._tensors)
        declared = self._declaration.args
        self._arrays = {
            name: x
            for name, x in declared.items()
            if isinstance(x, ArrayType) and name not in variant.absent
        }
        self._names = [name for name, x in named_integers(declared).items() if isinstance(x, Size)]
        self._found: dict[Schedule, Sizes | None] = {}
        self._schedules: dict[Hashable, Schedule] = {}
        self._is_reached = functools.cache(
            lambda schedule, padded, *sizes: schedule.is_reached(dict(sizes), padded)
        )
        self._ragged = self._from_the_last(_RAGGED)
        self.costs = Costs(variant.program, self._symbols)
        self.cost = self.costs.peak
        self.is_model = self.costs.weights > _MODEL_WEIGHTS
        self._gradients = gradients_of(traced, variant)
        programs = (variant, *(x for group in self._gradients.values() for x in group))
        self._checked_integers = {
            substitute(integer, self._symbols)
            for x in programs
            if x.form in (Form(), self.form)
            for integer in x.checked_integers
        }

    def is_too_large(self) -> bool:
        return self._fit(self._ragged) is not None and not self.plain

    def is_telling(self, trial: Trial) -> bool:
        """An empty call runs no loop, which is enough only if the variant serves no other."""
        return 0 not in trial.sizes.values() or all(0 in x.sizes.values() for x in self.plain)

    def omissions(self, trial: Trial) -> list[frozenset[str]]:
        """The sets of cotangents to leave out, none among them, with which the gradient serves it.

        A gradient may refuse a form that the op takes.
        """
        return [
            left_out
            for left_out, gradients in self._gradients.items()
            if self.form == Form()
            or any(is_met(substitute(x.applies, self._symbols), trial.sizes) for x in gradients)
        ]

    def reaches(self, schedule: Schedule, trial: Trial, padded: bool) -> bool:
        return bool(self._is_reached(self._localised(schedule), padded, *trial.sizes.items()))

    @functools.cached_property
    def plain(self) -> list[Trial]:
        """Ordinary values, at sizes that reach empty arrays, tails and threads."""
        found: list[Sizes] = []
        for wish in self._wishes():
            sizes = self._affordable(wish, _MOST_ELEMENTS)
            if sizes is not None and sizes not in found and self.cost(sizes) <= MOST_COST:
                found.append(sizes)
        return [
            Trial(sizes, padded=at < 2 and is_cheap, transposed=at == 0 and is_cheap)
            for at, sizes in enumerate(found)
            for is_cheap in [self.cost(sizes) <= _MOST_ELEMENTS]
        ]

    def hard(self) -> Iterator[Trial]:
        """Every kind of value along each reduction, as far as the op's size allows."""
        work = 0
        for trial in self._hard() if self.plain and self._arrays and not self.is_model else ():
            cost = self.cost(trial.sizes)
            if cost <= _MOST_ELEMENTS and work < _HARD_WORK:
                work += len(self._tensors) * (cost + _OP_OVERHEAD)
                yield trial

    def with_leading_dimensions(
        self, flat: "Trials", schedule: Schedule | None = None
    ) -> Iterator[Trial]:
        """A `...` has a stride for each of three parts, which one dimension would not show.

        These must be the trials of that rank. The `flat` ones know sizes that reach the schedule.
        """
        start = flat._sizes_for(schedule) if schedule else flat._ragged | {LEADING.name: 12}
        if start is None:
            return
        # A schedule's condition may be on the whole, or on the last part.
        for last in (max(-(-start[LEADING.name] // 4), 2), start[LEADING.name]):
            sizes = self._fit(start | leading_sizes([2, 2, last]))
            if sizes is not None and self.cost(sizes) <= _MOST_ELEMENTS:
                trial = Trial(sizes, padded=True)
                if schedule is None or self.reaches(schedule, trial, padded=True):
                    yield trial
                    return

    def reaching(self, schedule: Schedule) -> Iterator[Trial]:
        if (sizes := self._sizes_for(schedule)) is not None:
            yield Trial(sizes, padded=True)

    def hard_reaching(self, schedule: Schedule) -> Iterator[Trial]:
        """Schedules differ in how they reduce, so only such code needs hard values of its own."""
        sizes = self._sizes_for(schedule) if self._rows and not self.is_model else None
        if sizes is not None and len(self._tensors) * self.cost(sizes) <= _HARD_WORK:
            yield Trial(sizes, HardValues(self._rows[0]), padded=True)

    def _sizes_for(self, schedule: Schedule) -> Sizes | None:
        if (ours := self._localised(schedule)) not in self._found:
            start = self._affordable(self._ragged, _SMALL_ELEMENTS)
            self._found[ours] = (
                None
                if start is None
                else sizes_reaching(ours, start, self._fit, self.cost, 4 * _MOST_ELEMENTS)
            )
        return self._found[ours]

    def _localised(self, schedule: Schedule) -> Schedule:
        """One stands for all that the same calls reach, as those of a model's equal layers."""
        if (key := (id(schedule.variant), schedule.condition)) not in self._schedules:
            self._schedules[key] = schedule.in_form(self.form, self._traced.declaration.args)
        return self._schedules[key]

    def arguments(self, trial: Trial, seed: int, hard_integers: bool = True) -> dict[str, Any]:
        drawn = None
        if trial.hard:
            drawn = functools.partial(self._draw_hard, trial.hard, trial.sizes, hard_integers)
        return sample_arguments(self._traced, self._in_form, trial.sizes, "cpu", seed, drawn)

    def _from_the_last(self, sizes: Sequence[int]) -> Sizes:
        names = reversed(self._names)
        return {name: sizes[min(at, len(sizes) - 1)] for at, name in enumerate(names)}

    def _fit(self, wish: Mapping[str, int]) -> Sizes | None:
        """Sizes at which the variant takes the call, and no `int` that it makes is past int64."""
        if self._in_form.condition is FALSE:
            return None
        fit, most = (
            functools.partial(variant_sizes, self._traced, self._in_form),
            DType.int64.highest,
        )
        sizes = fit(wish)
        if sizes is not None and self._largest_integer(sizes) > most:
            sizes = fit(halved(sizes, self._largest_integer, int(most)))
        return sizes if sizes is None or self._largest_integer(sizes) <= most else None

    def _largest_integer(self, sizes: Mapping[str, int]) -> int:
        return max(
            (abs(evaluate(x, sizes)) for x in find(Index, *self._checked_integers)), default=0
        )

    def _affordable(self, wish: Mapping[str, int], limit: int) -> Sizes | None:
        sizes = self._fit(wish)
        if sizes is not None and self.cost(sizes) > limit:
            return self._fit(halved(sizes, self.cost, limit))
        return sizes

    def _wishes(self) -> Iterator[Mapping[str, int]]:
        declaration, names = self._declaration, self._names
        yield self._ragged
        if self.is_model:
            yield from (self._ragged | dict(typical) for typical in declaration.sizes)
            yield dict.fromkeys(names, 1)
            yield from (self._ragged | {name: 0} for name in names[:1])
            return
        yield dict(zip(names, self._ragged.values(), strict=True))
        yield dict.fromkeys(names, 1)
        for name in (*names[:1], *names[-1:]):
            yield self._ragged | {name: 0}
        large = {name: round(_THREADED_ELEMENTS ** (1 / len(names))) | 1 for name in names}
        yield shrunk(declaration, large, 2 * _THREADED_ELEMENTS)
        for typical in declaration.sizes[:1]:
            yield shrunk(declaration, self._ragged | dict(typical), _SMALL_ELEMENTS)

    def _hard(self) -> Iterator[Trial]:
        roomy = self._from_the_last((83, KINDS | 1, 3, 2) if len(self._names) > 1 else (1171,))
        sizes = self._affordable(roomy, _SMALL_ELEMENTS)
        if sizes is None:
            return
        by_row = [*self._by_row(sizes)]
        yield from by_row[:1]
        yield Trial(sizes, HardValues())
        yield Trial(sizes, HardValues(shuffled=True))
        yield from by_row[1:]

    def _by_row(self, roomy: Sizes) -> Iterator[Trial]:
        """Where one call has too few rows for every kind, more and smaller calls follow."""
        for row in self._rows:
            sizes = roomy
            if self._row_count(row, sizes) == 1:
                sizes = self._affordable(roomy, _SMALL_ELEMENTS // 32) or roomy
            for first in range(0, KINDS, max(self._row_count(row, sizes), 1)):
                yield Trial(sizes, HardValues(row, first), padded=not first)

    @functools.cached_property
    def _rows(self) -> list[frozenset[Index]]:
        """The arguments' extents that each of the first reductions spans, and that all do."""
        extents = {x.extent for array in self._arrays.values() for x in array.dimensions}
        rows = [
            frozenset(
                extent
                for extent in extents
                for axis in fold.axes
                for spanned in [substitute(axis.extent, self._symbols)]
                if extent is spanned or not extent.free.isdisjoint(spanned.free)
            )
            for fold in self._folds
        ]
        if self._calls_own_code or any(
            map(is_sorted, self._tensors)
        ):  # most likely along the last dimension
            rows += [frozenset(x.extent for x in y.dimensions[-1:]) for y in self._arrays.values()]
        distinct = [row for row in dict.fromkeys(rows) if row]
        return (
            list(dict.fromkeys([*distinct[:2], frozenset().union(*distinct)])) if distinct else []
        )

    def _row_count(self, row: frozenset[Index], sizes: Mapping[str, int]) -> int:
        """Of the largest argument."""
        largest = max(self._arrays.values(), key=lambda x: math.prod(array_shape(x, sizes)))
        return _rows_in(largest, row, sizes)

    @functools.cached_property
    def _calls_own_code(self) -> bool:
        # Even in a variant that has no launch, since an earlier one may take its calls.
        has_launcher = bool(self._traced.declaration.cuda_function)
        return has_launcher or any(map(is_external, self._tensors))

    def _draw_hard(
        self,
        hard: HardValues,
        sizes: Mapping[str, int],
        hard_integers: bool,
        shape: Sequence[int],
        dtype: DType,
        bounds: tuple[float, float] | None,
        generator: torch.Generator,
        declared: ArrayType,
    ) -> torch.Tensor:
        # One NaN among a norm's weights would leave nothing to compare in any row.
        is_shared = _rows_in(declared, hard.row, sizes) == 1 < self._row_count(hard.row, sizes)
        if is_shared or (dtype.is_integer and bounds is None and not hard_integers):
            return draw(shape, dtype, bounds, generator)
        limit = None
        if self._traced.has_own_combiner:
            limit = moderate_limit(dtype)
        elif dtype.is_float and (self._calls_own_code or (hard.shuffled and self._folds)):
            limit = MODERATE
        along = [dim for dim, x in enumerate(declared.dimensions) if x.extent in hard.row]
        landmarks = [*self._constants, *(size for size in sizes.values() if dtype.is_integer)]
        values = hard_values(
            shape, dtype, generator, bounds,
            along=along, first=hard.first, landmarks=landmarks, limit=limit,
        )  # fmt: skip
        if hard.shuffled:
            return values.flatten()[torch.randperm(values.numel(), generator=generator)].view(shape)
        return values

    @functools.cached_property
    def _constants(self) -> list[float]:
        """The program's own, its float arguments, and those of the small tensors it captures."""
        combined = [result for fold in self._folds for result in fold.combiner.results]
        values = [x.value for x in find(Const, *self._tensors, *combined)]
        values += example_reals(self._traced.declaration, self._traced.defaults).values()
        for buffer, weight in (weights := self.variant.program.constants).items():
            if len(weight.data) <= _MOST_CAPTURED_LANDMARKS * buffer.dtype.itemsize:
                values += constant_value(buffer, weights).flatten().tolist()
        return sorted({x for x in values if abs(x) < 1e30})


def _rows_in(array: ArrayType, row: frozenset[Index], sizes: Mapping[str, int]) -> int:
    return math.prod(evaluate(x.extent, sizes) for x in array.dimensions if x.extent not in row)
