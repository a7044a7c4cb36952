"""Where a buffer's elements lie in memory."""

from aot.ir.index import Index, Symbol, as_index, product, row_major_strides, total, unravel
from aot.ir.node import substitute
from aot.ir.tensor import LEADING, LEADING_PARTS, Buffer


class Rotated(Buffer):
    """Another buffer's memory, with its last dimension moved to the front."""

    of: Buffer


def rotated(x: Buffer) -> Rotated:
    leading = None if x.leading is None else x.leading + 1
    return Rotated(x.dtype, (x.shape[-1], *x.shape[:-1]), x.name, x.role, leading, x)


def memory_shape(buffer: Buffer) -> tuple[Index, ...]:
    """The shape with a `...` as its three parts, as the runtime's frame has it."""
    shape = [substitute(extent, {LEADING: product(LEADING_PARTS)}) for extent in buffer.shape]
    if buffer.leading is not None:
        shape[buffer.leading : buffer.leading + 1] = map(as_index, LEADING_PARTS)
    return tuple(shape)


def stride_symbols(buffer: Buffer) -> tuple[Symbol, ...]:
    """The run-time strides of the memory shape."""
    if isinstance(buffer, Rotated):
        *others, last = stride_symbols(buffer.of)
        return last, *others
    prefix = f"{buffer.role.name.lower()} {buffer.name}"
    return tuple(Symbol(f"{prefix}.stride{dim}") for dim in range(len(memory_shape(buffer))))


def strided_offset(buffer: Buffer, index: tuple[Index, ...], dense_rank: int) -> Index:
    """An element's offset, where only the last `dense_rank` dimensions are contiguous."""
    shape = memory_shape(buffer)
    if (dim := buffer.leading) is not None:
        index = (*index[:dim], *unravel(index[dim], LEADING_PARTS), *index[dim + 1 :])
    loose = len(shape) - dense_rank
    strides = (*stride_symbols(buffer)[:loose], *row_major_strides(shape)[loose:])
    return total(at * stride for at, stride in zip(index, strides, strict=True))
