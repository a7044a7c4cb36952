"""Loops of scientific code, as their authors would write them for aotwheel."""

import torch
import torch.nn.functional as F

import aot


def mandelbrot(re, im, limit):
    def step(x, y, n):
        return x * x - y * y + re, 2 * x * y + im[:, None], n + 1

    zero = re.new_zeros(im.shape[0], re.shape[0])
    state = zero, zero, zero.int()
    return aot.iterate(step, state, until=lambda x, y, n: x * x + y * y > 4, limit=limit)[2]


def newton(mean, eccentricity):
    """Solves Kepler's equation."""

    def step(angle, _):
        change = (angle - eccentricity * angle.sin() - mean) / (1 - eccentricity * angle.cos())
        return angle - change, change

    state = mean, torch.ones_like(mean)
    return aot.iterate(step, state, until=lambda _, change: change.abs() < 1e-12, limit=50)[0]


def runge_kutta(y, dt, steps):
    """Of the Lorenz system."""

    def slope(y):
        a, b, c = y.unbind(-1)
        return torch.stack([10 * (b - a), a * (28 - c) - b, a * b - 8 / 3 * c], -1)

    def step(_, y):
        k1 = slope(y)
        k2 = slope(y + dt / 2 * k1)
        k3 = slope(y + dt / 2 * k2)
        k4 = slope(y + dt * k3)
        return (y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4),)

    return aot.loop(steps, step, (y,))[0]


def heat(u, steps):
    def step(_, u):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
        return (u,)

    return aot.loop(steps, step, (u,))[0]


def tridiagonal(lower, diagonal, upper, right):
    def eliminate(state, items):
        (c, d), (low, middle, up, value) = state, items
        pivot = middle - low * c
        new = up / pivot, (value - low * d) / pivot
        return new, new

    def substitute(state, items):
        x = items[1] - items[0] * state[0]
        return (x,), (x,)

    zero = right.new_zeros(right.shape[:-1])
    _, rows = aot.recur(eliminate, (zero, zero), (lower, diagonal, upper, right))
    return aot.recur(substitute, (zero,), rows, reverse=True)[1][0]


def time_warping(a, b):
    def cell(state, items):
        cost, earlier = items
        best = cost + torch.minimum(state[0], earlier)
        return (best,), (best,)

    def row(state, items):
        (above,), far = state, a.new_full((), torch.inf)
        costs, earlier = (items[0] - b).abs(), torch.minimum(above[1:], above[:-1])
        _, (new,) = aot.recur(cell, (far,), (costs, earlier))
        return (F.pad(new, (1, 0), value=torch.inf),), ()

    first = F.pad(torch.full_like(b, torch.inf), (1, 0))
    return aot.recur(row, (first,), (a,))[0][0][-1]


def monte_carlo(spot, paths, steps):
    """The price of an Asian call, a year from its expiry."""

    def step(_, price, total):
        noise = 0.2 * (1 / steps) ** 0.5 * torch.randn_like(price)
        price = price * torch.exp(0.03 / steps + noise)
        return price, total + price

    _, total = aot.loop(steps, step, (spot.expand(paths), spot.new_zeros(paths)))
    return (total / steps - 100).clamp(min=0).mean()


def csr_product(offsets, columns, values, x):
    return torch.segment_reduce(values * x[columns], "sum", offsets=offsets)


def rolling_mean(x, window):
    return x.unfold(0, window, 1).mean(-1)


def compaction(x):
    return x[x > 0]
