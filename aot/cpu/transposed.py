"""Reductions that also read an argument in place if its last two dimensions are swapped in memory.

Such a kernel does little but read, so even a copy in the cache would about double its time. It is
scheduled a second time instead, on the array as it lies.
"""

from dataclasses import replace

from aot.cpu.schedule.variants import Variant, by_size, reachable
from aot.cpu.target import Target
from aot.ir.expr import Load, load, same_index
from aot.ir.kernel import Kernel, Plan, Step
from aot.ir.layout import rotated, stride_symbols
from aot.ir.node import Node, find, rewrite
from aot.ir.reduce import Contract
from aot.ir.tensor import Buffer, Role
from aot.passes.address import addressed


def transposable_arrays(plan: Plan) -> frozenset[Buffer]:
    """The arguments that are read only by reductions, each of which reads no other matrix."""
    matrices = {x for x in plan.interface.arrays if _is_matrix(x, plan)}
    others = {x for chain in plan.chains for kernel in chain.kernels for x in kernel.reads}
    for step in plan.steps:
        others.update(step.writes)
        if not (_only_reduces(step) and len(matrices.intersection(step.reads)) == 1):
            others.update(step.reads)
    return frozenset(matrices - others)


def _is_matrix(array: Buffer, plan: Plan) -> bool:
    has_rows = len(array.shape) > 1 and array.leading != len(array.shape) - 1
    return array.role is Role.ARGUMENT and has_rows and plan.dense_ranks[array] == 1


def _only_reduces(step: Step) -> bool:
    if not (isinstance(step, Kernel) and step.inner) or find(Contract, step):
        return False
    return all(not work.stores for work in step.passes)


def transposed_variants(kernel: Kernel, array: Buffer, plan: Plan, target: Target) -> list[Variant]:
    """They read `rotated(array)`, whose last dimension is then contiguous."""
    view, is_transposed = rotated(array), ~same_index(stride_symbols(array)[-1], 1)

    def turned(node: Node) -> Node:
        if isinstance(node, Load) and node.tensor is array:
            return load(view, (node.index[-1], *node.index[:-1]), node.mask)
        return node

    with_view = replace(plan, dense_ranks={**plan.dense_ranks, view: 1})
    strided = addressed(rewrite(kernel, turned), with_view, dense=False)
    return [
        Variant(f"{array.name} transposed, {x.name}", is_transposed & x.condition, x.schedules)
        for x in reachable(by_size(strided, "transposed", target, thorough=True))
    ]
