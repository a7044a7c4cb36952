"""For a device with many threads to a row: serial products as scans that may be taken in groups,
and sums of segments as scatters.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, Tensor, apply, cast, const, load, select
from aot.ir.index import Index, Indirect, as_index
from aot.ir.node import Node
from aot.ir.ops import Op
from aot.ir.reduce import (
    Combiner,
    Component,
    Scan,
    SegmentSums,
    SerialProduct,
    Values,
    combiner,
    elementary,
)
from aot.ir.scaled import MULTIPLYING, as_scaled, unscaled
from aot.ir.tensor import (
    Call,
    Computed,
    Program,
    Returned,
    Scattered,
    compute,
    make_axes,
    positions,
)


def _stay_out_of_range(left: Values, right: Values) -> Values:
    """Over (the product if it has left the range, or else 1; what the factors do to such a one)."""
    (a, a_effect), (b, b_effect) = left, right
    return select(a.eq(1), b, a * b_effect), a_effect * b_effect


_STAYING = combiner([const(1, DType.float32)] * 2, _stay_out_of_range)


def regrouped(program: Program) -> Program:
    """The program without either. It is the same object if it had none."""
    nodes = program.nodes()
    parts = (node.callee if isinstance(node, Call) else node for node in nodes)
    if not any(isinstance(part, SerialProduct | SegmentSums) for part in parts):
        return program
    new: dict[Node, Any] = {}
    for node in nodes:
        new[node] = node.with_fields(new)
        match new[node]:
            case Computed(_, _, _, Component(_, SerialProduct() as product)) as tensor:
                new[node] = _in_groups(tensor, product)
            case Returned(_, shape, Call(SegmentSums(), (Tensor() as terms, Tensor() as bounds))):
                new[node] = _scattered_sums(terms, bounds, shape)
    return replace(program, outputs={x: new[tensor] for x, tensor in program.outputs.items()})


def _in_groups(tensor: Computed, serial: SerialProduct) -> Computed:
    def scan(how: Combiner, operands: Values) -> list[Expr]:
        components = Scan(serial.axes, operands, how).components
        tensors = (Computed(x.dtype, tensor.shape, tensor.axes, x) for x in components)
        return [load(x, positions(tensor.axes)) for x in tensors]

    (factor,) = serial.operands
    product = cast(unscaled(*scan(MULTIPLYING, as_scaled(factor))), tensor.dtype)
    # Once a serial product has reached 0 or an infinity, no later factor brings it back.
    left = select(_is_in_range(product), 1, product)
    effect = select(_is_in_range(factor), apply(Op.COPYSIGN, 1, factor), factor)
    stuck, _ = scan(_STAYING, (cast(left, DType.float32), cast(effect, DType.float32)))
    body = select(stuck.eq(1), product, cast(stuck, tensor.dtype))
    return Computed(tensor.dtype, tensor.shape, tensor.axes, body)


def _scattered_sums(terms: Tensor, bounds: Tensor, shape: Sequence[Index]) -> Computed:
    def added(places: Tensor, room: Index, value: Callable[[tuple[Index, ...]], Expr]) -> Tensor:
        axes = make_axes("i", places.shape)
        here, term = positions(axes), value(positions(axes))
        zeros = compute((*shape[:-1], room), lambda _: const(0, term.dtype))
        index = (*here[:-1], as_index(Indirect(load(places, here), room)))
        return Scattered(term.dtype, zeros.shape, zeros, axes, index, term, TRUE, Op.ADD, axes[:-1])

    marks = added(bounds, terms.shape[-1] + 1, lambda _: const(1, DType.int64))
    axes, adding = make_axes("i", terms.shape), elementary(Op.ADD, DType.int64)
    (passed,) = Scan(axes[-1:], (load(marks, positions(axes)),), adding).components
    numbers = Computed(DType.int64, terms.shape, axes, passed)
    # The first and the last are for the terms outside every segment.
    sums = added(numbers, shape[-1] + 2, lambda index: load(terms, index))
    return compute(shape, lambda index: load(sums, (*index[:-1], index[-1] + 1)))


def _is_in_range(value: Expr) -> Expr:
    return (abs(value) < math.inf) & value.ne(0)
