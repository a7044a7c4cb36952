"""Runs generated kernels in Triton's interpreter, with what that lacks filled in."""

import contextlib
import json
import os
import re
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle


class DeviceAssertError(Exception):
    pass


def _data(tensor):
    return tensor.handle.data


def _like(tensor, data):
    """A tensor of another's dtype. The interpreter holds a scalar as one element."""
    data = np.asarray(data)
    is_tile = data.ndim > 1 or data.size > 1
    kind = tl.block_type(tensor.dtype, list(data.shape)) if is_tile else tensor.dtype
    data = data.astype(_data(tensor).dtype).reshape(data.shape or 1)
    return tl.tensor(TensorHandle(data, tensor.dtype), kind)


def _through_torch(function):
    def call(*operands):
        values = np.broadcast_arrays(*map(_data, operands))
        return _like(operands[0], function(*(torch.from_numpy(x.copy()) for x in values)).numpy())

    return call


class _Libdevice:
    def __getattr__(self, name):
        name = {"div_rn": "div", "sqrt_rn": "sqrt", "rint": "round"}.get(name, name)
        return _through_torch(getattr(torch, name))


def _instruction(text, _constraints, operands, *_):
    if text.startswith("cvt.rn.bf16x2"):
        return operands[0].to(tl.bfloat16).to(tl.float32).to(tl.uint32, bitcast=True)
    function = {"ex2": torch.exp2, "div": torch.div, "sqrt": torch.sqrt}[text.partition(".")[0]]
    return _through_torch(function)(*operands)


def _combined(function, operands, left, right):
    """The combiner on whole arrays, which the interpreter would call for each element."""
    pairs = zip(operands * 2, (*left, *right), strict=True)
    results = function.fn(*(_like(like, x.reshape(1, -1)) for like, x in pairs))
    results = results if isinstance(results, tuple) else (results,)
    shape = left[0].shape
    return [np.broadcast_to(_data(x), (1, left[0].size)).reshape(shape) for x in results]


def _fold(step):
    def fold(operands, axis, function, keep_dims=True):
        many = isinstance(operands, tuple)
        operands = operands if many else (operands,)
        values = [np.moveaxis(_data(x).reshape(_data(x).shape), axis, 0) for x in operands]
        values = step(lambda left, right: _combined(function, operands, left, right), values)
        values = [np.moveaxis(x, 0, axis) if keep_dims else x[0] for x in values]
        results = tuple(map(_like, operands, values))
        return results if many else results[0]

    return fold


@_fold
def _reduce(combine, values):
    while len(values[0]) > 1:
        values = combine([x[::2] for x in values], [x[1::2] for x in values])
    return values


@_fold
def _scan(combine, values):
    reach = 1
    while reach < len(values[0]):
        later = combine([np.roll(x, reach, 0) for x in values], values)
        values = [
            np.concatenate([x[:reach], y[reach:]]) for x, y in zip(values, later, strict=True)
        ]
        reach *= 2
    return values


def _assert(condition, message):
    if not _data(condition).all():
        raise DeviceAssertError(message)


def _cast(builder, source, target, *_):
    """The interpreter's own truncates to bfloat16."""
    data, target = source.data, target.scalar
    if source.dtype.scalar == tl.bfloat16:
        data = data.view(ml_dtypes.bfloat16)
    if target == tl.bfloat16:
        return TensorHandle(data.astype(ml_dtypes.bfloat16).view(np.uint16), target)
    return TensorHandle(data.astype(interpreter._get_np_dtype(target)), target)


def _splat(builder, kind, scalar):
    """The interpreter's own gives a comparison's result its operands' dtype."""
    return TensorHandle(np.full(kind.shape, scalar.data.ravel()[0]), scalar.dtype.scalar)


def _all_ones(builder, dtype):
    """Triton 3.6 makes these from -1, which NumPy refuses for an unsigned dtype."""
    return TensorHandle(~np.zeros(1, interpreter._get_np_dtype(dtype)), dtype.scalar)


def _fma(*operands):
    a, b, c = (_data(x).astype(np.longdouble) for x in operands)
    return _like(operands[0], a * b + c)


