"""The C ABI through cffi."""

import operator
from collections.abc import Sequence
from typing import Any

import cffi

from ._about import DECLARATIONS
from .runtime import _library, library_path

ffi: Any = cffi.FFI()
ffi.cdef(DECLARATIONS)
lib: Any = ffi.dlopen(library_path)

_DTYPES = _library.dtypes()


def tensor(
    source: Any,
    shape: Sequence[int] | None = None,
    dtype: Any = None,
    strides: Sequence[int] | None = None,
    device: str = "cpu",
) -> Any:
    """A `DLTensor*` for an array, which it keeps alive; NULL for None.

    With `shape` and `dtype`, the source is instead an address, or a cffi or ctypes pointer. Then
    `strides` count elements, and `device` is "cpu" or like "cuda:0".
    """
    if source is None:
        return ffi.NULL
    if shape is None and dtype is None:
        address, name, shape, byte_strides, ordinal, export = _library.describe(source)
        itemsize = _dtype(name)[1]
        if any(step % itemsize for step, n in zip(byte_strides, shape, strict=True) if n > 1):
            raise ValueError("tensor: the array's strides are not whole elements; pass a copy")
        strides = [step // itemsize for step in byte_strides]
        return _describe(address, name, shape, strides, ordinal, (source, export))
    if shape is None or dtype is None:
        raise TypeError("tensor: a pointer needs both a shape and a dtype")
    if strides is not None and len(strides) != len(shape):
        raise ValueError(f"tensor: the shape {shape} and the strides {strides} differ in length")
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    return _describe(_address(source), name, shape, strides, _ordinal(str(device)), source)


def _dtype(name: str) -> tuple[int, int]:
    if name not in _DTYPES:
        raise TypeError(f"tensor: the dtype is {name}, but must be one of {', '.join(_DTYPES)}")
    return _DTYPES[name]


def _address(pointer: Any) -> int:
    if isinstance(pointer, ffi.CData):
        return int(ffi.cast("uintptr_t", pointer))
    if hasattr(pointer, "__index__"):
        return operator.index(pointer)
    import ctypes

    try:
        return ctypes.cast(pointer, ctypes.c_void_p).value or 0
    except ctypes.ArgumentError:
        kind = type(pointer).__name__
        raise TypeError(f"tensor: with a shape, pass an address or a pointer, not {kind}") from None


def _ordinal(device: str) -> int:
    family, _, number = device.partition(":")
    if device == "cpu":
        return -1
    if family != "cuda" or not (number or "0").isdecimal():
        raise ValueError(f"tensor: the device is {device!r}, but must be 'cpu' or like 'cuda:0'")
    return int(number or 0)


def _describe(
    address: int,
    dtype: str,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    ordinal: int,
    owner: object,
) -> Any:
    code, itemsize = _dtype(dtype)
    # With room for any rank, since a `_plan` function may fill them in.
    room = f"int64_t[{max(len(shape), lib.AOT_MAX_RANK)}]"
    extents = ffi.new(room, list(shape))
    steps = ffi.NULL if strides is None else ffi.new(room, list(strides))
    device = (lib.kDLCPU, 0) if ordinal < 0 else (lib.kDLCUDA, ordinal)
    fields = (ffi.cast("void*", address), device, len(shape), (code, 8 * itemsize, 1))
    described = ffi.new("DLTensor*", (*fields, extents, steps, 0))
    return ffi.gc(described, lambda _, kept=(extents, steps, owner): None)
