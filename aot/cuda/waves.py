"""Groups a plan's dispatches into waves, whose kernels may run side by side.

The three projections of an attention layer are one wave. Each is too small to fill a GPU.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from aot.cuda.authored import AuthoredDispatch
from aot.cuda.routes import ControlDispatch, Dispatch
from aot.ir.control.steps import Alternating
from aot.ir.kernel import Plan
from aot.ir.tensor import Buffer

# A dispatch moves ahead of at most so many others, which bounds how much longer its results live.
_LOOK_AHEAD = 6
_MOST_IN_A_WAVE = 4


@dataclass(frozen=True)
class Wave:
    dispatches: Sequence[Dispatch]

    @property
    def reads(self) -> Sequence[Buffer]:
        return [buffer for each in self.dispatches for buffer in each.reads]

    @property
    def writes(self) -> Sequence[Buffer]:
        return [buffer for each in self.dispatches for buffer in each.writes]


def waves_of(dispatches: Sequence[Dispatch], plan: Plan) -> Iterator[Wave]:
    skippable = {y for at, x in enumerate(dispatches) for y in dispatches[at + 1 :][: x.skips]}
    fixed = skippable | {x for x in dispatches if _keeps_its_place(x)}
    left = list(dispatches)
    while left:
        wave, passed = [left.pop(0)], list[Dispatch]()
        for later in () if wave[0] in fixed else left[:_LOOK_AHEAD]:
            if later in fixed or len(wave) == _MOST_IN_A_WAVE:
                break
            is_free = not any(_conflict(earlier, later, plan) for earlier in (*wave, *passed))
            (wave if is_free else passed).append(later)
        left = [x for x in left if x not in wave]
        yield Wave(wave)


def _keeps_its_place(dispatch: Dispatch) -> bool:
    swaps = any(isinstance(x, Alternating) for x in (*dispatch.reads, *dispatch.writes))
    return swaps or dispatch.skips > 0 or isinstance(dispatch, ControlDispatch | AuthoredDispatch)


def _conflict(one: Dispatch, other: Dispatch, plan: Plan) -> bool:
    return any(
        plan.may_overlap(written, used)
        for writer, user in ((one, other), (other, one))
        for written in writer.writes
        for used in (*user.reads, *user.writes)
    )
