"""Times contenders against one another."""

import ctypes
import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Contenders = Mapping[str, Callable[[], object]]

_ROUNDS = 5
_TURN_SECONDS = 0.03
_CACHE_FLUSH_BYTES = 256 << 20
_GPU_REPLAYS = 25


def keep_freed_memory() -> None:
    """Or glibc unmaps each large result, and every contender is timed on its page faults."""
    mallopt = ctypes.CDLL(None).mallopt
    trim_threshold, mmap_max = -1, -4
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_max, 0)


def time_on_cpu(contenders: Contenders) -> dict[str, float]:
    """Median microseconds. They take short turns, so that a drift in speed meets them all."""
    taken: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, call in contenders.items():
            time.sleep(_TURN_SECONDS)  # until the threads of the last one stop spinning
            call()
            marks = [time.perf_counter()]
            while marks[-1] - marks[0] < _TURN_SECONDS:
                call()
                marks.append(time.perf_counter())
            taken[name] += (end - start for start, end in itertools.pairwise(marks))
    return {name: 1e6 * statistics.median(seconds) for name, seconds in taken.items()}


def time_on_gpu(contenders: Contenders) -> dict[str, float]:
    """Median microseconds to replay a CUDA graph, which leaves the host out, from a cold L2."""
    filler = torch.empty(_CACHE_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    return {name: _time_replays(call, filler) for name, call in contenders.items()}


def _time_replays(call: Callable[[], object], filler: torch.Tensor) -> float:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    stream, spans = torch.cuda.current_stream(), []
    for _ in range(_GPU_REPLAYS):
        filler.zero_()
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        graph.replay()
        spans.append((start, stream.record_event(torch.cuda.Event(enable_timing=True))))
    stream.synchronize()
    return 1e3 * float(statistics.median(start.elapsed_time(end) for start, end in spans))
