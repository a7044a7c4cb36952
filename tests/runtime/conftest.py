import pytest

from tests.runtime import kernels


@pytest.fixture(scope="session")
def pkg():
    return kernels.built().module
