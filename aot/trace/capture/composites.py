"""Functions whose traced gradient would pin a number or differ from eager's, in terms of others.

Autograd takes a composite op apart before the tracer sees it, by C++ that may want plain numbers.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes


def _max_pool1d(*args: Any, return_indices: bool = False, **kwargs: Any) -> Any:
    return torch.max_pool1d_with_indices(*args, **kwargs)[0]


def adaptive_max_pool(
    dispatch: Callable[..., Any], name: str, x: Any, size: Any, return_indices: bool = False
) -> Any:
    """Torch's own takes only plain numbers for the size, with or without autograd."""
    name, with_indices, _ = name.partition("_with_indices")
    rank = int(name[-2])
    sizes = size if isinstance(size, list | tuple) else [size] * rank
    sizes = [old if n is None else n for n, old in zip(sizes, x.shape[-rank:], strict=True)]
    with _disable_current_modes():
        values, places = dispatch(getattr(torch.ops.aten, name).default, (), (x, sizes))
    if x.requires_grad:
        values = x.flatten(-rank).gather(-1, places.flatten(-rank)).view(places.shape)
    return (values, places) if with_indices or return_indices else values


def _interpolate(x: torch.Tensor, *, mode: str, **settings: Any) -> Any:
    if mode == "area":
        return F.interpolate(x, mode=mode, **settings)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        sizes = F.interpolate(x, mode=mode, **settings).shape[2:]
    factors = None if settings["recompute_scale_factor"] else settings["scale_factor"]
    factors = factors if isinstance(factors, list | tuple) else [factors] * len(sizes)
    name = f"upsample_{mode.replace('-', '_')}{len(sizes)}d" + "_aa" * settings["antialias"]
    op = getattr(torch.ops.aten, f"_{name}" if "exact" in name or "_aa" in name else name)
    corners = [] if "nearest" in mode else [bool(settings["align_corners"])]
    return op.default(x, sizes, *corners, *factors)


def _take_along_dim(input: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    values, places = input.transpose(dim, -1), indices.transpose(dim, -1)
    rows = torch.broadcast_shapes(values.shape[:-1], places.shape[:-1])
    places = torch.where(places < 0, places + values.shape[-1], places)
    return values.expand(*rows, -1).gather(-1, places.expand(*rows, -1)).transpose(dim, -1)


def _masked_select(input: torch.Tensor, mask: torch.Tensor) -> Any:
    values, keep = torch.broadcast_tensors(input, mask)
    return values.reshape(-1)[keep.reshape(-1)]


def _attention(*args: Any, **kwargs: Any) -> Any:
    """A run-time scale goes into the query, in at least float32, where eager scales its scores."""
    if not isinstance(scale := kwargs.get("scale"), torch.SymFloat):
        return F.scaled_dot_product_attention(*args, **kwargs)

    query, *rest = args or [kwargs.pop("query")]
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    if is_cast := torch.is_autocast_enabled("cpu") and dtype != torch.float64:
        dtype, wide = torch.get_autocast_dtype("cpu"), torch.float64  # which autocast leaves alone

    def widened(x: Any) -> Any:
        if not (torch.is_tensor(x) and x.is_floating_point()):
            return x
        return (x.to(dtype) if is_cast else x).to(wide)

    settings = {name: widened(x) for name, x in (kwargs | {"scale": 1.0}).items()}
    result = F.scaled_dot_product_attention(widened(query) * scale, *map(widened, rest), **settings)
    return result.to(dtype)


def _cdist(x1: Any, x2: Any, p: float = 2.0, compute_mode: object = None) -> Any:
    """Torch's own picks a formula by the sizes, and one of them cancels badly."""
    batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    a, b = (x.expand(*batch, *x.shape[-2:]) for x in (x1, x2))
    return torch.ops.aten._cdist_forward(a, b, p, 2)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if not isinstance(eps, torch.SymFloat):
        return torch.rms_norm(input, normalized_shape, weight, eps)
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    squares = wide.pow(2).mean([*range(-len(normalized_shape), 0)], keepdim=True)
    scaled = wide * torch.rsqrt(squares + eps)
    return (scaled if weight is None else scaled * weight).to(input.dtype)


def number_as_tensor(number: Any, dtype: torch.dtype) -> torch.Tensor:
    """As `torch.tensor` has it, a float that is too large becomes infinite."""
    if dtype.is_floating_point:
        return torch.scalar_tensor(number, dtype=torch.float64).to(dtype)
    return torch.scalar_tensor(number, dtype=dtype)


def _with_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient's formula tests a number in C++, but a tensor by tensor ops.

    The tensor is a float64, as `1 - weight` in any narrower dtype may lose all its digits.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if (number := next(filter(_is_run_time, given), None)) is None:
            return function(*args, **kwargs)
        dtype = (next(filter(torch.is_tensor, given)) * number).dtype

        def lifted(value: Any) -> Any:
            wide = torch.float64 if dtype.is_floating_point else dtype
            return number_as_tensor(value, wide) if _is_run_time(value) else value

        result = function(*map(lifted, args), **{name: lifted(x) for name, x in kwargs.items()})
        return result if result.dtype == dtype else result.to(dtype)

    return call


def _is_run_time(value: Any) -> bool:
    return isinstance(value, torch.SymFloat | torch.SymInt)


class _PowerOfNumber(torch.autograd.Function):
    """Torch's formula for a tensor rounds the base before it takes the logarithm."""

    @staticmethod
    def forward(context: Any, base: Any, exponent: torch.Tensor) -> Any:
        result = torch.pow(base, exponent)
        context.base = base
        context.save_for_backward(exponent, result)
        return result

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor) -> Any:
        exponent, result = context.saved_tensors
        base = number_as_tensor(context.base, torch.float64)
        return None, grads[0] * torch.where((base == 0) & (exponent >= 0), 0, result * base.log())


