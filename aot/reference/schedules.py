"""Which of an op's pieces of code a call reaches, and sizes that reach the others."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from aot.ir.expr import Expr
from aot.ir.index import Index, Quotient, Size, Symbol, evaluate
from aot.ir.layout import memory_shape, stride_symbols
from aot.ir.node import find, substitute, walk
from aot.ir.tensor import LEADING, LEADING_PARTS, Buffer, Role
from aot.manifest.forms import Args, Form
from aot.reference.forms import form_symbols, is_gradient_of
from aot.reference.layouts import padded_strides, swapped_strides
from aot.trace.model import Variant
from aot.trace.sizes.conditions import Sizes, conjuncts, is_met

# Past one vector or one step, and a multiple of neither.
_PLAIN_SIZES = (1, 3, 19, 37, 147)
_CANDIDATES = 8
# For a condition that needs many sizes to be moderately large.
_MIDDLING_SIZES, _MOST_FREE = (3, 19, 43, 147), 6


@dataclass(frozen=True, eq=False)
class Schedule:
    """One way to run one kernel of a variant, or of a variant of the gradient."""

    label: str
    variant: Variant
    is_gradient: bool
    # The cotangents that it does without.
    left_out: frozenset[str]
    # On sizes and strides. It holds for just the calls that run this code.
    condition: Expr
    # As in the variant's plan.
    dense_ranks: Mapping[Buffer, int]
    # The argument that it reads with its last two dimensions swapped in memory.
    swapped: Buffer | None = None
    # Of the calls that `is_reached` is asked about.
    form: Form = Form()  # noqa: RUF009

    def belongs_to(self, variant: Variant) -> bool:
        """Whether calls of this forward variant may reach it."""
        if self.is_gradient:
            return is_gradient_of(self.variant, variant, self.left_out)
        return self.variant is variant

    def in_form(self, form: Form, args: Args) -> "Schedule":
        """For calls of this form, with its variant's condition added to its own."""
        condition = substitute(self.condition & self.variant.applies, form_symbols(form, args))
        return replace(self, condition=condition, form=form)

    def is_reached(self, sizes: Mapping[str, int], padded: bool) -> bool:
        """By contiguous or padded (and swapped) arrays. Ask a schedule that `in_form` gave."""
        run = [n for x in self.form.run if (n := _extent(x, sizes)) != 1]
        # The runtime copies an array whose `...` has more strides than parts.
        is_copied = len(run) > len(LEADING_PARTS)
        parts = [1, 1, 1, *(run if padded and not is_copied else [math.prod(run)])]
        values = {**sizes, **{x.name: n for x, n in zip(LEADING_PARTS, parts[-3:], strict=True)}}
        on_sizes, on_strides = self._parts
        if not all(is_met(part, values) for part in on_sizes):
            return False
        for array, shape, strides in self._arrays:
            # Autograd gives a gradient no `out=`.
            is_new = self.is_gradient and array.role is Role.RESULT
            is_dense = not padded or is_new or (is_copied and array.leading is not None)
            extents = [evaluate(x, values) for x in shape]
            is_swapped = array is self.swapped and not is_dense
            steps = (
                swapped_strides(extents)
                if is_swapped
                else self._strides(array, extents, int(not is_dense))
            )
            values |= {x.name: step for x, step in zip(strides, steps, strict=True)}
        return all(is_met(part, values) for part in on_strides)

    def _strides(self, array: Buffer, extents: list[int], gap: int) -> list[int]:
        """A `B|1` at 1 has stride 0, unless it must be dense: then the runtime copies it."""
        dense_rank = self.dense_ranks[array]
        narrow = {
            dim + (len(LEADING_PARTS) - 1) * (array.leading is not None and dim > array.leading)
            for name, dim in self.form.narrow
            if name == array.name
        }
        if any(dim >= len(extents) - dense_rank for dim in narrow):
            return padded_strides(extents, dense_rank, 0)
        given = [1 if dim in narrow else extent for dim, extent in enumerate(extents)]
        steps = padded_strides(given, dense_rank, gap)
        return [0 if dim in narrow else step for dim, step in enumerate(steps)]

    @functools.cached_property
    def _arrays(self) -> list[tuple[Buffer, tuple[Index, ...], tuple[Symbol, ...]]]:
        """Those whose strides the condition reads, with their shapes in memory."""
        every = ((x, memory_shape(x), stride_symbols(x)) for x in self.dense_ranks)
        return [array for array in every if not self.condition.free.isdisjoint(array[2])]

    @functools.cached_property
    def _parts(self) -> tuple[list[Expr], list[Expr]]:
        """Of the condition: those on sizes alone, which are quicker to test, and the others."""
        strides = {stride for *_, symbols in self._arrays for stride in symbols}
        parts = conjuncts(self.condition)
        on_sizes = [part for part in parts if part.free.isdisjoint(strides)]
        return on_sizes, [part for part in parts if part not in on_sizes]


