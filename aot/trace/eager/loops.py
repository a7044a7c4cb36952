"""`aot.loop`, `aot.iterate` and `aot.recur`, and what `torch.cond` and `torch.while_loop` mean."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils._pytree import tree_flatten, tree_unflatten

from aot.trace.random.stream import loop_steps

Tensors = tuple[torch.Tensor, ...]
Step = Callable[..., Sequence[torch.Tensor]]
ItemStep = Callable[[Tensors, Tensors], tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]]

_most_steps: ContextVar[int | None] = ContextVar("most_steps", default=None)


def loop(count: int, step: Step, state: Sequence[torch.Tensor]) -> Tensors:
    """`for i in range(count): state = step(i, *state)`, where count may vary from call to call.

    The state is a tuple of tensors, which keep their shapes and dtypes.
    """
    state = _tensors("state", state)
    if has_torch_function(state):
        return handle_torch_function(loop, state, count, step, state)
    with loop_steps() as begin:
        for i in range(count):
            begin(i)
            state = next_state(step(i, *_copies(state)), state)
    return _copies(state)


def iterate(
    step: Step, state: Sequence[torch.Tensor], until: Callable[..., torch.Tensor], limit: int
) -> Tensors:
    """Each element takes `step(*state)` until `until(*state)` holds there, at most `limit` times.

    `until` is asked before each step. Its booleans must broadcast to each tensor of the state.
    """
    state = _tensors("state", state)
    if has_torch_function(state):
        return handle_torch_function(iterate, state, step, state, until=until, limit=limit)
    with loop_steps() as begin:
        for i in _step_numbers(limit):
            begin(i)
            running = ~truths(until(*_copies(state)), state)
            if not running.any():
                break
            try:
                given = step(*_copies(state))
            except (RuntimeError, IndexError):
                if running.all():
                    raise
                # An element that has stopped must not fail the others, as by a divisor of 0.
                begin(i)
                given = step(*(x.where(running, x.masked_select(running)[0]) for x in state))
            new = next_state(given, state)
            state = tuple(map(torch.where, [running] * len(state), new, state))
    return _copies(state)


def recur(
    step: ItemStep,
    state: Sequence[torch.Tensor],
    items: Sequence[torch.Tensor],
    dim: int = -1,
    reverse: bool = False,
) -> tuple[Tensors, Tensors]:
    """For each slice along a dimension, in order: `state, outputs = step(state, items)`.

    Returns the last state, and each output stacked along that dimension, in the items' order.
    """
    state, items = _tensors("state", state, least=0), _tensors("items", items)
    if has_torch_function(state + items):
        return handle_torch_function(recur, state + items, step, state, items, dim, reverse)
    rows = [x.movedim(dim, 0) for x in items]
    count = len(rows[0])
    if any(len(x) != count for x in rows):
        raise ValueError(UNEVEN_ITEMS)
    if not count:  # one step on zeros shows what the outputs are like
        blank = [x.new_zeros(1, *x.shape[1:]).movedim(0, dim) for x in rows]
        return _copies(state), tuple(x.narrow(dim, 0, 0) for x in recur(step, state, blank, dim)[1])
    outputs: list[Tensors] = [()] * count
    with loop_steps() as begin:
        for i in reversed(range(count)) if reverse else range(count):
            begin(i)
            given = step(_copies(state), tuple(x[i] for x in rows))
            state, outputs[i] = state_and_outputs(given, state)
    return _copies(state), tuple(torch.stack(each, dim) for each in zip(*outputs, strict=True))


UNEVEN_ITEMS = "the items differ in length along `dim`"


def while_loop(proceeds: Callable[..., Any], step: Step, carried: Sequence[Any], _: Any) -> Tensors:
    state = tuple(map(_as_tensor, carried))
    if has_torch_function(state):
        return handle_torch_function(while_loop, state, proceeds, step, state, ())
    with loop_steps() as begin:
        for i in _step_numbers(sys.maxsize):
            begin(i)
            if not proceeds(*_copies(state)):
                break
            state = next_state(step(*_copies(state)), state)
    return _copies(state)


def cond(truth: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], given: Any) -> Any:
    """A branch may return any nest of tensors."""
    if isinstance(truth, torch.SymBool) and not truth.node.picks_variant():
        truth = _as_tensor(truth, torch.bool)
    truth = truth.reshape(()).bool() if torch.is_tensor(truth) else bool(truth)
    structures = []

    def flat(branch: Callable[..., Any]) -> Callable[[], Tensors]:
        def call() -> Tensors:
            results, structure = tree_flatten(branch(*given))
            structures.append(structure)
            if structure != structures[0]:
                raise TypeError(UNLIKE_BRANCHES)
            return _tensors("a branch's result", results, least=0)

        return call

    results = branch(truth, flat(if_true), flat(if_false))
    return tree_unflatten(results, structures[0])


UNLIKE_BRANCHES = "the branches must return tensors of the same number, shapes and dtypes"


def branch(truth: torch.Tensor | bool, *branches: Callable[[], Tensors]) -> Tensors:
    if torch.is_tensor(truth) and has_torch_function((truth,)):
        return handle_torch_function(branch, (truth,), truth, *branches)
    for call, is_taken in zip(branches, (truth, not truth), strict=True):
        with loop_steps() as begin:  # for both, so that later draws are the same either way
            begin(0)
            if is_taken:
                results = call()
    return _copies(results)


@contextlib.contextmanager
def plain_control_flow() -> Iterator[None]:
    """Outside a compiler, torch's own two would hand their functions to `torch.compile`."""
    scopes = [getattr(torch, name).__globals__ for name in ("cond", "while_loop")]
    is_compiling = torch.compiler.is_dynamo_compiling

    def is_asked_by_them() -> bool:
        asker = sys._getframe(1).f_globals
        return any(asker is x for x in scopes) or is_compiling()

    with (
        mock.patch.object(sys.modules[scopes[0]["__name__"]], "cond_op", cond),
        mock.patch.object(sys.modules[scopes[1]["__name__"]], "while_loop_op", while_loop),
        mock.patch.object(torch.compiler, "is_dynamo_compiling", is_asked_by_them),
    ):
        yield


