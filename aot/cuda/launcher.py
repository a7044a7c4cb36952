"""The C++ that picks each step's route at the call, and launches it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from aot.cuda.arguments import HOST_FORMATS, Argument, Flag, Integer, Multiplier, Offset, Shift
from aot.cuda.compile import PTX
from aot.cuda.routes import STEPS_PER_PART, Launch, Route
from aot.emit.cxx import (
    WORKSPACE_ALIGNMENT,
    FrameLayout,
    Unit,
    condition_text,
    index_text,
    make_unit,
)
from aot.emit.writer import Writer
from aot.errors import AuthorError
from aot.ir import expr
from aot.ir.dtypes import DType
from aot.ir.index import ZERO, Index, Symbol, as_index, ceil_divide, product
from aot.ir.kernel import Plan
from aot.ir.node import postorder
from aot.ir.ops import Op
from aot.ir.tensor import Buffer

MAX_ARGUMENTS = 480  # a launch's parameters must fit in 4 KiB


def launcher(
    plan: Plan, steps: Sequence[Sequence[Route]], symbol: Callable[[Route, Launch], str]
) -> Unit:
    """A call takes the first route of each step that it fits."""
    out = Writer()
    code = _Launcher(plan, out, symbol)
    with out.block("namespace planned"):
        code.layout.write_workspace(out)
    out.line("using planned::slot_start;")
    with out.block("size_t workspace_bytes(const Frame& frame)"):
        out.line("int64_t scratch = 0;")
        for route in (route for routes in steps for route in routes if route.scratch):
            with out.block(f"if ({code.sizes_fit(route)})"):
                out.line(f"scratch = maximum(scratch, {code.scratch_bytes(route, route.scratch)});")
        out.line("return planned::workspace_bytes(frame) + scratch;")
    out.line("// Each returns how many steps it has carried out, or 0 if it failed.")
    for at, routes in enumerate(steps):
        with out.block(f"int step{at}([[maybe_unused]] const Frame& frame)"):
            for route in routes:
                with out.block(f"if ({code.fits(route)})"):
                    code.write_launches(route)
            if routes and all(route.target not in (None, PTX) for route in routes):
                kernels = [symbol(route, route.launches[0]) for route in routes]
                lacks = " && ".join(f"!cuda::runs_cubin_of({kernel})" for kernel in kernels)
                out.line(f"if ({lacks}) return cuda::fail_as_unloadable({kernels[0]});")
            out.line("return cuda::fail_as_too_large();")
    with out.block("uint32_t run([[maybe_unused]] const Frame& frame)"):
        out.line("[[maybe_unused]] int ahead = 1;")
        for at in range(len(steps)):
            out.line(f"if (!--ahead && !(ahead = step{at}(frame))) return kReported;")
        out.line("return 0;")
    names = dict.fromkeys(symbol(x, y) for routes in steps for x in routes for y in x.launches)
    declarations = "".join(f"extern const aot::cuda::Kernel {name};\n" for name in names)
    unit = make_unit("cuda", "runtime/cuda_launch.h", out.text(), code.layout.constants)
    return replace(unit, source=f'#include "runtime/cuda_launch.h"\n{declarations}{unit.source}')


class _Launcher:
    def __init__(self, plan: Plan, out: Writer, symbol: Callable[[Route, Launch], str]) -> None:
        self.layout = FrameLayout(plan.interface, plan.slots)
        self._reals = plan.interface.reals
        self._out = out
        self._symbol = symbol

    def _namer(self, route: Route) -> Callable[[Symbol], str]:
        def name(symbol: Symbol) -> str:
            if symbol is STEPS_PER_PART:
                return f"({self.layout.index(route.steps_per_part)})"
            return self.layout.index(as_index(symbol))

        return name

    def _index(self, route: Route, index: Index) -> str:
        return index_text(index, self._namer(route))

    def sizes_fit(self, route: Route) -> str:
        return " && ".join(self._size_tests(route)) or "true"

    def _size_tests(self, route: Route) -> list[str]:
        def parts(node: expr.Expr) -> Sequence[expr.Expr]:
            return node.operands if isinstance(node, expr.Apply) and node.op is Op.AND else ()

        leaves = [node for node in postorder([route.condition], parts) if not parts(node)]
        tests = [condition_text(x, self._namer(route)) for x in leaves if x is not expr.TRUE]
        for launch in route.launches:
            tests += [
                f"({self._index(route, x)}) % {by} == 0" for x, by in launch.multiples.items()
            ]
        return list(dict.fromkeys(tests))

    def fits(self, route: Route) -> str:
        tests = self._size_tests(route)
        for launch in route.launches:
            for buffer, alignment in launch.aligned.items():
                tests.append(f"cuda::word({self.layout.pointer(buffer)}) % {alignment} == 0")
        tests += [" != ".join(map(self.layout.pointer, pair)) for pair in route.distinct]
        if route.target and route.target != PTX:
            tests.append(f"cuda::runs_cubin_of({self._symbol(route, route.launches[0])})")
        return " && ".join(dict.fromkeys(tests)) or "true"

    def scratch_bytes(self, route: Route, buffers: Sequence[Buffer]) -> str:
        size = ZERO
        for buffer in buffers:
            size += ceil_divide(product(buffer.shape) * buffer.dtype.itemsize, WORKSPACE_ALIGNMENT)
        return self._index(route, size * WORKSPACE_ALIGNMENT)

    def write_launches(self, route: Route) -> None:
        for launch in route.launches:
            if len(launch.arguments) > MAX_ARGUMENTS:
                cause = f"a GPU kernel would take more than {MAX_ARGUMENTS} arrays and sizes"
                raise AuthorError(cause, "Split the function into several ops.")
            with self._out.block():
                with self._out.indented("uint64_t arguments[] = {", "};"):
                    for argument in launch.arguments:
                        self._out.line(f"{self._word(route, argument)},")
                grid = ", ".join(self._index(route, extent) for extent in launch.grid)
                kernel, count = self._symbol(route, launch), len(launch.arguments)
                call = f"{kernel}, {{{grid}}}, arguments, {count}, frame.stream"
                self._out.line(f"if (!cuda::launch({call})) return 0;")
        self._out.line(f"return {route.covers};")

    def _word(self, route: Route, argument: Argument) -> str:
        match argument:
            case Integer(index):
                return f"uint64_t({self._index(route, index)})"
            case Multiplier(divisor, bits):
                double = "uint64_t" if bits == 32 else "__uint128_t"
                return f"cuda::division_multiplier<{double}>({self._index(route, divisor)})"
            case Shift(divisor):
                return f"cuda::division_shift({self._index(route, divisor)})"
            case Flag(condition):
                return f"uint64_t({self.layout.condition(condition)})"
            case Offset(buffer, elements):
                offset = self._index(route, elements * buffer.dtype.itemsize)
                return f"cuda::word({self.layout.pointer(buffer)}) + ({offset})"
            case Buffer() if argument in route.scratch:
                before = self.scratch_bytes(route, route.scratch[: route.scratch.index(argument)])
                return f"cuda::word(frame.workspace + planned::workspace_bytes(frame) + {before})"
            case Buffer():
                return f"cuda::word({self.layout.pointer(argument)})"
        return f"cuda::word({self._real(route, argument)})"

    def _real(self, route: Route, value: expr.Expr) -> str:
        match value:
            case expr.Const(_, number) if math.isfinite(number):
                text = float(number).hex()
            case expr.Const(_, number):
                text = (
                    '__builtin_nan("")'
                    if math.isnan(number)
                    else f"{math.copysign(1, number)} * __builtin_inf()"
                )
            case expr.Parameter():
                text = f"frame.reals[{self._reals.index(value)}]"
            case expr.IndexValue(_, index) | expr.Cast(_, expr.IndexValue(DType.int64, index)):
                text = self._index(route, index)
            case expr.Cast(_, operand):
                text = self._real(route, operand)
            case expr.Apply(_, op, operands):
                text = HOST_FORMATS[op].format(*(self._real(route, x) for x in operands))
        return f"static_cast<{'float' if value.dtype is DType.float32 else 'double'}>({text})"
