"""Small programs modelled on public bug reports against tensor compilers, by kind of fault.

Each exercises the mechanism that its report describes; none has been run against the compiler
that had the bug. `CASES[name].maker()` gives a function and fresh arguments.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

NAN, INF = float("nan"), float("inf")


class Case(NamedTuple):
    url: str
    kind: str
    maker: Callable
    # Whether the values must equal eager's, down to the sign of zero.
    exact: bool


CASES = {}  # name -> Case


def case(kind, url="", exact=False):
    def register(maker):
        assert maker.__name__ not in CASES
        CASES[maker.__name__] = Case(url, kind, maker, exact)
        return maker

    return register


def noise(*shape, seed=0, dtype=torch.float32):
    """Uniform on [-2, 2). Not randn, whose float32 bits depend on the CPU's instruction set."""
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 4 - 2).to(dtype)


def ints(lo, hi, *shape, seed=0, dtype=torch.int64):
    return torch.randint(lo, hi, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def cycle(values, n=67, dtype=torch.float32):
    """Repeat values up to length n, so that they reach both a vector body and a tail."""
    return torch.tensor([values[i % len(values)] for i in range(n)], dtype=dtype)


@case("inactive-lanes", "https://github.com/pytorch/pytorch/issues/196681")
def tiled_reduction_tail_store():
    """Output axis and reduced axis are both tiled and ragged, with a plain axis between."""

    def fn(a, b):
        return (a.permute(2, 1, 0) * b).sum(-1).t().contiguous()

    return fn, (noise(35, 3, 18), noise(18, 3, 35, seed=1))


@case("inactive-lanes", "https://github.com/pytorch/pytorch/pull/192025")
def int_divisor_tail():
    """No real divisor is zero; the unused lanes of the tail must not trap."""

    def fn(a, b):
        return a % b, a // b

    return fn, (ints(-500, 500, 4, 21), ints(2, 30, 21, seed=1))


@case("inactive-lanes", "https://github.com/pytorch/pytorch/issues/189895")
def pad_after_long_reduction():
    def fn(x):
        return F.pad((x > 0).sum(1), (2, 1))

    return fn, (noise(1, 40000),)


@case("index-and-layout", "https://github.com/pytorch/pytorch/pull/103651")
def window_merge_then_reduce():
    """Row pitch of the transposed operand is not constant across a tile."""

    def fn(w, y):
        rows = w.permute(0, 2, 1, 3, 4).reshape(36, 32)
        return (rows + y.t()).sum(1)

    return fn, (noise(2, 2, 3, 3, 32), noise(32, 36, seed=1))


@case("index-and-layout", "https://github.com/pytorch/pytorch/pull/190966")
def flip_of_repeated_transpose():
    """Reversal puts a negative term under the index's div and mod."""

    def fn(x):
        flat = (x.t() + 1).reshape(-1)
        return flat[:, None].expand(-1, 3).reshape(-1).flip(0)

    return fn, (noise(5, 7),)


@case("index-and-layout", "https://github.com/triton-lang/triton/issues/1330")
def odd_row_pitch():
    """Aligned base, but rows start at odd offsets."""

    def fn(a, b):
        return torch.cat([a * 2, b + 1], 1)

    return fn, (noise(8, 64), noise(8, 3, seed=1))


@case("index-and-layout", "https://github.com/pytorch/pytorch/pull/127448")
def transpose_past_grid_limit():
    """More than 65535 tiles on one axis for tile edges up to 64, in both orientations."""

    def fn(x, y):
        return x.t().contiguous(), y.t().contiguous()

    x = ints(0, 256, 2, 65537 * 64, dtype=torch.uint8)
    return fn, (x, x.reshape(-1, 2).clone())


@case("extrema", "https://github.com/pytorch/pytorch/issues/118266")
def argmax_nan():
    def fn(x):
        return x.argmax(-1), x.argmin(-1), x.amax(-1), x.argmax(0)

    x = noise(5, 37)
    x[0, 0] = x[1, 36] = x[2, 20] = x[2, 5] = NAN
    x[3] = -INF
    return fn, (x,)


@case("extrema", "https://github.com/pytorch/pytorch/issues/183082")
def flat_argmax_of_transpose():
    """The result counts in logical order, not memory order."""

    def fn(x):
        y = x + 1
        y.mul_(3)
        return y.t().argmax(), y.t().argmin()

    return fn, (noise(6, 19),)


@case("extrema", "https://github.com/pytorch/pytorch/issues/174069")
def max_indices_bool():
    def fn(m):
        return (*m.max(0), *m.min(1), m.any(1), m.all(0))

    return fn, (torch.arange(21)[:, None] > torch.arange(35),)


@case("dtype-semantics", "https://github.com/pytorch/pytorch/issues/187018")
def uint8_wraps_before_widening():
    def fn(x):
        y = x.abs().neg()
        return torch.cat([y, y + 9]).sum(), y < 40

    return fn, (cycle([0, 3, 129, 230, 255], dtype=torch.uint8),)


@case("dtype-semantics", "https://github.com/pytorch/pytorch/issues/175966")
def arange_value_needs_int64():
    def fn(x):
        return torch.arange(x.shape[0], device=x.device) * 700_000_001 + x

    return fn, (ints(0, 9, 19),)


@case("dtype-semantics", "https://github.com/pytorch/pytorch/issues/173987")
def bf16_compared_with_scalar():
    """Eager rounds the scalar to bf16 before comparing."""

    def fn(x):
        return x == 0.7, x < 0.7

    return fn, (cycle([0.7, 0.69, 0.71], dtype=torch.bfloat16),)


@case("dtype-semantics", "https://github.com/pytorch/pytorch/issues/189518")
def cumsum_result_dtype():
    def fn(m):
        return torch.ones_like(m).cumsum(1, dtype=torch.float16), m.cumsum(1)

    return fn, (noise(3, 21) > 0,)


@case("dtype-semantics", "https://github.com/pytorch/pytorch/issues/156788")
def float_to_uint8():
    """The report casts negative floats directly; here they go through int32, which is defined."""

    def fn(x):
        return x.to(torch.uint8), (x - 100).to(torch.int32).to(torch.uint8)

    return fn, (torch.linspace(0, 255.75, 131),)


@case("div-rem-shift", "https://github.com/triton-lang/triton/issues/619")
def int_division_signs():
    def fn(a, b):
        return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b), a // -4

    return fn, (torch.arange(-33, 34), cycle([5, -5, 2, -1, -7], dtype=torch.int64))


