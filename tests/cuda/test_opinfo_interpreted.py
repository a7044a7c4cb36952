"""OpInfo samples through the GPU back end, in Triton's interpreter."""

from aot.cuda.dispatches import dispatches_of
from aot.cuda.toolchain.compile import Compiler
from aot.cuda.tune.replay import Call
from aot.errors import AuthorError
from aot.fuse.plan import make_plan
from aot.ir.index import Size
from aot.reference.check import Expected
from aot.trace.sizes.conditions import is_met
from tests.conformance import judge, samples
from tests.cuda import interpreter


def sizes_of(traced, arguments):
    return {
        dimension.extent.atom.name: size
        for name, array in arguments.items()
        for dimension, size in zip(
            traced.declaration.args[name].dimensions, array.shape, strict=True
        )
        if isinstance(dimension.extent.atom, Size)
    }


def mismatch(sample):
    try:
        _, traced, _ = judge.traced_table(sample)
    except AuthorError:
        return None
    sizes = sizes_of(traced, sample.arguments)
    program = next(x for x in traced.variants if is_met(x.condition, sizes)).program
    plan = make_plan(program)

    def kernel(**arguments):
        dense = {name: array.contiguous() for name, array in arguments.items()}
        call = Call(plan, sizes, dense, program.constants, "cpu")
        for _, route in call.chosen(dispatches_of(plan), Compiler([])):
            call.prepare(route, interpreter.start)()
        for name, array in arguments.items():
            if traced.declaration.args[name].written:
                array.copy_(dense[name])
        return call.results or None

    return Expected(traced, sample.function, sample.arguments).mismatch(kernel)


def test_a_seeded_sample_of_the_ops():
    chosen = samples.seeded(len(samples.infos()))[::4]
    assert {str(sample): problem for sample in chosen if (problem := mismatch(sample))} == {}
