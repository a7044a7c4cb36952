"""The same loops, as their authors would write them for Numba."""

import math

import numpy as np


def mandelbrot(re, im, limit):
    counts = np.empty((len(im), len(re)), np.int32)
    for row in range(len(im)):
        for column in range(len(re)):
            x, y, n = 0.0, 0.0, 0
            while n < limit and x * x + y * y <= 4:
                x, y, n = x * x - y * y + re[column], 2 * x * y + im[row], n + 1
            counts[row, column] = n
    return counts


def newton(mean, eccentricity):
    angles = np.empty_like(mean)
    for at in range(len(mean)):
        angle, e = mean[at], eccentricity[at]
        for _ in range(50):
            change = (angle - e * math.sin(angle) - mean[at]) / (1 - e * math.cos(angle))
            angle -= change
            if abs(change) < 1e-12:
                break
        angles[at] = angle
    return angles


def runge_kutta(y, dt, steps):
    def slope(a, b, c):
        return 10 * (b - a), a * (28 - c) - b, a * b - 8 / 3 * c

    ends = y.copy().reshape(-1, 3)
    for row in range(len(ends)):
        a, b, c = ends[row]
        for _ in range(steps):
            a1, b1, c1 = slope(a, b, c)
            a2, b2, c2 = slope(a + dt / 2 * a1, b + dt / 2 * b1, c + dt / 2 * c1)
            a3, b3, c3 = slope(a + dt / 2 * a2, b + dt / 2 * b2, c + dt / 2 * c2)
            a4, b4, c4 = slope(a + dt * a3, b + dt * b3, c + dt * c3)
            a += dt / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
            b += dt / 6 * (b1 + 2 * b2 + 2 * b3 + b4)
            c += dt / 6 * (c1 + 2 * c2 + 2 * c3 + c4)
        ends[row, 0], ends[row, 1], ends[row, 2] = a, b, c
    return ends.reshape(y.shape)


runge_kutta_alone = runge_kutta


def heat(u, steps):
    u, new = u.copy(), u.copy()
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                new[i, j] = u[i, j] + 0.2 * (around - 4 * u[i, j])
        u, new = new, u
    return u


def tridiagonal(lower, diagonal, upper, right):
    x, ratios = np.empty_like(right), np.empty(right.shape[1])
    for row in range(len(right)):
        c, d = 0.0, 0.0
        for at in range(right.shape[1]):
            pivot = diagonal[row, at] - lower[row, at] * c
            c, d = upper[row, at] / pivot, (right[row, at] - lower[row, at] * d) / pivot
            ratios[at], x[row, at] = c, d
        for at in range(right.shape[1] - 2, -1, -1):
            d = x[row, at] - ratios[at] * d
            x[row, at] = d
    return x


def time_warping(a, b):
    above, new = np.full(len(b) + 1, np.inf), np.full(len(b) + 1, np.inf)
    above[0] = 0
    for value in a:
        new[0] = left = np.inf
        for at in range(len(b)):
            left = abs(value - b[at]) + min(left, min(above[at], above[at + 1]))
            new[at + 1] = left
        above, new = new, above
    return above[-1]


def monte_carlo(spot, paths, steps):
    payoffs = 0.0
    for _ in range(paths):
        price, total = spot.item(), 0.0
        for _ in range(steps):
            price *= math.exp(0.03 / steps + 0.2 * (1 / steps) ** 0.5 * np.random.standard_normal())
            total += price
        payoffs += max(total / steps - 100, 0)
    return payoffs / paths


def csr_product(offsets, columns, values, x):
    y = np.empty(len(offsets) - 1)
    for row in range(len(y)):
        total = 0.0
        for at in range(offsets[row], offsets[row + 1]):
            total += values[at] * x[columns[at]]
        y[row] = total
    return y


def rolling_mean(x, window):
    """By a running sum, which never recovers from an infinity."""
    means, total = np.empty(len(x) - window + 1), x[: window - 1].sum()
    for at in range(len(means)):
        total += x[at + window - 1]
        means[at] = total / window
        total -= x[at]
    return means


def compaction(x):
    kept, count = np.empty_like(x), 0
    for value in x:
        if value > 0:
            kept[count] = value
            count += 1
    return kept[:count]
