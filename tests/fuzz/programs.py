"""Small random PyTorch programs, as text. Each follows from its seed alone."""

import math
import random
import re
import warnings
from dataclasses import dataclass, field, replace

import torch

from aot.trace.eager.loops import plain_control_flow
from tests.fuzz import steps

_PLAIN = ("M, N", "N, M", "K, M, N", "M, N, K", "M, N, 3", "N", "M, 1", "")
_LEADING = ("..., N", "..., M, N", "..., N, M", "..., 1", "..., N, 3", "M, N", "N", "")
_BROADCAST = ("M, N", "N, M", "K, M, N", "M, N", "M, N, K", "M|1, N", "M, N|1", "N|1", "M|1, N|1")
_MATRICES = ("M, N, K", "K, M, N", "K, N, M", "K, M, N", "M, K, N", "M, N", "N, K", "K, N", "N")
_IMAGES = ("K, 4, M, N", "K, M, N", "K, 4, M, N", "M, K, N", "K, 4, N, M", "M, N")
_PICTURES = ("K, 4, M, N", "K, 4, N, M")
_HEADS = ("K, 4, M, N", "K, M, N", "K, 4, N, M", "K, 4, M, N", "K, N, M", "K, 4, K, N", "K, K, N")
_GATED = ("M, 2*N", "M, 3*N", "K, M, 2*N", "M, 2*N", "2*N, M", "M, N", "N", "M, 2*N", "2*N")
# Only these, the first of each list, tell every size that the others may need.
_FIRST_SHAPES = 5
_FLOATS = ("float32",) * 4 + ("bfloat16", "float16", "float64")
_DTYPES = (*_FLOATS, "float32", "int64", "int32", "int32", "int16", "int8", "uint8", "bool")
_HUGE = (2**31 - 1, 2**31, 2**32 + 1, 2**62, 2**63 - 1)
_PRODUCT = r"@|conv|layer\(|linear|einsum|cdist|_mm|attention"
_SCALARS = {"k": ("int", 2), "s": ("float", 0.75)}
# No two are equal, so a step that runs at these does not rely on a coincidence.
_GENERIC_SIZES = {"K": 5, "M": 11, "N": 7}
_GENERIC_LEADING = (2, 3)

_BASIC = (*[steps.POINTWISE, steps.LAYOUT, steps.FOLDS] * 2, steps.INDEXING)


@dataclass(frozen=True)
class _Kind:
    # Most of its lines are of these.
    steps: list
    shapes: tuple = _PLAIN
    dtypes: tuple = _DTYPES
    # How often a program has a gradient, if it writes into no argument.
    gradients: float = 0.15
    has_offsets: bool = False
    # Whether a line may do what the ranks of a `...` tell apart.
    reaches_inside: bool = True
    # Whether it is of products: all arrays then have one dtype, and sizes lie round the tiles'.
    has_tiles: bool = False
    # In the example of a value.
    most_elements: int = 5000


KINDS = {
    "plain": _Kind(steps.POINTWISE + steps.LAYOUT + steps.FOLDS + steps.INDEXING),
    "writes": _Kind(steps.WRITES),
    "leading": _Kind(steps.POINTWISE + steps.FOLDS + steps.WRITES, _LEADING, reaches_inside=False),
    "ranks": _Kind(steps.RANKS, _LEADING),
    "broadcasts": _Kind(steps.POINTWISE, _BROADCAST, gradients=0.4),
    "offsets": _Kind(steps.OFFSETS, has_offsets=True),
    "overlaps": _Kind(steps.OVERLAPS, has_offsets=True),
    "numbers": _Kind(steps.NUMBERS),
    "statistics": _Kind(steps.STATISTICS, dtypes=_FLOATS),
    "roundings": _Kind(steps.ROUNDINGS, dtypes=("bfloat16", "float16", "bfloat16", "float32")),
    "gradients": _Kind(steps.POINTWISE + steps.FOLDS, dtypes=_FLOATS, gradients=1),
    "errors": _Kind(steps.ERRORS),
    "loops": _Kind(steps.LOOPS, gradients=0),
    "leading_loops": _Kind(steps.LOOPS, _LEADING, gradients=0, reaches_inside=False),
    "products": _Kind(steps.PRODUCTS, _MATRICES, _FLOATS, has_tiles=True),
    "convolutions": _Kind(steps.CONVOLUTIONS, _IMAGES, _FLOATS, gradients=0.3, has_tiles=True),
    "attention": _Kind(steps.ATTENTION, _HEADS, _FLOATS, has_tiles=True),
    "weights": _Kind(steps.WEIGHTS),
    "sorting": _Kind(steps.SORTING),
    "draws": _Kind(steps.DRAWS, _LEADING, _FLOATS, gradients=0.4),
    "counts": _Kind(steps.COUNTS),
    "windows": _Kind(steps.WINDOWS, has_offsets=True),
    "gates": _Kind(steps.GATES, _GATED),
    "layers": _Kind(steps.LAYERS, _PICTURES, _FLOATS, has_tiles=True, most_elements=40_000),
}


