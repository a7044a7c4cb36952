"""Sends the C ABI arbitrary descriptors of valid memory. Each call is right, or refused cleanly."""

import importlib
import random
import sys

import numpy as np

name = sys.argv[1]
runtime = importlib.import_module(name).runtime
ffi, lib = runtime.ffi, runtime.lib
rng = random.Random(0)
MEMORY = np.zeros(1 << 13, np.uint8)
FILLING = np.random.default_rng(0).integers(0, 60, len(MEMORY), np.uint8)
HUGE = (2**62, 2**63 - 1, -(2**63), 2**57)


def sometimes(usual, *others):
    return rng.choice(others) if rng.random() < 0.02 else usual


def descriptor(shape, dtype):
    """A DLTensor, and its layout if NumPy can view it."""
    dtype = np.dtype(sometimes(dtype, "u1", "i8", "f8"))
    shape = [sometimes(extent, 0, 1, 4) for extent in sometimes(shape, shape[1:], [2, *shape])]
    strides = [rng.choice([1, 1, 5, 25, -1, -6, rng.randint(-30, 30)]) for _ in shape]
    strides = strides if rng.random() < 0.5 else None
    offset = rng.randint(3000, 4000) & rng.choice([-1, -8])
    byte_strides = strides and [step * dtype.itemsize for step in strides]
    try:
        np.ndarray(shape, dtype, MEMORY, offset, byte_strides)
    except (TypeError, ValueError):  # it would leave the memory
        return descriptor(shape[-2:], dtype)
    tensor = runtime.tensor(MEMORY.ctypes.data + offset, shape, dtype, strides)
    moved = rng.choice([0, 8, 3])
    tensor.data, tensor.byte_offset = ffi.cast("char*", tensor.data) - moved, moved
    for dim, extent in enumerate(shape):
        if strides and extent <= 1:
            tensor.strides[dim] = rng.choice([*HUGE, 0])
    layout = shape, dtype, offset, byte_strides
    if rng.random() < 0.1:
        spoil(tensor, bool(strides))
        layout = None if 0 not in shape and shape else "empty"
    return tensor, layout


def spoil(tensor, has_strides):
    match rng.randrange(8):
        case 0:
            tensor.ndim = rng.choice([-1, 17, 2**31 - 1, -(2**31)])
        case 1:
            tensor.shape[0] = rng.choice([-1, *HUGE])
        case 2 if has_strides and tensor.shape[0] > 1:
            tensor.strides[0] = rng.choice(HUGE)
        case 3:
            tensor.dtype.lanes = rng.choice([0, 2])
        case 4:
            tensor.dtype.bits = rng.choice([0, 7, 255])
        case 5:
            tensor.device.device_type = rng.choice([0, 7, 10, -1])
        case 6:
            tensor.shape = ffi.NULL
        case _:
            tensor.data = ffi.NULL


def view(memory, layout):
    shape, dtype, offset, strides = layout
    return np.ndarray(shape, dtype, memory, offset, strides)


accepted = 0
for _ in range(6000):
    op = rng.choice(["mix", "transposed"])
    shape = [rng.randint(0, 4) or rng.randint(0, 2) for _ in range(rng.randint(1, 5))]
    shapes = [shape] * 3 if op == "mix" else [(shape := [*shape, 3][:2]), shape[::-1]]
    dtype = "i4" if op == "mix" else rng.choice(["u1", "i2", "i8"])
    tensors, layouts = zip(*(descriptor(shape, dtype) for shape in shapes), strict=True)
    MEMORY[:] = expected = FILLING.copy()
    if getattr(lib, f"{name}_{op}")(*tensors, ffi.NULL):
        assert ffi.string(getattr(lib, f"{name}_last_error")()).startswith(op.encode())
    elif "empty" not in layouts:
        assert None not in layouts, layouts
        x, *others = (view(FILLING, layout) for layout in layouts[:-1])
        view(expected, layouts[-1])[...] = x - others[0] if others else x.T + 1
        accepted += 1
    assert (expected == MEMORY).all(), (op, layouts)
print("accepted", accepted)
