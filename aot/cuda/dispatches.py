"""A plan's steps, as the GPU takes them."""

from collections.abc import Iterator, Sequence

from aot.cuda.authored import AuthoredDispatch
from aot.cuda.fused import FusedDispatch
from aot.cuda.joint import joint_at
from aot.cuda.products.chains import Attention, fused_chain
from aot.cuda.products.defaults import head_sizes
from aot.cuda.products.dispatch import AttentionDispatch, MatmulDispatch
from aot.cuda.products.formats import Precision
from aot.cuda.products.matmul import Matmul, matmul_of
from aot.cuda.routes import ControlDispatch, Dispatch, KernelDispatch
from aot.cuda.sorting.dispatch import SortDispatch
from aot.ir.control.steps import Control
from aot.ir.expr import load
from aot.ir.kernel import Chain, ExternalCall, Kernel, Plan, filling
from aot.ir.launch import TritonLaunch
from aot.ir.sort import KeySort
from aot.ir.tensor import Buffer, make_axes, positions


def runs_on_gpu(plan: Plan) -> bool:
    """Not if it calls the author's C++."""
    calls = (step for step in plan.steps if isinstance(step, ExternalCall))
    return all(isinstance(call.callee, TritonLaunch | KeySort) for call in calls)


def dispatches_of(plan: Plan, allows_tf32: bool = False) -> Iterator[Dispatch]:
    precision, chains = Precision.of(plan, allows_tf32), {x.start: x for x in plan.chains}
    position = 0
    while position < len(plan.steps):
        chain = chains.get(position)
        if chain and (fused := _of_chain(chain, plan, precision)):
            yield from fused
            position += len(chain.kernels)
            continue
        if position + 1 not in chains and (joint := joint_at(plan, position)):
            yield joint
        yield from _of_step(position, plan, precision)
        position += 1


def kernel_dispatch(
    position: int, kernel: Kernel, plan: Plan, precision: Precision
) -> KernelDispatch:
    if matmul := matmul_of(kernel, precision):
        return MatmulDispatch(position, [kernel], frozenset(), plan, matmul)
    return FusedDispatch(position, kernel, plan)


def chain_dispatch(chain: Chain, plan: Plan, precision: Precision) -> KernelDispatch | None:
    """None if it is best run step by step."""
    parts = chain.start, chain.kernels, chain.private, plan
    match fused_chain(chain, precision):
        case Matmul() as matmul:
            return MatmulDispatch(*parts, matmul)
        case Attention() as attention if head_sizes(attention):
            return AttentionDispatch(*parts, attention)
    return None


def _of_chain(chain: Chain, plan: Plan, precision: Precision) -> Sequence[Dispatch]:
    fused = chain_dispatch(chain, plan, precision)
    if not isinstance(fused, AttentionDispatch) or fused.takes_every_call:
        return [fused] if fused else []
    apart = [x for at in chain.positions for x in _of_step(at, plan, precision)]
    fused.skips = len(apart)
    for dispatch in apart:
        dispatch.is_rare = True
    return [fused, *apart]


def _of_step(position: int, plan: Plan, precision: Precision) -> Iterator[Dispatch]:
    step = plan.steps[position]
    if isinstance(step, Kernel):
        yield kernel_dispatch(position, step, plan, precision)
        return
    if isinstance(step, Control):
        yield ControlDispatch(position, step)
        return
    if isinstance(step.callee, KeySort):
        yield SortDispatch(position, step, step.callee)
        return
    assert isinstance(step.callee, TritonLaunch)
    for output, operand in zip(step.writes, step.callee.initial, strict=True):
        if operand is not None and step.reads[operand] is not output:
            yield FusedDispatch(position, _copy(step.reads[operand], output), plan)
    yield AuthoredDispatch(position, step, step.callee)


def _copy(source: Buffer, target: Buffer) -> Kernel:
    axes = make_axes("o", target.shape)
    index = positions(axes)
    return Kernel(axes, (filling(target, (), index, load(source, index)),))
