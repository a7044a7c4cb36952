"""A plan's steps with their schedules. Equal kernels are scheduled once."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from aot.cpu.emit.externs import with_scalars_computed
from aot.cpu.products.channels_last import with_channels_last
from aot.cpu.products.variants import chain_variant, is_batched, product_variants
from aot.cpu.schedule.sorting import sort_variants
from aot.cpu.schedule.variants import Variant, nest_of, reachable, variants_of
from aot.cpu.segments import segments_variant, term_kernels
from aot.cpu.sliding import Sliding, sliding_windows
from aot.cpu.sweeps import Sweeps, sweeps_of
from aot.cpu.target import Target
from aot.cpu.transposed import transposable_arrays, transposed_variants
from aot.ir.control.steps import Control
from aot.ir.derived import is_constant, rebound
from aot.ir.expr import FALSE, TRUE, Expr, Tensor
from aot.ir.index import Indirect, Size
from aot.ir.kernel import Chain, ExternalCall, Kernel, Plan, Step, with_buffers
from aot.ir.layout import rotated
from aot.ir.node import find
from aot.ir.reduce import SegmentSums
from aot.ir.sort import KeySort
from aot.ir.tensor import Buffer, Role
from aot.passes.address import addressed
from aot.passes.stand_ins import StandIns, stand_in_buffers, with_stand_ins


@dataclass(frozen=True)
class ScheduledKernel:
    # Its place in the plan.
    position: int
    # Over stand-ins for the temporaries and constants. A call takes the first that applies, if any.
    variants: Sequence[Variant]
    stood_for: Mapping[Buffer, Buffer]
    layers: Mapping[Size, int] = field(default_factory=dict)

    def actual(self, buffer: Buffer) -> Buffer:
        """The plan's buffer. A temporary that a schedule has added is this step's alone."""
        if buffer.role is Role.TEMPORARY and buffer not in self.stood_for:
            name = f"step{self.position} {buffer.name}"
            return Buffer(buffer.dtype, buffer.shape, name, buffer.role, None)
        return rebound(buffer, self.stood_for)


@dataclass(frozen=True)
class _Chained:
    """The calls in which a chain does a step's work."""

    condition: Expr = FALSE
    leaves_few_rows: bool = False


def scheduled_steps(
    plan: Plan, target: Target
) -> Iterator[ScheduledKernel | ExternalCall | Control]:
    chains = {x.start: x for x in plan.chains}
    chained: dict[int, _Chained] = {}
    claimed = {at for x in plan.chains for at in x.positions}

    def claim(positions: Collection[int]) -> bool:
        """A step that one joint schedule has taken over is not there for another."""
        if is_free := claimed.isdisjoint(positions):
            claimed.update(positions)
        return is_free

    slid = {at: x for x in sliding_windows(plan) if claim(x.positions) for at in x.positions}
    swept = {at: x for x in sweeps_of(plan) if claim(x.positions) for at in x.positions}
    sources = {call: at for call, at in term_kernels(plan).items() if claim([at])}
    if target.is_tuned:
        plan = with_channels_last(plan, target, claimed)
    scheduler = _Scheduler(plan, target)
    for at, given in enumerate(plan.steps):
        if at in sources.values():
            continue
        if at in swept:
            yield from [scheduler.sweeps(swept[at])] if at == swept[at].start else ()
            continue
        if at in slid:
            yield from scheduler.sliding(at, slid[at])
            continue
        if isinstance(given, ExternalCall) and isinstance(given.callee, KeySort | SegmentSums):
            yield scheduler.built_in(at, given, sources.get(at))
            continue
        if at in chains and (whole := scheduler.chain(chains[at])):
            taken = _Chained(whole.variants[0].condition, is_batched(chains[at]))
            chained |= dict.fromkeys(chains[at].positions, taken)
            yield whole
        parts: Sequence[Step] = [given]
        if isinstance(given, ExternalCall):
            parts = with_scalars_computed(given, f"call{at}")
        for step in parts:
            if not isinstance(step, Kernel):
                yield step
            elif (taken := chained.get(at, _Chained())).condition is not TRUE:
                yield scheduler.kernel(at, step, taken)


