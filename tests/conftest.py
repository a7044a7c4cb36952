import pytest
import torch

from aot.commands.main import collect_garbage_rarely


def pytest_configure():
    collect_garbage_rarely()


def pytest_runtest_setup(item):
    torch.manual_seed(0)  # before the fixtures, so that no test depends on the ones before it
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
