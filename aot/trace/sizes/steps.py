"""Conditions on a loop's step. A body is traced once, so they must hold at all steps or at none."""

from collections.abc import Mapping

from aot.ir.control.loop import StepNumber
from aot.ir.expr import FALSE, TRUE, Apply, Expr, NonNegative, all_of, at_least
from aot.ir.index import ZERO, Axis, Index, as_index
from aot.ir.node import substitute
from aot.ir.ops import Op
from aot.trace.sizes.conditions import any_of


def at_every_step(condition: Expr, counts: Mapping[StepNumber, Index]) -> Expr:
    """A condition on sizes alone that implies it. The loops come outermost first."""
    for step, count in reversed([*counts.items()]):
        if step in condition.free:
            condition = any_of(_for_all(condition, step, count), at_least(0, count))
    return condition


def _for_all(condition: Expr, step: StepNumber, count: Index) -> Expr:
    if step not in condition.free:
        return condition
    if substitute(condition, {step: as_index(Axis(step.name, count))}) is TRUE:
        return TRUE
    match condition:
        case Apply(_, Op.AND | Op.OR as op, parts):
            join = all_of if op is Op.AND else any_of
            return join(*(_for_all(part, step, count) for part in parts))
        case NonNegative(_, margin) if (line := margin.linear_in(step)) is not None:
            if not any(step in part.free for part in line):  # so it is least at one of the ends
                return all_of(*(substitute(condition, {step: end}) for end in (ZERO, count - 1)))
    return FALSE