class _Language:
    """`triton.language`, which the interpreter patches while it runs, with some replacements."""

    inline_asm_elementwise = staticmethod(_instruction)
    reduce = staticmethod(_reduce)
    associative_scan = staticmethod(_scan)
    device_assert = staticmethod(_assert)
    fma = staticmethod(_fma)

    def __init__(self, arrays):
        self._spans = [_span(array) for array in arrays if array.numel()]

    def __getattr__(self, name):
        return getattr(tl, name)

    def range(self, count, **_):
        return range(int(_data(count).item()))

    def dot(self, left, right, total, out_dtype, input_precision=None):
        """The interpreter's own takes the bits of a bfloat16 for an integer."""
        a, b = (_data(x.to(out_dtype)) for x in (left, right))
        return _like(total, _data(total) + a @ b)

    def max(self, values):
        return _like(values, _data(values).max())

    def load(self, pointer, mask=None, other=None, eviction_policy=""):
        self._check(pointer, mask)
        # What a masked lane holds is unspecified, so make it something that would show.
        loaded = tl.load(pointer, mask=mask)
        if mask is not None:
            poison = (
                np.full(1, -1 if other is None else other)
                .astype(f"i{_data(loaded).itemsize}")
                .view(_data(loaded).dtype)
            )
            loaded.handle.data = np.where(_data(mask), _data(loaded), poison)
        return loaded

    def store(self, pointer, value, mask=None):
        self._check(pointer, mask)
        tl.store(pointer, value, mask=mask)

    def _check(self, pointer, mask):
        addresses = _data(pointer)
        if mask is not None:
            addresses = addresses[np.broadcast_to(_data(mask), addresses.shape)]
        inside = [(low <= addresses) & (addresses < high) for low, high in self._spans]
        assert np.any([np.zeros(addresses.shape, bool), *inside], 0).all(), "outside every array"


def _span(array):
    last = sum((size - 1) * step for size, step in zip(array.shape, array.stride(), strict=True))
    return array.data_ptr(), array.data_ptr() + (last + 1) * array.itemsize


class _Descriptor:
    """The interpreter's own has no place among a kernel's arguments."""

    def __init__(self, kind, words):
        name, tile = re.fullmatch(r"tensordesc<(\w+)(.*)>", kind).groups()
        self._dtype, self._tile = tl.str_to_ty(name, None), json.loads(tile)
        memory = next(words)
        shape, strides = ([next(words) for _ in self._tile] for _ in range(2))
        assert memory.data_ptr() % 16 == 0 and min(shape) > 0
        assert all(stride * memory.itemsize % 16 == 0 for stride in strides[:-1])
        held = np.dtype(interpreter._get_np_dtype(self._dtype))
        memory = memory.view(torch.uint8).numpy().view(held)
        self._array = np.lib.stride_tricks.as_strided(
            memory, shape, np.array(strides) * held.itemsize
        )

    def _part(self, corner):
        starts = [int(_data(x).item()) for x in corner]
        return self._array[tuple(slice(x, x + n) for x, n in zip(starts, self._tile, strict=True))]

    def load(self, corner):
        part, tile = self._part(corner), np.zeros(self._tile, self._array.dtype)
        tile[tuple(map(slice, part.shape))] = part
        return tl.tensor(TensorHandle(tile, self._dtype), tl.block_type(self._dtype, self._tile))

    def store(self, corner, value):
        part = self._part(corner)
        part[...] = _data(value)[tuple(map(slice, part.shape))]


def _argument(kind, words):
    if kind.startswith("tensordesc"):
        return _Descriptor(kind, words)
    name, value = kind.lstrip("*"), next(words)
    dtype = tl.str_to_ty(name, None)
    if kind.startswith("*"):
        dtype, data = tl.pointer_type(dtype), np.array([value.data_ptr()], np.uint64)
    else:
        data = np.array([value], interpreter._get_np_dtype(dtype))
    return tl.tensor(TensorHandle(data, dtype), dtype)


def run(source, blocks, values):
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        namespace = source.define()
    kernel = namespace[source.name].fn
    builder = interpreter.interpreter_builder
    casts = dict.fromkeys(["create_fp_ext", "create_fp_trunc", "create_fp_to_fp"], _cast)
    mended = {"create_splat": _splat, "get_all_ones_value": _all_ones}
    with contextlib.ExitStack() as stack:
        stack.callback(interpreter._patch_lang(kernel).restore)
        stack.enter_context(mock.patch.multiple(type(builder), **casts, **mended))
        # As in a build. Its tests would be most of the work, and their asserts are ignored here.
        unchecked = replace(builder.options, sanitize_overflow=False)
        stack.enter_context(mock.patch.object(builder, "options", unchecked))
        stack.enter_context(np.errstate(all="ignore"))
        arrays = [value for value in values if isinstance(value, torch.Tensor)]
        language = _Language(arrays)
        namespace.update(tl=language, libdevice=_Libdevice(), range=language.range)
        words = iter(values)
        arguments = [_argument(kind, words) for _, kind, _ in source.parameters]
        builder.set_grid_dim(blocks, 1, 1)
        for block in range(blocks):
            builder.set_grid_idx(block, 0, 0)
            kernel(*arguments)


def start(launch, grid, values):
    run(launch.source, grid[0], values)