class _PowerByNumber(torch.autograd.Function):
    """Torch's formula for a tensor takes no square root for a half, as that for a number does."""

    @staticmethod
    def forward(context: Any, base: torch.Tensor, exponent: Any) -> Any:
        context.exponent = exponent
        context.save_for_backward(base)
        return torch.pow(base, exponent)

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor) -> Any:
        (base,), exponent = context.saved_tensors, context.exponent
        slope = _pow(base, exponent - 1) * exponent
        is_constant = number_as_tensor(exponent, torch.float64) == 0
        return torch.where(is_constant, 0, grads[0] * slope), None


def _pow(*args: Any, **kwargs: Any) -> Any:
    base, exponent = [*args, *(kwargs[x] for x in ("self", "input", "exponent") if x in kwargs)]
    if _is_run_time(base) and exponent.requires_grad:
        return _PowerOfNumber.apply(base, exponent)  # type: ignore[no-untyped-call]
    if _is_run_time(exponent) and torch.is_tensor(base) and base.requires_grad:
        return _PowerByNumber.apply(base, exponent)  # type: ignore[no-untyped-call]
    return torch.pow(*args, **kwargs)


def _with_others_masked(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a traced tensor, the gradient of a whole `max` multiplies by a mask. Eager's selects."""

    def call(*args: Any, **kwargs: Any) -> Any:
        x, *others = (*args, *kwargs.values())
        if others or not x.requires_grad:
            return function(*args, **kwargs)
        values = x.detach()
        return function(torch.where((values == function(values)) | values.isnan(), x, values))

    return call


class _ScaledSum(torch.autograd.Function):
    """Torch's formula wants a plain `alpha`. A product taken first could round, or wrap."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function: Any, sign: int, a: Any, b: Any, alpha: Any) -> Any:
        return function(a, b, alpha=alpha)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, sign, _, _, alpha = inputs
        context.slope = sign * alpha

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor) -> Any:
        _, _, of_a, of_b, _ = context.needs_input_grad
        (grad,) = grads
        return None, None, grad if of_a else None, grad * context.slope if of_b else None, None


def _with_run_time_alpha(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and [*kwargs] == ["alpha"] and _is_run_time(kwargs["alpha"]):
            return _ScaledSum.apply(function, sign, *args, kwargs["alpha"])  # type: ignore[no-untyped-call]
        return function(*args, **kwargs)

    return call


def _with_rows_merged(product: Callable[..., Any]) -> Callable[..., Any]:
    """Torch does the same, but only after it has tested every stride."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not (args[0].ndim > 2 and torch.is_tensor(args[1]) and args[1].ndim == 2):
            return product(*args, **kwargs)
        rows = args[0].shape[:-1]
        result = product(args[0].reshape(math.prod(rows), args[0].shape[-1]), *args[1:])
        return result.reshape(*rows, result.shape[-1])

    return call


def _with_symbolic_batches(function: Callable[..., Any]) -> Callable[..., Any]:
    """An older torch's matmul wants plain sizes in C++, but not in its Python version."""
    if torch.__version__ >= "2.13":
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        with enable_python_dispatcher():
            return function(*args, **kwargs)

    return call


_Tensor = torch.Tensor

ADAPTIVE_MAX_POOLS = {
    getattr(F, f"adaptive_max_pool{rank}d{ending}")
    for rank in (1, 2, 3)
    for ending in ("", "_with_indices")
}

DIFFERENTIABLE_FORMS: dict[object, Callable[..., Any]] = {
    F.max_pool1d: _max_pool1d,
    torch.max_pool1d: _max_pool1d,
    F.interpolate: _interpolate,
    F.scaled_dot_product_attention: _with_symbolic_batches(_attention),
    torch.cdist: _cdist,
    F.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    torch.masked_select: _masked_select,
    _Tensor.masked_select: _masked_select,
    torch.take_along_dim: _take_along_dim,
    _Tensor.take_along_dim: _take_along_dim,
    _Tensor.__rpow__: lambda exponent, base: _pow(base, exponent),
    **dict.fromkeys((torch.pow, _Tensor.pow, _Tensor.__pow__), _pow),
    **{f: _with_others_masked(f) for f in (torch.max, _Tensor.max, torch.min, _Tensor.min)},
    F.linear: _with_rows_merged(F.linear),
    **{
        f: _with_rows_merged(_with_symbolic_batches(f))
        for f in (torch.matmul, _Tensor.matmul, _Tensor.__matmul__)
    },
    **{f: _with_tensors(f) for f in (torch.lerp, _Tensor.lerp)},
    **{f: _with_run_time_alpha(f, 1) for f in (torch.add, _Tensor.add)},
    **{f: _with_run_time_alpha(f, -1) for f in (torch.sub, _Tensor.sub)},
}
