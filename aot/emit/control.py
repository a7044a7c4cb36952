"""The C++ of a plan's loops over kernels, which is the same on every target."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import TypeVar

from aot.emit.cxx import FrameLayout
from aot.emit.writer import Writer
from aot.ir.control.steps import Control, Repeat, Test

T = TypeVar("T")

# Writes what gives the host a boolean's value, from its address. Returns an expression of it.
Fetch = Callable[[Writer, str], str]


def _in_place(_: Writer, pointer: str) -> str:
    return f"*static_cast<const bool*>({pointer})"


def within_loops(
    out: Writer, steps: Sequence[T | Control], layout: FrameLayout, fetch: Fetch = _in_place
) -> Iterator[T]:
    """Writes the control steps into `run`, and yields each of the others for its turn."""
    count = sum(isinstance(step, Repeat) for step in steps)
    bodies: list[ExitStack] = []
    with ExitStack() as scope:
        if count:
            out.line(f"bool swapped[{count}] = {{}};")
            out.line(f"Pace paces[{count}];")
            out.line("Frame looping = frame;")
            out.line("looping.swapped = swapped;")
            scope.enter_context(out.block())
            out.line("const Frame& frame = looping;")
        for step in steps:
            if isinstance(step, Repeat):
                left = f"left{step.loop}"
                heading = f"for (int64_t {left} = {layout.index(step.count)}; {left} > 0; --{left})"
                bodies.append(ExitStack())
                bodies[-1].enter_context(out.block(heading))
                out.line(f"if (paces[{step.loop}].is_interrupted()) return kInterrupted;")
            elif isinstance(step, Test):
                out.line(f"if (!{fetch(out, layout.pointer(*step.reads))}) break;")
            elif isinstance(step, Control):
                out.line(f"swapped[{step.loop}] ^= true;")
                bodies.pop().close()
            else:
                yield step
