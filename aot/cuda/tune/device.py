"""Runs and times compiled kernels on this machine's GPU, in torch's context."""

import ctypes
import statistics
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from aot.cuda.routes import Launch
from aot.cuda.toolchain.compile import Compilable, Compiled, MapFormat, capability
from aot.ir.launch import GPU_PROPERTIES, GPU_TARGET

_MAX_DYNAMIC_SHARED_BYTES = 8
_FLUSHED_BYTES = 256 << 20
_REALS = {"fp32": "f4x", "fp64": "d"}
_MAP_BYTES = 128


def gpu_sizes(target: str) -> dict[str, int]:
    """What the runtime would read of this machine's GPU."""
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    sizes = {x.size.name: int(getattr(properties, x.name)) for x in GPU_PROPERTIES}
    return sizes | {GPU_TARGET.name: capability(target)}


class Device:
    def __init__(self, target: str) -> None:
        self._target = target
        self._flushed = torch.empty(_FLUSHED_BYTES // 4, dtype=torch.int32, device="cuda")
        self._flushed.zero_()  # which also makes torch's context current
        self._capturing = torch.cuda.Stream()
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._functions: dict[Compilable, tuple[ctypes.c_void_p, Compiled]] = {}

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    def load(self, source: Compilable, kernel: Compiled) -> None:
        if source in self._functions:
            return
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        self._call("cuModuleLoadData", ctypes.byref(module), kernel.images[self._target])
        self._call("cuModuleGetFunction", ctypes.byref(function), module, kernel.name.encode())
        self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, kernel.shared_bytes)
        self._functions[source] = function, kernel

    def start(self, launch: Launch, grid: Sequence[int], values: Sequence[Any]) -> None:
        function, kernel = self._functions[launch.source]
        numbers = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in values]
        kinds = iter(kind for _, kind, _ in launch.source.parameters if kind in _REALS)
        formats = "".join(
            _REALS[next(kinds)] if isinstance(x, float) else "Q" if x >= 0 else "q" for x in numbers
        )
        words = ctypes.create_string_buffer(struct.pack(f"<{formats}QQ", *numbers, 0, 0))
        places = [ctypes.addressof(words) + 8 * at for at in range(len(values) + 2)]
        maps = ctypes.create_string_buffer(_MAP_BYTES * (len(kernel.maps) + 1))
        for at, form in enumerate(kernel.maps, 1):
            places[form.position] = (ctypes.addressof(maps) // _MAP_BYTES + at) * _MAP_BYTES
            self._encode(form, numbers[form.position :], places[form.position])
        addresses = (ctypes.c_void_p * len(places))(*places)
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        shape = (*grid, kernel.threads, 1, 1, kernel.shared_bytes)
        if kernel.is_cooperative:
            self._call("cuLaunchCooperativeKernel", function, *shape, stream, addresses)
        else:
            self._call("cuLaunchKernel", function, *shape, stream, addresses, None)

    def _encode(self, form: MapFormat, words: Sequence[int], place: int) -> None:
        """As runtime/cuda_graphs.cpp does."""
        rank = len(form.box)
        extents = (ctypes.c_uint64 * rank)(*words[rank:0:-1])
        strides = (x * form.element_bytes for x in words[2 * rank - 1 : rank : -1])
        array = ctypes.c_void_p(words[0]), extents, (ctypes.c_uint64 * rank)(*strides)
        tile = (ctypes.c_uint * rank)(*form.box[::-1]), (ctypes.c_uint * rank)(*[1] * rank)
        kind, how = (form.element_type, rank), (0, form.swizzle, 2, int(form.pads_with_nan))
        self._call("cuTensorMapEncodeTiled", ctypes.c_void_p(place), *kind, *array, *tile, *how)

    def time(self, run: Callable[[], object], repeats: int) -> float:
        """The median microseconds, each run starting with nothing of its own in the L2 cache."""
        graph = torch.cuda.CUDAGraph()  # or the host's time between launches would count
        with torch.cuda.stream(self._capturing):
            graph.capture_begin()
            run()
            graph.capture_end()
        graph.replay()
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for begin, end in events:
            self._flushed.zero_()
            begin.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return 1000 * statistics.median(float(begin.elapsed_time(end)) for begin, end in events)
