"""The schedule of attention: a block takes a tile of rows, and folds over the keys step by step.

It keeps each row's largest logit so far, and rescales its sums whenever that grows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from aot.cuda.functions import rough_exp
from aot.cuda.legalize import cheapened
from aot.cuda.nodes import Lowered, instruction, write
from aot.cuda.products.block import MatrixBlock, Span, matrix_lane
from aot.cuda.products.chains import EXPONENTIAL, FIRST_TOTAL, PEAK, SCORE, Attention, centred
from aot.cuda.products.formats import rounded_to_tf32
from aot.cuda.products.masks import constant_value, is_positive, key_ranges, without_mask
from aot.cuda.products.matmul import Sum
from aot.cuda.products.operands import Group
from aot.cuda.products.prepare import Preparation
from aot.cuda.products.schedule import PARTS, TileSchedule, part_axis
from aot.cuda.schedule.lanes import Tile
from aot.cuda.schedule.reductions import gather
from aot.ir.dtypes import DType, signed
from aot.ir.expr import (
    TRUE,
    Apply,
    Const,
    Expr,
    all_of,
    apply,
    at_least,
    cast,
    const,
    fma,
    load,
    select,
)
from aot.ir.index import (
    ZERO,
    Index,
    as_index,
    ceil_divide,
    maximum,
    minimum,
    place_in,
    points_in,
    ravel,
)
from aot.ir.kernel import Kernel, Store
from aot.ir.node import Node, find
from aot.ir.node import replace as replace_nodes
from aot.ir.ops import Op
from aot.ir.reduce import Reduce, elementary
from aot.loops.tiles import Local

_F32 = DType.float32
# So many heads are worked on together: their keys fit the L2 cache, and their long rows go first.
_BAND = 8


@dataclass(frozen=True, kw_only=True)
class Attend(TileSchedule):
    """`columns` counts the keys of one step."""

    # The most elements that a query and a value may have.
    depth: int
    width: int
    # Steps that the mask leaves whole have a loop of their own, which does not compute it.
    peeled: bool = False
    # All rows that share their keys are one run, so that a few queries of each head fill a tile.
    grouped: bool = False

    def lower(
        self, attention: Attention, out: Preparation, target: str | None, in_place: bool
    ) -> Lowered:
        block = _Fold(attention, self, out)
        block.write(in_place)
        return block.lowered(self.warps, target)


class _Fold(MatrixBlock):
    def __init__(self, attention: Attention, how: Attend, prepare: Preparation) -> None:
        super().__init__(how.aligned, how.descriptors, how.wide)
        self._attention, self._how, self._prepare = attention, how, prepare
        scores, ((query, key),) = attention.scores, attention.scores.sums[0]
        own = 0 if how.grouped else len(scores.rows) - 1
        self._batch_axes = (*scores.batch, *scores.rows[:own])
        groups = scores.rows[own:], scores.columns, scores.summed, attention.widths
        self._groups = rows, keys, depths, widths = [*map(Group.of, "mnke", groups)]
        self._score_format = form = replace(scores.format, adds_outside=False)
        self._queries = prepare.operand(query, form, rows, depths, may_pack=False)
        self._keys = prepare.operand(key, form, keys, depths, how.packed)
        self._values = prepare.operand(attention.value, attention.format, widths, keys, how.packed)

        leading = (*[part_axis()] * how.split, *self._batch_axes)
        heads, tiles = points_in(leading), ceil_divide(rows.flat.extent, how.rows)
        head, tile = self.in_bands(self.grid(heads * tiles)[0], heads, tiles, _BAND)
        self._batch = self.point(head, leading)
        last_first = self.known_below(tiles - 1 - tile, tiles)
        self._rows = Span(rows.flat, matrix_lane("row", how.rows), last_first * how.rows)
        self._depth = Span(depths.flat, matrix_lane("depth", how.depth), ZERO)
        self._width = Span(widths.flat, matrix_lane("width", how.width), ZERO)
        self._key_lane = matrix_lane("column", how.columns)
        self.require(
            at_least(how.depth, depths.flat.extent) & at_least(how.width, widths.flat.extent)
        )

        logit, live = without_mask(attention.logit) if attention.logit else (None, TRUE)
        self._logit, self._scale = _unscaled(logit, attention)
        self._live = self._flat(live)

    def _flat(self, value: Expr) -> Expr:
        return self._prepare.flat(cheapened(value), *self._groups)

    def write(self, in_place: bool) -> None:
        row, zero = self._rows.lane, const(0, _F32)
        self._query = self.hold(self.read(self._queries, self._batch, self._rows, self._depth))
        (self._peak,) = self.declare("peak", [const(-math.inf, _F32)], [row])
        self._totals = (
            *self.declare("total", [zero], [row, self._width.lane]),
            *(self.declare("total", [zero], [row])[0] for _ in self._attention.weights[1:]),
        )
        self._write_loops()
        # The sums become those of exp(logit - peak), without the rounding of the last shift.
        slope, shift = self._exponent(self._peak)
        rest = _exp2(-fma(centred(self._peak), slope, -shift)) if self._scale else const(1, _F32)
        results = [self._peak * (self._scale or 1), *(x * rest for x in self._totals)]
        if self._how.split:
            self._store_parts(results)
            return
        stores = [self._prepare.flat(cheapened(x), *self._groups) for x in self._attention.stores]
        known = {x: results[x.number - PEAK] for x in find(Sum, *stores)}
        spans, how = (self._rows, self._width), self._how
        whole = [x for x in stores if self._width.axis in x.free]
        tile = Tile(self._batch, self._rows.cover(), known=known)
        if of_rows := [x for x in stores if x not in whole]:
            self.store_tile(of_rows, tile, self._batch, spans, False, in_place)
        tile = tile.covering(self._width.cover())
        self.store_tile(whole, tile, self._batch, spans, how.tile_stores, in_place)

    def _write_loops(self) -> None:
        how, key = self._how, self._groups[1].flat
        ranges = key_ranges(self, self._live, key, self._batch, self._rows, signed(4 << how.wide))
        steps = ceil_divide(key.extent, how.columns)

        def step_of(bound: Expr, rounding: Callable[[Index, int], Index]) -> Index:
            at = int(bound.value) + ZERO if isinstance(bound, Const) else bound
            return rounding(self.known_below(at, key.extent + 1), how.columns)

        def held(step: Index) -> Index:
            return self.known_below(step, steps + 1)

        first = held(step_of(ranges.live[0], Index.__floordiv__))
        end = held(maximum(step_of(ranges.live[1], ceil_divide), first))
        if how.split:
            share = held(ceil_divide(end - first, PARTS))
            first = held(minimum(first + self._batch.positions[part_axis()] * share, end))
            end = held(minimum(first + share, end))
        before = count = ZERO
        if how.peeled:
            start = held(minimum(maximum(step_of(ranges.whole[0], ceil_divide), first), end))
            stop = minimum(step_of(ranges.whole[1], Index.__floordiv__), end)
            before, count = held(start - first), held(maximum(stop - start, 0))
            with self.pipelined("step", count, how.stages) as step:
                self._write_step(start + step, ranges.rest, is_inside=True)
        with self.pipelined("step", held(end - first - count), how.stages) as step:
            is_after = minimum(maximum(step - before + 1, 0), 1)
            self._write_step(first + step + count * is_after, self._live, is_inside=False)

    def _write_step(self, step: Index, live: Expr, is_inside: bool) -> None:
        attention, batch, lane, row = self._attention, self._batch, self._key_lane, self._rows.lane
        steps = ceil_divide(self._groups[1].flat.extent, lane.count)
        start = self.known_below(step, steps) * lane.count
        keys = Span(self._groups[1].flat, lane, start, is_inside)
        term = self._query, self.read(self._keys, batch, keys, self._depth)
        zeros = self.zeros(self._score_format, [row, lane])
        known = {SCORE: self.multiplied(self._score_format, zeros, [term], self._depth.lane)}

        def placed(value: Expr) -> Expr:
            sums: dict[Node, Node] = {x: known[x.number] for x in find(Sum, value)}
            return Tile(batch, self._rows.cover(), keys.cover(), known=sums)(value)

        peak: Expr = self._peak
        totals: Sequence[Expr] = self._totals
        if self._logit:
            logit = select(placed(live) & keys.inside(), placed(self._flat(self._logit)), -math.inf)
            (largest,) = gather(elementary(Op.MAX, _F32), [(logit,)], [lane])
            peak = apply(Op.MAX, peak, largest)
            known[EXPONENTIAL], growth = self._exponentials(logit, peak)
            totals = [total * growth for total in totals]
        weights = [placed(self._flat(x)) for x in attention.weights]
        weights = [
            x if x is known.get(EXPONENTIAL) else select(keys.inside(), x, 0) for x in weights
        ]
        sums = [gather(elementary(Op.ADD, _F32), [(x,)], [lane])[0] for x in weights[1:]]
        sums = [total + more for total, more in zip(totals[1:], sums, strict=True)]
        self.let(*sums)
        is_finite = weights[0] is known.get(EXPONENTIAL)
        values = self.read(self._values, batch, self._width, keys)
        weighted = self._in_parts(weights[0], is_finite), values
        product = self.multiplied(attention.format, totals[0], [weighted], lane)
        variables: list[Local] = [self._peak, *self._totals]
        self.assign(variables, [peak, product, *sums])

    def _in_parts(self, weight: Expr, is_finite: bool) -> Sequence[Expr]:
        form = self._attention.format
        if form.dtype is _F32:
            return [rounded_to_tf32(weight)]
        if self._attention.rounds_weight:
            return [cast(weight, form.dtype)]
        return form.parts(weight, is_finite)

    def _exponentials(self, logit: Expr, peak: Expr) -> tuple[Expr, Expr]:
        """Those of the logits less the new peak, and that of the old peak less the new."""
        if not self._scale:
            centre = centred(peak)
            return rough_exp(logit - centre, False), rough_exp(self._peak - centre, False)
        (slope, shift), (old_slope, _) = self._exponent(peak), self._exponent(self._peak)
        return _exp2(fma(logit, slope, -shift)), _exp2(self._peak * old_slope - shift)

    def _exponent(self, peak: Expr) -> tuple[Expr, Expr]:
        """The slope and the shift that take a logit to its power of 2, in one multiply-add.

        For a peak so large that the shift's rounding could overflow an exponential, the slope is a
        power of two. Logits of that size are whole powers of 2 apart already, or equal.
        """
        slope = (self._scale or 1) * math.log2(math.e)
        exact = const(2.0 ** math.ceil(math.log2(slope)), _F32)
        chosen = select(abs(peak) < 2**24 / slope, slope, exact)
        return chosen, centred(peak) * chosen

    def _store_parts(self, results: Sequence[Expr]) -> None:
        """The epilogue moves to the kernel that joins the parts."""
        rows, _, _, widths = self._groups
        part, attention = part_axis(), self._attention
        leading = (part, *self._batch_axes)
        partials = []
        for number, result in enumerate(results):
            spans = (self._rows, self._width)[: 1 + (number == FIRST_TOTAL - PEAK)]
            buffer = self._prepare.partials(result, *leading, *(x.axis for x in spans))
            at = [*(self._batch.positions[x] for x in leading), *(x.position for x in spans)]
            inside = all_of(*(span.inside() for span in spans))
            self.store(write(buffer, ravel(at, buffer.shape), result, inside))
            index = (*map(as_index, leading), place_in(rows.axes), place_in(widths.axes))
            partials.append(load(buffer, index[: len(buffer.shape)]))

        def joined(op: Op, value: Expr) -> Expr:
            return Reduce((part,), (value,), elementary(op, _F32)).components[0]

        peak = joined(Op.MAX, partials[0])
        growth = apply(Op.EXP, partials[0] - centred(peak)) if self._logit else const(1, _F32)
        totals = [peak, *(joined(Op.ADD, x * growth) for x in partials[1:])]
        outer = (*self._batch_axes, *rows.axes, *widths.axes)
        stores = []
        for store in attention.stores:
            once = all_of(*(at_least(0, x) for x in widths.axes if x not in store.free))
            value = replace_nodes(store, {x: totals[x.number - PEAK] for x in find(Sum, store)})
            stores.append(
                Store(value.buffer, (), value.index, value.value, value.mask & once, None, outer)
            )
        self._prepare.joins.append(Kernel(outer, tuple(stores)))


def _unscaled(logit: Expr | None, attention: Attention) -> tuple[Expr | None, float | None]:
    """The logit without a constant factor, if that may go into the exponent's multiply-add."""
    match logit:
        case Apply(_, Op.MUL, (scaled, factor)) if attention.rounds_weight and is_positive(factor):
            if 2**-20 < constant_value(factor) < 1 / math.log2(math.e):
                return scaled, constant_value(factor)
    return logit, None


def _exp2(x: Expr) -> Expr:
    return instruction("ex2.approx.ftz.f32", x)
