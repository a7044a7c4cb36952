"""A routine as a C++ function that runs a range of its tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

from aot.cpu.emit.memory import Memory
from aot.cpu.emit.types import element_type, vector_type
from aot.cpu.emit.values import Function, points
from aot.cpu.nodes import (
    Compress,
    MultiplyTiles,
    MultiplyWindows,
    Poll,
    Prefetch,
    SortRanks,
    SplitKeys,
    TileProduct,
    Transpose,
    Vectors,
)
from aot.emit.writer import Writer
from aot.ir.dtypes import signed
from aot.ir.expr import Parameter
from aot.ir.index import ZERO, Axis, Index, Symbol, ceil_divide
from aot.ir.node import Node
from aot.ir.tensor import Buffer
from aot.loops import statements as s
from aot.loops.tiles import Local, Scratch

Argument = Buffer | Symbol | Parameter

# Scratch past this comes from the thread's own heap.
_STACK_BYTES = 96 << 10
# Each scratch has so many elements to spare, so that a whole vector may be loaded from its end.
_SPARE = 64


@dataclass(frozen=True)
class Code:
    """A function's parameter list and body. It names nothing, so equal routines have equal text."""

    text: str
    arguments: tuple[Argument, ...]


def routine_code(routine: s.Routine) -> Code:
    buffers = dict.fromkeys((*routine.reads, *routine.writes))
    fixed = [x for x in routine.nodes if isinstance(x, Symbol | Parameter)]
    arguments: tuple[Argument, ...] = (*buffers, *fixed)
    scratch = [x.buffer for x in routine.nodes if isinstance(x, s.Allocate)]
    names: dict[Node, str] = {x: f"{_KINDS[_kind(x)]}{at}" for at, x in enumerate(arguments)}
    out = Writer()
    statements = _Statements(Function(out, names | {x: x.name for x in scratch}), lanes=1)
    with out.block("(const Word* arguments, int64_t begin, int64_t end)"):
        for at, argument in enumerate(arguments):
            value = f"arguments[{at}].{_kind(argument)}"
            if isinstance(argument, Buffer):
                value = f"static_cast<{element_type(argument.dtype)}*>({value})"
            out.line(f"const auto {names[argument]} = {value};")
        statements.allocate(scratch)
        if any(isinstance(x, TileProduct) for x in routine.nodes):
            out.line("const TileRegisters tile_registers;")
        if Poll() in routine.nodes:
            out.line("Poll poll;")
        statements.tasks(routine.grid, routine.body)
        out.line("return 0;")
    return Code(out.text(), arguments)


_KINDS = {"pointer": "p", "integer": "n", "real": "real"}


def _kind(argument: Argument) -> str:
    """Its member of a `Word`."""
    if isinstance(argument, Buffer):
        return "pointer"
    return "integer" if isinstance(argument, Symbol) else "real"


