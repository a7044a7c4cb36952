"""Runs a traced op's plans on the interpreter, which tests fusion with no compiler."""

import numpy as np

from aot.cpu.tiers import TIERS
from aot.fuse.plan import make_plan
from aot.ir.control.recurrence import has_loops
from aot.ir.expr import load
from aot.ir.index import evaluate
from aot.ir.kernel import ExternalCall
from aot.ir.node import rewrite
from aot.ir.reduce import Component, Scan
from aot.ir.tensor import Computed, Program, Role, Scattered
from aot.loops.memory import share_slots
from aot.reference import interpret
from aot.reference.interpreted import interpreted
from aot.reference.sorting import sorted_keys
from tests.cpu.interpreted import run_plan

_GARBAGE = 77


def planned(traced, serial=False):
    plans = {}

    def run(program, arguments, sizes):
        if id(program) not in plans:
            plans[id(program)] = make_plan(program, serial)
        if has_loops(plans[id(program)]):  # which only the loop IR's interpreter can run
            return run_plan(plans[id(program)], TIERS["baseline"], program, arguments, sizes)
        return _run(plans[id(program)], program, arguments, sizes)

    return interpreted(traced, run)


def _run(plan, program, arguments, sizes):
    machine = interpret._Machine(sizes, arguments)
    given = [x for x in plan.interface.arrays if x.role is not Role.RESULT]
    inputs = Program(plan.interface, {x: x for x in given}, program.constants)
    for buffer, value in interpret.interpret(inputs, arguments, sizes).items():
        machine.tensors[buffer] = interpret._from_torch(value)

    def spoil(buffer):
        machine.tensors[buffer] = np.full(
            machine.shape(buffer), _GARBAGE, buffer.dtype.widened.name
        )

    sharing = {buffer: slot for slot in share_slots(plan.steps) for buffer in slot}
    for buffer in {*sharing, *plan.interface.arrays} - {*given}:
        spoil(buffer)
    for kernel in plan.steps:
        for other in (y for x in kernel.writes for y in sharing.get(x, ()) if y is not x):
            spoil(other)
        with np.errstate(all="ignore"):
            (_run_sort if isinstance(kernel, ExternalCall) else _run_kernel)(machine, kernel)
    return {
        x: interpret._to_torch(machine.tensors[x], x.dtype).reshape(machine.shape(x))
        for x in plan.interface.arrays
        if x in program.outputs
    }


def _run_sort(machine, call):
    count, operands = (
        evaluate(call.callee.count, machine.sizes),
        map(machine.tensors.get, call.reads),
    )
    machine.tensors[call.writes[0]] = sorted_keys(count, *operands)


def _run_kernel(machine, kernel):
    """Each fold becomes a tensor, and each store a scatter that reads the old contents."""

    def folded(node):
        if not isinstance(node, Component):
            return node
        axes = kernel.outer + (node.fold.axes if isinstance(node.fold, Scan) else ())
        tensor = Computed(node.dtype, tuple(axis.extent for axis in axes), axes, node)
        machine.tensors[tensor] = machine.compute(tensor)
        return load(tensor, axes)

    new = {}
    for store in rewrite(kernel, folded).stores:
        buffer = store.buffer
        so_far = Computed(buffer.dtype, buffer.shape, (), store.value)
        machine.tensors[so_far] = new.get(buffer, machine.tensors[buffer])
        write = (kernel.outer + store.axes, store.index, store.value, store.mask, store.combine)
        new[buffer] = machine.compute(Scattered(buffer.dtype, buffer.shape, so_far, *write))
    machine.tensors |= new
