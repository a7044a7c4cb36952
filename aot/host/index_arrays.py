"""The arguments that hold indices. A kernel only says that some index was bad, so the runtime
searches these for it. One is listed only if any element out of range must fail the call."""

from dataclasses import dataclass

from aot.ir.dtypes import DType
from aot.ir.expr import (
    TRUE,
    Apply,
    Cast,
    Checked,
    Const,
    Expr,
    Fault,
    IndexValue,
    Load,
    cast,
    links,
    select,
)
from aot.ir.index import ONE, Axis, Index, as_index, points_in, product, ravel, total
from aot.ir.node import find
from aot.ir.ops import Op
from aot.ir.tensor import Buffer, Computed, Program, Region, Role


@dataclass(frozen=True)
class IndexArray:
    argument: Buffer
    extent: Index
    # Whether a negative index counts from the end.
    wraps: bool
    # A value that is passed over, as a loss's `ignore_index` is.
    ignored: Index | None


def index_arrays(program: Program) -> list[IndexArray]:
    nodes = program.nodes()
    if any(isinstance(node, Region) for node in nodes):  # a loop's body may never run
        return []
    checks = (x for x in nodes if isinstance(x, Checked) and x.fault is Fault.INDEX_OUT_OF_RANGE)
    found = (_checked_by(check.ok) for check in checks)
    known = set(program.interface.integers)
    return [
        array
        for array in dict.fromkeys(found)
        if array and all(x is None or x.free <= known for x in (array.extent, array.ignored))
    ]


def _checked_by(condition: Expr) -> IndexArray | None:
    loads = find(Load, condition)
    if len(loads) != 1 or not (argument := _whole_argument(loads[0])):
        return None
    label = cast(loads[0], DType.int64)
    match links(Op.OR, condition):
        case [is_inside]:
            ignored = None
        case [is_inside, Apply(_, Op.NOT, (Apply(_, Op.NE, (tested, other)),))] if tested is label:
            if (ignored := _integer(other)) is None:
                return None
        case _:
            return None
    match is_inside:
        case Apply(_, Op.AND, (_, Apply(_, Op.LT, (value, limit)))):
            wraps, extent = value is select(label < 0, label + limit, label), _integer(limit)
            is_range = is_inside is (value >= 0) & (value < limit) and (wraps or value is label)
            if is_range and extent is not None:
                return IndexArray(argument, extent, wraps, ignored)
    return None


def _whole_argument(value: Expr) -> Buffer | None:
    """The argument of which this takes every element, through any copies and widening casts."""
    match value:
        case Cast(DType.int64, operand):
            return _whole_argument(operand)
        case Load(dtype, tensor, index, mask) if dtype.is_integer and mask is TRUE:
            if not _covers(index, tensor.shape):
                return None
            if isinstance(tensor, Computed):
                return _whole_argument(tensor.body)
            if isinstance(tensor, Buffer) and tensor.role is Role.ARGUMENT:
                return tensor
    return None


def _covers(index: tuple[Index, ...], shape: tuple[Index, ...]) -> bool:
    """Whether it reaches every element, as it does after a permutation or a reshape."""
    flat = ravel(index, shape)
    axes = {axis: flat.stride(axis) for axis in flat.free if isinstance(axis, Axis)}
    if points_in(axes) is not product(shape):
        return False
    terms, step = [], ONE
    while axis := next((axis for axis in axes if axes[axis] is step), None):
        del axes[axis]
        terms.append(step * axis)
        step *= axis.extent
    return not axes and total(terms) is flat


def _integer(value: Expr) -> Index | None:
    match value:
        case Const(_, number):
            return as_index(int(number))
        case IndexValue(_, index):
            return index
    return None
