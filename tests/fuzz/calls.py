"""Random calls of a program: its sizes, values and layouts."""

import collections
import math
import random
from dataclasses import dataclass

import torch

from aot.ir.dtypes import DType
from aot.ir.index import evaluate
from aot.ir.node import find
from aot.ir.reduce import Reduce
from aot.reference.layouts import Layout, Padded, Transposed, padded_strides
from aot.trace.hard_values import KINDS, hard_values
from aot.trace.samples import draw
from tests.fuzz.programs import shape_of

# Both back ends change their schedules at powers of two, and at these.
_THRESHOLDS = (12, 768, *(1 << n for n in range(2, 19)))
# Products have tiles of these sizes, along all of their axes at once.
_TILES = (4, 6, 8, 14, 16, 32, 64, 256)
_INTS = (0, 1, 2, 3, -1, -2, 5, -7, 20, 128, -129, 300, 3_000_000, 2**31, -(2**31) - 1, 2**40)
_FLOATS = (0.0, 1.0, -1.0, 0.5, 0.1, 2.5, -3.75, 1e-3, 1e4)


class _Shuffled(Layout):
    """Any order of dimensions in memory, with gaps or without."""

    def strides(self, name, array):
        rng = random.Random(f"{name}{array.shape}")
        order = rng.sample(range(array.ndim), array.ndim)
        strides = padded_strides([array.shape[dim] for dim in order], 1, rng.randrange(2))
        return [strides[order.index(dim)] for dim in range(array.ndim)]


class _Fortran(Layout):
    def strides(self, name, array):
        return padded_strides(array.shape[::-1], array.ndim)[::-1]


_LAYOUTS = {
    "padded": lambda: Padded({}),
    "transposed": Transposed,
    "shuffled": _Shuffled,
    "fortran": _Fortran,
}


@dataclass(frozen=True)
class Call:
    # Sizes, the shape of `...`, and scalars.
    numbers: dict
    seed: int = 0
    hard: bool = False
    layout: str = ""

    def make_layout(self):
        return _LAYOUTS[self.layout]() if self.layout else None

    def arguments(self, program):
        rng, generator = random.Random(self.seed), torch.Generator().manual_seed(self.seed)
        arguments = {name: self.numbers.get(name) for name in program.args}
        for name, (dtype, dimensions) in program.arrays.items():
            free = [at for at, x in enumerate(dimensions.split(", ")) if x.endswith("|1")]
            shape = shape_of(dimensions, self.numbers, [x for x in free if rng.random() < 0.6])
            if self.hard:
                how = {"along": rng.choice([(-1,), (-1,), (0,), ()]), "first": rng.randrange(KINDS)}
                arguments[name] = hard_values(shape, DType[dtype], generator, **how)
            else:
                arguments[name] = draw(shape, DType[dtype], None, generator)
        return arguments


def random_calls(program, traced, seed, count, most_points):
    """Small ones first, since they show a fault best. No loop has more than so many points."""
    rng = random.Random(seed)
    loops = {
        (*tensor.shape, *(axis.extent for fold in find(Reduce, tensor) for axis in fold.axes))
        for variant in traced.variants
        for tensor in variant.program.tensors()
    }
    for at in range(count):
        is_large, is_hard = at >= count // 2, at % 2 == 1
        # Hard values are judged by many runs of eager.
        most = most_points // 8 if is_hard else most_points
        most *= 16 if program.has_products else 1
        for _ in range(20):
            numbers = _numbers(program, rng, is_large, has_zeros=at == 2)
            if _most_points(program, loops, numbers) <= most:
                layout = rng.choice(["", "", *_LAYOUTS])
                yield Call(numbers, rng.randrange(1000), is_hard, layout)
                break


def _numbers(program, rng, is_large, has_zeros):
    short = [0, 1, 1, 2, 3] if has_zeros else [1, 2, 2, 3, 3, 4, 5, 7, 9, 14, 17, 21, 33]
    sizes = {name: rng.choice(short) for name in program.sizes}
    leading = [
        rng.choice([2, 3, 1, 2, 3, *short[:1]]) for _ in range(rng.choice([0, 1, 2, 2, 3, 5]))
    ]
    has_leading = any("..." in kind for kind in program.args.values())
    places = [*sizes, *range(len(leading) * has_leading)]
    for place in rng.sample(places, min(len(places), rng.choice([1, 1, 2]) * is_large)):
        edge = rng.choice(_THRESHOLDS)
        if program.offsets and rng.random() < 0.7:
            edge = rng.choice(program.offsets) * rng.choice([1, 1, 2, 3])
        (sizes if place in sizes else leading)[place] = edge + rng.choice([-1, 0, 1, 1, 37])
    if is_large and program.has_products and rng.random() < 0.8:
        sizes = {name: rng.choice((0, *_TILES)) + rng.choice([0, 1, 1]) or 1 for name in sizes}
    for name in sizes:
        sizes[name] = max(sizes[name], 2 * (f"{name} > 1" in program.require))
    others = {"k": rng.choice(_INTS[: rng.choice([6, 16])]), "s": rng.choice(_FLOATS)}
    others = {name: value for name, value in others.items() if name in program.args}
    return sizes | others | ({"...": leading} if has_leading else {})


def _most_points(program, loops, numbers):
    # The dimensions inside a `...` have names of their own, and are among its elements.
    sizes = collections.defaultdict(lambda: 1, numbers | {"...": math.prod(numbers.get("...", ()))})
    shapes = [[evaluate(extent, sizes) for extent in loop] for loop in loops]
    shapes += [shape_of(dimensions, numbers) for _, dimensions in program.arrays.values()]
    return max(math.prod(max(abs(extent), 1) for extent in shape) for shape in shapes)
