"""Combining in vectors: into accumulators, and across the lanes of a tile."""

from collections.abc import Sequence

from aot.cpu.math.floats import extremum, in_pairs
from aot.cpu.math.legalize import legalized
from aot.cpu.schedule.vectors import Trip
from aot.cpu.target import Target
from aot.ir.dtypes import DType
from aot.ir.expr import Expr, const, select
from aot.ir.kernel import combined
from aot.ir.ops import Op
from aot.ir.reduce import (
    Combiner,
    Fold,
    Reduce,
    SerialProduct,
    Values,
    accumulated,
    combiner,
    is_elementary,
)
from aot.loops.builder import Builder
from aot.loops.tiles import Lane, Local, Stack, pick, shuffle


def legal_combiner(how: Combiner, target: Target) -> Combiner:
    results = tuple(legalized(result, target) for result in how.results)
    return Combiner(how.identity, how.left, how.right, results)


def merging(op: Op, dtype: DType, target: Target) -> Combiner:
    """What a store that combines does to an element."""
    how = combiner([const(0, dtype)], lambda old, new: (combined(op, old[0], new[0]),))
    return legal_combiner(how, target)


def with_term(fold: Fold, total: Sequence[Expr], term: Values, target: Target) -> Values:
    how = legal_combiner(fold.combiner, target)
    fuses = target.has_fma and isinstance(fold, Reduce)
    return accumulated(how, tuple(total), term) if fuses else how(total, term)


def with_trip(reduce: Reduce, totals: Values, terms: Values, trip: Trip, target: Target) -> Values:
    """The accumulators, of which each register has its own, after a whole trip."""
    *counting, _ = trip.width.tile
    op = next((x for x in (Op.MIN, Op.MAX) if is_elementary(reduce, x)), None)
    if not (op and terms[0].dtype.is_float and trip.width.copies == 4):
        return with_term(reduce, totals, terms, target)
    # Terms are tested for NaN in pairs if they meet first. Two accumulators take turns, so that a
    # trip does not wait for the one before.
    first, second, *unused = _registers(totals[0], counting)
    latest = extremum(op, first, *_registers(terms[0], counting))
    return (_stacked([second, latest, *unused], counting),)


def _registers(tile: Expr, lanes: Sequence[Lane]) -> list[Expr]:
    parts = [tile]
    for lane in lanes:
        parts = [pick(x, lane, at) for x in parts for at in range(lane.count)]
    return parts


def _stacked(parts: Sequence[Expr], lanes: Sequence[Lane]) -> Expr:
    for lane in reversed(lanes):
        starts = range(0, len(parts), lane.count)
        parts = [Stack(parts[0].dtype, lane, tuple(parts[at : at + lane.count])) for at in starts]
    return parts[0]


def across_registers(how: Combiner, values: Values, lanes: Sequence[Lane]) -> Values:
    """Combines along lanes that count registers, as a tree."""
    for lane in lanes:
        values = in_pairs(
            how, [tuple(pick(x, lane, at) for x in values) for at in range(lane.count)]
        )
    return values


def across_vector(how: Combiner, values: Values, lane: Lane) -> Values:
    for distance in reversed(_powers_below(lane.count)):
        partners = [at ^ distance for at in range(lane.count)]
        values = how(values, [shuffle(x, lane, partners) for x in values])
    # Lanes may have met their partners in different orders, and so differ in the signs of zeros.
    return tuple(pick(x, lane, 0) for x in values)


def scan_trip(
    out: Builder, scan: Fold, carry: Sequence[Local], trip: Trip, how: Combiner
) -> Values:
    """The scan's values in a trip along its axis. Moves the carry past them."""
    *copies, lane = trip.width.tile
    terms = zip(scan.operands, how.identity, strict=True)
    values = tuple(select(trip.active, trip.place(x), identity) for x, identity in terms)
    if not isinstance(scan, SerialProduct):
        values = _scan_vectors(how, values, lane)
    vectors = [tuple(pick(x, c, at) for x in values) for c in copies for at in range(c.count)]
    running: Values = tuple(carry)
    scanned = []
    for vector in vectors or [values]:
        if isinstance(scan, SerialProduct):
            own, running = _multiply_in_order(running[0], vector[0], lane)
        else:
            # From the vector's own total, which keeps the shuffle out of the carry's chain.
            total = [pick(x, lane, lane.count - 1) for x in vector]
            own, running = how(running, vector), how(running, total)
        scanned.append(own)
    tiles = [
        Stack(parts[0].dtype, copies[0], parts) if copies else parts[0]
        for parts in zip(*scanned, strict=True)
    ]
    held = out.declare("scanned", tiles, trip.width.tile)
    out.assign(carry, running)
    return held


def _scan_vectors(how: Combiner, values: Values, lane: Lane) -> Values:
    for width in _powers_below(lane.count):
        # In each group of 2 * width, the upper half takes the lower half's last value.
        sources = [(at & -width) - 1 if at & width else -1 for at in range(lane.count)]
        pairs = zip(values, how.identity, strict=True)
        values = how([shuffle(x, lane, sources, identity) for x, identity in pairs], values)
    return values


def _multiply_in_order(product: Expr, factors: Expr, lane: Lane) -> tuple[Values, Values]:
    """The running products, and the last of them."""
    products = factors
    for at in range(lane.count):
        product *= pick(factors, lane, at)
        sources = [at if other == at else -1 for other in range(lane.count)]
        products = shuffle(product, lane, sources, products)
    return (products,), (product,)


def _powers_below(count: int) -> list[int]:
    return [1 << bit for bit in range(count.bit_length() - 1)]
