"""Runs a program on NumPy, one tensor at a time: slowly, and with nothing to compile."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from aot.ir import expr
from aot.ir.control.loop import Loop, LoopResult, StepNumber, inputs_outside, open_steps
from aot.ir.derived import Derived, recipe_program
from aot.ir.dtypes import DType
from aot.ir.expr import Fault, Tensor
from aot.ir.index import Axis, Index, Indirect, Minimum, Quotient, Variable, evaluate
from aot.ir.node import Node, postorder
from aot.ir.ops import Op
from aot.ir.reduce import Combiner, Component, Fold, Scan, SegmentSums, SerialProduct
from aot.ir.sort import KeySort, Ranking
from aot.ir.tensor import Buffer, Computed, Program, Returned, Role, Scattered
from aot.ir.weights import Weight
from aot.reference.sorting import ranked, segment_sums, sorted_keys
from aot.trace.dtypes import to_torch

# Narrow floats are held as float32.
Array = Any

EXCEPTIONS = {
    Fault.INDEX_OUT_OF_RANGE: IndexError,
    Fault.DIVISION_BY_ZERO: ZeroDivisionError,
    Fault.VALUE_OUT_OF_DOMAIN: ValueError,
}


def interpret(
    program: Program, arguments: Mapping[str, Any], sizes: Mapping[str, int]
) -> dict[Buffer, torch.Tensor]:
    """The final value of each result and written argument. A `...` must be one dimension."""
    machine = _Machine(sizes, arguments)
    for buffer in program.interface.arrays:
        if buffer.role is Role.ARGUMENT:
            machine.tensors[buffer] = _from_torch(
                arguments[buffer.name].expand(machine.shape(buffer))
            )
        elif buffer.role is Role.CONSTANT:
            machine.tensors[buffer] = _from_torch(constant_value(buffer, program.constants))
    return _outputs(program, machine)


def constant_value(buffer: Buffer, weights: Mapping[Buffer, Weight]) -> torch.Tensor:
    machine = _Machine({}, {})
    if isinstance(buffer, Derived):
        for stand_in, source in buffer.operands.items():
            machine.tensors[stand_in] = _from_torch(constant_value(source, weights))
        (value,) = _outputs(recipe_program(buffer), machine).values()
        return value
    value = torch.empty(machine.shape(buffer), dtype=to_torch(buffer.dtype))
    value.view(-1).view(torch.uint8).numpy()[:] = weights[buffer].data
    return value


def _outputs(program: Program, machine: "_Machine") -> dict[Buffer, torch.Tensor]:
    with np.errstate(all="ignore"):
        machine.steps = open_steps(program.outputs.values())
        machine.evaluate(program.outputs.values())
    return {
        buffer: _to_torch(machine.tensors[tensor], buffer.dtype).reshape(machine.shape(buffer))
        for buffer, tensor in program.outputs.items()
    }


def _from_torch(tensor: torch.Tensor) -> Array:
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    return (tensor.float() if is_narrow else tensor).detach().numpy()


def _to_torch(values: Array, dtype: DType) -> torch.Tensor:
    return torch.from_numpy(np.array(values, order="C")).to(to_torch(dtype))


def _cast(values: Array, dtype: DType) -> Array:
    if dtype.is_narrow_float:
        return _from_torch(_to_torch(values, dtype))
    return np.asarray(values).astype(dtype.name)


def _in_float64(name: str) -> Callable[..., Array]:
    def function(*operands: Array) -> Array:
        result = getattr(torch, name)(*(_to_torch(x, DType.float64) for x in operands))
        return result.numpy().astype(operands[0].dtype)

    return function


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _multiply_add(a: Array, b: Array, c: Array) -> Array:
    wide = np.float64 if a.dtype == np.float32 else np.longdouble
    return (a.astype(wide) * b + c).astype(a.dtype)


_FUNCTIONS: dict[Op, Callable[..., Array]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: _divide,
    Op.REM: np.fmod,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.SELECT: np.where,
    Op.FMA: _multiply_add,
    Op.RINT: np.rint,
}


def function_of(op: Op) -> Callable[..., Array]:
    return _FUNCTIONS.get(op) or _in_float64(str(op))


class _Machine:
    def __init__(self, sizes: Mapping[str, int], reals: Mapping[str, Any]) -> None:
        self.sizes = sizes
        self.reals = reals
        self.tensors: dict[Tensor, Array] = {}
        self.steps: Mapping[Tensor, frozenset[StepNumber]] = {}
        # The loops whose bodies it is inside.
        self._running: tuple[StepNumber, ...] = ()

    def evaluate(self, roots: Iterable[Tensor]) -> list[Array]:
        roots, inputs = list(roots), inputs_outside(self.steps, self._running)
        for tensor in postorder(roots, lambda x: () if x in self.tensors else inputs(x)):
            if isinstance(tensor, LoopResult) and tensor not in self.tensors:
                self.tensors.update(zip(tensor.loop.results, self._loop(tensor.loop), strict=True))
            elif tensor not in self.tensors:
                self.tensors[tensor] = self.compute(tensor)
        return [self.tensors[root] for root in roots]

    def _loop(self, loop: Loop) -> list[Array]:
        state = [self.tensors[x] for x in loop.initial]
        results = loop.results[len(state) :]
        stacks = [np.zeros(self.shape(x), x.dtype.widened.name) for x in results]
        numbers = range(evaluate(loop.count, self.sizes))
        for number in reversed(numbers) if loop.is_reversed else numbers:
            body = _Machine({**self.sizes, loop.step.name: number}, self.reals)
            body.steps, body._running = self.steps, (*self._running, loop.step)
            body.tensors = self.tensors | dict(zip(loop.state, state, strict=True))
            (proceeds,) = body.evaluate([loop.condition]) if loop.condition else (True,)
            if not np.any(proceeds):
                break
            pairs = zip(body.evaluate(loop.next), state, strict=True)
            state = [np.where(proceeds, new, old) for new, old in pairs]
            for stack, output in zip(stacks, body.evaluate(loop.outputs), strict=True):
                stack[number] = output
        return [*state, *stacks]

    def shape(self, tensor: Tensor) -> list[int]:
        return [evaluate(extent, self.sizes) for extent in tensor.shape]

    def compute(self, tensor: Tensor) -> Array:
        if isinstance(tensor, Scattered):
            return self._scatter(tensor)
        if isinstance(tensor, Returned) and isinstance(
            order := tensor.call.callee, Ranking | KeySort
        ):
            operands = [self.tensors[x] for x in tensor.call.operands if isinstance(x, Tensor)]
            if isinstance(order, KeySort):
                return sorted_keys(evaluate(order.count, self.sizes), *operands)
            return ranked(order, self.shape(tensor)[-1], *operands)[tensor.position]
        if isinstance(tensor, Returned) and isinstance(tensor.call.callee, SegmentSums):
            operands = [self.tensors[x] for x in tensor.call.operands if isinstance(x, Tensor)]
            return segment_sums(*operands)
        if not isinstance(tensor, Computed):
            raise TypeError("external calls cannot be interpreted")
        if not isinstance(tensor.body, Component):
            return self._over(tensor.axes, [tensor.body])[0]
        return self._fold(tensor.axes, tensor.body.fold)[tensor.body.position]

    def _scatter(self, tensor: Scattered) -> Array:
        result = np.array(self.tensors[tensor.base])
        mask, values, *index = self._over(tensor.axes, [tensor.mask, tensor.value, *tensor.index])
        flat = np.zeros(mask.shape, np.int64)[mask]
        if index and flat.size:
            flat = np.ravel_multi_index([at[mask] for at in index], result.shape)
        cells = result.ravel()
        if tensor.combine is None:
            cells[flat] = values[mask]
        else:
            merge: Any = _FUNCTIONS[tensor.combine]
            merge.at(cells, flat, values[mask])
        return _cast(cells.reshape(result.shape), tensor.dtype)

    def _fold(self, outer: tuple[Axis, ...], fold: Fold) -> list[Array]:
        """Both kinds combine as a tree, which keeps long sums accurate."""
        if isinstance(fold, Scan):
            dim = outer.index(fold.axes[0])
            values = [np.moveaxis(x, dim, 0) for x in self._over(outer, fold.operands)]
            if isinstance(fold, SerialProduct):
                return [np.moveaxis(np.cumprod(x, 0), 0, dim) for x in values]
            for level in range(max(len(values[0]) - 1, 0).bit_length()):
                gap = 1 << level
                late = self._combine(
                    fold.combiner, [x[:-gap] for x in values], [x[gap:] for x in values]
                )
                values = [np.concatenate([x[:gap], y]) for x, y in zip(values, late, strict=True)]
            return [np.moveaxis(x, 0, dim) for x in values]
        shape = [evaluate(axis.extent, self.sizes) for axis in outer]
        count = int(np.prod([evaluate(axis.extent, self.sizes) for axis in fold.axes]))
        values = [x.reshape(count, *shape) for x in self._over(fold.axes + outer, fold.operands)]
        identity = [_cast(np.full((1, *shape), x.value), x.dtype) for x in fold.combiner.identity]
        while len(values[0]) != 1:
            if len(values[0]) % 2 or not len(values[0]):
                values = [np.concatenate(pair) for pair in zip(values, identity, strict=True)]
            if len(values[0]) > 1:
                values = self._combine(
                    fold.combiner, [x[::2] for x in values], [x[1::2] for x in values]
                )
        return [x[0] for x in values]

    def _combine(self, combiner: Combiner, left: list[Array], right: list[Array]) -> list[Array]:
        known = dict(zip(combiner.left + combiner.right, left + right, strict=True))
        return self._values(combiner.results, known, left[0].shape)

    def _over(self, axes: Sequence[Axis], roots: Sequence[Node]) -> list[Array]:
        shape = [evaluate(axis.extent, self.sizes) for axis in axes]
        grid = np.indices(shape, np.int64, sparse=True)
        return self._values(roots, dict(zip(axes, grid, strict=True)), shape)

    def _values(
        self, roots: Sequence[Node], known: dict[Any, Array], shape: Sequence[int]
    ) -> list[Array]:
        if 0 in shape:
            dtypes = (x.dtype.widened.name if isinstance(x, expr.Expr) else "int64" for x in roots)
            return [np.zeros(shape, dtype) for dtype in dtypes]
        for node in postorder(roots, lambda node: () if node in known else node.children):
            if node not in known:
                known[node] = np.asarray(self._value(node, known))
        return [np.broadcast_to(known[root], shape) for root in roots]

    def _value(self, node: Node, known: Mapping[Node, Array]) -> Array:
        match node:
            case Index(terms):
                products = (math.prod((known[a] for a in x), start=n) for x, n in terms)
                return sum(products, np.int64(0))
            case Variable(name):
                return np.int64(self.sizes[name])
            case Quotient(dividend, divisor):
                return known[dividend] // known[divisor]
            case Minimum(left, right):
                return np.minimum(known[left], known[right])
            case Indirect(value, _):
                return known[value]
            case expr.Const(dtype, value):
                return np.array(value, dtype.widened.name)
            case expr.Parameter(_, name):
                return np.float64(self.reals[name])
            case (
                expr.IndexValue(dtype, operand)
                | expr.Cast(dtype, operand)
                | expr.Round(_, operand, dtype)
            ):
                return _cast(known[operand], dtype)
            case expr.NonNegative(_, margin):
                return known[margin] >= 0
            case expr.Bitcast(dtype, operand):
                return _from_torch(_to_torch(known[operand], operand.dtype).view(to_torch(dtype)))
            case expr.Checked(_, operand, ok, fault):
                if not known[ok].all():
                    raise EXCEPTIONS[fault](fault.name.lower().replace("_", " "))
                return known[operand]
            case expr.Apply(_, op, operands):
                return function_of(op)(*(known[x] for x in operands))
        assert isinstance(node, expr.Load), node
        data = self.tensors[node.tensor]
        mask, *index = np.broadcast_arrays(known[node.mask], *(known[at] for at in node.index))
        for at, extent in zip(index, data.shape, strict=True):
            assert ((at >= 0) & (at < extent) | ~mask).all(), "a load is out of bounds"
        if not data.size:
            return np.zeros(mask.shape, data.dtype)
        return data[tuple(np.where(mask, at, 0) for at in index)]
