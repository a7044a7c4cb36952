"""Hypothesis strategies: small PyTorch programs, as text, and arrays to run them on."""

import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from aot.ir.dtypes import DType
from aot.trace.samples import draw as draw_values

SHAPES = ["M, N", "N, M", "N", "M, 1", "K, M, N", "M, N, K", "M, N, 3", ""]
LEADING_SHAPES = ["..., N", "..., M, N", "..., N, M", "..., 1", "..., N, 3", "M, N", "N", ""]
DTYPES = ["float32"] * 4 + [
    "bfloat16",
    "float16",
    "float64",
    "int64",
    "int32",
    "int8",
    "uint8",
    "bool",
]
# No two are equal, so a step that runs at these does not rely on a coincidence.
GENERIC_SIZES = {"K": 5, "M": 11, "N": 7}
_GENERIC_LEADING = (2, 3)

# {a} and {b} are earlier values, {d} a dimension, {n} a small number and {t} a dtype.
POINTWISE = """
{a} + {b} ; {a} - {b} ; {a} * {b} ; {a} * {n} ; {a} / ({b}.abs() + 1) ; {a}.abs() ; -{a}
{a}.tanh() ; {a}.sigmoid() ; {a}.abs().sqrt() ; {a}.clamp(-2, 2).exp() ; F.gelu({a}) ; {a}.relu()
{a}.maximum({b}) ; {a} > {n} ; torch.where({a} > 1, {a}, {b}) ; {a} & {b} ; {a} >> {n} ; ~{a}
as_type({a}, torch.{t}) ; whole({a}) // (whole({b}) | 1) ; whole({a}) % ({n} + 1)
{a} + torch.arange({a}.shape[-1]) ; {a} * {b}.shape[0]
"""
LAYOUT = """
{a}.transpose({d}, -1) ; {a}.movedim(0, -1) ; {a}.flatten() ; {a}.flatten(-2) ; {a}.unsqueeze({d})
{a}.reshape({b}.shape) ; {a}.expand_as({b}) ; {a}.flip({d}) ; {a}.roll({n}, {d}) ; {a}[..., {n}:]
{a}[::2] ; {a}[..., :-1] ; {a}.select({d}, -1) ; {a}.diagonal({n} - 1) ; {a}.tril({n} - 1)
torch.cat(({a}, {b}), {d}) ; torch.stack(({a}, {b}), {d}) ; F.pad({a}, ({n}, 1))
F.pad({a}, (1, {n}), "replicate") ; {a}.unfold({d}, 3, {n} + 1)
{a}.repeat_interleave(2, {d}) ; {a}.repeat(1, 1, 2)
"""
FOLDS = """
{a}.sum({d}) ; {a}.sum({d}, True) ; {a}.sum() ; {a}.sum((0, -1)) ; {a}.mean({d}, True)
{a} - {a}.amin({d}, True) ; {a}.any({d}) ; {a}.var({d}, correction=0) ; {a}.softmax({d})
{a}.logsumexp({d}) ; {a}.cumsum({d}) ; {a}.cummax({d})[0] ; whole({a}).argmax({d}) ; {a} @ {b}
F.layer_norm({a}, {a}.shape[-1:], eps=0.1) ; F.max_pool1d({a}, 3, 2, 1) ; F.avg_pool2d({a}, 2)
{a}.amax({d})
"""
INDEXING = """
{a}[places({b}, {a}, 0)] ; {a}.index_select({d}, places({b}, {a}, {d}).flatten())
{a}.gather({d}, places({b}, {a}, {d})) ; {a}.scatter_reduce({d}, places({a}, {a}, {d}), {b}, "amax")
whole({a}).scatter_add({d}, places({a}, {a}, {d}), whole({b}))
"""
WRITES = """
{a}.add_({b}.clone()) ; {a}[::2].mul_({n}) ; {a}.copy_({a}.flip({d}))
{a}.masked_fill_({b} > 1, {n}) ; {a}[..., 1:].copy_({a}[..., :-1].clone())
{a}.select({d}, 0).fill_({n}) ; {a}.clone() ; {a}.copy_({b}.clone()) ; {a}.diagonal({n} - 1).add_(1)
{a}.select({d}, -1).copy_({a}.sum({d})) ; {a}.index_fill_({d}, places({b}, {a}, {d}).flatten(), {n})
{a}.scatter_reduce_({d}, places({a}, {a}, {d}), {b}.clone(), "amin")
"""
STEPS = [
    [step.strip() for line in group.strip().splitlines() for step in line.split(";")]
    for group in (POINTWISE, POINTWISE, LAYOUT, LAYOUT, FOLDS, FOLDS, INDEXING, WRITES)
]
_MOST_ELEMENTS = 5000


