"""OpInfo samples through the GPU back end, in Triton's interpreter."""

import torch

from aot.cuda.dispatches import dispatches_of
from aot.cuda.toolchain.compile import Compiler
from aot.cuda.tune.replay import Call
from aot.errors import AuthorError
from aot.fuse.plan import make_plan
from aot.reference.check import Expected
from aot.reference.interpreted import interpreted
from tests.conformance import judge, samples
from tests.cuda import interpreter


def _run(program, arguments, sizes):
    plan = make_plan(program)
    dense = {name: _copy(x) if torch.is_tensor(x) else x for name, x in arguments.items()}
    call = Call(plan, sizes, dense, program.constants, "cpu")
    for _, route in call.chosen(dispatches_of(plan), Compiler([])):
        call.prepare(route, interpreter.start)()
    return {array: call.arrays[array] for array in program.outputs}


def _copy(array):
    return array.clone(memory_format=torch.contiguous_format)


def mismatch(sample):
    try:
        _, traced, _ = judge.traced_table(sample)
    except AuthorError:
        return None
    arguments = sample.arguments | dict.fromkeys(traced.declaration.added, sample.number)
    return Expected(traced, sample.function, arguments).mismatch(interpreted(traced, _run))


def test_a_seeded_sample_of_the_ops():
    chosen = samples.seeded(len(samples.infos()))[::4]
    assert {str(sample): problem for sample in chosen if (problem := mismatch(sample))} == {}