class _Scheduler:
    def __init__(self, plan: Plan, target: Target) -> None:
        self._plan = plan
        self._target = target
        self._transposable = transposable_arrays(plan) if target.is_tuned else frozenset()
        self._tables = _tables(plan)
        self._embeddings = _embeddings(plan)
        self._variants = functools.cache(self._find_variants)
        self._chain_variant = functools.cache(lambda chain: chain_variant(chain, plan, target))

    def kernel(self, position: int, kernel: Kernel, chained: _Chained) -> ScheduledKernel:
        stand_ins, is_table = with_stand_ins([kernel]), self._tables.issuperset(kernel.writes)
        may_pack = chained.condition is FALSE and self._embeddings.isdisjoint(kernel.reads)
        variants = self._variants(stand_ins.kernels[0], chained, is_table, may_pack)
        views: dict[Buffer, Buffer] = {
            rotated(x): x for x in self._transposable.intersection(kernel.reads)
        }
        return _scheduled(position, variants, stand_ins, views)

    def chain(self, chain: Chain) -> ScheduledKernel | None:
        stand_ins = with_stand_ins(chain.kernels)
        private = frozenset(stand_ins.buffers[buffer] for buffer in chain.private)
        variant = self._chain_variant(Chain(0, chain.rows, stand_ins.kernels, private))
        return _scheduled(chain.start, [variant], stand_ins, {}) if variant else None

    def built_in(self, position: int, call: ExternalCall, source_at: int | None) -> ScheduledKernel:
        sources = [x for at, x in enumerate(self._plan.steps) if at == source_at]
        stand_ins, target = stand_in_buffers([*sources, call]), self._target.without_amx
        if isinstance(call.callee, KeySort):
            variants = sort_variants(call.callee, [stand_ins[x] for x in call.reads], target)
        else:
            kernels = (with_buffers(x, stand_ins) for x in sources if isinstance(x, Kernel))
            variants = [segments_variant(call, next(kernels, None), stand_ins, self._plan, target)]
        return ScheduledKernel(position, variants, {new: x for x, new in stand_ins.items()})

    def sliding(self, position: int, window: Sliding) -> Iterator[ScheduledKernel]:
        """One of its steps, for the calls that do not go by blocks, and last the blocks."""
        kernel = self._plan.steps[position]
        assert isinstance(kernel, Kernel)
        if window.condition is not TRUE:
            alone = self.kernel(position, kernel, _Chained())
            skipped = Variant("in its blocks", window.condition, ())
            yield replace(alone, variants=[skipped, *alone.variants])
        if position == window.positions[-1]:
            stand_ins = stand_in_buffers([window.scans, window.joining])
            variant = window.variant(stand_ins, self._plan, self._target.without_amx)
            yield ScheduledKernel(position, [variant], {new: x for x, new in stand_ins.items()})

    def sweeps(self, sweeps: Sweeps) -> ScheduledKernel:
        stand_ins = stand_in_buffers(sweeps.kernels)
        variants = reachable(sweeps.variants(stand_ins, self._plan, self._target.without_amx))
        return ScheduledKernel(sweeps.start, [*variants], {new: x for x, new in stand_ins.items()})

    def _find_variants(
        self, kernel: Kernel, chained: _Chained, is_table: bool, may_pack: bool
    ) -> list[Variant]:
        plan, target, has_few_rows = self._plan, self._target, chained.leaves_few_rows
        own = product_variants(kernel, plan, target, has_few_rows, may_pack)
        if has_few_rows and not own:
            nest = nest_of(
                addressed(kernel, plan, dense=False), target.without_amx, target.is_tuned
            )
            own = [Variant("few rows", TRUE, (nest,))]
        plain = replace(target.without_amx, is_tuned=False) if is_table else target.without_amx
        own = own or variants_of(kernel, plan, plain)
        for array in self._transposable.intersection(kernel.reads):
            own = transposed_variants(kernel, array, plan, plain) + own
        return list(reachable([Variant("in its chain", chained.condition, ()), *own]))


def _tables(plan: Plan) -> set[Buffer]:
    """Temporaries that follow from sizes alone, such as a filter's weights. Few are large."""
    tables: set[Buffer] = set()
    for step in plan.steps:
        if tables.issuperset(step.reads):
            tables.update(x for x in step.writes if x.role is Role.TEMPORARY)
        else:
            tables.difference_update(step.writes)
    return tables


def _embeddings(plan: Plan) -> set[Tensor]:
    """The constants whose rows are looked up. A language model's last layer may share one."""
    loads = (x for step in plan.steps if isinstance(step, Kernel) for x in step.loads)
    return {x.tensor for x in loads if is_constant(x.tensor) and find(Indirect, *x.index)}


def _scheduled(
    position: int, variants: Sequence[Variant], stand_ins: StandIns, views: Mapping[Buffer, Buffer]
) -> ScheduledKernel:
    stood_for = {new: buffer for buffer, new in stand_ins.buffers.items()}
    return ScheduledKernel(position, variants, {**stood_for, **views}, stand_ins.layers)
