"""Times each kernel's candidate schedules on this machine's GPU."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from aot.cuda.authored import AuthoredDispatch
from aot.cuda.dispatches import dispatches_of
from aot.cuda.model import Request
from aot.cuda.routes import Dispatch, Route, with_descriptor_memory
from aot.cuda.toolchain.compile import Compiler
from aot.cuda.toolchain.workers import in_workers
from aot.cuda.tune import tuning
from aot.cuda.tune.device import Device
from aot.cuda.tune.replay import Call
from aot.errors import AuthorError
from aot.ir.control.steps import Control
from aot.ir.expr import TRUE
from aot.reference.check import Expected
from aot.store.cache import Cache
from aot.trace.model import Variant

_FINALISTS = 3
_QUICK_REPEATS, _CAREFUL_REPEATS = 7, 41
# A smaller gain may be noise.
_LEAST_GAIN, _LEAST_GAIN_US = 0.02, 0.5


@dataclass(frozen=True)
class Case:
    """One variant of an op, at one size, with eager's answer."""

    request: Request
    variant: Variant
    sizes: Mapping[str, int]
    expected: Expected
    device: str = "cuda"

    def call(self, arguments: Mapping[str, Any]) -> Call:
        captured = (self.variant.cuda_program or self.variant.program).constants
        return Call(self.request.plan, self.sizes, arguments, captured, self.device)


@dataclass(frozen=True)
class Outcome:
    key: tuning.Key
    default_us: float
    # None if nothing beat the default.
    entry: tuning.Entry | None
    # Faster schedules that gave another answer than eager, and were passed over.
    wrong: tuple[str, ...]


class Search:
    def __init__(self, architecture: str, device: Device, cache: Cache, jobs: int) -> None:
        import triton.compiler  # noqa: F401  (once, so that the forked workers have it)

        self._architecture = architecture
        self._compiler = Compiler([architecture], cache)
        self._jobs = jobs
        self._device = device

    def can_run(self, request: Request) -> bool:
        """Not if a kernel of the author's needs another GPU, nor if kernels run in a loop."""
        if any(isinstance(step, Control) for step in request.plan.steps):
            return False
        authored = (x for x in dispatches_of(request.plan) if isinstance(x, AuthoredDispatch))
        return not any(x.refusal(self._architecture, self._compiler) for x in authored)

    def outcomes(self, case: Case) -> Iterator[Outcome]:
        """One for each dispatch on the call's way that can be tuned."""
        arguments = case.expected.arguments.items()
        call = case.call({k: x.clone() if isinstance(x, torch.Tensor) else x for k, x in arguments})
        chosen = list(
            call.chosen(dispatches_of(case.request.plan, case.request.allows_tf32), self._compiler)
        )
        defaults = [route for _, route in chosen]
        for at, (dispatch, _) in enumerate(chosen):
            if not dispatch.key:
                continue
            for route in defaults[:at]:  # so that this dispatch finds its real inputs
                self._prepared(route, call)()
            runs = {
                x.schedule: (x, self._prepared(x, call)) for x in self._candidates(dispatch, call)
            }
            quick = {x: self._device.time(run, _QUICK_REPEATS) for x, (_, run) in runs.items()}
            finalists = sorted(quick, key=quick.__getitem__)[:_FINALISTS]
            usual = self._prepared(defaults[at], call)
            # Timed afresh, since the least of many noisy timings is too low.
            before = self._device.time(usual, _CAREFUL_REPEATS)
            careful = {x: self._device.time(runs[x][1], _CAREFUL_REPEATS) for x in finalists}
            default_us = min(before, self._device.time(usual, _CAREFUL_REPEATS))
            entry, wrong, kernel = None, [], dispatch.key
            rows, length = map(call.value, dispatch.shape)
            for schedule in sorted(careful, key=careful.__getitem__):
                if default_us - careful[schedule] < max(_LEAST_GAIN * default_us, _LEAST_GAIN_US):
                    break
                if self._is_right(case, [*defaults[:at], runs[schedule][0], *defaults[at + 1 :]]):
                    place = (case.request.label, kernel, self._architecture)
                    times = round(default_us, 1), round(careful[schedule], 1)
                    entry = tuning.Entry(*place, rows, length, schedule, *times)
                    break
                wrong.append(schedule)
            yield Outcome((kernel, rows, length), default_us, entry, tuple(wrong))

    def _candidates(self, dispatch: Dispatch, call: Call) -> list[Route]:
        """Those that fit the call, each compiled into the cache."""

        def compiled(schedule: str) -> Route | None:
            route = next(
                filter(call.fits, dispatch.routes(schedule, TRUE, self._architecture)), None
            )
            try:
                for launch in route.launches if route else ():
                    self._compiler.compile(launch.source, launch.target)
            except AuthorError:  # it is too large for this GPU
                return None
            return route

        schedules = dispatch.candidates(*map(call.value, dispatch.shape))
        tasks = [functools.partial(compiled, schedule) for schedule in schedules]
        return [route for _, route in sorted(in_workers(tasks, self._jobs)) if route]

    def _prepared(self, route: Route, call: Call) -> Callable[[], None]:
        for launch in route.launches:
            self._device.load(launch.source, self._compiler.compile(launch.source, launch.target))
        return call.prepare(with_descriptor_memory(route, self._compiler), self._device.start)

    def _is_right(self, case: Case, routes: Sequence[Route]) -> bool:
        def kernel(**arguments: Any) -> tuple[torch.Tensor, ...] | None:
            call = case.call(arguments)
            for route in routes:
                self._prepared(route, call)()
            return call.results or None

        return case.expected.mismatch(kernel) is None
