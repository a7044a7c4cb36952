"""The CPU code that an op's check has to reach, and the account of what it ran."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from aot.cpu.scheduled import ScheduledKernel, scheduled_steps
from aot.cpu.tiers import TIERS
from aot.cpu.transposed import transposable_arrays
from aot.driver.lower import LoweredOp, variant_label
from aot.ir.expr import Expr, all_of, at_least
from aot.ir.layout import memory_shape, stride_symbols
from aot.ir.tensor import Buffer
from aot.reference.check import Coverage
from aot.reference.schedules import Schedule
from aot.trace.model import TracedOp
from aot.trace.sizes.conditions import conjuncts, follows
from aot.trace.sizes.prover import is_impossible

# With fewer, the runtime repacks a transposed array.
_FEWEST_SWAPPED_ROWS = 8


def schedules_of(op: LoweredOp, tiers: Sequence[str]) -> list[Schedule]:
    """Each once, whichever tiers have it, less those that no call can choose."""
    # Tuned tiers all choose among the same variants.
    distinct = {TIERS[tier].is_tuned: tier for tier in tiers}.values()
    found = {(id(x.variant), x.label, x.condition): x for t in distinct for x in _schedules(op, t)}
    required = [x.condition for x in op.traced.declaration.require]
    possible = {x for x in {x.condition for x in found.values()} if not is_impossible(x, *required)}
    return [schedule for schedule in found.values() if schedule.condition in possible]


def _schedules(op: LoweredOp, tier: str) -> Iterator[Schedule]:
    for at, (label, variant, lowered) in enumerate(op.labelled(op.traced.declaration.name)):
        plan, is_gradient = lowered.plan, at >= len(op.variants)
        transposable = transposable_arrays(plan)
        left_out = variant.absent.difference(op.traced.parameters)
        for step in scheduled_steps(plan, TIERS[tier]):
            if not isinstance(step, ScheduledKernel):
                continue
            earlier: list[Expr] = []
            for way in step.variants:
                name = f"{label}, kernel {step.position + 1}: {way.name}"
                condition = all_of(way.condition, *(~x for x in earlier))
                swapped = next((x for x in transposable if _reads_swapped(way.condition, x)), None)
                if swapped:
                    *_, rows, columns = memory_shape(swapped)
                    condition &= at_least(rows, _FEWEST_SWAPPED_ROWS) & at_least(columns, 2)
                if not any(follows(x, conjuncts(way.condition)) for x in earlier):
                    yield Schedule(
                        name, variant, is_gradient, left_out, condition, plan.dense_ranks, swapped
                    )
                earlier.append(way.condition)


def _reads_swapped(condition: Expr, array: Buffer) -> bool:
    return stride_symbols(array)[-1] in condition.free


def account(op: TracedOp, coverage: Coverage, schedules: Sequence[Schedule]) -> Mapping[str, Any]:
    """For the build's record. The schedules of a variant that never ran are not listed again."""
    name, unrun = op.declaration.name, [*coverage.too_large, *coverage.without_sizes]
    missed = [x for x in schedules if x not in coverage.reached]
    return {
        "calls": coverage.calls,
        "too_large": [variant_label(name, op, x) for x in coverage.too_large],
        "without_sizes": [variant_label(name, op, x) for x in coverage.without_sizes],
        "schedules": len(schedules),
        "schedules_run": len(schedules) - len(missed),
        "schedules_not_run": [x.label for x in missed if not any(map(x.belongs_to, unrun))],
    }
