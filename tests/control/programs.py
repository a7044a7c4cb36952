"""Loops of each form that the compiler tells apart."""

import itertools

import torch
from torch import nn

import aot
from aot.ir.index import Size
from aot.ir.tensor import LEADING_PARTS
from aot.trace.samples import sample_arguments, variant_sizes
from tests.harness import op


def mandelbrot(re, im, limit):
    def step(x, y, n):
        return x * x - y * y + re, 2 * x * y + im[:, None], n + 1

    zero = torch.zeros(im.shape[0], re.shape[0])
    state = zero, zero, zero.int()
    return aot.iterate(step, state, until=lambda x, y, n: x * x + y * y > 4, limit=limit)[2]


def gcd(a, b):
    """An element that has stopped holds a divisor of 0."""
    return aot.iterate(lambda a, b: (b, a % b), (a, b), until=lambda a, b: b == 0, limit=99)[0]


def points_to_rest(p):
    """The condition is on whole rows."""

    def is_near(p):
        return (p * p).sum(-1, keepdim=True) < 0.01

    return aot.iterate(lambda p: (p.roll(1, -1) / 2,), (p,), until=is_near, limit=20)[0]


def rows_to_rest(p):
    return points_to_rest(p)


def oscillator(y, dt, n):
    def step(i, y, t):
        place, speed = y.unbind(-1)
        return y + dt * torch.stack([speed, t - place + i], -1), t + dt

    return aot.loop(n, step, (y, torch.zeros(())))


def heat(u, n):
    def step(_, u):
        u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
        return (u,)

    return aot.loop(n, step, (u,))[0]


def fibonacci(a, n):
    return aot.loop(n, lambda _, a, b: (b, a + b), (a, torch.ones_like(a)))


def smoothed(x, decay, dim=-1, reverse=False):
    def step(state, items):
        new = state[0] * decay + items[0].clamp(min=0)
        return (new,), (new, items[0] > state[0])

    (last,), (all_, rises) = aot.recur(
        step, (torch.zeros_like(x.sum(dim)),), (x * 2,), dim, reverse
    )
    return last + 1, all_ - 1, rises


def smoothed_in_place(x):
    x.copy_(
        aot.recur(lambda s, v: ((s[0] / 2 + v[0],), s), (x.new_ones(x.shape[:-1]),), (x,))[1][0]
    )


def automaton(table, text):
    def step(state, letters):
        return (table[state[0], letters[0]],), ()

    return aot.recur(step, (text.new_zeros(text.shape[0]),), (text,))[0][0]


def warping(a, b):
    def cell(left, items):
        best = items[0] + torch.minimum(left[0], items[1])
        return (best,), (best,)

    def row(above, items):
        (above,), far = above, torch.full_like(above[0][:, 0], torch.inf)
        costs, before = (items[0][:, None] - b).abs(), torch.minimum(above[:, 1:], above[:, :-1])
        _, (new,) = aot.recur(cell, (far,), (costs, before))
        return (torch.cat([far[:, None], new], 1),), ()

    first = torch.nn.functional.pad(torch.full_like(b, torch.inf), (1, 0))
    return aot.recur(row, (first,), (a,))[0][0][:, -1]


def edit_distance(a, b):
    def cell(left, items):
        best = torch.minimum(left[0] + 1, items[0])
        return (best,), (best,)

    def row(i, above):
        first, others = above[0] + 1, torch.minimum(above[1:] + 1, above[:-1] + (a[i] != b))
        return (torch.cat([first[None], *aot.recur(cell, (first,), (others,))[1]]),)

    return aot.loop(a.shape[0], row, (torch.arange(b.shape[0] + 1),))[0]


def there_and_back(x):
    """The second sweep starts where the first ends."""

    def step(state, items):
        new = state[0] / 2 + items[-1]
        return (new,), (new, new > 0)

    end, (values, signs) = aot.recur(step, (x.new_zeros(x.shape[:-1]),), (x,))
    return aot.recur(step, end, (values.where(signs, x),), reverse=True)[1][0]


def wave(u, n):
    return aot.loop(n, lambda _, old, u: (u, (u.roll(1) + u.roll(-1)) / 2 - old), (u / 2, u))


def elimination(a):
    def step(k, a):
        a = a - a[:, k, None] * a[k].tanh() / 4
        a[:, k] = a[k, k]
        return (a,)

    return aot.loop(a.shape[0], step, (a,))[0]


def clipped(x, n):
    """Each step picks the values that are near the last one's mean."""

    def step(i, centre, count):
        near = x[(x - centre).abs() < 2 / (i + 1)]
        return near.mean(), count + near.shape[0]

    return aot.loop(n, step, (x.new_zeros(()), x.new_zeros(())))


def substitution(lower, b):
    """It writes one element of its state at each step."""

    def step(i, x):
        x[i] = b[i] - (lower[i] * x).sum() / b.shape[0]
        return (x,)

    return aot.loop(b.shape[0], step, (torch.zeros_like(b),))[0]


def triangle(x):
    def outer(i, total):
        return aot.loop(i, lambda j, total: (total + x[i] * x[j - 1],), (total,))

    return aot.loop(x.shape[0], outer, (x.new_zeros(()),))[0]


def windows(x, n):
    return aot.loop(n, lambda i, s: (s / 2 + x[i : i + 3] * x[i % 2],), (x.new_zeros(3),))[0]


