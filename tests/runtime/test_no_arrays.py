"""Calls with no array among the arguments, whose results are NumPy's."""

import torch

from tests.harness import build, op


def test_the_check_against_eager_takes_their_results():
    ops = {
        "ramp": op(lambda n: (torch.arange(n), torch.ones(n).bfloat16()), {"n": "int=N"}),
        "total": op(lambda x: torch.ones(()) if x is None else x.sum(), {"x": "float32[N]?"}),
    }
    module = build(ops, verify=True).module
    assert module.ramp(3)[0].tolist() == [0, 1, 2]
    assert module.total(None) == 1
