"""Functions that between them use every kind of node and every style of schedule."""

import math

import torch
import torch.nn.functional as F

import aot
from tests.cuda.cases import Case

ROWS = ({"M": 2, "N": 2403}, {"M": 5, "N": 200}, {"M": 3, "N": 1})
COLUMNS = ({"M": 150, "N": 35}, {"M": 9, "N": 8})
GRID = ({"M": 37, "N": 131}, {"M": 6, "N": 16})
LINE = ({"N": 1301}, {"N": 3}, {"N": 0})
EMPTY = ({"M": 0, "N": 5}, {"M": 3, "N": 0})


def infinities(x, **_):
    x[0, : x.shape[1] // 2] = -math.inf
    x[1, -1] = math.inf
    x[2:3] = -math.inf
    x[3:4, 0] = math.nan


def ties(x, **_):
    x.copy_(x.round().clamp(-1, 1))
    x[0] = -math.inf
    x[1, x.shape[1] // 3 :: 2] = math.nan


def far_from_zero(x, **_):
    x += 1000


def specials(x, **_):
    edges = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, 448.0, 464.0, 480.0, 2**-10, 6e4, 7e4]
    x *= 2.0 ** (torch.arange(len(x), device=x.device) % 41 - 24)
    x[: len(edges)] = torch.tensor(edges)[: len(x)]


def rms_norm(x, w, eps):
    h = x.float()
    return w * (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def quantize(x, steps=64):
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-8) / steps
    return (x / scale).round().to(torch.int8), scale


def costly(x):
    for _ in range(5):
        x = x.tanh().sin() + x.cos().exp().mean(-1, keepdim=True) / 4
    return x


def rotate(x, c):
    low, high = x.chunk(2, -1)
    return x * c + torch.cat((-high, low), -1)


def centre_in_place(x, total):
    x -= x.mean(-1, keepdim=True) * total[:, None]
    total += 1


def swap_in_place(a, b):
    before = a.clone()
    a.copy_(b * 2)
    b.copy_(before)


def recurrence(a, x):
    return aot.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (a, x), dim=-1)[1]


def own_argmin(x):
    def combine(p, q):
        first = (p[0] < q[0]) | ((p[0] == q[0]) & (p[1] < q[1]))
        return torch.where(first, p[0], q[0]), torch.where(first, p[1], q[1])

    at = torch.arange(x.shape[-1], device=x.device).expand_as(x)
    return aot.reduce(combine, (x, at), init=(math.inf, 2**62), dim=-1)


def integers(a, b):
    odd = b | 1
    return a + b, a * b, a // odd, a % odd, a >> (b & 3), -a, a.abs(), torch.minimum(a, b), ~a < b


FUNCTIONS = (
    *("exp", "expm1", "exp2", "sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh"),
    *("erf", "erfc", "floor", "ceil", "trunc", "round"),
)


def functions(x):
    positive = "log log2 log10 log1p sqrt rsqrt lgamma"
    unit = x.tanh() * 0.9
    return (
        *(getattr(torch, name)(x) for name in FUNCTIONS),
        *(getattr(torch, name)(x.abs()) for name in positive.split()),
        *(unit.asin(), unit.acos(), unit.atanh(), (x.abs() + 2).acosh(), x.abs() ** x),
        *(x.hypot(unit), x.atan2(unit), x.fmod(0.3), x.copysign(-unit), x.maximum(unit)),
    )


def float8(x):
    # Versions of torch differ on whether e4m3 saturates.
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float(), x.to(torch.float8_e5m2).float()


def scatter(reduce, dtype):
    def function(base, index, x):
        return base.scatter_reduce(0, index, x, reduce)

    args = {"base": f"{dtype}[M]", "index": "int64[N]", "x": f"{dtype}[N]"}
    samples = {"index": [0, "M"]} | ({"x": [0.9, 1.1]} if "float" in dtype else {})
    return Case(function, args, ({"M": 37, "N": 131},), samples)


