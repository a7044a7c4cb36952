"""Torch's random ops, in terms of random bits and ops that draw nothing.

The same code is traced, and is run by eager in the build's check. A number is made a tensor before
any arithmetic, since it may only stand for a run-time one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from aot.trace.random.stream import current_stream
from aot.trace.refusal import refuse

# Each takes a tensor of the result's shape and dtype, and the op's other arguments by name.
Sampler = Callable[..., Tensor]

_LOW_WORD = 0xFFFFFFFF


def _working(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def _digits(dtype: torch.dtype) -> int:
    return 1 - int(math.log2(torch.finfo(dtype).eps))


def _tensor(value: Any, dtype: torch.dtype = torch.float64) -> Tensor:
    return value.to(dtype) if torch.is_tensor(value) else torch.scalar_tensor(value, dtype=dtype)


def _checked(values: Tensor, ok: Tensor) -> Tensor:
    return current_stream().checked(values, ok)


def _bits(like: Tensor) -> Tensor:
    return current_stream().bits(like)


def _fraction(bits: Tensor, first: int, count: int, dtype: torch.dtype) -> Tensor:
    """In [0, 1), from `count` bits that follow the `first` highest. Vectors convert only int32."""
    if count > 31:
        rest = _fraction(bits, first + 31, count - 31, dtype)
        return _fraction(bits, first, 31, dtype) + rest * 2.0**-31
    field = (bits >> (64 - first - count)) & ((1 << count) - 1)
    return field.to(torch.int32).to(dtype) * 2.0**-count


def _open_fraction(bits: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """In (0, 1), and finer near 0, where a logarithm of it makes a distribution's tail."""
    count = count if dtype is torch.float64 else 31
    middle = _fraction(bits, 0, count, dtype) + 2.0 ** -(count + 1)
    return middle.clamp(max=1 - 2.0 ** -_digits(dtype))


def _rand(x: Tensor) -> Tensor:
    return _fraction(_bits(x), 0, _digits(x.dtype), _working(x))


def _uniform(x: Tensor, low: Any = 0, to: Any = 1) -> Tensor:
    start, end = (_tensor(bound).to(x.dtype) for bound in (low, to))
    width = end.to(_working(x)) - start
    width = _checked(width, (width >= 0) & width.isfinite())
    values = (_rand(x) * width + start.to(width.dtype)).to(x.dtype)
    return torch.where(values == end, start, values)


def _randn(x: Tensor) -> Tensor:
    """By Box and Muller's transform, with 40 bits for the radius and 24 for the angle."""
    bits, dtype = _bits(x), _working(x)
    radius = (_open_fraction(bits, 40, dtype).log() * -2).sqrt()
    return radius * ((_fraction(bits, 40, 24, dtype) - (0.5 - 2.0**-25)) * math.pi).sin()


def _normal(x: Tensor, mean: Any = 0, std: Any = 1) -> Tensor:
    centre, spread = (_tensor(value).to(_working(x)) for value in (mean, std))
    return _randn(x) * _checked(spread, spread >= 0) + centre


def _log_normal(x: Tensor, mean: Any = 1, std: Any = 2) -> Tensor:
    return _normal(x, mean, _checked(_tensor(std), _tensor(std) > 0)).exp()


def _exponential(x: Tensor, lambd: Any = 1) -> Tensor:
    rate = _checked(_tensor(lambd), _tensor(lambd) > 0)
    return _open_fraction(_bits(x), 52, _working(x)).log() * (-1 / rate).to(_working(x))


def _cauchy(x: Tensor, median: Any = 0, sigma: Any = 1) -> Tensor:
    centre, spread = (_tensor(value).to(_working(x)) for value in (median, sigma))
    angle = (_open_fraction(_bits(x), 52, torch.float64) - 0.5) * math.pi
    return angle.tan().to(_working(x)) * _checked(spread, _tensor(sigma) > 0) + centre


def _geometric(x: Tensor, p: Any) -> Tensor:
    chance = _checked(_tensor(p), (_tensor(p) > 0) & (_tensor(p) < 1))
    return (_open_fraction(_bits(x), 52, torch.float64).log() / (-chance).log1p()).ceil()


def _bernoulli(x: Tensor, p: Any) -> Tensor:
    chance = p if torch.is_tensor(p) else _tensor(p)
    chance = _checked(chance, (chance >= 0) & (chance <= 1))
    if chance.ndim:
        dtype = _working(chance)
        return _fraction(_bits(x), 0, _digits(dtype), dtype) < chance
    # One chance for all is compared as an integer, which is quicker and serves tiny ones too.
    return ((_bits(x) >> 2) & (2**62 - 1)) < (chance.double() * 2.0**62).long()


def _below(bits: Tensor, count: Tensor) -> Tensor:
    """A number in [0, count): the high half of the 128-bit unsigned product."""
    (a, b), (c, d) = (((x >> 32) & _LOW_WORD, x & _LOW_WORD) for x in (bits, count))
    middle = a * d + (((b * d) >> 32) & _LOW_WORD)
    other = b * c + (middle & _LOW_WORD)
    return a * c + ((middle >> 32) & _LOW_WORD) + ((other >> 32) & _LOW_WORD)


