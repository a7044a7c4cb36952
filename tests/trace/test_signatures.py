"""The signature language, as tracing sees it."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F

from aot.ir.tensor import Role
from tests.trace.tracing import agrees, checked, trace


def result_of(traced):
    return next(x for x in traced.variants[0].program.interface.arrays if x.role is Role.RESULT)


def test_every_combination_is_a_variant():
    def function(x, mode="relu", bias=None, scale=None, negate=False, shift=1):
        """Does a bit of everything."""
        y = getattr(F, mode)(x if bias is None else x + bias) + shift
        y = y if scale is None else y * scale
        return -y if negate else y

    traced = checked(
        function,
        {"negate": "bool", "x": "T[N]", "bias": "T[N]?", "scale": "float?"},
        dtypes={"T": ["float32", "float16"]},
        constants={"mode": ["relu", "gelu"], "shift": 3},
    )
    assert len(traced.variants) == 32
    assert traced.parameters == ("x", "bias", "scale", "negate", "mode")
    assert traced.defaults == {"bias": None, "scale": None, "negate": False, "mode": "relu"}
    assert traced.doc == "Does a bit of everything."
    assert pickle.loads(pickle.dumps(traced)) == traced


@pytest.mark.parametrize(
    ("function", "leading"),
    [
        (lambda x: x.sum(-1), 0),
        (lambda x: torch.stack((x, -x)), 1),
        (lambda x: x.reshape(-1, x.shape[-1]), None),
        (lambda x: x.sum(), None),
    ],
)
def test_a_result_knows_where_its_leading_dimensions_go(function, leading):
    assert result_of(trace(function, {"x": "float32[..., D]"})).leading == leading


def test_a_module_brings_its_weights():
    layers = torch.nn.Linear(5, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.GELU()
    traced = checked(torch.nn.Sequential(*layers).eval(), {"input": "float32[N, 5]"})
    assert sum(len(x.data) for x in traced.variants[0].program.constants.values()) == 4 * (
        20 + 5 * 4
    )


def test_a_captured_tensor_may_be_viewed_and_read():
    table, scale = torch.arange(12.0).reshape(3, 4).t(), torch.tensor(2.5)
    checked(
        lambda x: x * table[1:, 0].contiguous() * scale.item() + torch.tensor([1, 2, 3]),
        {"x": "float32[N, 3]"},
    )


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "float8_e4m3fn", "float8_e5m2"])
def test_storage_dtypes_load_cast_and_store(dtype):
    def function(x):
        return (x.float() * 200).to(x.dtype), x.t(), x.to(torch.float64)

    traced = checked(function, {"x": f"{dtype}[M, N]"})
    assert result_of(traced).dtype.name == dtype


def test_the_author_may_make_the_samples(monkeypatch):
    def make(sizes, dtypes):
        return {"edges": torch.rand(sizes["E"], dtype=dtypes["T"]).sort().values}

    monkeypatch.setattr(torch, "make_edges", make, raising=False)
    args = {"x": "T[N]", "edges": "T[E]"}

    def function(x, edges):
        return torch.bucketize(x, edges)

    traced = checked(function, args, dtypes={"T": ["float32"]}, samples="torch:make_edges")
    agrees(traced, function, x=torch.rand(9), edges=torch.linspace(0, 1, 5000))


def test_an_int_may_be_optional():
    traced = checked(lambda x, k=None: x if k is None else x + k, {"x": "float32[N]", "k": "int?"})
    names = [[x.name for x in variant.program.interface.integers] for variant in traced.variants]
    assert names == [["N", "k"], ["N"]]


def test_a_default_picks_the_constant_that_reads_the_same():
    def function(x, factor=1.0, dims=[0], count=math.inf):  # noqa: B006
        return x.flip(dims) * factor + count

    constants = {"factor": [1, 1.0], "dims": [[0], [1]]}
    traced = trace(function, {"x": "int32[M, N]", "count": "int"}, constants=constants)
    assert repr(traced.defaults) == repr({"factor": 1.0, "dims": (0,)})
