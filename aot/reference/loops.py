"""Runs the loop IR on NumPy, at small sizes.

It raises ScheduleError for an access out of bounds, a read of what was never written, and two
tasks that touch one element while either writes it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from aot.emit.scope import Scope
from aot.ir import expr
from aot.ir.dtypes import DType, unsigned
from aot.ir.index import Index, Indirect, Minimum, Quotient, Variable, evaluate
from aot.ir.node import Node
from aot.ir.reduce import Combiner, Component, Fold, Scan
from aot.ir.tensor import Buffer
from aot.loops import statements as s
from aot.loops.tiles import Intrinsic, Lane, Local, Mma, Shuffle, Stack, memory_of
from aot.reference.interpret import EXCEPTIONS, function_of
from aot.reference.regions import Array, Region
from aot.trace.dtypes import to_torch

# Is told of each load, write and barrier: the task's number, the node, and a function that gives
# any value there, spread along some lanes.
Watcher = Callable[[int, Node, Callable[[Node, Sequence[Node]], Array]], None]


def run_routine(
    routine: s.Routine,
    symbols: Mapping[str, Any],
    memory: Mapping[Buffer, Region],
    atomic_merges: bool = False,
    watch: Watcher = lambda *_: None,
) -> None:
    """`symbols` has the value of each size, stride and real, by name."""
    dimensions = list(dict.fromkeys(x.name for x in routine.nodes if isinstance(x, Lane)))
    symbols = dict(symbols)
    for size, index in routine.sizes:
        symbols[size.name] = max(evaluate(index, symbols), 1)
    start = functools.partial(_Task, symbols, memory, dimensions, atomic_merges, watch)
    extents = [int(start(0).value(axis.extent)) for axis in routine.grid]
    with np.errstate(all="ignore"):
        for number, point in enumerate(itertools.product(*map(range, extents))):
            task = start(number)
            task.variables.update(zip(routine.grid, map(np.int64, point), strict=True))
            task.run(routine.body)
    for region in memory.values():
        region.synchronize()


class _Break(Exception):
    pass


def _held(dtype: DType) -> str:
    """Narrow floats are held as their bits."""
    return unsigned(dtype.itemsize).name if dtype.is_narrow_float else dtype.name


def _converted(values: Array, source: DType, dtype: DType) -> Array:
    if not (source.is_narrow_float or dtype.is_narrow_float):
        return values.astype(dtype.name)
    given = torch.from_numpy(values.reshape(-1).copy()).view(to_torch(source))
    converted = given.to(to_torch(dtype)).view(torch.uint8).numpy()
    return converted.view(_held(dtype)).reshape(values.shape)


class _Task:
    """A tile is an array with one dimension for each name of a lane."""

    def __init__(
        self,
        symbols: Mapping[str, Any],
        memory: Mapping[Buffer, Region],
        dimensions: Sequence[str],
        atomic_merges: bool,
        watch: Watcher,
        number: int,
    ) -> None:
        self.variables: dict[Node, Array] = {}
        self._symbols = symbols
        self._memory = dict(memory)
        self._dimensions = dimensions
        self._atomic_merges = atomic_merges
        self._watch = watch
        self._number = number
        self._values: Scope[Array] = Scope()

    def run(self, body: s.Body) -> None:
        for statement in body:
            self._run(statement)
            self._values.forget(statement.changes)

    def _run(self, statement: s.Statement) -> None:
        match statement:
            case s.Let(values):
                for value in values:
                    self.value(value)
            case s.Assign(variables, values):
                self.variables.update(zip(variables, [*map(self.value, values)], strict=True))
            case s.Allocate(buffer):
                size = int(self.value(buffer.shape[0]).item()) * buffer.dtype.itemsize
                self._memory[buffer] = Region(buffer.name, size)
            case s.Store(writes):
                evaluated = [(x, self._evaluated(x)) for x in writes]
                for write in writes:
                    self._watch(self._number, write, self._over)
                for write, done in evaluated:
                    self._write(write, *done)
            case s.For(body, axis):
                for position in range(int(self.value(axis.extent).item())):
                    self.variables[axis] = np.int64(position)
                    if self._trip(body):
                        break
            case s.While(body, condition):
                while self.value(condition).any() and not self._trip(body):
                    pass
            case s.If(body, condition, otherwise):
                self.run(body if self.value(condition).any() else otherwise)
            case s.Barrier():
                self._watch(self._number, statement, self._over)
            case s.Break():
                raise _Break
            case _:
                for body in statement.bodies:
                    self.run(body)

    def _trip(self, body: s.Body) -> bool:
        """Whether it leaves its loop."""
        with self._values.nested():
            try:
                self.run(body)
            except _Break:
                return True
        return False

    def _evaluated(self, write: s.Write) -> tuple[Array, Array]:
        """The offsets and the values, in the order of the write's lanes."""
        parts = [self._over(x, write.lanes) for x in (write.mask, write.offset, write.value)]
        dims = [self._dimension(lane) for lane in write.lanes]
        mask, offsets, values = (np.moveaxis(x, dims, range(len(dims))).ravel() for x in parts)
        return offsets[mask], values[mask]

    def _write(self, write: s.Write, offsets: Array, values: Array) -> None:
        region, how = self._memory[memory_of(write.buffer)], write.merge
        if how is None:
            region.write(offsets, values, self._number)
            return
        for offset, value in zip(offsets, values, strict=True):

            def merged(old: Array, value: Array = value) -> Array:
                (new,) = self._combined(how, [old.view(value.dtype).ravel()], [value])
                return np.reshape(new, 1)

            region.merge(offset, value.itemsize, self._number, merged, self._atomic_merges)

    def _dimension(self, lane: Node) -> int:
        assert isinstance(lane, Lane)
        return self._dimensions.index(lane.name)

    def _over(self, node: Node, lanes: Sequence[Node]) -> Array:
        """The value, with every dimension, and spread along the lanes."""
        value, places = self.value(node), map(self.value, lanes)
        shape = np.broadcast(value, np.empty([1] * len(self._dimensions)), *places).shape
        return value if value.shape == shape else np.broadcast_to(value, shape)

    def value(self, root: Node) -> Array:
        if root in self._values:
            return self._values[root]
        for node in self._values.missing([root], _inputs):
            if node not in self._values:
                value = self._value(node)
                self._values[node] = value if isinstance(node, Fold) else np.asarray(value)
        return self._values[root]

    def _value(self, node: Node) -> Array:
        known = self._values
        match node:
            case Index(terms):
                products = (math.prod((known[a] for a in x), start=n) for x, n in terms)
                return sum(products, np.int64(0))
            case Lane(name):
                shape = [-1 if dimension == name else 1 for dimension in self._dimensions]
                return np.arange(node.count).reshape(shape)
            case _ if node in self.variables:
                return self.variables[node]
            case Variable(name):
                return np.int64(self._symbols[name])
            case expr.Parameter(dtype, name):
                return np.array(self._symbols[name], dtype.name)
            case Quotient(dividend, divisor):
                return known[dividend] // known[divisor] * (known[divisor] > 0)
            case Minimum(left, right):
                return np.minimum(known[left], known[right])
            case Indirect(value, _):
                return known[value].astype(np.int64)
            case expr.Const(dtype, value):
                return _converted(np.array(value, dtype.widened.name), dtype.widened, dtype)
            case expr.IndexValue(dtype, index):
                return known[index].astype(dtype.name)
            case expr.Cast(dtype, operand):
                return _converted(known[operand], operand.dtype, dtype)
            case expr.Round(dtype, operand, precision):
                return _converted(_converted(known[operand], dtype, precision), precision, dtype)
            case expr.NonNegative(_, margin):
                return known[margin] >= 0
            case expr.Bitcast(dtype, operand):
                return known[operand].view(_held(dtype))
            case expr.Checked(_, operand, ok, fault):
                if not known[ok].all():
                    raise EXCEPTIONS[fault](fault.name.lower().replace("_", " "))
                return known[operand]
            case expr.Apply(_, op, operands):
                return function_of(op)(*(known[x] for x in operands))
            case expr.Load():
                self._watch(self._number, node, self._over)
                return self._load(node)
            case Intrinsic():
                return known[node.meaning]
        return self._across_lanes(node)

    def _load(self, load: expr.Load) -> Array:
        mask, offsets = np.broadcast_arrays(self._values[load.mask], self._values[load.index[0]])
        data = self._memory[memory_of(load.tensor)].read(
            offsets[mask], load.dtype.itemsize, self._number
        )
        values = np.zeros(mask.shape, _held(load.dtype))
        values[mask] = (data != 0 if load.dtype is DType.bool else data.view(values.dtype)).ravel()
        return values

    def _across_lanes(self, node: Node) -> Array:
        match node:
            case Shuffle(_, operand, lane, sources, other):
                dim, places = self._dimension(lane), np.array(sources)
                moved = self._over(operand, [lane]).take(places, dim)
                if min(sources) >= 0:
                    return moved
                return np.where(places[self.value(lane)] < 0, self._values[other], moved)
            case Stack(_, lane, operands):
                slices = np.broadcast_arrays(*(self._over(x, []) for x in operands))
                return np.concatenate(slices, self._dimension(lane))
            case Mma(dtype, left, right, accumulator, depth):
                a, b = (_converted(self._over(x, [depth]), x.dtype, dtype) for x in (left, right))
                products = (a * b).sum(self._dimension(depth), dtype.name, keepdims=True)
                return self._values[accumulator] + products
            case Component(_, fold, position):
                return self._values[fold][position]
        assert isinstance(node, Fold), f"{node!r} has no value here"
        values = [self._over(operand, node.axes) for operand in node.operands]
        values = list(np.broadcast_arrays(*values))
        for axis in node.axes:
            dim = self._dimension(axis)
            rows = [np.moveaxis(x, dim, 0) for x in values]
            rows = (self._scanned if isinstance(node, Scan) else self._reduced)(node.combiner, rows)
            values = [np.moveaxis(x, 0, dim) for x in rows]
        return values

    def _reduced(self, how: Combiner, values: list[Array]) -> list[Array]:
        """Along the first dimension, as a tree of neighbours."""
        while (count := len(values[0])) > 1:
            pairs = self._combined(how, [x[:-1:2] for x in values], [x[1::2] for x in values])
            values = _joined(pairs, [x[count - count % 2 :] for x in values])
        return values

    def _scanned(self, how: Combiner, values: list[Array]) -> list[Array]:
        for gap in (1 << level for level in range((len(values[0]) - 1).bit_length())):
            late = self._combined(how, [x[:-gap] for x in values], [x[gap:] for x in values])
            values = _joined([x[:gap] for x in values], late)
        return values

    def _combined(self, how: Combiner, left: Sequence[Array], right: Sequence[Array]) -> Array:
        inner = _Task({}, {}, self._dimensions, False, self._watch, self._number)
        inner.variables.update(zip(how.left + how.right, (*left, *right), strict=True))
        return np.broadcast_arrays(*map(inner.value, how.results), *left)[: len(how.results)]


def _joined(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    return [np.concatenate(pair) for pair in zip(first, second, strict=True)]


def _inputs(node: Node) -> Sequence[Node]:
    if isinstance(node, Intrinsic):
        return (node.meaning,)
    if isinstance(node, expr.Load):
        return (*node.index, node.mask)
    return () if isinstance(node, Variable | Local) else node.children
