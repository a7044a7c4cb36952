import inspect

import pytest
import torch

from aot.reference.expected import Expected
from tests.conformance.judge import best_tier, moved_to, package_for, traced_table
from tests.conformance.reported_bugs import CASES
from tests.conformance.samples import Sample


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def built(device):
    tables = {name: traced_table(_sample(name))[0] for name in CASES}
    return package_for(tables, best_tier(), device, jobs=2)


def _sample(name):
    function, tensors = CASES[name].maker()
    names = inspect.signature(function).parameters
    return Sample(name, "", 0, function, dict(zip(names, tensors, strict=True)))


@pytest.mark.parametrize("name", CASES)
def test_gives_eagers_answer(built, device, name):
    assert name not in built.failures, built.failures[name]
    sample, traced = _sample(name), built.ops[name].traced
    kernel = moved_to(device, traced, getattr(built.module, name))
    assert Expected(traced, sample.function, sample.arguments).mismatch(kernel) is None
    if CASES[name].exact:
        for ours, eager in zip(
            kernel(**sample.arguments), sample.function(**sample.arguments), strict=True
        ):
            torch.testing.assert_close(ours, eager, rtol=0, atol=0, equal_nan=True)
            assert torch.equal(ours.signbit()[~ours.isnan()], eager.signbit()[~eager.isnan()])