def _whole_numbers(dtype: torch.dtype) -> tuple[int, int]:
    """The ends of the range in which the dtype holds every integer."""
    if dtype.is_floating_point:
        return -(2 ** _digits(dtype)), 2 ** _digits(dtype)
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _randint(x: Tensor, low: Any = 0, high: Any = None, to: Any = None) -> Tensor:
    least, most = _whole_numbers(x.dtype)
    first, end = _tensor(low, torch.int64), to if high is None else high
    last = _tensor(most, torch.int64) if end is None else _tensor(end, torch.int64) - 1
    is_filled = first <= last if end is None else first < last + 1
    count = _checked(last - first + 1, is_filled & (first >= least) & (last <= most))
    bits = _bits(x)
    # A count of 2**64 has wrapped round to 0.
    return torch.where(count == 0, bits, _below(bits, count) + first)


def _randperm(x: Tensor) -> Tensor:
    return _bits(x).argsort(stable=True)


def _multinomial(weights: Tensor, num_samples: Any, replacement: bool = False) -> Tensor:
    rows, last = weights.shape[:-1], weights.shape[-1] - 1
    valid = _checked(weights, (weights >= 0) & weights.isfinite())
    if not replacement and not (isinstance(num_samples, int) and num_samples == 1):
        # The first to arrive of exponential times, in logarithms so that tiny weights still count.
        wide = valid.to(_working(weights))
        places = (wide.log() - _exponential(wide).log()).topk(num_samples).indices
        return _checked(places, valid.amax(-1, keepdim=True) > 0)
    running = valid.double().cumsum(-1)
    total = running[..., -1, None]
    targets = _rand(running.new_empty((*rows, num_samples))) * _checked(total, total > 0)
    if isinstance(num_samples, int) and num_samples == 1:
        return (running <= targets).sum(-1, keepdim=True).clamp(max=last)
    return torch.searchsorted(running, targets, right=True).clamp(max=last)


def _native_dropout(x: Tensor, p: Any, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = 1 - _tensor(p)
    mask = _bernoulli(x, keep)
    return x * mask * torch.where(keep == 0, 0, 1 / keep).to(_working(x)), mask


def dropout(input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Eager's steps for a run-time `p`. Its own C++ would compute with the example's value."""
    if not training:
        return input
    noise = torch.empty_like(input).bernoulli_(1 - p).div_(torch.sym_max(1 - p, 2.0**-60))
    return input.mul_(noise) if inplace else input * noise


_SAMPLERS: dict[str, Sampler] = {
    "rand": _rand,
    "randn": _randn,
    "randint": _randint,
    "random": _randint,
    "randperm": _randperm,
    "uniform": _uniform,
    "normal": _normal,
    "log_normal": _log_normal,
    "exponential": _exponential,
    "cauchy": _cauchy,
    "geometric": _geometric,
    "bernoulli": _bernoulli,
}
# These give results of other shapes than their first argument's, or several.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "multinomial": _multinomial,
    "native_dropout": _native_dropout,
}


def _family(op: OpOverload) -> str:
    return str(op._opname).removesuffix("_").removesuffix("_like").removesuffix("_functional")


def is_drawn(op: OpOverload) -> bool:
    return op.namespace == "aten" and _family(op) in (*_SAMPLERS, *_FUNCTIONS)


def draw(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """What the op gives, or writes."""
    names = ["low" if formal.name == "from" else formal.name for formal in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    if given.pop("generator", None) is not None:
        raise refuse(
            "this draws from a torch.Generator, which a built op does not have",
            "Leave `generator` out. The op gains the keyword `seed`.",
        )
    out = given.pop("out", None)
    if function := _FUNCTIONS.get(_family(op)):
        results = function(given.pop(names[0]), **given)
        return results if out is None else out.copy_(results)
    model, dtype = given.pop("self", None), given.pop("dtype", None)
    shape = given.pop("size", None) if "n" not in given else [given.pop("n")]
    for name in ("layout", "device", "pin_memory", "memory_format"):
        given.pop(name, None)
    if _family(op) == "bernoulli":
        given.setdefault("p", 0.5 if out is None and op._schema.is_mutable else model)
    if not op._schema.is_mutable:
        out = _blank(op, model, shape, dtype, [*given.values()])
    result = model if out is None else out
    return result.copy_(_SAMPLERS[_family(op)](result, **given))


def _blank(
    op: OpOverload, model: Tensor | None, shape: Any, dtype: Any, parameters: Sequence[Any]
) -> Tensor:
    if model is not None:
        return torch.empty_like(model, dtype=dtype)
    if shape is None:  # the parameters' own
        return torch.empty_like(torch.broadcast_tensors(*filter(torch.is_tensor, parameters))[0])
    is_whole = _family(op) in ("randint", "randperm")
    return torch.empty(shape, dtype=dtype or (torch.int64 if is_whole else None))
