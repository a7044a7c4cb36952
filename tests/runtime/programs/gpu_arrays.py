"""Stand-ins for CuPy and for a DLPack producer on a GPU. They print what is asked of them."""

import contextlib
import ctypes
import sys
import types

import numpy as np


class Device(contextlib.nullcontext):
    id = 0


class ndarray:
    def __init__(self, host):
        self.host, self.device = host, Device()
        self.shape, self.strides, self.dtype = host.shape, host.strides, host.dtype
        self.data = types.SimpleNamespace(ptr=host.ctypes.data)


def empty(shape, dtype):
    print("allocate", dtype, flush=True)
    return ndarray(np.empty(shape, dtype))


stream = types.SimpleNamespace(ptr=77)
cuda = types.SimpleNamespace(get_current_stream=lambda: stream)
sys.modules["cupy"] = sys.modules[__name__]


class Producer:
    def __init__(self, host):
        self.host = host

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        print("ready on", stream, flush=True)
        capsule = self.host.__dlpack__()
        pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
        pointer_in.restype, pointer_in.argtypes = (
            ctypes.c_void_p,
            [ctypes.py_object, ctypes.c_char_p],
        )
        ctypes.c_int32.from_address(pointer_in(capsule, b"dltensor") + 8).value = 2
        return capsule
