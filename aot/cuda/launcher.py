"""The C++ that picks each dispatch's route at the call, and launches it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from aot.cuda.arguments import (
    HOST_FORMATS,
    Argument,
    Flag,
    Integer,
    Multiplier,
    Offset,
    Shift,
    words_of,
)
from aot.cuda.nodes import PROCESSORS, Descriptor
from aot.cuda.routes import ControlDispatch, Dispatch, Launch, Route
from aot.cuda.toolchain.compile import PTX
from aot.cuda.waves import waves_of
from aot.emit.control import within_loops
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
from aot.ir.launch import GPU_PROPERTIES
from aot.ir.node import postorder
from aot.ir.ops import Op
from aot.ir.tensor import Buffer
from aot.loops.memory import share_slots

MAX_ARGUMENTS = 480  # a launch's parameters must fit in 4 KiB
MAX_TENSOR_MAPS, _MAP_WORDS = 24, 32


Choices = Sequence[tuple[Dispatch, Sequence[Route]]]


def launcher(plan: Plan, choices: Choices, symbol: Callable[[Launch], str]) -> Unit:
    """At each dispatch, a call takes the first route that it fits."""
    out = Writer()
    routes_of = dict(choices)
    waves = list(waves_of(list(routes_of), plan))
    slots = share_slots(waves)
    code = _Launcher(plan, FrameLayout(plan.interface, slots, _needed_if(choices)), out, symbol)
    with out.block("namespace planned"):
        code.layout.write_workspace(out)
    out.line("using planned::Slots;")
    needs = dict.fromkeys(code.scratch_bytes(routes) for _, routes in choices)
    steps = [
        x.step
        if isinstance(x, ControlDispatch)
        else code.dispatch(
            x, routes_of[x], x is not wave.dispatches[0], x is not wave.dispatches[-1]
        )
        for wave in waves
        for x in wave.dispatches
    ]
    with out.block("size_t workspace_bytes(const Frame& frame)"):
        out.line("int64_t scratch = 0;")
        for need in filter(None, needs):
            out.line(f"scratch = maximum(scratch, {need});")
        out.line("return planned::workspace_bytes(frame) + scratch;")
    with out.block("uint32_t run([[maybe_unused]] const Frame& frame)"):
        out.line("[[maybe_unused]] int ahead = 1;")
        for call in within_loops(out, steps, code.layout, _fetch):
            out.line(f"if (!--ahead && !(ahead = {call})) return kReported;")
        out.line("return 0;")
    names = dict.fromkeys(symbol(y) for _, routes in choices for x in routes for y in x.launches)
    declarations = "".join(f"extern const aot::cuda::Kernel {name};\n" for name in names)
    unit = make_unit("cuda", "runtime/cuda_launch.h", out.text(), code.layout.constants)
    return replace(unit, source=f'#include "runtime/cuda_launch.h"\n{declarations}{unit.source}')


def _fetch(out: Writer, pointer: str) -> str:
    out.line("bool proceeds;")
    source = f"static_cast<const char*>({pointer})"
    out.line(f"if (!cuda::download(&proceeds, {source}, 1, frame.stream)) return kReported;")
    return "proceeds"


def _needed_if(choices: Choices) -> dict[Buffer, expr.Expr]:
    """The temporaries that a call which is sure to take a shortcut needs no room for."""
    needed: dict[Buffer, expr.Expr] = {}
    for at, (shortcut, routes) in enumerate(choices):
        sure = [x.condition for x in routes if x.depends_on_sizes_alone and _is_plain(x)]
        if shortcut.skips and sure:
            skipped = choices[at + 1 : at + 1 + shortcut.skips]
            written = {buffer for dispatch, _ in skipped for buffer in dispatch.writes}
            unused = written.difference(shortcut.reads, shortcut.writes)
            needed |= dict.fromkeys(unused, ~expr.joined(Op.OR, sure))
    return needed


def _is_plain(route: Route) -> bool:
    """Whether its condition is all that it asks of the sizes, in the plan's own symbols."""
    has_multiples = any(launch.multiples for launch in route.launches)
    return not has_multiples and route.condition.free.isdisjoint(route.symbols)


