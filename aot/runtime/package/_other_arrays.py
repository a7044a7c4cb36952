"""Arrays from outside NumPy and torch: how to read them, and how to make more of their kind."""

import array
import ctypes
import math
import sys
from typing import Any

from ._kinds import numpy_dtype

_CPU_DEVICES = (1, 3)  # DLPack's CPU and pinned memory
_CUDA_DEVICES = (2, 13)  # its CUDA and managed memory
_LEGACY_STREAM = 1  # DLPack's name for stream 0

_LETTERS: dict[str, tuple[str, Any]] = {
    "bool": ("?", ctypes.c_bool),
    "int8": ("b", ctypes.c_int8),
    "int16": ("h", ctypes.c_int16),
    "int32": ("i", ctypes.c_int32),
    "int64": ("q", ctypes.c_int64),
    "uint8": ("B", ctypes.c_uint8),
    "uint16": ("H", ctypes.c_uint16),
    "uint32": ("I", ctypes.c_uint32),
    "float32": ("f", ctypes.c_float),
    "float64": ("d", ctypes.c_double),
}


class Kind:
    """Gives NumPy results unless it is refined."""

    immutable = False

    def stream(self, source: Any) -> int | None:
        """The library's current CUDA stream, if it has one."""
        return None

    def export(self, op: str, name: str, source: Any, stream: int) -> Any:
        """A DLPack capsule, memoryview, NumPy array or (address, GPU, dtype, shape, strides)."""
        raise NotImplementedError

    def empty(self, model: Any, shape: tuple[int, ...], dtype: str) -> Any:
        import numpy

        return numpy.empty(shape, numpy_dtype(dtype))

    def finish(self, model: Any, filled: Any) -> Any:
        """What the caller gets, once an array from `empty` is filled."""
        return filled


class NumPyScalar(Kind):
    immutable = True

    def export(self, op: str, name: str, source: Any, stream: int) -> Any:
        return sys.modules["numpy"].asarray(source)


class Buffer(Kind):
    """Gives a ctypes array for one, an `array.array` for one if it can, and else a memoryview."""

    def export(self, op: str, name: str, source: Any, stream: int) -> Any:
        return memoryview(source)

    def empty(self, model: Any, shape: tuple[int, ...], dtype: str) -> Any:
        if dtype not in _LETTERS:
            raise TypeError(f"a plain buffer cannot hold {dtype}; pass NumPy arrays, or out=")
        letter, element = _LETTERS[dtype]
        size = math.prod(shape) * ctypes.sizeof(element)
        if isinstance(model, array.array) and len(shape) == 1 and letter in array.typecodes:
            return array.array(letter, bytes(size))
        if size and not isinstance(model, ctypes.Array | ctypes._SimpleCData):
            view: Any = memoryview(bytearray(size))
            return view.cast(letter, shape)
        nested: Any = element
        for extent in reversed(shape):
            nested *= extent
        return nested()


class DLPackProducer(Kind):
    """Gives arrays of its array API namespace, if it has one."""

    def export(self, op: str, name: str, source: Any, stream: int) -> Any:
        device, _ = source.__dlpack_device__()
        if device not in _CPU_DEVICES + _CUDA_DEVICES:
            raise ValueError(
                f"{op}: {name} is on an unsupported device; move it to the CPU or a CUDA device"
            )
        options = {"stream": stream or _LEGACY_STREAM} if device in _CUDA_DEVICES else {}
        try:
            try:
                capsule = source.__dlpack__(max_version=(1, 1), **options)
            except TypeError:  # it predates versioned capsules
                capsule = source.__dlpack__(**options)
        except BufferError as error:
            raise TypeError(f"{op}: {name} cannot be shared through DLPack: {error}") from error
        if type(capsule).__name__ != "PyCapsule":
            raise TypeError(f"{op}: {name} has a __dlpack__ that does not return a capsule")
        return capsule

    def empty(self, model: Any, shape: tuple[int, ...], dtype: str) -> Any:
        if hasattr(model, "__array_namespace__"):
            namespace = model.__array_namespace__()
            if not hasattr(namespace, dtype):
                raise TypeError(f"{type(model).__name__} has no {dtype}; pass out=")
            return namespace.empty(shape, dtype=getattr(namespace, dtype), device=model.device)
        if model.__dlpack_device__()[0] in _CUDA_DEVICES:
            raise TypeError(
                f"a {type(model).__name__} has no __array_namespace__ to allocate on the GPU with; "
                "pass contiguous arrays and out=, or arrays of torch, CuPy or JAX"
            )
        return super().empty(model, shape, dtype)


