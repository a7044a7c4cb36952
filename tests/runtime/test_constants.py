"""Constants whose values or names are hard to tell apart."""

import importlib
import math

import numpy as np
import pytest
import torch

from aot.errors import AuthorError
from tests.harness import build, op

X = torch.arange(1, 3, dtype=torch.int32)
FACTORS = [1, 1.0, 0.0, -0.0, math.nan, [1], [1.0]]


def scale(x, factor=1.0):
    return x * (factor[0] if isinstance(factor, list | tuple) else factor)


@pytest.fixture(scope="module")
def module():
    ops = {
        "scale": op(scale, {"x": "int32[N]"}, constants={"factor": FACTORS}),
        "by_float": op(scale, {"x": "int32[N]"}, constants={"factor": [1.0, math.nan]}),
    }
    module = build(ops).module
    importlib.import_module(".torch", module.__name__)
    return module


@pytest.mark.parametrize("factor", FACTORS, ids=repr)
def test_each_value_picks_its_own_variant(module, factor):
    def call(x):
        return module.scale(x, factor=factor)

    torch.compiler.reset()
    compiled = torch.compile(call, backend="eager", fullgraph=True)
    expected = scale(X, factor)
    assert repr(call(X)) == repr(compiled(X)) == repr(expected)
    text = str(tuple(factor) if isinstance(factor, list) else factor)
    assert getattr(torch.ops, module.__name__).scale(X.to("meta"), text).dtype == expected.dtype


def test_a_numpy_number_keeps_its_type(module):
    assert module.scale(X, factor=np.float32(1)).dtype == torch.float32
    assert module.scale(X, factor=np.int8(1)).dtype == torch.int32


def test_nan_among_floats(module):
    operator = getattr(torch.ops, module.__name__).by_float
    assert operator(X, math.nan).isnan().all()
    assert operator(X.to("meta"), math.nan).shape == X.shape


def test_a_value_whose_c_name_is_an_op_s_is_refused():
    ops = {
        "scale": op(scale, {"x": "int32[N]"}, constants={"factor": [1, 2]}),
        "scale_factor_2": op(scale, {"x": "int32[N]"}),
    }
    with pytest.raises(AuthorError, match="`scale_factor_2` both need the C name"):
        build(ops)
