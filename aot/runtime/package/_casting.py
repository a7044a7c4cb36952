"""For `style = "numpy"`: reads what a caller passed, picks built dtypes, and converts to them.

torch.compile traces this too, so tensors and Python numbers never go through NumPy.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from ._kinds import kind_of, numpy_dtype

_BOOL, _INTEGER, _FLOAT = range(3)
_DEFAULTS = ("bool", "int64", "float64")


class _DType(NamedTuple):
    kind: int
    # The integers that it holds exactly, and for a float the bits of its exponent.
    low: int
    high: int
    exponent: int = 0


def _float(digits: int, exponent: int) -> _DType:
    return _DType(_FLOAT, -(2**digits), 2**digits, exponent)


# In the order of preference, which is NumPy's for those that it has.
_DTYPES = {
    "bool": _DType(_BOOL, 0, 1),
    **{
        f"{sign}int{bits}": _DType(_INTEGER, low, low + 2**bits - 1)
        for bits in (8, 16, 32, 64)
        for sign, low in (("", -(2 ** (bits - 1))), ("u", 0))
    },
    "float16": _float(11, 5),
    "float32": _float(24, 8),
    "float64": _float(64, 11),  # NumPy calls the cast from any integer safe
    "bfloat16": _float(8, 8),
    "float8_e4m3fn": _float(4, 4),
    "float8_e5m2": _float(3, 5),
}
_PREFERENCE = {name: at for at, name in enumerate(_DTYPES)}


class Argument(NamedTuple):
    name: str
    # An array, or a Python number.
    value: Any
    dtype: str
    # A Python number or a list of them, which may take any dtype of its kind or a higher one.
    is_untyped: bool
    is_written: bool
    # The arguments that share it have one dtype.
    variable: str


def library_of(value: Any) -> Any:
    """The module with `broadcast_to` for an array, or None for anything else."""
    if isinstance(value, numpy.ndarray):
        return numpy
    for module, attribute in (("torch", "Tensor"), ("cupy", "ndarray"), ("jax", "Array")):
        if module in sys.modules and isinstance(value, getattr(sys.modules[module], attribute)):
            return sys.modules["jax.numpy" if module == "jax" else module]
    return None


def is_jax(value: Any) -> bool:
    return isinstance(value, sys.modules["jax"].Array)


def read(op: str, name: str, value: Any, is_written: bool, variable: str) -> Argument:
    library, is_untyped = library_of(value), False
    if library is None and is_written:
        raise TypeError(f"{op}: {name} is written, so it must be an array, not {type(value)}")
    if library is None and isinstance(value, int | float) and not isinstance(value, numpy.generic):
        kind = _BOOL if isinstance(value, bool) else _INTEGER if isinstance(value, int) else _FLOAT
        return Argument(name, value, _DEFAULTS[kind], True, False, variable)
    if library is None:
        is_untyped = _holds_python_numbers(value)
        value = _as_array(op, name, value)
    elif library is numpy and type(value) is not numpy.ndarray:
        kind_of(op, name, value)  # refuses a masked array
        value = numpy.asarray(value)
    return Argument(name, value, _dtype_of(value), is_untyped, is_written, variable)


def _holds_python_numbers(value: Any) -> bool:
    if not isinstance(value, list | tuple | range):
        return isinstance(value, int | float) and not isinstance(value, numpy.generic)
    return not value or _holds_python_numbers(value[0])


def _as_array(op: str, name: str, value: Any) -> Any:
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return numpy.from_dlpack(value)
        return numpy.asarray(value)
    except (ValueError, RuntimeError, BufferError) as error:
        raise ValueError(f"{op}: {name} cannot be made an array: {error}") from None


def _dtype_of(array: Any) -> str:
    if isinstance(array, numpy.ndarray):
        return _numpy_name(array.dtype)
    return str(array.dtype).removeprefix("torch.")


_numpy_names: dict[Any, str] = {}


def _numpy_name(dtype: Any) -> str:
    """Kept, since NumPy takes microseconds to spell one."""
    if dtype.kind in "biuf" and dtype not in _numpy_names:
        _numpy_names[dtype] = dtype.name
    return _numpy_names.get(dtype) or str(dtype.name)


def casts_safely(source: str, target: str) -> bool:
    a, b = _DTYPES[source], _DTYPES[target]
    return a.kind <= b.kind and b.low <= a.low and a.high <= b.high and a.exponent <= b.exponent


def choose(op: str, arguments: Sequence[Argument], built: Sequence[tuple[str, ...]]) -> Any:
    """The narrowest dtypes, one for each argument, that lose nothing."""
    given = tuple([argument.dtype for argument in arguments])
    if given in built:
        return given
    best, least = None, None
    for dtypes in built if all(dtype in _DTYPES for dtype in given) else ():
        costs = [_cost(x, dtypes[at], arguments) for at, x in enumerate(arguments)]
        if None not in costs:
            total = [sum([cost[part] for cost in costs if cost]) for part in (0, 1)]
            if least is None or total < least:
                best, least = dtypes, total
    if best is None:
        came = ", ".join([f"{x.name}: {x.dtype}" + " (written)" * x.is_written for x in arguments])
        listed = " or ".join([f"({', '.join(dtypes)})" for dtypes in built])
        raise TypeError(f"{op}: got {came}, which cannot be cast safely to {listed}; use astype")
    return best


def _cost(argument: Argument, target: str, others: Sequence[Argument]) -> tuple[int, int] | None:
    """Whether the conversion may round, and then how little it is wanted."""
    if argument.dtype == target or argument.is_written:
        return (0, 0) if argument.dtype == target else None
    kind, wanted = _DTYPES[argument.dtype].kind, _DTYPES[target]
    if casts_safely(argument.dtype, target):
        return 0, _PREFERENCE[target]
    is_empty = _is_array(argument.value) and 0 in argument.value.shape
    if not argument.is_untyped or (kind > wanted.kind and not is_empty):
        return None
    # As in NumPy 2, a number follows an array of its kind, and a list does not.
    peers = [x for x in others if x.variable == argument.variable and _is_array(x.value)]
    if not _is_array(argument.value) and any(_DTYPES[x.dtype].kind >= kind for x in peers):
        return 0, 0
    return 1, 100 * wanted.kind - wanted.high.bit_length()


def _is_array(value: Any) -> bool:
    return not isinstance(value, int | float)


def convert(op: str, argument: Argument, dtype: str, model: Any) -> Any:
    """Numbers and lists go beside `model`, the call's first array that is not NumPy's, if any."""
    value = argument.value
    if argument.is_untyped and _DTYPES[dtype].kind == _INTEGER:
        _check_range(op, argument, dtype)
    if argument.is_written:
        return value
    is_loose = argument.is_untyped or (isinstance(value, numpy.ndarray) and not value.ndim)
    library = library_of(model if is_loose and model is not None else value) or numpy
    if library.__name__ == "torch":
        if is_loose:
            numbers = value.tolist() if _is_array(value) else value
            return library.tensor(numbers, dtype=getattr(library, dtype), device=model.device)
        return value.to(getattr(library, dtype))
    return library.asarray(value, numpy_dtype(dtype))


def _check_range(op: str, argument: Argument, dtype: str) -> None:
    value = argument.value
    ends = (int(value.min(initial=0)), int(value.max(initial=0))) if _is_array(value) else (value,)
    for end in ends:
        if not _DTYPES[dtype].low <= end <= _DTYPES[dtype].high:
            raise OverflowError(f"{op}: {argument.name} holds {end}, which {dtype} cannot")
