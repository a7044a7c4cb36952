"""The draws of one run of a function, numbered in the order in which it makes them."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from aot.trace import primitives
from aot.trace.refusal import refuse

# What torch's own generator is seeded with during a run, to show whether the function reseeds it.
_UNTOUCHED = 0x5EED_0F_A07


class NeedsSeed(BaseException):
    """Ends the trace of an op that was not known to draw, whatever the author catches."""


class Stream:
    """For a trace. The seed is None until the op is known to draw."""

    def __init__(self, seed: Any) -> None:
        self._seed = seed
        self._count = 0

    def bits(self, like: torch.Tensor) -> torch.Tensor:
        """The next draw: an int64 for each element."""
        if self._seed is None:
            raise NeedsSeed
        if torch._C._current_graph_task_id() != -1:
            raise _drawn_in_backward()
        if torch.initial_seed() != _UNTOUCHED:
            raise refuse(
                "the function seeds torch's generator, which a built op does not use",
                "Leave that out. Callers pass `seed`, or call torch.manual_seed themselves.",
            )
        return self._bits(like, _as_tensor(self._seed), self._next_number())

    def checked(self, values: torch.Tensor, ok: torch.Tensor) -> torch.Tensor:
        """The values, where eager raises unless `ok`."""
        return primitives.checked(values, ok)  # type: ignore[no-any-return]

    def _bits(self, like: torch.Tensor, seed: torch.Tensor, number: int) -> torch.Tensor:
        return primitives.random_bits(like, seed, number)  # type: ignore[no-any-return]

    def _next_number(self) -> int:
        self._count += 1
        return self._count - 1

    @contextlib.contextmanager
    def loop(self) -> Iterator[Callable[[Any], None]]:
        """Gives a function to call as a step begins, with its index. Each has a seed of its own.

        So the draws are the same whether the body runs for each step, or is traced once for all.
        """
        seed, number = self._seed, self._next_number()

        def begin_step(index: Any) -> None:
            if seed is not None:
                start = _as_tensor(seed)
                self._seed, self._count = self._bits(start, start, number) + index, 0

        try:
            yield begin_step
        finally:
            self._seed, self._count = seed, number + 1

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(_current.reset, _current.set(self))
            if self._seed is not None:
                stack.enter_context(_seeded_as_untouched())
            yield


_current: ContextVar[Stream | None] = ContextVar("stream", default=None)


def current_stream() -> Stream:
    if (stream := _current.get()) is None:
        raise _drawn_in_backward()
    return stream


def loop_steps() -> contextlib.AbstractContextManager[Callable[[Any], None]]:
    """`Stream.loop`, for a loop that may also run in plain eager PyTorch."""
    return (_current.get() or Stream(None)).loop()


def _drawn_in_backward() -> Exception:
    return refuse(
        "this draws random numbers while gradients are computed",
        "Draw them in the forward and save them. Checkpointing is not needed in an op.",
    )


def _as_tensor(seed: Any) -> torch.Tensor:
    return seed if torch.is_tensor(seed) else torch.scalar_tensor(seed, dtype=torch.int64)


@contextlib.contextmanager
def _seeded_as_untouched() -> Iterator[None]:
    generator = torch.default_generator
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        state = generator.get_state()
    generator.manual_seed(_UNTOUCHED)
    try:
        yield
    finally:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            generator.set_state(state)