def whole(x):
    return (x.nan_to_num().clamp(-100, 100) if x.is_floating_point() else x).to(torch.int32)


def as_type(x, dtype):
    return (x if dtype.is_floating_point else whole(x)).to(dtype)


def places(x, into, dim):
    return whole(x).long() % into.shape[dim]


HELPERS = {"torch": torch, "F": F, "whole": whole, "as_type": as_type, "places": places}


@dataclass(frozen=True)
class Program:
    # Each argument's dtype, and its dimensions.
    args: dict
    source: str

    @property
    def function(self):
        scope = dict(HELPERS)
        exec(self.source, scope)
        return scope["program"]

    def signature(self, written):
        return {
            x: f"{dtype}[{dims}]" + "!" * (x in written) for x, (dtype, dims) in self.args.items()
        }

    def __str__(self):
        return f"{self.signature(())}\n{self.source}"


def _shape(dims, sizes):
    shape = []
    for dim in filter(None, dims.split(", ")):
        shape += sizes[dim] if dim == "..." else [sizes[dim] if dim in sizes else int(dim)]
    return shape


def _examples(args, leading):
    sizes = GENERIC_SIZES | {"...": leading}
    return {
        name: torch.ones(_shape(dims, sizes), dtype=getattr(torch, dtype))
        for name, (dtype, dims) in args.items()
    }


def _keeps_leading(step, bare, full):
    """Whether a step left the `...` alone, from its values with none and with some."""
    return "shape[0]" not in step and full.shape == (*_GENERIC_LEADING, *bare.shape)


def random_program(rng):
    has_leading = rng.random() < 0.3
    shapes, firsts = (LEADING_SHAPES, 5) if has_leading else (SHAPES, -1)
    args = {
        f"x{at}": (rng.choice(DTYPES), rng.choice(shapes if at else shapes[:firsts]))
        for at in range(rng.randint(1, 3))
    }
    scopes = [_examples(args, x) for x in ((), _GENERIC_LEADING)[: 1 + has_leading]]
    lines, wanted = [], rng.randint(2, 9)
    for _ in range(16 * wanted):
        names = list(scopes[0])
        # A scalar takes dim=-1 too, which would be one of the `...`.
        subjects = [name for name in names if scopes[0][name].ndim or not has_leading]
        step = rng.choice(rng.choice(STEPS)).format(
            a=rng.choice(subjects + subjects[-1:] * len(subjects)),
            b=rng.choice(names),
            d=rng.choice([-1, -1, -2] if has_leading else [0, 1, -1, -1, -2]),
            n=rng.randrange(4),
            t=rng.choice(DTYPES),
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                values = [eval(step, HELPERS, scope) for scope in scopes]
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        is_small = values[0].ndim <= 4 and 0 < values[0].numel() <= _MOST_ELEMENTS
        if is_small and (not has_leading or _keeps_leading(step, *values)):
            for scope, value in zip(scopes, values, strict=True):
                scope[f"v{len(lines)}"] = value
            lines.append(f"v{len(lines)} = {step}")
        if len(lines) == wanted:
            break
    names = list(scopes[0])
    returned = dict.fromkeys([*rng.choices(names, k=rng.randrange(3)), names[-1]])
    body = "\n    ".join([*lines, f"return {', '.join(returned)},"])
    return Program(args, f"def program({', '.join(args)}):\n    {body}\n")


programs = st.randoms(use_true_random=True).map(random_program)
leading_shapes = st.lists(st.sampled_from([2, 3, 1, 2, 3, 0]), max_size=4)
sizes = st.fixed_dictionaries(
    {
        "K": st.integers(0, 6),
        "M": st.integers(0, 40),
        "N": st.integers(0, 40) | st.sampled_from([64, 65, 129, 300]),
    }
)


@st.composite
def arrays(draw, dtype, dims, sizes):
    """Any order of dimensions in memory, with gaps and an offset."""
    shape = _shape(dims, sizes)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    values = draw_values(shape, DType[dtype], None, generator)
    if draw(st.booleans()):
        return values
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.integers(1, 2)) for _ in shape]
    memory = values.new_zeros([shape[dim] * steps[dim] + 1 for dim in order])
    memory = memory.permute([order.index(dim) for dim in range(len(shape))])
    return memory[tuple(slice(1, None, step) for step in steps)].copy_(values)
