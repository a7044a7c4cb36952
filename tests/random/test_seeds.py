"""The keyword `seed` of a built op."""

import importlib
import inspect
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from aot.trace.functions import call_authors_function
from tests.cpu.tiers import RUNNABLE
from tests.harness import build, op


def noise(x):
    return torch.rand_like(x), torch.randint(1000, x.shape)


@pytest.fixture(scope="module")
def built():
    ops = {
        "noise": op(noise, {"x": "float32[..., N]"}, style="numpy"),
        "drop": op(
            lambda x, p=0.5: F.dropout(x, p), {"x": "float32[N]", "p": "float"}, backward=True
        ),
    }
    return build(
        ops, cpu=[tier for tier in RUNNABLE if tier not in ("portable16", "amx")], verify=True
    )


def test_a_seed_gives_the_same_draws_on_every_tier_and_any_threads(built):
    x, runtime = torch.zeros(301, 1001), built.module.runtime
    declaration = built.ops["noise"].traced.declaration
    for seed, signed in ((0, 0), (-5, -5), (2**62 + 9, 2**62 + 9), (2**64 - 1, -1)):
        expected = call_authors_function(declaration, noise, {"x": x, "seed": signed})
        for threads, tier in enumerate(built.project.cpu, 1):
            runtime.set_cpu(tier)
            runtime.set_num_threads(threads)
            for found, wanted in zip(
                built.module.noise(x.numpy(), seed=seed), expected, strict=True
            ):
                np.testing.assert_array_equal(found, wanted)


def test_it_is_a_keyword_that_may_be_left_out(built):
    for function in (built.module.noise, built.module.drop):
        seed = inspect.signature(function).parameters["seed"]
        assert (seed.kind, seed.default) == (seed.KEYWORD_ONLY, None)
    assert (built.module.noise([0.0] * 9)[0] != built.module.noise([0.0] * 9)[0]).all()


def test_calls_on_tensors_follow_torchs_seed(built):
    def twice():
        torch.manual_seed(7)
        return torch.stack([built.module.drop(torch.ones(99)) for _ in range(2)])

    first = twice()
    assert torch.equal(first, twice()) and not torch.equal(*first)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("x", [np.ones(99, np.float32), torch.ones(99)])
def test_a_child_draws_otherwise_than_its_parent(built, x):
    built.module.drop(x)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.write(writer, np.asarray(built.module.drop(x)).tobytes())
        os._exit(0)
    os.waitpid(child, 0)
    theirs = os.read(reader, 4096)
    assert len(theirs) == 4 * 99 and theirs != np.asarray(built.module.drop(x)).tobytes()


@pytest.mark.parametrize("way", ["plain", "operator", "compiled"])
def test_a_gradient_sees_its_forwards_draws(built, way):
    importlib.import_module(f"{built.project.module}.torch")
    drop = {
        "plain": built.module.drop,
        "operator": getattr(torch.ops, built.project.name).drop,
        "compiled": torch.compile(lambda x: built.module.drop(x), backend="aot_eager"),
    }[way]
    results = []
    for _ in range(2):
        x = torch.ones(99, requires_grad=True)
        results.append(drop(x))
        results[-1].sum().backward()
        assert torch.equal(x.grad, results[-1])
    assert not torch.equal(*results)


def test_a_graph_draws_anew_each_time(built):
    x = torch.ones(99)
    graph = make_fx(lambda x: built.module.drop(x))(x)
    assert not torch.equal(graph(x), graph(x))