def shared_division(dtype):
    """Gives the quotients' bits, which must be eager's exactly."""

    def spoil(x, d):
        info = torch.finfo(x.dtype)
        divisors = [0, -math.inf, math.nan, info.max, info.tiny / 8, 3, 255]
        d[:7] = torch.tensor(divisors, dtype=d.dtype)
        x[:, :4] = torch.tensor([-0.0, math.inf, math.nan, info.max], dtype=x.dtype)
        x[3:5, 4:] *= d[3:5, None] / 8
        x[:, 4] = d

    bits = getattr(torch, dtype.replace("float", "int"))
    args = {"x": f"{dtype}[M, N]", "d": f"{dtype}[M]"}
    sizes = ({"M": 40, "N": 256},)
    return Case(lambda x, d: (x / d[:, None]).nan_to_num().view(bits), args, sizes, spoil=spoil)


def rows(function, dtype="float32", sizes=ROWS, spoil=None):
    return Case(function, {"x": f"{dtype}[M, N]"}, sizes, spoil=spoil)


def norm_gradient(x, w, upstream):
    h, scaled = x.float(), upstream.float() * w.float()
    scale = torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)
    by_x = (scaled - h * scale * scale * (scaled * h).mean(-1, keepdim=True)) * scale
    return by_x.to(x.dtype), (upstream.float() * h * scale).sum(0), upstream.float().sum(0)


def joint(dtype):
    args = {"x": f"{dtype}[M, N]", "w": f"{dtype}[N]", "upstream": f"{dtype}[M, N]"}
    return Case(norm_gradient, args, ({"M": 9, "N": 104}, {"M": 3, "N": 520}, {"M": 2, "N": 7}))


def swap_pairs(x):
    return torch.stack((x[:, 1::2], -x[:, 0::2]), -1).flatten(1)


TABLE = torch.linspace(-1, 1, 16)

