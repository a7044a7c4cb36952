"""A program whose shapes depend on data, as one of fixed shapes that reports the true ones.

The report is one more result, of int64:

- whether the sizes met every condition that eager has on them;
- the least `capacity` that the call needs, as far as it could tell;
- for each dimension that depends on data: its result's position, itself, and its true extent.
"""

from collections.abc import Collection
from dataclasses import replace

from aot.errors import AuthorError
from aot.ir.control.loop import open_steps
from aot.ir.dtypes import DType
from aot.ir.expr import (
    Expr,
    Tensor,
    all_of,
    at_least,
    cast,
    index_value,
    joined,
    same_index,
    select,
)
from aot.ir.index import Index, Size
from aot.ir.ops import Op
from aot.ir.tensor import LEADING, Buffer, Program, Role, compute
from aot.manifest.forms import LEADING_EXTENTS
from aot.manifest.model import DataSizes
from aot.trace.counted.padding import Padding, given_shape
from aot.trace.sizes.counts import Count, NeedsDataSizes
from aot.trace.sizes.integers import Integers
from aot.trace.sizes.path import Path
from aot.trace.transform import Rewritten, rewritten


def with_fixed_shapes(
    program: Program, path: Path, integers: Integers, settled: Rewritten, level: DataSizes
) -> Program:
    """`settled` has what each count's tensor has become in the program."""
    counts = {size: replace(x, value=settled[x.value]) for size, x in path.counts.items()}
    conditions, given = path.take_conditions_on_counts(), list[Size]()
    for array in (x for x in program.interface.arrays if x.role is Role.ARGUMENT):
        for true, extent in zip(array.shape, given_shape(array, counts), strict=True):
            if isinstance(extent.atom, Size) and extent is not true:
                conditions.append(same_index(true, extent))
                path.sizes[extent.atom.name] = path.example(true)
                given.append(extent.atom)
    padding = Padding(counts, conditions, [*program.outputs.values(), *program.interface.arrays])
    integers.checked = dict.fromkeys(map(padding.capacity, integers.checked))
    counted = tuple(
        (position, dim)
        for position, result in enumerate(program.results)
        for dim, extent in enumerate(result.shape)
        if not extent.free.isdisjoint(counts)
    )
    lengths: list[Index | int] = []
    for position, dim in counted:
        result = program.results[position]
        lengths += position, _counted_from(result, dim), padding.true_value(result.shape[dim])
    needed = DataSizes.REPORTED if conditions or lengths else DataSizes.NONE
    if (needed := DataSizes.UNBOUNDED if padding.needs else needed) > level:
        raise NeedsDataSizes(needed)
    if padding.needs and any(x.role is Role.ARGUMENT for x in program.outputs):
        raise AuthorError(
            "a size that no shape bounds may need a second try, so no argument may be written",
            "Return the new values, or give repeat_interleave its output_size.",
            counts[next(iter(padding.needs))].origin,
        )
    for tensor in (*program.outputs.values(), *program.interface.arrays):
        if tensor not in program.results:
            padding.padded(tensor)
    roomy: Rewritten = {
        x: Buffer(x.dtype, tuple(map(padding.capacity, x.shape)), *x.fields[2:])
        for x in program.results
    }
    program = rewritten(program, padding.tensors | roomy)
    program = replace(
        program,
        interface=replace(program.interface, integers=(*program.interface.integers, *given)),
    )
    if level < DataSizes.REPORTED:
        return _without_leaks(program, counts.values())
    is_met = cast(all_of(*map(padding.true_value, conditions)), DType.int64)
    need = joined(Op.MAX, [index_value(0), *padding.needs.values()])
    report = _listing([is_met, need, *map(index_value, lengths)])
    return _without_leaks(_with_result(replace(program, counted=counted), report), counts.values())


def _without_leaks(program: Program, counts: Collection[Count]) -> Program:
    """Only now do the loads show which tensors depend on a count that a step has made."""
    outputs = program.outputs.values()
    steps = open_steps([*outputs, *(x.value for x in counts)])
    if any(map(steps.get, outputs)):
        origin = next(x.origin for x in counts if steps[x.value])
        raise AuthorError("this size is used outside its loop", "Carry it in the state.", origin)
    return program


def _counted_from(result: Buffer, dim: int) -> int:
    """The dimension's number, which is negative if a `...` of any rank comes before it."""
    leading = {LEADING, *LEADING_EXTENTS}
    return dim - len(result.shape) * any(x.atom in leading for x in result.shape[:dim])


def _listing(values: list[Expr]) -> Tensor:
    def at(index: tuple[Index, ...]) -> Expr:
        result = values[0]
        for place, value in enumerate(values[1:], 1):
            result = select(at_least(index[0], place), value, result)
        return result

    return compute([len(values)], at)


def _with_result(program: Program, tensor: Tensor) -> Program:
    result = Buffer(tensor.dtype, tensor.shape, f"result{len(program.results)}", Role.RESULT, None)
    arrays = sorted([*program.interface.arrays, result], key=lambda x: x.role is Role.CONSTANT)
    interface = replace(program.interface, arrays=tuple(arrays))
    return replace(program, interface=interface, outputs={**program.outputs, result: tensor})
