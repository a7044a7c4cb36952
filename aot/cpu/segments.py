"""Sums of segments, each in a loop of its own length, which computes the terms if it may."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aot.cpu.nodes import FirstLanes
from aot.cpu.products.runs import held
from aot.cpu.schedule import folds
from aot.cpu.schedule.axes import Axes
from aot.cpu.schedule.base import Schedule
from aot.cpu.schedule.variants import Variant, nest_of
from aot.cpu.schedule.vectors import Span
from aot.cpu.sliding import is_private
from aot.cpu.target import Target
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, at_least, load, select
from aot.ir.index import Index, Indirect, ceil_divide, minimum, product, ravel
from aot.ir.kernel import ExternalCall, Kernel, Plan, filling
from aot.ir.node import substitute, walk
from aot.ir.ops import Op
from aot.ir.reduce import Fold, SegmentSums, elementary
from aot.ir.tensor import Buffer, make_axes, positions
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.statements import Write
from aot.passes.address import with_offsets

_SEGMENTS_IN_A_TASK = 64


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

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        (*rows, along), (*at_rows, number) = self.terms.outer, task
        nest = nest_of(self.terms, self.target, False, Axes(along))
        width, term, length = nest.width.single, nest.legal.stores[0].value, along.extent
        adding, count = elementary(Op.ADD, term.dtype), self.sums.shape[-1]
        place = Placement(dict(zip(rows, at_rows, strict=True)))
        row = held(out, "row", ravel(at_rows, self.sums.shape[:-1]))
        segments = Span.block(number, _SEGMENTS_IN_A_TASK, count)
        with width.block(out), out.loop("segment", segments.length) as step:
            segment = segments.begin + step
            bounds = (load(self.bounds, (row * (count + 1) + segment + x,)) for x in (0, 1))
            at, end = (out.cursor("bound", Indirect(x, length + 1)) for x in bounds)
            total = out.declare("total", adding.identity, [width.lane])
            # Lanes past the segment take the next terms, so that only a row's end masks the loads.
            for is_inside in (True, False):
                fits = at_least(length, at + width.lanes) if is_inside else TRUE
                with out.repeat_while(at_least(end - 1, at) & fits):
                    count_left = minimum(end - at, width.lanes)
                    is_wanted = FirstLanes(DType.bool, width.lane, count_left)
                    guards = {} if is_inside else {along: is_wanted}
                    terms = place.within({along: at + width.lane}, guards)(term)
                    out.assign(total, adding(total, [select(is_wanted, terms, 0)]))
                    out.move(at, at + width.lanes)
            (whole,) = out.declare("sum", folds.across_vector(adding, total, width.lane), [])
            out.store(Write(self.sums, row * count + segment, whole, TRUE, ()))

    def __str__(self) -> str:
        return "a loop for each segment"