PROGRAMS = {
    "sum": rows(lambda x: x.sum(1), sizes=ROWS + EMPTY),
    "sum_all": rows(lambda x: x.sum(), "int16", GRID + EMPTY),
    "softmax": rows(lambda x: x.softmax(-1), sizes=ROWS + EMPTY),
    "softmax_infinite": rows(lambda x: x.softmax(-1), "bfloat16", spoil=infinities),
    "logsumexp": rows(lambda x: x.logsumexp(-1), "float64", spoil=infinities),
    "variance": rows(lambda x: torch.var_mean(x, -1, correction=0), spoil=far_from_zero),
    "argmax": rows(lambda x: x.argmax(-1), "bfloat16", spoil=ties),
    "min_with_place": rows(lambda x: tuple(x.min(-1)), "uint8"),
    "own_argmin": rows(own_argmin),
    "any_all": rows(lambda x: ((x > 2.5).any(1), (x > -2.5).all(1))),
    "quantize": rows(quantize, "bfloat16"),
    "cumsum": rows(lambda x: x.cumsum(-1), sizes=(*ROWS, {"M": 2, "N": 8200}, *EMPTY)),
    "cummax": rows(lambda x: tuple(x.cummax(-1)), "int32"),
    "softmax_cumsum": rows(lambda x: x.softmax(-1).cumsum(-1), "float16"),
    "reversed_softmax": rows(lambda x: x.flip(-1).softmax(-1), sizes=ROWS[1:2]),
    "row_of_the_largest": Case(
        lambda x, table: table[x[:, ::2].argmax(-1)].sum(-1),
        {"x": "float32[M, 2*K]", "table": "float32[K, K]"},
        ({"M": 3, "K": 51},),
    ),
    "same_divisor_in_each_row": Case(
        lambda x, w: x + 100 // (w.expand_as(x).amax(-1, keepdim=True) + 1),
        {"x": "int32[M, N]", "w": "int32[N]"},
        ({"M": 3, "N": 11},),
        {"w": [1, 5]},
    ),
    "costly_rows": rows(costly),
    "costly_columns": rows(lambda x: costly(x.t()).t().contiguous(), sizes=COLUMNS),
    "column_sum": rows(lambda x: x.sum(0), "bfloat16", COLUMNS + EMPTY),
    "column_softmax": rows(lambda x: x.softmax(0), sizes=COLUMNS),
    "column_argmax": rows(lambda x: x.argmax(0), sizes=COLUMNS, spoil=ties),
    "column_cumsum": rows(lambda x: x.cumsum(0), "int64", COLUMNS),
    "stencil": Case(lambda x: x[2:, 1:] + x[:-2, :-1], {"x": "float32[M+2, N+1]"}, GRID + EMPTY),
    "pad_roll": rows(lambda x: F.pad(x, (2, 3), value=7).roll(-5, 1).flip(0), "int8", GRID),
    "rms_norm": Case(rms_norm, {"x": "bfloat16[M, N]", "w": "bfloat16[N]", "eps": "float"}, ROWS),
    "cross_entropy": Case(
        lambda x, t: F.cross_entropy(x.float(), t, reduction="none"),
        {"x": "float16[M, N]", "t": "int64[M]"},
        ROWS,
        {"t": [0, "N"]},
    ),
    "recurrence": Case(
        recurrence, {"a": "float32[M, N]", "x": "float32[M, N]"}, ROWS, {"a": [0, 1]}
    ),
    "in_place_rows": Case(centre_in_place, {"x": "float32[M, N]!", "total": "float32[M]!"}, ROWS),
    "in_place_swap": Case(swap_in_place, {"a": "int16[N]!", "b": "int16[N]!"}, LINE),
    "channel_statistics": Case(
        lambda x: torch.var_mean(x, (0, 2)),
        {"x": "float32[B, C, N]"},
        ({"B": 9, "C": 2, "N": 600}, {"B": 3, "C": 5, "N": 7}),
    ),
    "gelu": Case(
        lambda x, b: F.gelu(x + b),
        {"x": "bfloat16[..., N]", "b": "bfloat16[N]"},
        ({"...": 5, "N": 72}, {"...": 7, "N": 131}),
    ),
    "rotate": Case(rotate, {"x": "float16[M, 2*N]", "c": "float16[2*N]"}, GRID),
    "rotate_normalized": Case(
        lambda x, c: rotate(x / x.abs().amax(-1, keepdim=True), c),
        {"x": "float16[M, 2*N]", "c": "float16[2*N]"},
        (*GRID, {"M": 3, "N": 12}),
    ),
    "weighted_points": Case(
        lambda w, p: (w[..., None].exp() * p).sum(1),
        {"w": "float32[M, N]", "p": "float32[M, N, 3]"},
        GRID,
    ),
    "resize": Case(
        lambda x: F.interpolate(x, (7, 12), mode="bilinear", antialias=True),
        {"x": "float32[B, 2, H, W]"},
        ({"B": 2, "H": 9, "W": 31},),
    ),
    "enlarge": Case(
        lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
        {"x": "float32[B, C, H, W]"},
        ({"B": 1, "C": 3, "H": 3, "W": 5}, {"B": 2, "C": 4, "H": 3, "W": 6}),
    ),
    "crossed_dots": Case(
        lambda a, b: (a * b.T).sum(1),
        {"a": "float32[M, N]", "b": "float32[N, M]"},
        ({"M": 70, "N": 300}, {"M": 5, "N": 66}),
    ),
    "swapped_halves_statistics": Case(
        lambda x: (*x.roll(x.shape[1] // 2, 1).max(1), rotate(x, x).softmax(1)),
        {"x": "float32[M, 2*N]"},
        (*GRID, {"M": 3, "N": 1}),
    ),
    "nearest_ties": Case(
        lambda x: F.interpolate(x, 41, mode="nearest-exact"),
        {"x": "float32[B, 2, W]"},
        ({"B": 2, "W": 2}, {"B": 1, "W": 84}),
    ),
    "warp": Case(
        lambda x, grid: F.grid_sample(x, grid, padding_mode="reflection", align_corners=False),
        {"x": "float64[1, 2, H, W]", "grid": "float64[1, 3, N, 2]"},
        ({"H": 5, "W": 7, "N": 33},),
    ),
    "far_offsets": Case(
        lambda x, n: x.tril(n) + x.roll(n, 1) + x.triu(2**63 - 1),
        {"x": "float32[M, N]", "n": "int"},
        ({"M": 6, "N": 17, "n": 2**63 - 1}, {"M": 6, "N": 17, "n": -2}),
    ),
    "adaptive_max": Case(
        lambda x: F.adaptive_max_pool2d(x, (2, 3), return_indices=True),
        {"x": "float32[C, H, W]"},
        ({"C": 3, "H": 9, "W": 11},),
    ),
    "checked_scalar": Case(
        lambda x, s: x.masked_fill(x > 0, s), {"x": "float16[N]", "s": "float"}, LINE
    ),
    "transpose": Case(
        lambda a, b: a + b.t(), {"a": "int64[M, N]", "b": "int64[N, M]"}, GRID + EMPTY
    ),
    "planes": Case(
        lambda x: (x.permute(0, 2, 1) / 255).contiguous(),
        {"x": "uint8[M, N, 3]"},
        ({"M": 2, "N": 300}, {"M": 3, "N": 7}),
    ),
    # Tensor cores take neither this nor the convolution.
    "product": Case(
        lambda a, b: a @ b,
        {"a": "int32[M, K]", "b": "int32[K, N]"},
        ({"M": 3, "K": 40, "N": 12}, {"M": 2, "K": 0, "N": 3}),
    ),
    "distances": Case(
        lambda a, b: (a[:, :, None] - b[:, None]).abs().amax(-1),
        {"a": "float16[2, M, K]", "b": "float16[2, N, K]"},
        ({"M": 9, "K": 9, "N": 35},),
    ),
    "convolution": Case(
        lambda x, w: F.conv2d(x, w, padding=1),
        {"x": "int64[B, C, M+1, N+1]", "w": "int64[K, C, 3, 3]"},
        ({"B": 1, "C": 2, "M": 3, "N": 7, "K": 9},),
    ),
    "norm_gradient": joint("float32"),
    "norm_gradient_narrow": joint("bfloat16"),
    **{
        f"pairs_{x}": Case(swap_pairs, {"x": f"{x}[M, 2*N]"}, GRID + EMPTY)
        for x in ("float32", "bfloat16", "int8")
    },
    "channels": Case(
        lambda x: x[..., 0] * x[..., 3] + x[..., 1] - x[..., 2], {"x": "uint8[N, 4]"}, LINE
    ),
    "halve": Case(
        lambda x: F.avg_pool2d(x, 2),
        {"x": "float32[2, M+2, N+2]"},
        ({"M": 4, "N": 14}, {"M": 3, "N": 8}, {"M": 4, "N": 7}),
    ),
    "pool": Case(lambda x: F.max_pool2d(x, 3, 2, 1), {"x": "float32[2, M+2, N+2]"}, GRID),
    "gather": Case(
        lambda x, i: x[i],
        {"x": "float16[M, N]", "i": "int64[K]"},
        ({"M": 5, "N": 24, "K": 9},),
        {"i": [-5, 5]},
    ),
    "captured": Case(lambda i: TABLE.to(i.device)[i], {"i": "int64[N]"}, LINE, {"i": [0, 16]}),
    "scalar": Case(
        lambda x, k, s: x * k + 1 / s, {"x": "float64[]", "k": "int", "s": "float"}, ({},)
    ),
    "masks": Case(
        lambda m, x: (m ^ (x > 0), x.masked_fill(m, -0.0)),
        {"m": "bool[N]", "x": "float16[N]"},
        LINE,
    ),
    "negate": Case(
        lambda x: torch.signbit(-x.nan_to_num()), {"x": "float32[N]"}, LINE, spoil=specials
    ),
    "float8": Case(float8, {"x": "float32[N]"}, LINE, spoil=specials),
    "casts": Case(
        lambda x: tuple(
            x.to(y) for y in (torch.uint8, torch.int16, torch.int64, torch.bool, torch.bfloat16)
        ),
        {"x": "float64[N]"},
        LINE,
        {"x": [0, 250]},
    ),
    **{
        f"integers_{x}": Case(integers, {"a": f"{x}[N]", "b": f"{x}[N]"}, LINE)
        for x in ("uint8", "int8", "int64")
    },
    **{f"functions_{x}": Case(functions, {"x": f"{x}[N]"}, LINE) for x in ("float32", "float64")},
    **{
        f"scatter_{reduce}_{dtype}": scatter(reduce, dtype)
        for reduce, dtypes in {
            "sum": "float32 float64 int8 int64",
            "prod": "float32 int32",
            "amax": "float64 bfloat16 int32 uint8",
            "amin": "float32 int16",
        }.items()
        for dtype in dtypes.split()
    },
}
