"""Random programs against eager, on each tier, at random sizes and strides.

For a long run, set AOT_FUZZ_PROGRAMS to how many, and AOT_FUZZ_SEED to a new number.
"""

import math
import os
import re

import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

from aot.errors import AuthorError
from aot.reference.expected import Expected
from aot.reference.interpreted import interpreted
from tests.conformance import programs
from tests.conformance.judge import best_tier, moved_to, package_for
from tests.fuse.planned import planned
from tests.trace.tracing import trace

COUNT = int(os.environ.get("AOT_FUZZ_PROGRAMS", 12))
SEED = int(os.environ.get("AOT_FUZZ_SEED", 0))
INTERPRETERS = {"interpreter": interpreted, "plan": planned}
TARGETS = [*INTERPRETERS, *dict.fromkeys(["baseline", "portable16", best_tier()])]

quietly = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def cases():
    """Drawn first, so that one package can hold them all."""
    drawn = {}

    @seed(SEED)
    @settings(quietly, max_examples=COUNT, phases=[Phase.generate])
    @given(programs.programs)
    def collect(program):
        drawn[str(program)] = program

    collect()
    return {f"op{at}": (x, *_traced(x)) for at, x in enumerate(drawn.values())}


def _traced(program):
    written = []
    while True:
        table = {"args": program.signature(written), "sizes": [_generic_sizes(program)]}
        try:
            return table, trace(program.function, **table)
        except AuthorError as error:
            if found := re.search(r"writes into the argument (\w+)", error.cause):
                written.append(found[1])
            elif re.search("ways, depending on its sizes|share their memory", error.cause):
                return table, None
            else:
                pytest.fail(f"{program}{error}")


def _generic_sizes(program):
    used = "".join(dims for _, dims in program.args.values())
    return {name: size for name, size in programs.GENERIC_SIZES.items() if name in used}


@pytest.fixture(scope="module", params=[*TARGETS, pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(target, cases):
    accepted = {name: case for name, case in cases.items() if case[2]}
    assert len(accepted) >= 0.9 * len(cases)
    if target in INTERPRETERS:
        return {name: INTERPRETERS[target](traced) for name, (_, _, traced) in accepted.items()}
    tables = {name: table | {"function": x.function} for name, (x, table, _) in accepted.items()}
    device = "cuda" if target == "cuda" else "cpu"
    built = package_for(tables, target, device, jobs=2)
    return {
        name: built.failures.get(name) or moved_to(device, traced, getattr(built.module, name))
        for name, (_, _, traced) in accepted.items()
    }


@pytest.mark.parametrize("name", [f"op{at}" for at in range(COUNT)])
def test_agrees_with_eager(cases, target, kernels, name):
    if name not in kernels:
        pytest.skip("drawn twice, or refused for its many branches or overlapping writes")
    (program, _, traced), kernel = cases[name], kernels[name]
    assert callable(kernel), f"{program}{kernel}"

    @seed(SEED)
    @settings(quietly, max_examples=8, phases=[Phase.generate])
    @given(st.data())
    def check(data):
        note(str(program))
        sizes = data.draw(programs.sizes.map(lambda x: {n: x[n] or 7 for n in x}) | programs.sizes)
        leading = data.draw(programs.leading_shapes)
        sizes["..."] = [math.prod(leading)] if target in INTERPRETERS else leading
        arguments = {
            x: data.draw(programs.arrays(*kind, sizes)) for x, kind in program.args.items()
        }
        try:
            # Whether reshape copies depends on the layout, so the right answer is for row-major.
            expected = Expected(
                traced, program.function, {x: v.contiguous() for x, v in arguments.items()}
            )
        except (RuntimeError, IndexError):
            return
        assert expected.mismatch(kernel, arguments) is None

    check()