@contextlib.contextmanager
def giving_up_after(steps: int) -> Iterator[None]:
    """For the build's check, on whose random values a loop may never meet its condition."""
    token = _most_steps.set(steps)
    try:
        yield
    finally:
        _most_steps.reset(token)


def _step_numbers(limit: int) -> Iterator[int]:
    most = _most_steps.get()
    for i in range(operator.index(limit)):
        if i == most:
            raise RuntimeError(f"a loop has not ended after {most:,} steps")
        yield i


def _as_tensor(value: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return value if torch.is_tensor(value) else torch.scalar_tensor(value, dtype=dtype)


def _copies(state: Tensors) -> Tensors:
    """A step may write into its state, and results share memory with nothing, as compiled ones."""
    return tuple(x.clone() for x in state)


def _tensors(name: str, values: object, least: int = 1) -> Tensors:
    is_sequence = isinstance(values, tuple | list) and len(values) >= least
    if not (is_sequence and all(map(torch.is_tensor, values))):  # type: ignore[call-overload]
        raise TypeError(f"{name} must be a tuple of tensors, such as (x,)")
    return tuple(values)  # type: ignore[arg-type]


def next_state(given: object, state: Tensors) -> Tensors:
    new = _tensors("the state that a step returns", given, least=0)
    if len(new) != len(state):
        raise TypeError(f"a step takes a state of {len(state)} tensors, but returns {len(new)}")
    for at, (after, before) in enumerate(zip(new, state, strict=True)):
        if after.dtype != before.dtype or after.shape != before.shape:
            raise TypeError(
                f"a step must keep the state's shapes and dtypes, but turns {_form(before)} into "
                f"{_form(after)} at position {at}"
            )
    return new


def state_and_outputs(given: object, state: Tensors) -> tuple[Tensors, Tensors]:
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise TypeError("a step must return two tuples of tensors: the state, and the outputs")
    return next_state(given[0], state), _tensors("a step's outputs", given[1], least=0)


def truths(given: object, state: Tensors) -> torch.Tensor:
    if not (isinstance(given, torch.Tensor) and given.dtype == torch.bool):
        raise TypeError("`until` must return a tensor of booleans")
    for x in state:
        pairs = zip(reversed(given.shape), reversed(x.shape), strict=False)
        if given.ndim > x.ndim or not all(a == b or a == 1 for a, b in pairs):
            raise TypeError(f"`until` gives {_form(given)}, which does not broadcast to {_form(x)}")
    return given


def _form(x: torch.Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