@dataclass(frozen=True)
class Program:
    # These are the op's keys.
    args: dict
    sizes: dict
    require: list
    backward: bool
    # Each assigns one value, and the last returns some.
    lines: list
    kind: str = field(default="", repr=False)

    @property
    def source(self):
        return "\n    ".join([f"def program({', '.join(self.args)}):", *self.lines])

    @property
    def function(self):
        scope = dict(steps.HELPERS)
        exec(self.source, scope)
        return scope["program"]

    @property
    def table(self):
        keys = {"sizes": [self.sizes], "require": self.require, "backward": self.backward}
        return {"function": self.function, "args": self.args, **keys}

    @property
    def arrays(self):
        """Each one's dtype and dimensions."""
        found = {x: re.match(r"(\w+)\[(.*)\]", kind) for x, kind in self.args.items()}
        return {name: match.groups() for name, match in found.items() if match}

    @property
    def offsets(self):
        """The large numbers in it, which sizes should lie on both sides of."""
        numbers = map(int, re.findall(r"(?<![\w.])\d+(?![\w.])", "\n".join(self.lines)))
        return sorted({n for n in numbers if 16 < n < 1024})

    @property
    def has_products(self):
        return bool(re.search(_PRODUCT, "\n".join(self.lines)))

    def writing_into(self, name):
        return replace(self, args=self.args | {name: f"{self.args[name]}!"}, backward=False)

    def __str__(self):
        lines = "".join(f"        {line!r},\n" for line in self.lines)
        keys = f"{self.args}, {self.sizes}, {self.require}, {self.backward}"
        return f"Program(\n    {keys},\n    [\n{lines}    ],\n)"


def shape_of(dimensions, sizes, ones=()):
    """`ones` has the places of those `|1` that are 1."""
    shape = []
    for at, dimension in enumerate(filter(None, dimensions.split(", "))):
        name = dimension.removesuffix("|1")
        if name == "...":
            shape += sizes[name]
        else:
            factors = (sizes[x] if x in sizes else int(x) for x in name.split("*"))
            shape.append(1 if at in ones else math.prod(factors))
    return shape


def random_program(seed, kinds=tuple(KINDS)):
    rng = random.Random(seed)
    name = rng.choice(kinds)
    with warnings.catch_warnings(action="ignore"):
        return replace(_Author(rng, KINDS[name]).program(), kind=name)


