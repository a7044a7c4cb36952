"""An op of many kernels: its one parallel region, its arena, and the cost of its check."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from aot.driver.notes import notes_on
from aot.reference.interpreted import interpreted
from aot.reference.trials import Trials
from tests.harness import build, op
from tests.trace.tracing import trace

LAYERS = nn.Sequential(*(x for _ in range(10) for x in (nn.Linear(96, 96), nn.LayerNorm(96))))


def picked(x, rows):
    return LAYERS(LAYERS[:8](x)[rows])


@pytest.fixture(scope="module")
def package():
    return build({"picked": op(picked, {"x": "float32[N, 96]", "rows": "int64[N]"})}).module


def test_any_threads_give_the_same_bits(package):
    x, rows = torch.randn(700, 96), torch.randperm(700)
    package.runtime.set_num_threads(1)
    alone = package.picked(x, rows)
    torch.testing.assert_close(alone, picked(x, rows).detach(), atol=1e-4, rtol=1e-4)

    def call(count):
        arrays = (x[:count], rows[:count] % count)
        return np.asarray(package.picked(*(map(np.asarray, arrays) if count % 2 else arrays)))

    counts = [700, 3, 699, 64, 301, 1] * 2
    wanted = [call(count) for count in counts]
    for threads in (0, 2, 5):
        package.runtime.set_num_threads(threads)
        with ThreadPoolExecutor(3) as pool:
            assert all(map(np.array_equal, pool.map(call, counts), wanted))


def test_a_fault_in_one_kernel_ends_the_call_and_spoils_no_other(package):
    x, rows = torch.randn(700, 96), torch.arange(700)
    package.runtime.set_num_threads(2)
    before = package.picked(x, rows)
    with pytest.raises(IndexError):
        package.picked(x, rows + 1)
    assert torch.equal(package.picked(x, rows), before)


def test_large_weights_do_not_shrink_the_sizes_that_are_checked():
    weight = torch.zeros(1 << 13, 1 << 10)
    traced = trace(lambda x: x @ weight.T, {"x": "float32[N, 1024]"})
    assert max(trial.sizes["N"] for trial in Trials(traced, traced.variants[0]).plain) > 16


def test_one_query_may_choose_its_attention_by_its_length():
    def attend(query, keys):
        return F.scaled_dot_product_attention(query, keys, keys, is_causal=query.shape[1] > 1)

    traced = trace(attend, {"query": "float32[2, S, 4]", "keys": "float32[2, L, 4]"})
    query, keys = torch.randn(2, 1, 4), torch.randn(2, 5, 4)
    torch.testing.assert_close(interpreted(traced)(query=query, keys=keys), attend(query, keys))


def test_a_typical_size_that_is_refused_gets_a_note():
    table = op(lambda x: x[3] + 1, {"x": "float32[N]"}, sizes=[{"N": 9}, {"N": 2}])
    built = build({"fourth": table})
    (note,) = notes_on(built.project, "fourth", built.ops["fourth"].traced)
    assert "refuses N = 2" in note
