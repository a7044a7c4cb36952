"""Compiled products, at sizes from 0 to past their tiles and blocks, and on strided views."""

import itertools
import subprocess
from pathlib import Path

import pytest
import torch

from tests.cpu.products import BYTES, PRODUCTS, ROUNDED, arrays, assert_like_eager, declared
from tests.cpu.tiers import RUNNABLE
from tests.harness import build, op

BEST = [x for x in ("baseline", "avx2", "avx512") if x in RUNNABLE][-1]
EDGES = [1, 2, 3, 8, 9, 17, 33, 65]
SIZES = [
    *((m, n, 19) for m, n in zip(EDGES, reversed(EDGES), strict=True)),
    *((m, 21, k) for m, k in itertools.product([1, 4, 13], [1, 7, 70])),
    (580, 19, 3),
    (20, 270, 3),
    (37, 3, 45),
    (10, 9, 390),
]
EMPTY = [(0, 5, 5), (5, 0, 5), (5, 5, 0), (20, 5, 0)]
LONG = [(3, 5, 4200), (10, 12, 4200)]
TAKE_ANY_SIZE = ["matmul", "in_place", "linear", "leading", "batched", "gram", "gated", "by_hand"]

CASES = {
    BEST: [*((name, "float32") for name in PRODUCTS), ("matmul", "float64")],
    "portable_amx": [(name, "bfloat16") for name in ("matmul", "linear", "convolution", "causal")],
}
if BEST != "baseline":
    CASES["baseline"] = [("linear", "float16"), ("windowed", "float32")]


@pytest.fixture(scope="module")
def packages():
    built = {}

    def package(tier):
        if tier not in built:
            ops = {
                f"{name}_{dtype}": op(PRODUCTS[name][0], declared(PRODUCTS[name][1], dtype))
                for name, dtype in CASES[tier]
            }
            built[tier] = build({**ops, "of_bytes": op(*BYTES)}, cpu=(tier,)).module
        return built[tier]

    return package


@pytest.mark.parametrize(
    ("tier", "name", "dtype"), [(tier, *case) for tier in CASES for case in CASES[tier]]
)
def test_products_give_eagers_values(packages, tier, name, dtype):
    function, args = PRODUCTS[name]
    kernel = getattr(packages(tier), f"{name}_{dtype}")
    torch.manual_seed(0)
    unusual = [*EMPTY, *LONG] if name in TAKE_ANY_SIZE else []
    for at, (m, n, k) in enumerate([*SIZES, *unusual]):
        if name in ROUNDED and k > 100:
            continue
        sizes = {"B": 1 + at % 3, "M": m, "N": n, "K": k}
        assert_like_eager(name, kernel, function, arrays(declared(args, dtype), sizes, at % 2))


def test_matrix_tiles_take_large_images_with_any_number_of_channels(packages):
    function, args = PRODUCTS["convolution"]
    kernel = packages("portable_amx").convolution_bfloat16
    for width, outputs, channels in [(171, 33, 24), (200, 3, 129)]:
        sizes = {"B": 1, "M": width, "N": outputs, "K": channels}
        assert_like_eager("", kernel, function, arrays(declared(args, "bfloat16"), sizes, True))


@pytest.mark.parametrize("tier", CASES)
def test_products_of_bytes_never_saturate(packages, tier):
    for m, n, k in [*SIZES, *EMPTY, *LONG]:
        x, w = arrays(BYTES[1], {"M": m, "N": n, "K": k}).values()
        x[:1], w[:1] = -128, -128
        assert torch.equal(packages(tier).of_bytes(x, w), x.int() @ w.int().T)


