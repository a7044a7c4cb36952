"""Sorting, random numbers and sizes that depend on data, in GPU code."""

import pytest
import torch

from aot.cuda.sorting.kernels import TILE
from aot.reference.expected import Expected
from aot.reference.interpreted import interpreted
from aot.trace.model import Returns
from tests.conformance.judge import moved_to
from tests.counted import programs as counted
from tests.cuda import interpreter
from tests.cuda.cases import Case, Trial
from tests.harness import build, op
from tests.sorting.programs import OPS, calls, hard_rows

NOISY = op(lambda x: (torch.randn_like(x), torch.randint(9, x.shape)), {"x": "float32[M, N]"})


def _on_interpreter(table, start):
    """The op, with each program run by its default routes."""
    case = Case(table["function"], table["args"])

    def run(program, arguments, sizes):
        variant = next(x for x in case.traced.variants if x.program is program)
        trial = Trial(case, variant, sizes, arguments, "cpu")
        results = trial.run(trial.default_routes(), start)
        results = [results] if case.traced.returns is Returns.ARRAY else results
        return dict(zip(program.results, results, strict=True))

    return case.traced, interpreted(case.traced, run)


@pytest.mark.parametrize(
    ("name", "length", "start"),
    [
        ("values", 100, interpreter.start),
        ("values", 250, None),
        ("pairs", 500, None),
        ("pairs", TILE + 70, interpreter.start),
        ("values", 2 * TILE + 1500, None),
        ("least_values", 900, None),
        ("nanmedian", 33, None),
    ],
)
def test_hard_rows(name, length, start):
    traced, kernel = _on_interpreter(OPS[name], start)
    arguments = next(calls(name, [length]))
    arguments["x"] = arguments["x"][:: 1 if length < TILE else 7]
    assert Expected(traced, OPS[name]["function"], arguments).mismatch(kernel) is None


def test_a_seed_gives_the_draws_of_the_cpu():
    traced, kernel = _on_interpreter(NOISY, interpreter.start)
    arguments = {"x": torch.zeros(3, 50), "seed": -(2**62) - 77}
    assert Expected(traced, NOISY["function"], arguments).mismatch(kernel) is None


@pytest.mark.gpu
def test_on_hardware():
    """The build's check runs each op there, and then the rows are long enough to be merged."""
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    built = build(OPS | counted.OPS | {"noisy": NOISY}, cuda=[target], verify=True, jobs=8)
    for name in OPS:
        traced = built.ops[name].traced
        for arguments in calls(name, [1, 33, 1000, TILE, TILE + 1, 3 * TILE, 70001]):
            kernel = moved_to("cuda", traced, getattr(built.module, name))
            assert Expected(traced, OPS[name]["function"], arguments).mismatch(kernel) is None, name
    x = hard_rows(3_000_001, torch.float32).cuda()
    expected = OPS["values"]["function"](x.cpu())
    torch.testing.assert_close(built.module.values(x).cpu(), expected, equal_nan=True)