@case("div-rem-shift", "https://github.com/pytorch/pytorch/issues/198057", exact=True)
def float_remainder_extremes():
    """Huge quotients and infinite divisors."""

    def fn(a, b):
        return a % b, a.fmod(b)

    return fn, (cycle([3e17, -9e12, 2.25, -6.5, 5e9]), cycle([7.0, INF, -11.0]))


@case("unsound-float-rewrite", "https://github.com/pytorch/pytorch/pull/186281", exact=True)
def times_zero_keeps_nan():
    def fn(x):
        return x * 0, x - x

    return fn, (cycle([INF, -2.0, NAN, 3.0, -INF]),)


@case("unsound-float-rewrite", "https://github.com/pytorch/pytorch/pull/185834")
def negation_flips_zero():
    def fn(x):
        return (-x).reciprocal(), torch.signbit(-x)

    return fn, (cycle([0.0, -0.0, 8.0]),)


@case("math-range", "https://github.com/ROCm/triton/pull/900")
def saturating_functions():
    def fn(x):
        return x.tanh(), x.sigmoid(), F.softplus(x), F.gelu(x, approximate="tanh")

    return fn, (cycle([46.0, -46.0, 95.0, -110.0, 1e4, -1e4, 0.25]),)


@case("math-range", "https://github.com/pytorch/pytorch/issues/183767")
def inverse_hyperbolics_of_huge_values():
    """Squaring the argument overflows although the result is small."""

    def fn(x, d):
        return x.asinh(), d.acosh()

    return fn, (cycle([4e20, -6e30, 2.0]), cycle([5e170, 3e290, 1.5], dtype=torch.float64))


