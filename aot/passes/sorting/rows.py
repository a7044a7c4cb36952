"""The ways to find some ranks of each row, given a sort of integer keys."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Const, Expr, Tensor, apply, at_least, cast, index_value, load, select
from aot.ir.index import ONE, ZERO, Index, Indirect, as_index, minimum
from aot.ir.networks import merge_exchange
from aot.ir.ops import Op
from aot.ir.reduce import Reduce, elementary
from aot.ir.sort import KeySort
from aot.ir.tensor import Call, Computed, Returned, compute, make_axes, positions
from aot.passes.sorting.keys import Keys, low_word, paired, sortable

Position = tuple[Index, ...]
# The value at a position, which only has to be right where a mask holds.
Elements = Callable[[Position, Expr], Expr]

# A network is computed anew for each rank that is read, less the parts which that does not need.
_LONGEST_NETWORK, _MOST_NETWORK_WORK = 49, 100
_GROUP = 32
# A row is searched by groups from this many elements for each rank wanted, and this many more.
_GROUPED_FROM = 64, 512


@dataclass(frozen=True)
class Rows:
    """Values, and which of their ranks are wanted."""

    shape: Position
    element: Elements
    keys: Keys
    # The first wanted rank of each row, or None if that is always 0.
    first: Callable[[Position], Expr] | None
    count: Index

    @property
    def length(self) -> Index:
        return self.shape[-1]

    @property
    def wanted_shape(self) -> Position:
        return (*self.shape[:-1], self.count)

    def beside(self, index: Position, place: Expr | Index | int) -> Position:
        """Another position in the same row."""
        at = Indirect(place, self.length) if isinstance(place, Expr) else place
        return (*index[:-1], as_index(at))

    def at(self, index: Position, place: Expr | Index | int) -> Expr:
        return self.element(self.beside(index, place), TRUE)


@dataclass(frozen=True)
class Found:
    value: Callable[[Position], Expr]
    # Meaningless unless places were asked for.
    place: Callable[[Position], Expr] = lambda _: index_value(0)


class Ranker:
    def __init__(self) -> None:
        self._numbers = itertools.count()

    def find(self, rows: Rows, with_places: bool) -> Found:
        length, count = rows.length.constant, rows.count.constant
        if length and count and length <= _LONGEST_NETWORK and length * count <= _MOST_NETWORK_WORK:
            return _by_network(rows, length, count, with_places)
        per_rank, more = _GROUPED_FROM
        is_grouped = minimum(rows.length // (rows.count * per_rank + more), 1)
        if rows.first is None and is_grouped is not ZERO and rows.count is not rows.length:
            return self._among_best_groups(rows, is_grouped, with_places)
        return self._by_sorting(rows, with_places)

    def _sorted(self, rows: Rows, key: Callable[[Position], Expr]) -> Callable[[Position], Expr]:
        """The keys of the wanted ranks."""
        # With axes of its own it equals no other tensor, and so may be overwritten.
        axes = make_axes(f"s{next(self._numbers)}_", rows.shape)
        body = sortable(key(positions(axes)))
        operands: list[Tensor] = [Computed(body.dtype, rows.shape, axes, body)]
        operands += [compute(rows.shape[:-1], rows.first)] if rows.first else []
        call, form = Call(KeySort(rows.count), tuple(operands)), Tensor(body.dtype, rows.shape)
        result = Returned(form.dtype, form.shape, call, (form,), 0)

        def place(index: Position) -> Index:
            first = rows.first(index[:-1]) if rows.first else index_value(0)
            if isinstance(first, Const):
                return index[-1] + int(first.value)
            return index[-1] + Indirect(first, rows.length - rows.count + 1)

        return _stored(rows.wanted_shape, lambda i: load(result, (*i[:-1], place(i))))

    def _by_sorting(self, rows: Rows, with_places: bool) -> Found:
        keys = rows.keys
        if not with_places:
            found = self._sorted(rows, lambda i: keys.of(rows.at(i, i[-1])))
            return Found(lambda i: keys.value(found(i)))
        if keys.dtype.itemsize <= 4:
            pairs = self._sorted(rows, lambda i: keys.with_place(rows.at(i, i[-1]), _place(i)))
            return Found(
                lambda i: keys.value_and_place(pairs(i))[0],
                lambda i: keys.value_and_place(pairs(i))[1],
            )
        if rows.count is rows.length:
            place = self._by_halves(rows)
        else:
            place = self._places_in_order(rows, self._places_of_ranks(rows))
        return Found(lambda i: rows.at(i, place(i)), place)

    def _by_halves(self, rows: Rows) -> Callable[[Position], Expr]:
        """The places of whole rows of 64-bit keys: by their low words, and then by their high."""
        rows = replace(rows, first=None)

        def key(index: Position, place: Expr | Index) -> Expr:
            return rows.keys.of_equals(rows.at(index, place))

        def place_by_low_word(index: Position, rank: Index | Expr) -> Expr:
            return low_word(by_low(rows.beside(index, rank)))

        by_low = self._sorted(rows, lambda i: paired(key(i, i[-1]) ^ 1 << 31, _place(i)))
        by_high = self._sorted(
            rows, lambda i: paired(key(i, place_by_low_word(i, i[-1])) >> 32, _place(i))
        )
        return _stored(rows.shape, lambda i: place_by_low_word(i, low_word(by_high(i))))

    def _places_of_ranks(self, rows: Rows) -> Callable[[Position], Expr]:
        """The places of the wanted ranks of 64-bit keys. Only equal keys come in order.

        One sort finds the least and greatest wanted key, and a second sorts places by their side.
        """

        def key(index: Position) -> Expr:
            return rows.keys.of_equals(rows.at(index, index[-1]))

        def side(index: Position) -> Expr:
            """From 0 to 4: below the wanted keys, their least, between, their greatest, above."""
            ends = (bounds((*index[:-1], at)) for at in (ZERO, rows.count - 1))
            ends = (select(at_least(rows.count, 1), end, 0) for end in ends)
            passed = [test for end in ends for test in (key(index) >= end, key(index) > end)]
            return sum((cast(test, DType.int64) for test in passed), index_value(0))

        wanted = compute(rows.wanted_shape, self._sorted(rows, key))

        def bounds(index: Position) -> Expr:
            return load(wanted, index, at_least(rows.count, 1))

        pairs = self._sorted(rows, lambda i: paired(side(i), _place(i)))
        return lambda index: low_word(pairs(index))

    def _places_in_order(
        self, rows: Rows, place: Callable[[Position], Expr]
    ) -> Callable[[Position], Expr]:
        """Sorts the chosen places by their keys."""
        if rows.count is ONE:
            return place
        chosen = Rows(
            rows.wanted_shape, lambda i, _: rows.at(i, place(i)), rows.keys, None, rows.count
        )
        rank = self._by_halves(chosen)
        return lambda i: place(chosen.beside(i, rank(i)))

    def _among_best_groups(self, rows: Rows, is_grouped: Index, with_places: bool) -> Found:
        """A row's k least keys lie in the k groups with the least minima, or in the remainder.

        So a long row is read once, by a reduction that fuses with what makes it. `is_grouped` is 0
        or 1 at each call: with 0, there are no groups.
        """
        outer, keys = rows.shape[:-1], rows.keys
        groups, chosen = is_grouped * (rows.length // _GROUP), is_grouped * rows.count
        axes, (member,) = make_axes("i", (*outer, groups)), make_axes("r", [_GROUP])
        here = positions(axes)
        key = sortable(keys.of_equals(rows.at(here, here[-1] * _GROUP + member)))
        (least,) = Reduce((member,), (key,), elementary(Op.MIN, key.dtype)).components
        leaders = Computed(key.dtype, (*outer, groups), axes, least)
        plain = Keys(key.dtype, False)
        best = Rows(leaders.shape, lambda i, mask: load(leaders, i, mask), plain, None, chosen)
        group = self._by_sorting(best, True).place
        if with_places:  # so that equal candidates are in order
            narrow = Keys(DType.int32, False)
            unordered = Rows(
                best.wanted_shape, lambda i, _: cast(group(i), DType.int32), narrow, None, chosen
            )
            group = self._by_sorting(unordered, False).value
        starts = compute(best.wanted_shape, lambda i: cast(group(i), DType.int64) * _GROUP)
        rest = (groups - chosen) * _GROUP

        def in_group(index: Position, mask: Expr) -> Index:
            start = load(starts, (*index[:-1], index[-1] // _GROUP), mask)
            return Indirect(select(mask, start, 0), rows.length) + index[-1] % _GROUP

        def candidate(index: Position, mask: Expr) -> Expr:
            is_past = at_least(index[-1], chosen * _GROUP)
            grouped = rows.element((*index[:-1], in_group(index, mask & ~is_past)), mask & ~is_past)
            return select(
                is_past, rows.element((*index[:-1], index[-1] + rest), mask & is_past), grouped
            )

        def place(index: Position) -> Expr:
            at = candidates.beside(index, found.place(index))
            is_past = at_least(at[-1], chosen * _GROUP)
            return select(is_past, index_value(at[-1] + rest), index_value(in_group(at, ~is_past)))

        candidates = replace(rows, shape=(*outer, rows.length - rest), element=candidate)
        found = self._by_sorting(candidates, with_places)
        return Found(found.value, place)


def _place(index: Position) -> Expr:
    return index_value(index[-1])


def _stored(shape: Position, at: Callable[[Position], Expr]) -> Callable[[Position], Expr]:
    """As a tensor, which fusion may then store."""
    tensor = compute(shape, at)
    return lambda index: load(tensor, index)


def _by_network(rows: Rows, length: int, count: int, with_places: bool) -> Found:
    """In arithmetic alone, so that it fuses, with many rows in a vector."""

    def ordered(index: Position) -> list[tuple[Expr, ...]]:
        values = [rows.at(index, at) for at in range(length)]
        items: list[tuple[Expr, ...]] = [
            (rows.keys.of_equals(x), index_value(at, DType.int32))
            if with_places
            else (rows.keys.of(x),)
            for at, x in enumerate(values)
        ]
        for low, high in merge_exchange(length):
            items[low], items[high] = _exchanged(items[low], items[high])
        return items

    def wanted(index: Position, part: int) -> Expr:
        items = [item[part] for item in ordered(index)]
        if rows.first:
            rank = cast(rows.first(index[:-1]), DType.int32)
            items = [_chosen(items[at : at + length - count + 1], rank) for at in range(count)]
        result = items[0]
        for at in range(1, count):
            result = select(at_least(index[-1], at), items[at], result)
        return result

    if not with_places:
        return Found(lambda i: rows.keys.value(wanted(i, 0)))
    place = _stored(rows.wanted_shape, lambda i: cast(wanted(i, 1), DType.int64))
    return Found(lambda i: rows.at(i, place(i)), place)


def _exchanged(
    a: tuple[Expr, ...], b: tuple[Expr, ...]
) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    if len(a) == 1:
        return (apply(Op.MIN, *a, *b),), (apply(Op.MAX, *a, *b),)
    swaps = (b[0] < a[0]) | (b[0].eq(a[0]) & (b[1] < a[1]))
    pairs = list(zip(a, b, strict=True))
    return tuple(select(swaps, y, x) for x, y in pairs), tuple(
        select(swaps, x, y) for x, y in pairs
    )


def _chosen(items: list[Expr], rank: Expr) -> Expr:
    result = items[0]
    for at, item in enumerate(items[1:], 1):
        result = select(rank.eq(at), item, result)
    return result