def halvings(x):
    def is_large(x, _):
        return x.abs().sum() > 1

    return torch.while_loop(is_large, lambda x, n: (x / 2, n + 1), (x, torch.tensor(0)))


def counted_up(x, n):
    return torch.while_loop(lambda i, _: i < n, lambda i, x: (i + 2, x + i), (torch.tensor(0), x))


def either(x, at):
    cheap = torch.cond(x.sum() > 0, lambda x: (x + 1, x * 2), lambda x: (x - 1, -x), (x,))
    is_inside = at.abs().max() < x.shape[0]
    return torch.cond(is_inside, lambda: cheap[0][at], lambda: cheap[1].sum().expand(at.shape))


def walk(x, n):
    return aot.loop(n, lambda _, x: (x + torch.randn_like(x),), (x,))[0] + torch.rand_like(x)


def narrow(x, n):
    return aot.loop(n, lambda _, x: (x * 1.01 + 0.3,), (x,))[0]


def medians(x, n):
    return aot.loop(n, lambda _, x: ((x - x.median()).abs(),), (x,))[0]


torch.manual_seed(0)
_LSTM = nn.LSTM(5, 18, 2, bidirectional=True, batch_first=True).eval()
_GRU = nn.GRU(5, 20).eval()


def lstm(x):
    outputs, state = _LSTM(x)
    return outputs, *state


def gru(x):
    return _GRU(x)


_STEPS = {"samples": {"n": [0, 12]}}
_ROWS = {"x": "float32[B, T]", "decay": "float"}

OPS = {
    "mandelbrot": op(mandelbrot, {"re": "float32[W]", "im": "float32[H]", "limit": "int=L"}),
    "gcd": op(gcd, {"a": "int32[...]", "b": "int32[...]"}, samples={"a": [0, 999], "b": [0, 99]}),
    "points_to_rest": op(points_to_rest, {"p": "float32[N, 3]"}),
    "rows_to_rest": op(rows_to_rest, {"p": "float32[N, D]"}),
    "oscillator": op(oscillator, {"y": "float64[N, 2]", "dt": "float", "n": "int"}, **_STEPS),
    "heat": op(heat, {"u": "float32[N]", "n": "int"}, **_STEPS),
    "fibonacci": op(fibonacci, {"a": "int64[N]", "n": "int"}, **_STEPS),
    "along_rows": op(lambda x, decay: smoothed(x, decay), _ROWS),
    "backwards": op(lambda x, decay: smoothed(x, decay, reverse=True), _ROWS),
    "down_columns": op(lambda x, decay: smoothed(x, decay, 0), _ROWS),
    "up_columns": op(lambda x, decay: smoothed(x, decay, 0, True), _ROWS),
    "one_row": op(lambda x: smoothed(x, 0.5), {"x": "float64[T]"}),
    "smoothed_in_place": op(smoothed_in_place, {"x": "float32[..., T]!"}),
    "automaton": op(
        automaton,
        {"table": "int64[4, 3]", "text": "int64[B, T]"},
        samples={"table": [0, 4], "text": [0, 3]},
    ),
    "warping": op(warping, {"a": "float32[B, M]", "b": "float32[B, N]"}),
    "edit_distance": op(
        edit_distance, {"a": "int32[M]", "b": "int32[N]"}, samples={"a": [0, 3], "b": [0, 3]}
    ),
    "there_and_back": op(there_and_back, {"x": "float32[B, T]"}),
    "wave": op(wave, {"u": "float32[N]", "n": "int"}, **_STEPS),
    "elimination": op(elimination, {"a": "float64[N, N]"}),
    "clipped": op(clipped, {"x": "float32[N]", "n": "int"}, samples={"n": [0, 4]}),
    "substitution": op(substitution, {"lower": "float64[N, N]", "b": "float64[N]"}),
    "triangle": op(triangle, {"x": "int64[N]"}),
    "windows": op(windows, {"x": "float32[N]", "n": "int"}, **_STEPS),
    "halvings": op(halvings, {"x": "float32[N]"}),
    "counted_up": op(counted_up, {"x": "float32[N]", "n": "int"}, **_STEPS),
    "either": op(either, {"x": "float32[N]", "at": "int64[K]"}, samples={"at": [0, 5]}),
    "walk": op(walk, {"x": "float32[N]", "n": "int"}, **_STEPS),
    "narrow": op(narrow, {"x": "bfloat16[N]", "n": "int"}, **_STEPS),
    "medians": op(medians, {"x": "float32[N]", "n": "int"}, **_STEPS),
    "lstm": op(lstm, {"x": "float32[B, T, 5]"}),
    "gru": op(gru, {"x": "float32[T, B, 5]"}),
}


def calls(traced, *choices):
    """Arguments for each choice of sizes, which go to the op's names in turn."""
    names = [x for x in traced.variants[0].program.interface.integers if type(x) is Size]
    names = [x.name for x in names if x not in LEADING_PARTS]
    for seed, choice in enumerate(choices):
        wanted = dict(zip(names, itertools.cycle(choice)))
        for variant in traced.variants:
            if sizes := variant_sizes(traced, variant, wanted):
                yield variant, sizes, sample_arguments(traced, variant, sizes, "cpu", seed)
                break