@case("accumulation", "https://github.com/pytorch/pytorch/pull/156296")
def long_sum():
    """One running float32 sum per lane drifts far more than eager's blocked sum."""

    def fn(x):
        return x.sum(), x.mean()

    return fn, (torch.full((2_000_003,), 0.3),)


@case("accumulation", "https://github.com/pytorch/pytorch/issues/132107")
def cumsum_through_infinity():
    """A scan that subtracts prefixes turns inf into NaN."""

    def fn(x):
        return x.cumsum(0)

    x = torch.ones(9001, dtype=torch.float64)
    x[100::700] = INF
    return fn, (x,)


@case("aliasing", "https://github.com/pytorch/pytorch/issues/101950")
def reverse_in_place():
    def fn(x):
        return x.copy_(x.flip(0) * 2)

    return fn, (noise(70001),)


@case("aliasing", "https://github.com/pytorch/pytorch/issues/177631")
def noop_pad_is_a_snapshot():
    def fn(x):
        before = F.pad(x, (0, 0))
        x[1] = -8.0
        return before.cumsum(1)

    return fn, (noise(3, 18),)


@case("degenerate-shape", "https://github.com/pytorch/pytorch/issues/95370")
def empty_rows():
    def fn(x):
        return x.argmax(1).reshape(4, 0), x.sum(0), x.mean(0), (x > 0).all(0)

    return fn, (torch.zeros(0, 5),)


@case("degenerate-shape", "https://github.com/pytorch/pytorch/issues/96484")
def crop_to_one_then_broadcast():
    def fn(a, b):
        return (F.pad(a, (-2, -1)) * b).amax(1)

    return fn, (noise(3, 4), noise(3, 19, seed=1))


@case("index-and-layout")
def diagonal_scatter_of_int64():
    def fn(x, d):
        return x.diagonal_scatter(d), x.diagonal_scatter(d[:7], 3)

    return fn, (ints(-99, 99, 10, 10), ints(100, 200, 10, seed=1))


@case("dtype-semantics")
def one_helper_on_signed_and_unsigned():
    def helper(x):
        return torch.where(x > 100, x >> 1, x // 3).maximum(x - 1)

    def fn(a, b):
        return helper(a), helper(b), a < b

    return fn, (
        cycle([-128, -1, 0, 127, 101], dtype=torch.int8),
        cycle([128, 255, 0, 127], dtype=torch.uint8),
    )


@case("dtype-semantics")
def float_functions_on_integers():
    def fn(a, b):
        return a.abs(), a.minimum(b), a.isnan(), b.abs(), b.isnan()

    return fn, (
        cycle([-(2**63), -(2**53) - 1, 2**53 + 1, 0], dtype=torch.int64),
        cycle([200, 0, 7], dtype=torch.uint8),
    )


@case("dtype-semantics")
def bool_compared_with_number():
    def fn(m):
        return m == 1, m == 2, m != 0, m > 0.5, m + m, m + 1

    return fn, (cycle([True, False, False], dtype=torch.bool),)


@case("inactive-lanes", exact=True)
def division_only_in_the_rows_picked():
    def fn(a, b):
        result = a.clone()
        result[b != 0] = a[b != 0] // b[b != 0]
        return (result,)

    return fn, (ints(-99, 99, 67), cycle([3, 0, -7], dtype=torch.int64))


@case("aliasing", exact=True)
def view_at_an_index_from_data():
    def fn(x):
        y, at = x * 2, x[0].argmax()
        y[:, at] += 1
        return y, x[:, at]

    return fn, (noise(5, 19),)
