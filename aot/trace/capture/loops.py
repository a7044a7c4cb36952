"""Traces the body of each loop once, on stand-ins for its state and its step's number."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from aot.ir.control.loop import ENDLESS, Carried, Loop, LoopResult, StepNumber, carried
from aot.ir.expr import TRUE, Checked, Expr, Fault, Tensor, all_of, at_least, checked, const, load
from aot.ir.index import ONE, Axis, Index, Size, as_index, minimum
from aot.ir.launch import TritonLaunch
from aot.ir.node import find, postorder
from aot.ir.reduce import Component
from aot.ir.tensor import Buffer, Computed, Returned, compute, inputs_of
from aot.trace.capture.idle_work import with_idle_work_excused
from aot.trace.eager import loops as eager
from aot.trace.eager.loops import ItemStep, Step, Tensors
from aot.trace.random.stream import loop_steps
from aot.trace.record.standin import Traced
from aot.trace.record.tracer import Tracer
from aot.trace.refusal import EagerError, current_line, refuse, watched
from aot.trace.rules.build import is_of_sizes
from aot.trace.sizes.counts import Count
from aot.trace.tensors.maps import Selected, Shape, spliced
from aot.trace.tensors.view import Storage, View
from aot.trace.transform import Unchanged, with_inputs


def _loop(tracer: Tracer, count: Any, step: Step, state: Tensors) -> Tensors:
    with _body(tracer, _count(tracer, count), state) as body:
        body.finish(eager.next_state(step(body.number, *body.state()), state))
    return body.results()


def _iterate(tracer: Tracer, step: Step, state: Tensors, *, until: Step, limit: Any) -> Tensors:
    with _body(tracer, _count(tracer, limit), state) as body:
        body.set_condition(~eager.truths(until(*body.state()), state))
        body.finish(eager.next_state(step(*body.state()), state))
    return body.results()


def _while_loop(tracer: Tracer, proceeds: Any, step: Step, state: Tensors, _: Any) -> Tensors:
    with _body(tracer, ENDLESS, state) as body:
        body.set_condition(torch.as_tensor(proceeds(*body.state())).reshape(()).bool())
        body.finish(eager.next_state(step(*body.state()), state))
    return body.results()


def _recur(
    tracer: Tracer, step: ItemStep, state: Tensors, items: Tensors, dim: int, reverse: bool
) -> tuple[Tensors, Tensors]:
    rows = [tracer.adopt(x.movedim(dim, 0)) for x in items]
    _refuse_gradients(rows)
    torch._check(all(x.shape[0] == rows[0].shape[0] for x in rows), lambda: eager.UNEVEN_ITEMS)
    with _body(tracer, rows[0].traced.shape[0], state, reverse) as body:
        slices = tuple(body.slice_of(x.traced) for x in rows)
        body.finish(*eager.state_and_outputs(step(body.state(), slices), state))
    results = body.results()
    stacks = (x.movedim(0, dim).contiguous() for x in results[len(state) :])
    return results[: len(state)], tuple(stacks)


def _branch(tracer: Tracer, truth: torch.Tensor, *branches: Callable[[], Tensors]) -> Tensors:
    """Each branch is a loop of at most one step, unless it costs little and cannot fail."""
    sides = []
    for call, is_taken in zip(branches, (truth, ~truth), strict=True):
        with _body(tracer, ONE, ()) as body:
            body.set_condition(is_taken)
            body.finish(call())
        sides.append(body.results_if_taken())
    forms = [[(x.dtype, x.shape) for x in side] for side in sides]
    if forms[0] != forms[1]:
        raise TypeError(eager.UNLIKE_BRANCHES)
    return tuple(a.where(truth, b) for a, b in zip(*sides, strict=True))


LOOPS: dict[object, Callable[..., Any]] = {
    eager.loop: _loop,
    eager.iterate: _iterate,
    eager.recur: _recur,
    eager.while_loop: _while_loop,
    eager.branch: _branch,
}


def _count(tracer: Tracer, count: Any) -> Index:
    if torch.is_tensor(count):
        raise refuse(
            "a loop's count is a tensor",
            "Give a size or an `int` argument, or let the data end it with torch.while_loop.",
        )
    lowered = tracer.numbers.lowered(count)
    if isinstance(lowered, Index):
        return lowered
    return as_index(min(len(range(count)), ENDLESS.constant or 0))


def _refuse_gradients(tensors: Sequence[torch.Tensor]) -> None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise refuse(
            "loops and torch.cond have no compiled gradient",
            "Call it inside a torch.autograd.Function, and write the backward pass there.",
        )


@contextlib.contextmanager
def _body(tracer: Tracer, count: Index, state: Tensors, reverse: bool = False) -> Iterator["_Body"]:
    _refuse_gradients(state)
    given = [tracer.adopt(x).traced for x in state]
    tracer.writes.note_reads(given)
    tracer.note_origin(given)
    with (
        tracer.numbers.stepping(count) as step,
        tracer.writes.only_into_new_tensors(),
        loop_steps() as begin,
    ):
        body = _Body(tracer, step, count, reverse, given)
        begin(body.number)
        yield body


class _Body:
    """One loop's trace. Call `set_condition` if it has one, then `finish`, and then `results`."""

    def __init__(
        self, tracer: Tracer, step: StepNumber, count: Index, reverse: bool, given: Sequence[View]
    ) -> None:
        self._tracer, self._step, self._count, self._reverse = tracer, step, count, reverse
        self._earlier = set(tracer.origins)
        self._earlier_counts, self._earlier_guards = (
            set(tracer.path.counts),
            set(tracer.path.guards),
        )
        self._initial = tuple(map(_contents, given))
        self._state = tuple(carried(x, step, at) for at, x in enumerate(self._initial))
        self._dtypes = [x.dtype for x in given]
        self._condition: Tensor | None = None
        self._next: tuple[Tensor, ...] = ()
        self._outputs: tuple[Tensor, ...] = ()
        self.number = tracer.numbers.integer(as_index(step))

    def state(self) -> Tensors:
        """Fresh stand-ins, which the author may write into."""
        pairs = zip(self._state, self._dtypes, strict=True)
        return tuple(self._tracer.stand_in(View(Storage(x), dtype, x.shape)) for x, dtype in pairs)

    def slice_of(self, rows: View) -> Traced:
        view = rows.mapped(spliced(rows.shape, 0), Selected(0, as_index(self._step)))
        return self._tracer.stand_in(view)

    def set_condition(self, proceeds: torch.Tensor) -> None:
        (truths,) = self._checked_contents([proceeds])
        shape = [
            self._extent_of_condition(-1 - dim, n) for dim, n in enumerate(reversed(truths.shape))
        ]
        self._condition = _reshaped(truths, tuple(reversed(shape)))
        if any(self._step in x.free for x in self._inside([self._condition])):
            raise refuse("a loop's condition draws random numbers", "Draw them in the step.")

    def _extent_of_condition(self, dim: int, extent: Index) -> Index:
        """The condition's extent, or 1 where it differs from the state's and so is broadcast."""
        is_own = all(self._tracer.path.is_equal(extent, x.shape[dim]) for x in self._state)
        return extent if is_own else ONE

    def finish(self, state: Tensors, outputs: Tensors = ()) -> None:
        ends = self._checked_contents([*state, *outputs])
        shapes = [x.shape for x in self._state or ends[: len(state)]]
        self._next, self._outputs = tuple(map(_reshaped, ends, shapes)), ends[len(state) :]
        self._dtypes = [self._tracer.adopt(x).traced.dtype for x in (*state, *outputs)]
        self._refuse_unsupported(self._inside([*ends, *filter(None, [self._condition])]))

    def results(self) -> Tensors:
        return self._results(self._state, self._initial, self._next)

    def results_if_taken(self) -> Tensors:
        """A branch's results, which are unspecified if it is not taken."""
        inside = self._inside(self._next)
        if all(_is_cheap_and_safe(x) and self._step not in x.free for x in inside):
            return self._stand_ins(self._next)

        def from_outside(tensor: Tensor) -> Tensor:
            """The mask always holds, but it names the step, so no reader is hoisted out."""
            return compute(tensor.shape, lambda at: load(tensor, at, at_least(0, self._step)))

        new = Unchanged()
        for tensor in inside:
            for source in (x for x in inputs_of(tensor) if x not in inside):
                if not isinstance(source, Carried) or source.step in self._tracer.path.steps:
                    new[source] = from_outside(source)
            new[tensor] = with_inputs(tensor, new)
        blank = tuple(map(_zeros_like, self._next))
        state = tuple(carried(x, self._step, at) for at, x in enumerate(blank))
        return self._results(state, blank, tuple(new[x] for x in self._next))

    def _results(
        self, state: tuple[Carried, ...], initial: tuple[Tensor, ...], following: tuple[Tensor, ...]
    ) -> Tensors:
        count = self._count
        if not is_of_sizes(count):  # clamped at 0, since `count - 1` could overflow
            count -= minimum(count, 0)
        parts = state, initial, following, self._outputs, self._condition
        loop = Loop(self._step, count, self._reverse, *parts)
        asked = self._inside([*filter(None, [self._condition])])
        loop = with_idle_work_excused(loop, self._inside(loop.body), asked)
        return self._stand_ins(loop.results)

    def _stand_ins(self, tensors: Sequence[Tensor]) -> Tensors:
        views = [
            View(Storage(x), kind, x.shape) for x, kind in zip(tensors, self._dtypes, strict=True)
        ]
        self._tracer.note_origin(views)
        return tuple(map(self._tracer.stand_in, views))

    def _checked_contents(self, given: Sequence[torch.Tensor]) -> tuple[Tensor, ...]:
        """Their contents, carrying the checks of run-time numbers that this step has made."""
        tracer = self._tracer
        _refuse_gradients(given)
        views = [tracer.adopt(x).traced for x in given]
        tracer.writes.note_reads(views)
        ok = all_of(*tracer.numbers.value_checks)
        return tuple(_checked(_contents(view), ok) for view in views)

    def _inside(self, roots: Sequence[Tensor]) -> dict[Tensor, None]:
        """The tensors that the body has made for these, inputs first."""

        def is_new(tensor: Tensor) -> bool:
            return tensor not in self._earlier and not isinstance(tensor, Buffer)

        def inputs(tensor: Tensor) -> list[Tensor]:
            counts = (x.value for size, x in self._counts.items() if size in tensor.free)
            return [*counts, *inputs_of(tensor)] if is_new(tensor) else []

        return dict.fromkeys(filter(is_new, postorder(roots, inputs)))

    @property
    def _counts(self) -> dict[Size, Count]:
        """The sizes that depend on data, and that the body has made."""
        counts = self._tracer.path.counts.items()
        return {size: x for size, x in counts if size not in self._earlier_counts}

    def _refuse_unsafe_counts(self) -> None:
        """A call learns of one value of each count, and its checks cannot be excused."""
        path, way_out = self._tracer.path, "Keep the shape, and mask with torch.where."
        extents = (n for x in (*self._state, *self._next, *self._outputs) for n in x.shape)
        if any(n.free & path.unknowns for n in (self._count, *extents)):
            raise refuse(
                "the length of this loop, or the size of its results, depends on the data", way_out
            )
        is_relied_on = any(map(path.is_counted, {*path.guards} - self._earlier_guards))
        behind = self._inside([x.value for x in self._counts.values()])
        is_risky = any(isinstance(x, LoopResult) or find(Checked, x) for x in behind)
        if is_relied_on or is_risky or any(x.bound is None for x in self._counts.values()):
            raise refuse("a size in this loop depends on the data, and needs a check", way_out)

    def _refuse_unsupported(self, inside: Iterable[Tensor]) -> None:
        self._refuse_unsafe_counts()
        step = self._step
        for tensor in inside:
            line = self._tracer.origins.get(tensor) or current_line()
            if isinstance(tensor, Returned) and isinstance(tensor.call.callee, TritonLaunch):
                raise refuse("this loop launches a Triton kernel", "Put the loop in the kernel.")
            if isinstance(tensor, Returned) and step in tensor.call.free:
                raise refuse("an extern is given a step's number", "Pass it as a tensor.")
            if any(step in x.free for x in (*tensor.shape, *find(Axis, tensor))):
                cause = "a shape depends on the step's number; mask by torch.arange(n) < i instead"
                raise watched(EagerError(cause, "", line))


def _contents(view: View) -> Tensor:
    """Narrow floats are carried as the float32 that they are computed in."""
    return view.copy().storage.tensor


def _reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    """The same tensor, under extents that equal its own on this path."""
    return tensor if tensor.shape == shape else compute(shape, lambda at: load(tensor, at))


def _checked(tensor: Tensor, ok: Expr) -> Tensor:
    if ok is TRUE:
        return tensor
    return compute(
        tensor.shape, lambda at: checked(load(tensor, at), ok, Fault.VALUE_OUT_OF_DOMAIN)
    )


def _zeros_like(tensor: Tensor) -> Tensor:
    return compute(tensor.shape, lambda _: const(0, tensor.dtype))


def _is_cheap_and_safe(tensor: Tensor) -> bool:
    is_pointwise = isinstance(tensor, Computed) and not isinstance(tensor.body, Component)
    return is_pointwise and not find(Checked, tensor)
