"""Runs a traced op's CPU schedules on the loop IR's interpreter, with no compiler."""

import functools
import math

import torch

from aot.cpu.schedule.base import THREADS
from aot.cpu.scheduled import scheduled_steps
from aot.fuse.plan import make_plan
from aot.ir.index import evaluate
from aot.ir.layout import memory_shape, stride_symbols
from aot.ir.tensor import LEADING, LEADING_PARTS, Role
from aot.loops.check import check_routine
from aot.reference.control import in_order
from aot.reference.interpret import constant_value
from aot.reference.interpreted import interpreted
from aot.reference.loops import run_routine
from aot.reference.regions import Region
from aot.trace.dtypes import to_torch
from aot.trace.sizes.conditions import is_met


def run_plan(plan, target, program, arguments, sizes):
    return _run(plan, list(scheduled_steps(plan, target)), program, arguments, sizes, set())


def scheduled(traced, target, reached):
    """Adds to `reached` the name of each variant that a call runs."""
    steps = {}

    def run(program, arguments, sizes):
        if id(program) not in steps:
            plan = make_plan(program, serial=True)
            steps[id(program)] = plan, list(scheduled_steps(plan, target))
        return _run(*steps[id(program)], program, arguments, sizes, reached)

    return interpreted(traced, run)


@functools.cache
def _checked_routine(schedule):
    routine = schedule.lower()
    check_routine(routine)
    return routine


def _run(plan, steps, program, arguments, sizes, reached):
    parts = zip(LEADING_PARTS, (1, 1, sizes.get(LEADING.name, 1)), strict=True)
    symbols = {**arguments, **sizes, **{part.name: n for part, n in parts}, THREADS.name: 2}
    arrays, memory = {}, {}
    for array in (x for x in plan.interface.arrays if x.role is not Role.CONSTANT):
        shape = [evaluate(extent, symbols) for extent in array.shape]
        is_given = array.role is Role.ARGUMENT
        tensor = (
            arguments[array.name] if is_given else torch.empty(shape, dtype=to_torch(array.dtype))
        )
        arrays[array] = tensor = tensor.detach().expand(shape)
        needs_rows = plan.dense_ranks[array] == 1 and tensor.stride(-1) != 1
        if array in program.outputs or plan.dense_ranks[array] > 1 or needs_rows:
            arrays[array] = tensor = tensor.clone(memory_format=torch.contiguous_format)
        tensor = tensor.view([evaluate(extent, symbols) for extent in memory_shape(array)])
        symbols |= dict(zip((x.name for x in stride_symbols(array)), _strides(tensor), strict=True))
        memory[array] = Region.of_tensor(array.name, tensor, is_given)

    def region(buffer):
        if buffer not in memory and buffer.role is Role.CONSTANT:
            memory[buffer] = Region.of_tensor(
                buffer.name, constant_value(buffer, program.constants)
            )
        elif buffer not in memory:
            count = math.prod(evaluate(extent, symbols) for extent in buffer.shape)
            memory[buffer] = Region(buffer.name, count * buffer.dtype.itemsize)
        return memory[buffer]

    for buffer in plan.temporaries:
        region(buffer)
    for step in in_order(steps, symbols, memory, lambda flag: bool(memory[flag].data[0])):
        variant = next((x for x in step.variants if is_met(x.condition, symbols)), None)
        if variant is None:
            continue
        reached.add(variant.name)
        for routine in map(_checked_routine, variant.schedules):
            buffers = (*routine.reads, *routine.writes)
            known = symbols | {size.name: layer for size, layer in step.layers.items()}
            run_routine(routine, known, {x: region(step.actual(x)) for x in buffers})
    assert all(memory[array].is_whole for array in program.outputs)
    return {array: tensor for array, tensor in arrays.items() if array in program.outputs}


def _strides(tensor):
    """As the runtime gives them: a dimension of size 1 continues the one after it."""
    strides, following = [], 1
    for extent, stride in reversed([*zip(tensor.shape, tensor.stride(), strict=True)]):
        strides.insert(0, following if extent == 1 else stride)
        following = strides[0] * extent
    return strides
