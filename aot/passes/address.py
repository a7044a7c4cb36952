"""From indices to memory: each access gets one flat offset, and the loops follow the layout."""

from collections.abc import Mapping
from typing import Any, TypeVar

from aot.ir.expr import Expr, Load, Tensor, all_of, load, same_index
from aot.ir.index import Index, product, ravel, row_major_strides
from aot.ir.kernel import Kernel, Plan, Store
from aot.ir.layout import memory_shape, stride_symbols, strided_offset
from aot.ir.node import Node, rewrite, substitute
from aot.ir.tensor import LEADING, LEADING_PARTS, Buffer
from aot.passes.reindex import merge_axes, split_axes

N = TypeVar("N", bound=Node)


def addressed(kernel: Kernel, plan: Plan, dense: bool) -> Kernel:
    """The kernel with element offsets for indices. If `dense`, every array is contiguous."""
    return merge_axes(split_axes(with_offsets(kernel, {} if dense else plan.dense_ranks)))


def with_offsets(root: N, dense_ranks: Mapping[Any, int]) -> N:
    """A buffer that has no entry is contiguous. The loops stay as they are."""
    root = with_flat_indices(root, dense_ranks)
    return in_leading_parts(root) if dense_ranks else root


def in_leading_parts(root: N) -> N:
    """With the size of a `...` as the product of its three parts."""
    return substitute(root, {LEADING: product(LEADING_PARTS)})


def with_flat_indices(root: N, dense_ranks: Mapping[Any, int]) -> N:
    """The same, but a `...` stays one size in the axes' extents."""

    def offset(buffer: Tensor, index: tuple[Index, ...]) -> tuple[Index]:
        assert isinstance(buffer, Buffer)
        if buffer not in dense_ranks:
            return (ravel(index, buffer.shape),)
        return (strided_offset(buffer, index, dense_ranks[buffer]),)

    def rule(node: Node) -> Node:
        match node:
            case Load(_, buffer, index, mask):
                return load(buffer, offset(buffer, index), mask)
            case Store(buffer, axes, index):
                return node.build(buffer, axes, offset(buffer, index), *node.fields[3:])
        return node

    return rewrite(root, rule)


def is_dense(kernel: Kernel, plan: Plan) -> Expr:
    """Whether, in this call, every array that the kernel touches is contiguous."""
    conditions = []
    for buffer in dict.fromkeys((*kernel.reads, *kernel.writes)):
        if buffer in plan.dense_ranks:
            strides = zip(
                stride_symbols(buffer), row_major_strides(memory_shape(buffer)), strict=True
            )
            loose = list(strides)[: len(memory_shape(buffer)) - plan.dense_ranks[buffer]]
            conditions += [same_index(stride, contiguous) for stride, contiguous in loose]
    return all_of(*conditions)
