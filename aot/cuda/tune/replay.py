"""Does in Python what the generated launch code does, to try routes without building a library."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from aot.cuda.arguments import (
    Argument,
    Flag,
    Integer,
    Multiplier,
    Offset,
    Shift,
    buffers_of,
    words_of,
)
from aot.cuda.nodes import PROCESSORS
from aot.cuda.routes import Dispatch, Launch, Route
from aot.cuda.toolchain.compile import Compiler
from aot.ir import constants, expr
from aot.ir.index import Index, Symbol, as_index, evaluate
from aot.ir.kernel import Plan
from aot.ir.launch import GPU_PROPERTIES
from aot.ir.layout import stride_symbols
from aot.ir.node import find, substitute
from aot.ir.tensor import LEADING, LEADING_PARTS, Buffer, Role
from aot.ir.weights import Weight
from aot.reference.interpret import constant_value

# Starts a launch, given its grid and its arguments' values.
Start = Callable[[Launch, Sequence[int], Sequence[Any]], None]


class Call:
    """One call's sizes and arrays. The arguments must be laid out as the plan asks."""

    def __init__(
        self,
        plan: Plan,
        sizes: Mapping[str, int],
        arguments: Mapping[str, Any],
        captured: Mapping[Buffer, Weight],
        device: str,
    ) -> None:
        self._device = device
        self._arguments = arguments
        self._captured = captured
        self.sizes = {
            PROCESSORS.name: GPU_PROPERTIES[0].example,
            **sizes,
            **{x: n for x, n in arguments.items() if isinstance(n, int)},
        }
        parts = (1, 1, sizes.get(LEADING.name, 1))
        self.sizes |= {part.name: size for part, size in zip(LEADING_PARTS, parts, strict=True)}
        self.arrays: dict[Buffer, torch.Tensor] = {}
        for buffer in plan.interface.arrays:
            array = self._new(buffer, self.sizes)
            if buffer.role is Role.ARGUMENT:
                array = arguments[buffer.name].expand(array.shape)
            self.arrays[buffer] = array
            self.sizes |= _strides(buffer, array)

    def _new(self, buffer: Buffer, sizes: Mapping[str, int]) -> torch.Tensor:
        shape = [evaluate(extent, sizes) for extent in buffer.shape]
        device = "meta" if buffer.role is Role.ARGUMENT else self._device
        array = torch.empty(shape, dtype=getattr(torch, buffer.dtype.name), device=device)
        if buffer.role is Role.CONSTANT:
            array.copy_(constant_value(buffer, self._captured))
        return array

    @property
    def results(self) -> tuple[torch.Tensor, ...]:
        return tuple(x for buffer, x in self.arrays.items() if buffer.role is Role.RESULT)

    def value(self, index: Index) -> int:
        return evaluate(index, self.sizes)

    def sizes_for(self, route: Route) -> dict[str, int]:
        return self.sizes | {x.name: self.value(value) for x, value in route.symbols.items()}

    def fits(self, route: Route) -> bool:
        sizes = self.sizes_for(route)

        def given(launch: Launch) -> Iterator[tuple[Buffer, int]]:
            return ((x, by) for x, by in launch.aligned.items() if x in self.arrays)

        remainders = [
            remainder
            for launch in route.launches
            for remainder in (
                *(evaluate(index, sizes) % by for index, by in launch.multiples.items()),
                *(self.arrays[array].data_ptr() % by for array, by in given(launch)),
            )
        ]
        places = ([self.arrays[x].data_ptr() for x in pair] for pair in route.distinct)
        same = (a == b != 0 for a, b in places)  # on the meta device, every array is at 0
        return _holds(route.condition, sizes) and not any(remainders) and not any(same)

    def chosen(
        self, dispatches: Iterable[Dispatch], compiler: Compiler
    ) -> Iterator[tuple[Dispatch, Route]]:
        """The dispatches that the call goes through, and its default route at each."""
        skipped = 0
        for dispatch in dispatches:
            if skipped:
                skipped -= 1
            elif route := next(dispatch.default_routes(compiler, self.fits), None):
                skipped = dispatch.skips
                yield dispatch, route
            else:
                assert dispatch.skips, "the sizes are too large for one launch"

    def arrays_for(self, route: Route) -> dict[Buffer, torch.Tensor]:
        """With fresh scratch. Temporaries and derived constants are made at their first use."""
        sizes = self.sizes_for(route)
        for buffer in (x for launch in route.launches for x in buffers_of(launch.arguments)):
            if buffer not in self.arrays and buffer not in route.scratch:
                self.arrays[buffer] = self._new(buffer, sizes)
        return self.arrays | {buffer: self._new(buffer, sizes) for buffer in route.scratch}

    def prepare(self, route: Route, start: Start) -> Callable[[], None]:
        """A function that carries the route out."""
        sizes = self.sizes_for(route)
        arrays = self.arrays_for(route)

        def value(argument: Argument) -> Any:
            match argument:
                case Buffer():
                    return arrays[argument]
                case Offset(buffer, elements):
                    return _from_element(arrays[buffer], evaluate(elements, sizes))
                case Flag(condition):
                    return int(_holds(condition, sizes))
                case Integer(index, bits):
                    return (evaluate(index, sizes) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
                case Multiplier(divisor, bits) | Shift(divisor, bits):
                    by = max(evaluate(divisor, sizes), 1)
                    shift = (by - 1).bit_length()
                    return (
                        shift if isinstance(argument, Shift) else -(-(1 << bits - 1 + shift) // by)
                    )
            assert isinstance(argument, expr.Expr)
            return self._real(argument, sizes)

        work = [
            (
                launch,
                [evaluate(x, sizes) for x in launch.grid],
                [*map(value, words_of(launch.arguments))],
            )
            for launch in route.launches
        ]

        def run() -> None:
            for launch, grid, values in work:
                if min(grid) > 0:
                    start(launch, grid, values)

        return run

    def _real(self, value: expr.Expr, sizes: Mapping[str, int]) -> float:
        match value:
            case expr.Const(_, number):
                return number
            case expr.Parameter(_, name):
                number = self._arguments[name]
            case expr.IndexValue(_, index):
                number = evaluate(index, sizes)
            case expr.Cast(_, operand):
                number = self._real(operand, sizes)
            case expr.Apply(_, op, operands):
                numbers = [self._real(operand, sizes) for operand in operands]
                number = getattr(torch, str(op))(*torch.tensor(numbers, dtype=torch.float64)).item()
        return constants.convert(number, value.dtype)


def _from_element(array: torch.Tensor, offset: int) -> torch.Tensor:
    """The array's memory from an offset on, as one run."""
    last = sum((size - 1) * step for size, step in zip(array.shape, array.stride(), strict=True))
    length = max(last + 1 - offset, 0) if array.numel() else 0
    return array.as_strided((length,), (1,), array.storage_offset() + offset)


def _holds(condition: expr.Expr, sizes: Mapping[str, int]) -> bool:
    symbols = find(Symbol, condition)
    return substitute(condition, {x: as_index(sizes[x.name]) for x in symbols}) is expr.TRUE


def _strides(buffer: Buffer, array: torch.Tensor) -> dict[str, int]:
    strides = list(array.stride())
    if (dim := buffer.leading) is not None:
        strides[dim:dim] = [strides[dim] * array.shape[dim]] * 2
    return {x.name: stride for x, stride in zip(stride_symbols(buffer), strides, strict=True)}