class _Author:
    """Keeps the lines that eager runs on examples."""

    def __init__(self, rng, kind):
        self._rng, self._kind = rng, kind
        self._big = rng.choice([20, 64, 100, 256, 300])
        self._arrays = {}
        for at in range(rng.randint(1 + (kind.shapes is _BROADCAST), 3)):
            shapes = kind.shapes if at else kind.shapes[:_FIRST_SHAPES]
            if at == 1 and kind.shapes is _BROADCAST:
                shapes = shapes[_FIRST_SHAPES:]
            dtypes = self._arrays["x0"][:1] if at and kind.has_tiles else kind.dtypes
            self._arrays[f"x{at}"] = rng.choice(dtypes), rng.choice(shapes)
        self._sizes = dict(_GENERIC_SIZES)
        if kind.has_offsets:
            self._sizes |= {"K": 2, "M": self._big + 23, "N": 2 * self._big + 17}
        # A line that is to leave a `...` alone is also run without one.
        leadings = [_GENERIC_LEADING] + [()] * (not kind.reaches_inside)
        self._scopes = [self._examples(self._sizes | {"...": x}) for x in leadings]

    def _examples(self, sizes):
        return {name: example for name, (_, example) in _SCALARS.items()} | {
            name: torch.ones(shape_of(dimensions, sizes), dtype=getattr(torch, dtype))
            for name, (dtype, dimensions) in self._arrays.items()
        }

    def program(self):
        rng, lines, wanted = self._rng, [], self._rng.randint(1, 7)
        groups = [self._kind.steps, *(rng.choice([self._kind.steps, x]) for x in _BASIC)]
        for attempt in range(16 * wanted):
            line = self._line(
                rng.choice(rng.choice(groups) if self._may_stray(attempt, lines) else groups[0])
            )
            if values := self._values_of(line):
                for scope, value in zip(self._scopes, values, strict=True):
                    scope[f"v{len(lines)}"] = value
                lines.append(f"v{len(lines)} = {line}")
            if len(lines) == wanted:
                break
        names = self._names()
        returned = dict.fromkeys([*rng.choices(names, k=rng.randrange(3)), names[-1]])
        return self._declared([*lines, f"return {', '.join(returned)},"])

    def _may_stray(self, attempt, lines):
        """Few lines of products suit any given shapes, so the first takes many tries."""
        return bool(lines) if self._kind.has_tiles else attempt > 3

    def _names(self):
        return [name for name in self._scopes[0] if name not in _SCALARS]

    def _line(self, step):
        rng, names = self._rng, self._names()
        # A scalar takes dim=-1 too, which would be one of the `...`.
        subjects = [x for x in names if self._kind.reaches_inside or self._scopes[-1][x].ndim]
        subject = rng.choice(subjects + subjects[-1:] * len(subjects))
        dims = [0, 1, -1, -1, -2] if self._kind.reaches_inside else [-1, -1, -2]
        return step.format(
            a=subject,
            b=rng.choice(names),
            d=rng.choice(dims),
            n=rng.randrange(4),
            t=rng.choice(_DTYPES),
            h=rng.choice(["bfloat16", "float16"]),
            big=self._big,
            far=self._big + rng.choice([1, 16, self._big]),
            huge=rng.choice(_HUGE),
            size=f"{subject}.shape[{rng.choice(dims)}]",
            k="k",
            s="s",
        )

    def _values_of(self, line):
        shapes = [x.shape for x in self._scopes[0].values() if torch.is_tensor(x)]
        largest = max(shape.numel() for shape in shapes[: len(self._arrays)])
        most = max(self._kind.most_elements, 2 * largest)
        if self._kind.has_offsets and not _stays_small(line, self._scopes[0], most):
            return None
        try:
            with plain_control_flow():
                full, *bare = values = [eval(line, steps.HELPERS | x) for x in self._scopes]
        except (RuntimeError, IndexError, ValueError, TypeError, ArithmeticError):
            return None
        is_kept = all(full.shape == (*_GENERIC_LEADING, *x.shape) for x in bare)
        return values if is_kept and full.ndim <= 6 and full.numel() <= most else None

    def _declared(self, lines):
        written = [name for name in self._arrays if self._scopes[0][name]._version]
        args = {
            name: f"{dtype}[{dimensions}]" + "!" * (name in written and "|" not in dimensions)
            for name, (dtype, dimensions) in self._arrays.items()
        }
        words = set(re.findall(r"\w+", " ".join([*lines, *args.values()])))
        args |= {name: kind for name, (kind, _) in _SCALARS.items() if name in words}
        sizes = {name: size for name, size in self._sizes.items() if name in words}
        # Sizes 0 and 1 multiply the variants, and so the cost.
        require = [f"{name} > 1" for name in sizes if self._rng.random() < 0.6]
        has_floats = any("float" in dtype for dtype, _ in self._arrays.values())
        results = (self._scopes[0][name] for name in re.findall(r"[xv]\d+", lines[-1]))
        has_floats &= any(result.is_floating_point() for result in results)
        backward = has_floats and not written and self._rng.random() < self._kind.gradients
        program = Program(args, sizes, require, backward, lines)
        if self._kind.has_offsets and self._rng.random() < 0.6:
            # Traced far from its offsets, the build must find their other sides by itself.
            try:
                examples = self._examples(_GENERIC_SIZES)
                program.function(*(examples[name] for name in args))
            except (RuntimeError, IndexError, ValueError, ArithmeticError):
                return program
            return replace(program, sizes={name: _GENERIC_SIZES[name] for name in sizes})
        return program


def _stays_small(line, scope, most):
    """An outer product of large examples would not fit in memory."""
    shapes = [scope[name].shape for name in set(re.findall(r"\b[xv]\d+", line))]
    if len(shapes) < 2:
        return True
    try:
        return torch.broadcast_shapes(*shapes).numel() <= most and "[places" not in line
    except RuntimeError:
        return False


def simpler_programs(program):
    """Each leaves out a result or a line, or has an operand in a line's place."""
    *body, last = program.lines
    returned = re.findall(r"[xv]\d+", last)
    for name in returned if len(returned) > 1 else ():
        yield replace(program, lines=[*body, last.replace(f" {name},", "")])
    for at in reversed(range(len(body))):
        target, *operands = dict.fromkeys(re.findall(r"\b[xv]\d+", body[at]))
        for operand in operands:
            rest = [re.sub(rf"\b{target}\b", operand, line) for line in program.lines[at + 1 :]]
            yield replace(program, lines=[*body[:at], *rest])