def _extent(extent: Index, sizes: Mapping[str, int]) -> int:
    """An op with no `...` has no such size."""
    return evaluate(extent, {LEADING.name: 1, **sizes})


def sizes_reaching(
    schedule: Schedule,
    start: Mapping[str, int],
    fit: Callable[[Mapping[str, int]], Sizes | None],
    cost: Callable[[Mapping[str, int]], int],
    most_cost: int,
) -> Sizes | None:
    """Cheap sizes, just past the condition's own thresholds. `fit` makes the op accept them."""

    def reaches(sizes: Mapping[str, int]) -> bool:
        layouts = (schedule.is_reached(sizes, padded) for padded in (False, True))
        return cost(sizes) <= most_cost and any(layouts)

    def awkwardness(sizes: Mapping[str, int]) -> int:
        """A size of 1 hides a wrong stride, and small calls all cost the same."""
        return max(cost(sizes), 1 << 12) << 3 * sum(size == 1 for size in sizes.values())

    for wishes in _changed(schedule, start):
        found = sorted(filter(reaches, wishes), key=awkwardness)[:_CANDIDATES]
        if sizes := next((x for x in map(fit, found) if x is not None and reaches(x)), None):
            return sizes
    return None


def _changed(schedule: Schedule, start: Mapping[str, int]) -> Iterator[Iterator[Sizes]]:
    """With no size changed, then one, then two, then all. The rest are as given, or short."""
    condition = schedule.condition
    names = {x.name for x in walk(condition) if isinstance(x, Size)}
    if any(x.name in names for x in LEADING_PARTS):
        names |= {x.name for x in find(Size, *schedule.form.run)}
    free = [name for name in start if name in names]
    thresholds = {abs(n) for x in find(Index, condition) for _, n in x.terms}
    short = {name: min(size, 3) if name in free else size for name, size in start.items()}
    # A threshold may bound a product, whose other sizes are then 3.
    past = {n // 3**others + 37 for n in thresholds if n > 64 for others in range(len(free))}
    # A condition may ask for just one part of a divisor's length, or for two.
    divisors = (n for x in find(Quotient, condition) for _, n in x.divisor.terms if n > 64)
    past |= {size for n in divisors for size in (n + 1, 2 * n + 37)}
    values = sorted(
        {*_PLAIN_SIZES, *past, *(n + step for n in thresholds for step in (-1, 0) if 1 < n <= 64)}
    )
    for count in range(3):
        yield (
            {**base, **dict(zip(chosen, sizes, strict=True))}
            for base in ((start, short) if count < 2 else (short,))
            for chosen in itertools.combinations(free, count)
            for sizes in itertools.product(values, repeat=count)
        )
    if len(free) <= _MOST_FREE:
        every = itertools.product(_MIDDLING_SIZES, repeat=len(free))
        yield ({**short, **dict(zip(free, sizes, strict=True))} for sizes in every)
