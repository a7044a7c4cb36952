"""Every kind of loop, on every tier, at sizes from 0 to past two tiles and on strided views.

The data are small whole numbers, so that every order of summing gives eager's very bits.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.cpu.tiers import RUNNABLE
from tests.harness import build, op

EVERY_WIDTH = ["uint8", "bfloat16", "float32", "int64"]
MATRIX, TRANSPOSED = "T[M, N]", "T[N, M]"


def case(function, dtypes=("float32",), **args):
    return op(function, args or {"x": MATRIX}, dtypes={"T": list(dtypes)})


def centered(x, dim):
    return x - x.amax(dim, keepdim=True) + x.sum(dim, keepdim=True)


def reused(x):
    costly = ((x * x + 1) * x - 2).abs().clamp(1, 9) * x + 3 - x.floor()
    return costly - costly.sum(1, keepdim=True)


CASES = {
    "pointwise": case(lambda x: torch.where(x > 1, x, x + x), ["int8", "float16", "float64"]),
    "flags": case(lambda x: (x > 1) ^ (x == 3), ["int16"]),
    "tile": case(lambda x, y: x + y.t(), EVERY_WIDTH, x=MATRIX, y=TRANSPOSED),
    "tile_of_fixed_width": case(lambda x: x.t() + 1, ["uint8", "int16"], x="T[128, N]"),
    "tile_with_bias": case(lambda y, b: y.t() * b, y=TRANSPOSED, b="T[N]"),
    "both_ways": case(lambda x: (x + 1, x.t() * 2), EVERY_WIDTH),
    "tiled_sum": case(lambda x, y: (x * y.t()).sum(1), x=MATRIX, y=TRANSPOSED),
    "row_sum": case(lambda x: x.sum(1), ["float32", "uint8"]),
    "column_sum": case(lambda x: x.sum(0), ["float32", "int16"]),
    "total": case(lambda x: x.sum()),
    "row_passes": case(lambda x: centered(x, 1)),
    "column_passes": case(lambda x: centered(x, 0)),
    "kept_row": case(reused),
    "alternating": case(
        lambda x: (reused(x.float()).bfloat16(), x.tril() + torch.arange(x.shape[1]) % 3, x > 1),
        ["bfloat16"],
    ),
    "alternating_with_a_padded_row": case(
        lambda x: (reused(x.float()) * F.pad(x[:, :1], (0, 0, 1, -1), value=2)).bfloat16(),
        ["bfloat16"],
    ),
    "alternating_mixed": case(
        lambda x, b: (x * x + b).bfloat16(), ["bfloat16"], x=MATRIX, b="float32[N]"
    ),
    "kept_argmax": case(
        lambda x: ((((x * x + 1) * x - 2).abs().clamp(1, 9) * x + 3) * x).argmax(1)
    ),
    "distances": case(lambda x, y: (x[:, None] - y[:19]).square().sum(-1), x=MATRIX, y=MATRIX),
    "product": case(lambda x, y: y[:7] @ x, x=MATRIX, y="T[9, M]"),
    "filtered": case(lambda x, w: F.conv2d(x[None], w, padding=1), x=MATRIX, w="T[5, 1, 3, 3]"),
    "row_argmax": case(lambda x: x.max(1), ["bfloat16", "int64"]),
    "column_argmin": case(lambda x: x.argmin(0)),
    "flat_argmax": case(lambda x: x.argmax()),
    "seam_from_data": case(lambda x: x.tril()[x.sum(1).argmax()]),
    "row_scan": case(lambda x: x.cumsum(1)),
    "column_scan": case(lambda x: x.cumsum(0)),
    "paired_scan": case(lambda x: x.cummax(1)),
    "reversed": case(lambda x: x.flip(1) - x, ["int16", "float32"]),
    "padded": case(lambda x: F.pad(x, (2, 1, 1, 0), value=5), ["uint8", "float32"]),
    "window": case(lambda x: F.pad(x, (1, 2, 1, 0)).unfold(1, 3, 2).sum(-1), ["float32", "int16"]),
    "padded_sums": case(lambda x: ((y := F.pad(x, (3, 1, 1, 1), value=1)).sum(0), y.cumsum(1))),
    "integer_means": case(
        lambda x: F.avg_pool2d(x[None], 2, padding=1, count_include_pad=False), ["int64"]
    ),
    "joined": case(lambda x, y: torch.cat([x, y.t(), x[:, ::2]], 1), x=MATRIX, y=TRANSPOSED),
    "planes": case(lambda x: x.permute(2, 0, 1) + 1, ["uint8", "float32"], x="T[M, N, 3]"),
    "woven": case(lambda x: torch.stack([x, x + 1, x * x], -1), ["bfloat16", "float64"]),
    "rolled_rows": case(lambda x: x.roll(5, 1)),
    "seam_in_a_pass": case(
        lambda x: (y := torch.cat([x[:, 1::2], -x], 1)) + y.sum(1, keepdim=True), ["int16"]
    ),
    "weighted_points": case(lambda x, p: (x[..., None] * p).sum(1), x=MATRIX, p="T[M, N, 3]"),
    "replicated": case(lambda x: F.pad(x[None], (2, 3), mode="replicate")),
    "mirrored": case(lambda x: F.pad(x, (2, 1), mode="reflect"), ["uint8", "float64"]),
    "mirrored_window": case(lambda x: F.pad(x, (1, 2), mode="reflect").unfold(1, 4, 2).sum(-1)),
    "wrapped_passes": case(lambda x: centered(F.pad(x, (3, 2), mode="circular"), 1), ["int16"]),
    "wrapped_stencil": case(lambda x: (y := F.pad(x, (1, 1), mode="circular"))[:, 2:] - y[:, :-2]),
    "two_seams": case(lambda x: x.roll(1, 1) * 4 + x.roll(-2, 1)),
    "resized": case(lambda x: F.interpolate(x[None], size=37, mode="nearest-exact")),
    "doubled": case(lambda x: F.interpolate(x[None, None], scale_factor=2, mode="bilinear")),
    "with_bias": case(lambda x, b: x * b, EVERY_WIDTH, x=MATRIX, b="T[N]"),
    "rolled": case(lambda x: x.reshape(-1).roll(3)),
}
NEED_ELEMENTS = {
    "alternating_with_a_padded_row",
    "integer_means",
    "replicated",
    "filtered",
    "resized",
    "doubled",
    "seam_from_data",
    "row_passes",
    "column_passes",
    "kept_argmax",
    "row_argmax",
    "column_argmin",
    "flat_argmax",
}

NEED_3_COLUMNS = {"mirrored", "mirrored_window", "wrapped_passes", "wrapped_stencil"}

SWEEP = [*range(70), 127, 128, 129, 135, 255, 257, 520]
SIZES = [
    *((3, n) for n in SWEEP),
    *((m, 5) for m in SWEEP),
    *itertools.product([0, 1, 16, 17, 67, 131], repeat=2),
    # Past one block, and past each size at which rows or columns are split.
    *[(2, 4099), (2, 33000), (1, 270001), (300, 260), (4200, 9), (9, 2100), (600, 70)],
    *((277, n) for n in range(1, 18)),
    *((m, 277) for m in range(1, 5)),
]


# `portable16` stands in for AVX-512 where that cannot run, and is slow to compile.
SLOW = {"baseline", "portable16"} if "avx512" in RUNNABLE else {"baseline"}
TIERS = [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in RUNNABLE]


@pytest.fixture(scope="module", params=TIERS)
def package(request):
    return build(CASES, cpu=(request.param,)).module


def array(declared, m, n, sliced):
    dtype, dimensions = declared[:-1].split("[")
    shape = [int({"M": m, "N": n}.get(dim, dim)) for dim in dimensions.split(", ")]
    margin = [extent + 3 * sliced for extent in shape]
    return torch.randint(0, 4, margin).to(getattr(torch, dtype))[tuple(map(slice, shape))]


@pytest.mark.parametrize("name", CASES)
def test_loops_give_eagers_bits(package, name):
    table = CASES[name]
    torch.manual_seed(0)
    for dtype, (m, n), sliced in itertools.product(table["dtypes"]["T"], SIZES, (False, True)):
        if name in NEED_ELEMENTS and not m * n:
            continue
        if name in NEED_3_COLUMNS and (n < 3 or not m):
            continue
        if "128" in table["args"].get("x", "") and n > 600:
            continue
        inputs = [array(x.replace("T", dtype), m, n, sliced) for x in table["args"].values()]
        got, wanted = getattr(package, name)(*inputs), table["function"](*inputs)
        wanted = tuple(wanted) if isinstance(wanted, tuple) else wanted
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=f"{dtype} {m} x {n} {sliced=}")


@pytest.mark.parametrize("rows", [4, 5, 7])
def test_the_row_that_fills_a_step_is_updated_once(rows):
    def update(x, total, a, b):
        x -= x.sum(1, keepdim=True)
        total += a @ b

    shapes = {"x": "T[M, N]!", "total": "T[M, N]!", "a": "T[M, K]", "b": "T[K, N]"}
    kernel = build({"update": case(update, **shapes)}, cpu=("portable16",)).module.update
    got = [torch.randint(4, x).float() for x in ((rows, 41), (rows, 41), (rows, 9), (9, 41))]
    wanted = [x.clone() for x in got]
    kernel(*got)
    update(*wanted)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_a_kernel_that_no_stride_reaches_has_one_layout():
    total = op(lambda x: x.square().sum(-1).sum(), {"x": "float32[..., N]"})
    package = build({"total": total}, cpu=("portable16",)).module
    assert package.total(torch.full((2, 3, 5), 2.0).transpose(0, 1)) == 120
