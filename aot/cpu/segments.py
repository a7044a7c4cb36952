"""Sums of segments, each in a loop of its own length, which computes the terms if it may."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from aot.cpu.nodes import FirstLanes
from aot.cpu.products.runs import held
from aot.cpu.schedule import folds
from aot.cpu.schedule.axes import Axes
from aot.cpu.schedule.base import Schedule
from aot.cpu.schedule.nest import Nest
from aot.cpu.schedule.variants import Variant, nest_of
from aot.cpu.schedule.vectors import Span, Width, vector_loop
from aot.cpu.sliding import is_private
from aot.cpu.target import Target
from aot.ir.dtypes import DType, signed
from aot.ir.expr import TRUE, Expr, at_least, index_value, load, select, within
from aot.ir.index import Index, Indirect, ceil_divide, maximum, minimum, product, ravel
from aot.ir.kernel import ExternalCall, Kernel, Plan, filling
from aot.ir.node import substitute, walk
from aot.ir.ops import Op
from aot.ir.reduce import Fold, SegmentSums, elementary
from aot.ir.tensor import Buffer, make_axes, positions
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.statements import Write
from aot.loops.tiles import Cursor, Scratch
from aot.passes.address import with_offsets

_SEGMENTS_IN_A_TASK = 256
_BATCH = 256
# Most segments then end in one trip, so their lengths cause few mispredicted branches.
_VECTORS_IN_A_TRIP = 4


def term_kernels(plan: Plan) -> dict[int, int]:
    """For each sum of segments that can compute its own terms, the step that it replaces."""
    found = {}
    for at, call in enumerate(plan.steps):
        if not (isinstance(call, ExternalCall) and isinstance(call.callee, SegmentSums)):
            continue
        terms = call.reads[0]
        for earlier, step in enumerate(plan.steps[:at]):
            is_source = isinstance(step, Kernel) and _only_fills(step, terms)
            if is_source and is_private(plan, earlier, [at]):
                found[at] = earlier
    return found


def _only_fills(kernel: Kernel, terms: Buffer) -> bool:
    store, *others = kernel.stores
    axes = tuple(x.atom for x in store.index if x.constant is None)
    is_plain = not (others or store.combine) and store.mask is TRUE and axes == kernel.outer
    has_loops = any(isinstance(x, Fold) or x.bound for x in walk(store.value))
    return store.buffer is terms and is_plain and not has_loops


def segments_variant(
    call: ExternalCall,
    source: Kernel | None,
    stand_ins: Mapping[Buffer, Buffer],
    plan: Plan,
    target: Target,
) -> Variant:
    """`source` computes the terms, and already names its buffers by their stand-ins."""
    terms, bounds, sums = (stand_ins.get(x, x) for x in (*call.reads, *call.writes))
    axes = make_axes("term", terms.shape)
    term: Expr = load(terms, positions(axes))
    if source:
        (store,) = source.stores
        pairs = zip(store.index, positions(axes), strict=True)
        term = substitute(store.value, {x.atom: at for x, at in pairs if x.atom})
    kernel = Kernel(axes, (filling(terms, (), positions(axes), term),))
    kernel = with_offsets(kernel, plan.dense_ranks if source else {})
    return Variant("any size", TRUE, (_BySegments(target, kernel, bounds, sums),))


@dataclass(frozen=True)
class _BySegments(Schedule):
    # The kernel that would store the terms, with offsets for indices.
    terms: Kernel
    bounds: Buffer
    sums: Buffer

    @property
    def grid(self) -> Sequence[Index]:
        *rows, count = self.sums.shape
        return [*rows, ceil_divide(count, _SEGMENTS_IN_A_TASK)]

    @property
    def nanoseconds(self) -> Index:
        return product(x.extent for x in self.terms.outer) + product(self.sums.shape) * 8

    @cached_property
    def _nest(self) -> Nest:
        nest = nest_of(self.terms, self.target, False, Axes(self.terms.outer[-1]))
        return replace(nest, is_whole=True)

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        """Terms are computed a batch at a time, whatever segments they are in, and then summed."""
        (*at_rows, number), count = task, self.sums.shape[-1]
        width, dtype = replace(self._nest.width.single, copies=_VECTORS_IN_A_TRIP), self.sums.dtype
        adding, length = elementary(Op.ADD, dtype), self.terms.outer[-1].extent
        row = held(out, "row", ravel(at_rows, self.sums.shape[:-1]))
        segments = Span.block(number, _SEGMENTS_IN_A_TASK, count)
        batch = out.allocate("batch", dtype, _BATCH)

        def bound(segment: Index) -> Cursor:
            value = load(self.bounds, (row * (count + 1) + segment,))
            return out.cursor("bound", Indirect(value, length + 1))

        with width.block(out):
            first, filled, last = (
                out.cursor("first", 0),
                out.cursor("filled", 0),
                bound(segments.end),
            )
            with out.loop("segment", segments.length) as step:
                at, end = (bound(segments.begin + step + x) for x in (0, 1))
                total = out.declare("total", adding.identity, [width.lane])
                with out.repeat_while(at_least(end - 1, at)):
                    with out.only_if(~within(at, first, filled)):
                        out.move(first, at)
                        out.move(filled, minimum(at + _BATCH, maximum(last, end)))
                        self._fill(out, at_rows, batch, Span(first + 0, filled + 0, True))
                    taken = out.cursor("taken", minimum(minimum(end, filled) - at, width.span))
                    terms = _first_of(batch, at - first, taken + 0, width)
                    out.assign(
                        total,
                        adding(total, folds.across_registers(adding, (terms,), width.tile[:-1])),
                    )
                    out.move(at, at + taken)
                (whole,) = out.declare("sum", folds.across_vector(adding, total, width.lane), [])
                out.store(Write(self.sums, row * count + segments.begin + step, whole, TRUE, ()))

    def _fill(self, out: Builder, at_rows: Sequence[Index], batch: Scratch, span: Span) -> None:
        nest, (*rows, along) = self._nest, self.terms.outer
        place, term = Placement(dict(zip(rows, at_rows, strict=True))), nest.legal.stores[0].value
        for trip in vector_loop(out, place, along, span, nest.width):
            offset = trip.start - span.begin + trip.width.element
            out.store(Write(batch, offset, trip.place(term), trip.active, trip.width.tile))
            nest.prefetch_streams(out, trip, [term])

    def __str__(self) -> str:
        return "a loop for each segment"


def _first_of(batch: Scratch, start: Index, count: Index, width: Width) -> Expr:
    """A trip's values, with zeros past the count."""
    is_read = FirstLanes(DType.bool, width.lane, count - (width.slot - width.lane))
    values = load(batch, (start + width.slot,), is_read)
    return select(
        index_value(width.slot, signed(width.lane_bytes))
        < index_value(count, signed(width.lane_bytes)),
        values,
        0,
    )
