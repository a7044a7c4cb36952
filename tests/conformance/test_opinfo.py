"""A seeded part of `make conformance`."""

import pytest

from tests.conformance import judge, samples


def assert_conforms(verdicts):
    assert [x for x in verdicts if x.status == judge.WRONG] == []
    assert sum(x.status == judge.REFUSED for x in verdicts) <= 0.03 * len(verdicts)


@pytest.fixture(scope="module")
def one_of_each_op():
    return samples.seeded(len(samples.infos()))


def test_every_listed_op_has_samples():
    assert len(samples.infos()) >= 317
    assert all(samples.infos().values())


def test_every_op_on_the_interpreter(one_of_each_op):
    assert_conforms(judge.on_interpreter(one_of_each_op))


def test_some_ops_in_a_package(one_of_each_op):
    assert_conforms(judge.in_package(one_of_each_op[::5], judge.best_tier(), jobs=2))


@pytest.mark.gpu
def test_some_ops_on_a_gpu(one_of_each_op):
    assert_conforms(judge.in_package(one_of_each_op[::5], "baseline", "cuda", jobs=2))