class _Launcher:
    def __init__(
        self, plan: Plan, layout: FrameLayout, out: Writer, symbol: Callable[[Launch], str]
    ) -> None:
        self.layout = layout
        self._reals = plan.interface.reals
        self._unit = out
        self._symbol = symbol
        # By their bodies, since a model's equal layers differ only in their arrays.
        self._functions: dict[str, str] = {}
        # Of the function that is being written.
        self._out = Writer()
        self._arrays: dict[Buffer, int] = {}

    def scratch_bytes(self, routes: Sequence[Route]) -> str | None:
        """The most that a route which the call could take needs, whatever its pointers are."""
        if not any(route.scratch for route in routes):
            return None
        last = max(at for at, route in enumerate(routes) if route.scratch)
        out = self._out = Writer()
        out.line("int64_t most = 0;")
        for route in routes[: last + 1]:
            if route.scratch or route.depends_on_sizes_alone:
                with out.block(f"if ({self._sizes_fit(route)})"):
                    out.line(f"most = maximum(most, {self._bytes(route, route.scratch)});")
                    if route.depends_on_sizes_alone:
                        out.line("return most;")
        out.line("return most;")
        return f"{self._function('int64_t', 'scratch', '')}(frame)"

    def dispatch(
        self, dispatch: Dispatch, routes: Sequence[Route], follows: bool, leads: bool
    ) -> str:
        """A call that returns how many dispatches to move on by, or 0 if it failed.

        The flags say whether its wave has others before it, and after it.
        """
        out = self._out = Writer()
        self._arrays = {}
        for route in routes:
            with out.block(f"if ({self._fits(route)})"):
                self._write_launches(route)
                out.line(f"return {1 + dispatch.skips};")
        if routes and all(route.target not in (None, PTX) for route in routes):
            kernels = [self._symbol(route.launches[0]) for route in routes]
            lacks = " && ".join(f"!cuda::runs_cubin_of({kernel})" for kernel in kernels)
            out.line(f"if ({lacks}) return cuda::fail_as_unloadable({kernels[0]});")
        if routes and not dispatch.skips and any(x.aligned for x in routes[-1].launches):
            out.line(f"if ({self._sizes_fit(routes[-1])}) return cuda::fail_as_misaligned();")
        out.line("return 1;" if dispatch.skips else "return cuda::fail_as_too_large();")
        parameters = "".join(f", uint64_t array{at}" for at in self._arrays.values())
        arrays = "".join(f", cuda::word({self.layout.pointer(x)})" for x in self._arrays)
        function = self._function(
            "int", "dispatch", f"{parameters}, [[maybe_unused]] cuda::Wave wave"
        )
        return f"{function}(frame{arrays}, {{{follows:d}, {leads:d}}})"

    def _function(self, result: str, family: str, parameters: str) -> str:
        """The name of a function with the body that was just written."""
        body = self._out.text()
        if body not in self._functions:
            name = self._functions[body] = f"{family}{len(self._functions)}"
            head = f"{name}([[maybe_unused]] const Frame& frame{parameters})"
            with self._unit.block(f"[[gnu::noinline]] {result} {head}"):
                for line in body.splitlines():
                    self._unit.line(line)
        return self._functions[body]

    def _array(self, buffer: Buffer) -> str:
        return f"array{self._arrays.setdefault(buffer, len(self._arrays))}"

    def _namer(self, route: Route) -> Callable[[Symbol], str]:
        def name(symbol: Symbol) -> str:
            if symbol in route.symbols:
                return f"int64_t({self._index(route, route.symbols[symbol])})"
            if symbol is PROCESSORS:
                return f"int64_t(cuda::property(frame.device, {GPU_PROPERTIES[0].attribute}))"
            return self.layout.index(as_index(symbol))

        return name

    def _index(self, route: Route, index: Index) -> str:
        return index_text(index, self._namer(route))

    def _sizes_fit(self, route: Route) -> str:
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

    def _fits(self, route: Route) -> str:
        tests = self._size_tests(route)
        for launch in route.launches:
            for buffer, alignment in launch.aligned.items():
                tests.append(f"{self._array(buffer)} % {alignment} == 0")
        tests += [" != ".join(map(self._array, pair)) for pair in route.distinct]
        specific = (x for x in route.launches if x.target not in (None, PTX))
        tests += [f"cuda::runs_cubin_of({self._symbol(launch)})" for launch in specific]
        return " && ".join(dict.fromkeys(tests)) or "true"

    def _bytes(self, route: Route, buffers: Sequence[Buffer]) -> str:
        size = ZERO
        for buffer in buffers:
            size += ceil_divide(product(buffer.shape) * buffer.dtype.itemsize, WORKSPACE_ALIGNMENT)
        return self._index(route, size * WORKSPACE_ALIGNMENT)

    def _write_launches(self, route: Route) -> None:
        for launch in route.launches:
            words = list(words_of(launch.arguments))
            maps = sum(isinstance(argument, Descriptor) for argument in launch.arguments)
            if len(words) + _MAP_WORDS * maps > MAX_ARGUMENTS or maps > MAX_TENSOR_MAPS:
                cause = f"a GPU kernel would take more than {MAX_ARGUMENTS} arrays and sizes"
                raise AuthorError(cause, "Split the function into several ops.")
            with self._out.block():
                with self._out.indented("uint64_t arguments[] = {", "};"):
                    for argument in words:
                        self._out.line(f"{self._word(route, argument)},")
                grid = ", ".join(self._index(route, extent) for extent in launch.grid)
                kernel, count = self._symbol(launch), len(words)
                call = f"{kernel}, {{{grid}}}, arguments, {count}, frame.stream"
                # All routes share one scratch.
                call += ", wave" * (len(route.launches) == 1 and not route.scratch)
                self._out.line(f"if (!cuda::launch({call})) return 0;")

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
                return f"{self._word(route, buffer)} + ({offset})"
            case Buffer() if argument in route.scratch:
                before = self._bytes(route, route.scratch[: route.scratch.index(argument)])
                return f"cuda::word(frame.workspace + planned::workspace_bytes(frame) + {before})"
            case Buffer():
                return self._array(argument)
        assert isinstance(argument, expr.Expr)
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