class CuPy(Kind):
    """Read from its attributes, which costs less than DLPack and serves every dtype."""

    def stream(self, source: Any) -> int:
        with source.device:
            return int(sys.modules["cupy"].cuda.get_current_stream().ptr)

    def export(self, op: str, name: str, source: Any, stream: int) -> Any:
        if stream != self.stream(source):
            with source.device:
                sys.modules["cupy"].cuda.get_current_stream().synchronize()
        dtype = source.dtype.name if source.dtype.isnative else source.dtype.str
        return source.data.ptr, source.device.id, dtype, source.shape, source.strides

    def empty(self, model: Any, shape: tuple[int, ...], dtype: str) -> Any:
        with model.device:
            return sys.modules["cupy"].empty(shape, numpy_dtype(dtype))


class Jax(DLPackProducer):
    """A result is filled in before anything has seen it, and keeps its dtype even without x64."""

    immutable = True

    def export(self, op: str, name: str, source: Any, stream: int) -> Any:
        if isinstance(source, sys.modules["jax"].core.Tracer):
            raise TypeError(
                f"{op}: {name} is a JAX tracer, but must be a concrete array; "
                "call the op outside jit, grad and vmap, or through jax.pure_callback"
            )
        if len(source.devices()) != 1:
            raise ValueError(f"{op}: {name} is on several devices; put it on one")
        return super().export(op, name, source, stream)

    def empty(self, model: Any, shape: tuple[int, ...], dtype: str) -> Any:
        jax, (device,), element = sys.modules["jax"], model.devices(), numpy_dtype(dtype)
        if device.platform == "cpu":
            # JAX adopts memory that is aligned to 64 bytes, and copies any other.
            size = math.prod(shape) * element.itemsize
            memory = sys.modules["numpy"].empty(size + 64, "uint8")
            return memory[-memory.ctypes.data % 64 :][:size].view(element).reshape(shape)
        with self.wide_dtypes(), jax.ensure_compile_time_eval():
            made = jax.numpy.zeros(shape, element, device=device)
            # One of no dimensions may be a cached constant, which must never be written.
            return (made if shape else made.copy()).block_until_ready()

    def finish(self, model: Any, filled: Any) -> Any:
        jax, (device,) = sys.modules["jax"], model.devices()
        with self.wide_dtypes():
            return jax.device_put(filled, device) if device.platform == "cpu" else filled

    @staticmethod
    def wide_dtypes() -> Any:
        jax = sys.modules["jax"]
        return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


_NUMPY_SCALAR, _BUFFER, _PRODUCER = NumPyScalar(), Buffer(), DLPackProducer()
_KNOWN = (("numpy", "generic", _NUMPY_SCALAR), ("cupy", "ndarray", CuPy()), ("jax", "Array", Jax()))


def other_kind(op: str, name: str, source: Any) -> Kind:
    for module, attribute, kind in _KNOWN:
        if isinstance(source, getattr(sys.modules.get(module), attribute, ())):
            return kind
    if hasattr(source, "__dlpack__") and hasattr(source, "__dlpack_device__"):
        return _PRODUCER
    try:
        memoryview(source)
    except TypeError:
        came = "is None" if source is None else f"has type {type(source).__name__}"
        raise TypeError(
            f"{op}: {name} {came}, but must be an array: one of NumPy, torch, JAX or CuPy, "
            "or any object with __dlpack__ or the buffer protocol"
        ) from None
    return _BUFFER
