"""Fit the near-minimax polynomials of the CPU's math functions.

python tools/fit_polynomials.py > aot/cpu/math/coefficients.py && ruff format aot/cpu
"""

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from mpmath import mp

mp.dps = 60
Function = Callable[[Any], Any]


class Form(NamedTuple):
    """P / Q should match `target` on [low, high], with errors scaled by `weight`."""

    formula: str
    target: Function
    weight: Function
    low: Any
    high: Any
    # The degrees of P and Q for each precision.
    degrees: dict[str, tuple[int, int]]


def of_square(function: Function) -> Function:
    return lambda z: function(mp.sqrt(z))


HALF_LN2 = mp.log(2) / 2 * 1.001
QUARTER_TURN = (mp.pi / 4 * 1.01) ** 2

FORMS = {
    "EXP": Form(
        "exp(r) = 1 + r P(r)",
        lambda r: mp.expm1(r) / r,
        lambda r: r / mp.exp(r),
        -HALF_LN2,
        HALF_LN2,
        {"coarse": (2, 0), "float32": (4, 0), "float64": (10, 0)},
    ),
    "EXP_EIGHTH": Form(
        "exp(r) = 1 + r P(r), over an eighth of an octave",
        lambda r: mp.expm1(r) / r,
        lambda r: r / mp.exp(r),
        -HALF_LN2 / 8,
        HALF_LN2 / 8,
        {"float32": (2, 0)},
    ),
    "EXPM1": Form(
        "expm1(r) = r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
        -HALF_LN2,
        HALF_LN2,
        {"float32": (4, 0), "float64": (9, 0)},
    ),
    "LOG": Form(
        "log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2)",
        of_square(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        lambda z: z / 2,
        0,
        (3 - 2 * mp.sqrt(2)) ** 2,
        {"float32": (2, 0), "float64": (6, 0)},
    ),
    "SIN": Form(
        "sin(r) = r + r^3 P(r^2)",
        of_square(lambda r: (mp.sin(r) - r) / r**3),
        of_square(lambda r: r**3 / mp.sin(r)),
        0,
        QUARTER_TURN,
        {"float32": (2, 0), "float64": (5, 0)},
    ),
    "COS": Form(
        "cos(r) = 1 + r^2 P(r^2)",
        of_square(lambda r: (mp.cos(r) - 1) / r**2),
        of_square(lambda r: r**2 / mp.cos(r)),
        0,
        QUARTER_TURN,
        {"float32": (2, 0), "float64": (6, 0)},
    ),
    "ATAN": Form(
        "atan(t) = t + t^3 P(t^2)",
        of_square(lambda t: (mp.atan(t) - t) / t**3),
        of_square(lambda t: t**3 / mp.atan(t)),
        0,
        1,
        {"float32": (7, 0), "float64": (19, 0)},
    ),
    "EXP2M1": Form(
        "2^r - 1 = r P(r)",
        lambda r: (2**r - 1) / r,
        lambda r: r / (2**r - 1),
        -0.5,
        0.5,
        {"float32": (5, 0), "float64": (10, 0)},
    ),
    "LOG2_ERFC_TAIL": Form(
        "erfc(x) = 2^(x P(x) / Q(x)), as far as float32 can tell it from 0",
        lambda x: mp.log(mp.erfc(x), 2) / x,
        lambda x: x * mp.log(2),
        0,
        10.25,
        {"float64": (6, 5)},
    ),
    "LOG2_ERFC_COARSE": Form(
        "erfc(x) = 2^(x P(x)), for 16-bit results",
        lambda x: mp.log(mp.erfc(x), 2) / x,
        lambda x: x * mp.log(2),
        0,
        4,
        {"float32": (5, 0)},
    ),
    "LOG2_ERFC": Form(
        "erfc(x) = 2^(x P(x) / Q(x))",
        lambda x: mp.log(mp.erfc(x), 2) / x,
        lambda x: x * mp.erfc(x) / mp.erf(x) * mp.log(2),
        0,
        6,
        {"float32": (7, 0), "float64": (8, 8)},
    ),
}


def fit(form: Form, top: int, bottom: int) -> tuple[list[Any], list[Any], Any]:
    """Lawson's reweighted least squares, on the linearized error P - target * Q."""
    count = 6 * (top + bottom) + 20
    middle, radius = (form.high + form.low) / 2, (form.high - form.low) / 2
    points = [middle + radius * mp.cos(mp.pi * (k + 0.5) / count) for k in range(count)]
    targets, weights = [*map(form.target, points)], [*map(form.weight, points)]
    shares, divisors = [mp.one] * count, [mp.one] * count
    for _ in range(14):
        rows = []
        for x, f, weight, share, q in zip(points, targets, weights, shares, divisors, strict=True):
            row = [x**k for k in range(top + 1)] + [-f * x**k for k in range(1, bottom + 1)] + [f]
            rows.append([weight * mp.sqrt(share) / q * entry for entry in row])
        *columns, right = zip(*rows, strict=True)
        normal = mp.matrix([[mp.fdot(a, b) for b in columns] for a in columns])
        solution = list(mp.lu_solve(normal, [mp.fdot(a, right) for a in columns]))
        p, q = solution[: top + 1], [mp.one, *solution[top + 1 :]]
        divisors = [mp.polyval(q[::-1], x) for x in points]
        errors = [
            abs(weight * (mp.polyval(p[::-1], x) / divisor - f))
            for x, f, weight, divisor in zip(points, targets, weights, divisors, strict=True)
        ]
        shares = [share * error / max(errors) for share, error in zip(shares, errors, strict=True)]
    return p, q, max(errors)


def erf_step() -> float:
    """Eight pieces of this width reach 4, and erf is almost a float32 at the middle of each."""

    def single(x: float) -> float:
        return float(struct.unpack("f", struct.pack("f", x))[0])

    def worst(step: float) -> float:
        return max(abs(single(y) - y) / math.ulp(y) for y in (math.erf(k * step) for k in range(8)))

    return min((single(0.534) + k * 2.0**-24 for k in range(40_000)), key=worst)


def erf_piece(middle: Any, radius: Any) -> Form:
    return Form(
        "",
        lambda t: (mp.erf(middle + t) - mp.erf(middle)) / t,
        lambda t: t / mp.erf(middle + t),
        -radius if middle else 0,
        radius,
        {},
    )


def main() -> None:
    print('"""Written by tools/fit_polynomials.py. The lowest power comes first."""\n')
    for name, form in FORMS.items():
        print(f"# {form.formula}\n{name}: dict[str, tuple[float, ...]] = {{")
        for precision, (top, bottom) in form.degrees.items():
            p, q, error = fit(form, top, bottom)
            print(f"    # relative error {float(error):.1e}")
            print(f'    "{precision}": {tuple(map(float, p))},')
            if bottom:
                print(f'    "{precision} divisor": {tuple(map(float, q))},')
        print("}")
    step = mp.mpf(erf_step())
    print(f"# erf(k ERF_STEP + t) = P(t), for each k\nERF_STEP = {float(step)}\nERF_PIECES = (")
    for k in range(8):
        p, _, error = fit(erf_piece(k * step, step / 2), 5, 0)
        print(f"    # relative error {float(error):.1e}")
        print(f"    {tuple(map(float, (mp.erf(k * step), *p)))},")
    print(")")


if __name__ == "__main__":
    main()