@pytest.mark.parametrize("name", ["matmul", "linear", "gram", "loss", "causal", "windowed"])
def test_any_number_of_threads_gives_the_same_bits(packages, name):
    package, args = packages(BEST), declared(PRODUCTS[name][1], "float32")
    sizes = {"B": 1, "M": 150, "N": 170, "K": 4200 if name == "gram" else 500}
    inputs = {key: torch.randn(x.shape) for key, x in arrays(args, sizes).items()}
    results = []
    for threads in (1, 2, 7):
        package.runtime.set_num_threads(threads)
        results.append(getattr(package, f"{name}_float32")(**inputs).view(torch.int32))
    package.runtime.set_num_threads(0)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("spoilt", ["q", "k", "v"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_a_mask_hides_still_spoils_what_it_spoils_in_eager(packages, spoilt, value):
    function, args = PRODUCTS["windowed"]
    inputs = arrays(declared(args, "float32"), {"B": 2, "M": 200, "N": 150, "K": 9})
    inputs[spoilt][1, 140, 3] = value
    assert_like_eager("windowed", packages(BEST).windowed_float32, function, inputs)


@pytest.mark.parametrize("spoilt", ["q", "k", "v"])
@pytest.mark.parametrize("value", [1.0, torch.nan, torch.inf, 3e38])
def test_keys_past_a_length_are_skipped_only_where_they_change_nothing(packages, spoilt, value):
    """Eager's fused attention is no judge here, since it skips keys too."""

    def by_hand(q, k, v, length):
        hidden = torch.arange(k.shape[1]) >= length[:, None, None]
        scores = q / 3 @ k.mT + torch.zeros(()).masked_fill(hidden, -torch.inf)
        return scores.softmax(-1).where(scores.amax(-1, True) != -torch.inf, 0) @ v

    sizes = {"B": 7, "M": 100, "N": 150, "K": 9}
    inputs = arrays(declared(PRODUCTS["padded"][1], "float32"), sizes)
    inputs["length"] = torch.tensor([70, 0, -(2**63), 1, 149, 150, 2**63 - 1])
    inputs["q"][0] *= 8
    inputs[spoilt][0, 90, 3] = value
    assert_like_eager("padded", packages(BEST).padded_float32, by_hand, inputs)


@pytest.mark.parametrize("name", ["nearest", "loss"])
def test_a_large_product_is_reduced_by_blocks_of_rows(packages, name):
    function, args = PRODUCTS[name]
    inputs = arrays(declared(args, "float32"), {"M": 700, "N": 801, "K": 11})
    assert_like_eager(name, getattr(packages(BEST), f"{name}_float32"), function, inputs)


def test_codes_times_a_scale_round_as_in_eager():
    function, args = PRODUCTS["nibbles"][0], declared(PRODUCTS["nibbles"][1], "bfloat16")
    args = {name: text.replace("M", "2").replace("K", "1") for name, text in args.items()}
    scales = torch.arange(1 << 16).short().view(torch.bfloat16)[:, None]
    scales = scales[(scales.abs() < 1e30)[:, 0]]
    packed = torch.randint(256, (len(scales), 1, 16), dtype=torch.uint8)
    # The two terms nearly cancel, so that each one's rounding shows.
    x = torch.tensor([[1, -1] + [0] * 30, [0] * 30 + [-1, 1]], dtype=torch.bfloat16)
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(1).bfloat16()
    wanted = x.float() @ ((codes - 8) * scales).float().T
    kernel = build({"nibbles": op(function, args)}, cpu=(BEST,)).module.nibbles
    assert torch.equal(kernel(x, packed, scales), wanted.bfloat16())


def test_layers_that_read_their_own_slices_of_a_cache_share_their_code():
    def layers(count):
        def run(x, cache):
            for layer in range(count):
                x = (x @ cache[layer].mT).softmax(-1) @ cache[layer]
            return x

        return op(run, {"x": "float32[B, M, 16]", "cache": "float32[6, B, N, 16]"})

    built = build({"two": layers(2), "six": layers(6)}, cpu=("baseline",))
    two, six = (built.ops[x].variants[0].units["baseline"].callees for x in ("two", "six"))
    assert len(six) <= len(two) + 4
    x, cache = torch.randn(2, 20, 16), torch.randn(6, 2, 9, 16) / 4
    torch.testing.assert_close(built.module.six(x, cache), layers(6)["function"](x, cache))


@pytest.mark.skipif(BEST == "baseline", reason="needs multiply-adds")
def test_gcc_adds_to_a_tiles_sums_where_they_are():
    """A form that overwrites a factor takes two moves for each term, and twice the time."""
    function, args = PRODUCTS["matmul"][0], {"a": "float32[24, 200]", "b": "float32[200, 128]"}
    package = build({"matmul": op(function, args)}, cpu=(BEST,), compiler="g++").module
    assert_like_eager("matmul", package.matmul, function, arrays(args, {}))
    (library,) = Path(package.__file__).parent.glob("lib/*.so")
    code = subprocess.check_output(["objdump", "--disassemble", library], text=True)
    assert code.count("vfmadd231ps") > code.count("vfmadd213ps")
