"""The order in which a call takes a plan's steps, for whatever runs them in Python."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

from aot.ir.control.steps import Again, Alternating, Control, Repeat, Test
from aot.ir.index import evaluate
from aot.ir.tensor import Buffer

T = TypeVar("T")


def in_order(
    steps: Sequence[T | Control],
    sizes: Mapping[str, int],
    memory: MutableMapping[Buffer, Any],
    is_true: Callable[[Buffer], bool],
) -> Iterator[T]:
    """Carry out each step before asking for the next. This swaps the entries of `memory`."""
    ends = {x.loop: at for at, x in enumerate(steps) if isinstance(x, Again)}
    starts = {x.loop: at for at, x in enumerate(steps) if isinstance(x, Repeat)}
    left: dict[int, int] = {}
    at = 0
    while at < len(steps):
        step, at = steps[at], at + 1
        if not isinstance(step, Control):
            yield step
            continue
        if isinstance(step, Repeat):
            left[step.loop] = evaluate(step.count, sizes)
        elif isinstance(step, Test):
            left[step.loop] *= is_true(*step.reads)
        else:
            pairs = (x for x in step.reads if isinstance(x, Alternating) and x.loop == step.loop)
            memory.update({x: memory[x.other] for x in pairs})
            left[step.loop] -= 1
            at = starts[step.loop] + 1
        if left[step.loop] <= 0:
            at = ends[step.loop] + 1
