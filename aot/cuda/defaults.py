"""The schedules that a step gets with no tuning, and the sizes that each is for."""

from collections.abc import Iterator

from aot.cuda import layout
from aot.cuda.routes import Step
from aot.cuda.schedule import Schedule, Style
from aot.ir.expr import TRUE, Expr

Choice = tuple[Schedule, Expr]


def default_schedules(step: Step) -> Iterator[Choice]:
    """In the order that a call tries them. The last is right for every call."""
    if not step.strided.inner:
        yield Schedule(Style.FLAT, fast=512, wide=True), TRUE
    elif layout.runs_down_columns(step.dense):
        yield Schedule(Style.COLUMNS, slow=8, fast=32, warps=8, unroll=2, wide=True), TRUE
    else:
        yield Schedule(Style.ROWS, fast=512, wide=True), TRUE
