"""The schedules of products, on the interpreter that finds overruns, unwritten reads and races."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from aot.cpu.tiers import TIERS
from tests.cpu.interpreted import scheduled
from tests.cpu.products import BYTES, HEADS, LINEAR, PRODUCTS, arrays, assert_like_eager, declared
from tests.trace.tracing import trace

# With blocks so small that a test's arrays have several.
SMALL = replace(
    TIERS["avx2"], depth_block=32, row_block=12, panel_bytes=2048, sum_part=32, small_product=0
)
AMX = replace(TIERS["portable_amx"], depth_block=16, row_block=32, panel_bytes=2048)
SIZES = [{"B": 1, "M": 9, "N": 11, "K": 2}, {"B": 2, "M": 3, "N": 5, "K": 1}]
SQUARE = [{"B": 1, "M": 9, "N": 9, "K": 2}]


def run_case(name, function, args, target, every_size):
    torch.manual_seed(0)
    reached = set()
    kernel = scheduled(trace(function, args), target, reached)
    for sliced, sizes in enumerate(every_size):
        assert_like_eager(name, kernel, function, arrays(args, sizes, sliced % 2))
    return reached


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_sound_and_right(name):
    function, args = PRODUCTS[name]
    reached = run_case(name, function, declared(args, "float32"), SMALL, SIZES)
    assert reached & {"any size", "shallow", "few rows", "one row, split", "by blocks of rows"}


def test_deep_linear_layers_read_their_weights_in_place():
    function, args = PRODUCTS["gated"]
    sizes, target = [{"M": 9, "N": 7, "K": 130}], replace(SMALL, sum_part=2048)
    assert run_case("", function, declared(args, "float32"), target, sizes) == {"weights in place"}


@pytest.mark.parametrize("name", ["matmul", "linear"])
def test_few_columns_are_dot_products(name):
    function, args = PRODUCTS[name]
    sizes = [{"M": 10, "N": 3, "K": 35}]
    assert run_case("", function, declared(args, "float32"), SMALL, sizes) == {"few columns"}


def test_long_sums_go_block_by_block_and_are_split():
    function, args = PRODUCTS["gram"]
    sizes = [{"M": 9, "N": 5, "K": k} for k in (0, 37, 70)]
    assert run_case("", function, declared(args, "float32"), SMALL, sizes) >= {
        "any size",
        "any size, split",
    }


@pytest.mark.parametrize("name", ["matmul", "linear", "gram", "convolution", "windowed"])
def test_matrix_tiles_are_sound_and_right(name):
    function, args = PRODUCTS[name]
    sizes = [{"B": 1, "M": 9, "N": 10, "K": 5 if name == "convolution" else 37}]
    assert run_case(name, function, declared(args, "bfloat16"), AMX, sizes)


def test_matrix_tiles_are_loaded_from_a_band_of_many_channels():
    filters = torch.randint(-1, 2, (9, 25, 3, 3)).bfloat16()

    def function(x):
        return F.conv2d(x, filters, stride=(1, 2), padding=1)

    assert run_case(
        "", function, {"x": "bfloat16[1, 25, 2, M]"}, TIERS["portable_amx"], [{"M": 5}]
    ) == {"in words"}


def test_dot_products_fit_vectors_of_two_lanes():
    function, args = PRODUCTS["fixed_vector"]
    assert run_case("", function, declared(args, "float64"), TIERS["baseline"], [{}]) == {"one row"}


def test_a_block_on_the_diagonal_is_mirrored():
    sizes, target = [{"M": 23, "K": 33}], replace(SMALL, row_block=24, panel_bytes=4096)
    assert run_case("", lambda x: (x - 1).T @ (x - 1), {"x": "float32[K, M]"}, target, sizes)


def test_an_authors_sizes_are_not_a_schedules():
    function, args = PRODUCTS["matmul"][0], {"a": "float32[parts, K]", "b": "float32[K, threads]"}
    assert run_case("", function, args, SMALL, [{"parts": 10, "K": 3, "threads": 5}])


def test_padding_rows_stay_inside_a_chains_scratch():
    def function(x, w):
        scores = x @ w.T
        return scores.amax(-1) - scores.flip(-1).diagonal()

    args = dict.fromkeys("xw", "float32[M, K]")
    assert "by blocks of rows" in run_case("", function, args, SMALL, SIZES[:1])


def test_padding_rows_fail_no_check():
    def function(q, k, v):
        scores = (q @ k.mT).abs() + 1
        totals = scores.triu().sum(-1, keepdim=True)
        return (((scores + totals) @ v // totals).sum(-1, keepdim=True) * scores).amax(-1)

    assert "by blocks of rows" in run_case("", function, declared(HEADS, "int64"), SMALL, SQUARE)


def test_what_another_kernel_writes_in_part_is_not_a_chains_own():
    def function(q, k, v):
        return torch.cat([q, q @ k.mT], -1).sin().exp().tanh().erf() @ v

    args = declared({**HEADS, "v": "T[B, K+N, 5]"}, "float32")
    assert run_case("windowed", function, args, SMALL, SIZES[:1])


def heads_inside(q, k, v):
    weights = torch.einsum("bmhk,bnhk->bhmn", q, k).softmax(-1)
    return torch.einsum("bhmn,bnhk->bmhk", weights, v)


def mean_loss(x, w, target):
    return F.cross_entropy(x @ w.T, target % w.shape[0], ignore_index=1, label_smoothing=0.25)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (heads_inside, {"q": "T[B, M, 2, K]", "k": "T[B, N, 2, K]", "v": "T[B, N, 2, K]"}),
        (mean_loss, {**LINEAR, "target": "int64[M]"}),
    ],
)
def test_other_spellings_are_chains_too(function, args):
    reached = run_case("loss", function, declared(args, "float32"), SMALL, SIZES[:1])
    assert "by blocks of rows" in reached


def test_a_chain_may_use_both_vectors_and_matrix_tiles():
    def function(q, k, v):
        return ((q.float() * 0.5) @ k.float().mT).relu().bfloat16() @ v

    sizes = [{"B": 1, "M": 9, "N": 34, "K": 2}]
    assert "by blocks of rows" in run_case("", function, declared(HEADS, "bfloat16"), AMX, sizes)


@pytest.mark.parametrize("target", [SMALL, AMX])
def test_bytes_are_sound_and_right(target):
    assert run_case("", *BYTES, target, [{"M": 17, "N": 9, "K": 67}, {"M": 2, "N": 9, "K": 11}])