class _Statements(Memory):
    def allocate(self, buffers: Sequence[Scratch]) -> None:
        """Once for all of a thread's tasks."""
        room, starts, size = _STACK_BYTES, {}, Index(())
        for buffer in buffers:
            count = buffer.shape[0] + _SPARE
            taken = count * buffer.dtype.itemsize
            if taken.constant is not None and taken.constant <= room:
                room -= taken.constant
                self.out.line(
                    f"alignas(64) {element_type(buffer.dtype)} {buffer.name}[{count.constant}];"
                )
            else:
                starts[buffer], size = size, size + ceil_divide(taken, 64) * 64
        if starts:
            self.out.line(f"char* const heap = thread_memory({self.scalar(size)});")
            self.out.line("if (!heap) return kOutOfMemory;")
        for buffer, start in starts.items():
            pointer = (
                f"reinterpret_cast<{element_type(buffer.dtype)}*>(heap + {self.scalar(start)})"
            )
            self.out.line(f"const auto {buffer.name} = {pointer};")

    def tasks(self, grid: Sequence[Axis], body: s.Body) -> None:
        if not grid:
            self.body(body)
            return
        out, last = self.out, len(grid) - 1
        counts = ", ".join([self.scalar(axis.extent) for axis in grid])
        out.line(f"Odometer<{len(grid)}> tasks{{{{{counts}}}}};")
        out.line("tasks.start(begin);")
        # The last dimension is a plain loop, so that addresses advance by additions.
        with self.block("for (; begin < end; tasks.next_run())"):
            for dim, axis in enumerate(grid[:-1]):
                out.line(f"const int64_t {axis.name} = tasks.at[{dim}];")
            name, first = grid[-1].name, f"tasks.at[{last}]"
            out.line(
                f"const int64_t run_end = minimum(tasks.extent[{last}], {first} + end - begin);"
            )
            out.line(f"begin += run_end - {first};")
            with self.block(f"for (int64_t {name} = {first}; {name} < run_end; ++{name})"):
                self.body(body)

    def body(self, body: s.Body) -> None:
        for statement in body:
            self._statement(statement)
            self.scope.forget(statement.changes)

    def _nested(self, heading: str, body: s.Body) -> None:
        with self.block(heading):
            self.body(body)

    def _statement(self, statement: s.Statement) -> None:
        match statement:
            case s.Let(values):
                self.emit(*values)
            case s.Assign():
                self._assign(statement)
            case s.Store(writes):
                self.store(writes)
            case s.For():
                self._for(statement)
            case s.While():
                self._while(statement)
            case s.If(body, condition, otherwise):
                self._nested(f"if ({self.test(condition)})", body)
                if otherwise:
                    self._nested("else", otherwise)
            case s.Break():
                self.out.line("break;")
            case Vectors(body, lanes, mask_bytes):
                with self.out.block():
                    self.out.line(f"AOT_VECTORS({lanes}, {element_type(signed(mask_bytes))});")
                    _Statements(self.function, lanes).body(body)
            case Poll():
                self.out.line("if (poll()) return kInterrupted;")
            case Prefetch(buffer, offset, size, is_near):
                self.emit(offset)
                near = ", true" * is_near
                self.out.line(f"prefetch<{size}{near}>({self.address(buffer, offset, {})});")
            case Transpose(tile, start, array, corner, stride, height, width, pitch, fills, onward):
                self.emit(start, corner)
                operands = [self.address(tile, start, {}), self.address(array, corner, {})]
                operands += map(self.scalar, (stride, height, width, pitch, onward))
                self.out.line(f"{'fill' if fills else 'drain'}_tile({', '.join(operands)});")
            case Compress(buffer, at, value, mask):
                self.emit(value, mask)
                operands = [
                    self.address(buffer, at + 0, {}),
                    self._bits(value, {}),
                    self.name(mask, {}),
                ]
                self.out.line(f"{at.name} += store_compressed({', '.join(operands)});")
            case SortRanks(keys, start, length, first, end):
                self.emit(start)
                operands = [self.address(keys, start, {}), *map(self.scalar, (length, first, end))]
                self.out.line(f"sort_keys({', '.join(operands)});")
            case SplitKeys(keys, row, start, end, splits, at):
                self.emit(row, at)
                operands = [self.address(keys, row, {}), self.scalar(start), self.scalar(end)]
                self.out.line(
                    f"*({self.address(splits, at, {})}) = split_keys({', '.join(operands)});"
                )
            case TileProduct():
                self._multiply_tiles(statement)
            case _:
                assert isinstance(statement, s.Allocate), f"{statement!r} has no C++"

    def _multiply_tiles(self, x: TileProduct) -> None:
        self.emit(x.sums_start, x.left_start, x.right_start)
        operands = [
            *(self.address(x.sums, x.sums_start, {}), self.scalar(x.sums_pitch)),
            *(self.address(x.left, x.left_start, {}), self.address(x.right, x.right_start, {})),
            *(self.scalar(x.steps), self.test(x.is_first)),
        ]
        if isinstance(x, MultiplyWindows):
            operands += self.scalar(x.right_pitch), self.address(x.places, ZERO, {})
            self.out.line(f"multiply_windows({', '.join(operands)});")
            return
        assert isinstance(x, MultiplyTiles)
        self.emit(x.upcoming_start)
        operands += self.scalar(x.left_pitch), self.address(x.upcoming, x.upcoming_start, {})
        operands += map(self.scalar, (x.upcoming_pitch, x.upcoming_rows))
        self.out.line(f"multiply_tiles({', '.join(operands)});")

    def _assign(self, statement: s.Assign) -> None:
        self.emit(*statement.values)
        parts: list[tuple[str, str, str]] = []
        for variable, value in zip(statement.variables, statement.values, strict=True):
            if isinstance(variable, Local):
                kind, every = vector_type(variable.dtype), points(variable.lanes)
                parts += [(kind, self.name(variable, at), self.name(value, at)) for at in every]
            else:
                assert isinstance(value, Index)
                parts.append(("int64_t", variable.name, self.index(value, {})))
        if isinstance(statement, s.Declare):
            for kind, name, text in parts:
                self.out.line(f"{kind} {name} = {text};")
            return
        # A value may be, or be computed from, a variable that changes before it is used.
        names = {name for _, name, _ in parts}
        for at, (kind, name, text) in enumerate(parts):
            if at and (text in names or kind == "int64_t"):
                parts[at] = kind, name, self.function.fresh()
                self.out.line(f"const {kind} {parts[at][2]} = {text};")
        for _, name, text in parts:
            self.out.line(f"{name} = {text};")

    def _for(self, loop: s.For) -> None:
        name, count = loop.axis.name, self.function.fresh()
        self.out.line(f"const int64_t {count} = {self.scalar(loop.axis.extent)};")
        self.scope.forget(loop.changes)
        first = self._unrolled_trips(loop, count) if loop.unroll > 1 else "0"
        if first != "0" and (loop.axis.extent % loop.unroll).constant == 0:
            return
        with self.block(f"for (int64_t {name} = {first}; {name} < {count}; ++{name})"):
            self.body(loop.body)

    def _unrolled_trips(self, loop: s.For, count: str) -> str:
        """Returns the first trip that is left. With a pragma, GCC would spill a tile's sums."""
        at, trips = self.function.fresh(), loop.unroll
        self.out.line(f"int64_t {at} = 0;")
        with self.block(f"for (; {at} + {trips} <= {count}; {at} += {trips})"):
            for trip in range(trips):
                with self.block(""):
                    self.out.line(f"const int64_t {loop.axis.name} = {at} + {trip};")
                    self.body(loop.body)
                    self.out.line("keep_loads_apart();")
        return at

    def _while(self, loop: s.While) -> None:
        self.scope.forget(loop.changes)
        test = self.plain_test(loop.condition)
        with self.block(f"while ({test or 'true'})"):
            if not test:
                self.out.line(f"if (!{self.test(loop.condition)}) break;")
            self.body(loop.body)
