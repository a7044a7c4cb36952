"""Runs a route's routines on the loop IR's interpreter, with the checks that only a GPU needs."""

import numpy as np
import torch

from aot.cuda.nodes import GlobalLoad, GlobalWrite
from aot.ir.expr import Load
from aot.ir.index import Index, evaluate
from aot.ir.tensor import Buffer
from aot.loops.check import check_routine
from aot.loops.statements import Barrier
from aot.loops.tiles import lanes_of, memory_of
from aot.reference.loops import run_routine
from aot.reference.regions import Region, ScheduleError


def run_route(call, route, arguments):
    arrays = call.arrays_for(route)
    scalars = {name: x for name, x in arguments.items() if not isinstance(x, torch.Tensor)}
    symbols = scalars | call.sizes_for(route)
    memory = {x: Region.of_tensor(x.name, arrays[x], x not in route.scratch) for x in arrays}
    for launch in route.launches:
        check_routine(launch.routine)
        given = launch.stood_for.items()
        sizes = {x.name: evaluate(n, symbols) for x, n in given if isinstance(n, Index)}
        regions = memory | {x: memory[array] for x, array in given if isinstance(array, Buffer)}
        run_routine(launch.routine, symbols | sizes, regions, atomic_merges=True, watch=Threads())


class Threads:
    """Watches a block's threads.

    Two accesses give each element to the same thread only if their offsets and lanes are the same.
    Otherwise they need a barrier between them, if either one writes.
    """

    def __init__(self):
        self._task, self._since_barrier = None, []

    def __call__(self, task, node, value):
        if task != self._task or isinstance(node, Barrier):
            self._task, self._since_barrier = task, []
        if isinstance(node, Barrier):
            return
        is_load, lanes = isinstance(node, Load), lanes_of(node)
        buffer, offset = (node.tensor, node.index[0]) if is_load else (node.buffer, node.offset)
        offsets, mask = value(offset, lanes), value(node.mask, lanes)
        if isinstance(node, GlobalLoad | GlobalWrite) and node.addressing.vector > 1:
            _check_vectors(offsets, mask, value(node.addressing.lane, []), node.addressing.vector)
        if not is_load and node.merge:
            return
        touched = offsets[mask] * buffer.dtype.itemsize
        for memory, way, was_load, before in self._since_barrier:
            may_race = memory is memory_of(buffer) and way != (offset, lanes)
            if may_race and not (is_load and was_load) and np.isin(touched, before).any():
                raise ScheduleError(f"a block's threads race for an element of {buffer.name}")
        self._since_barrier.append((memory_of(buffer), (offset, lanes), is_load, touched))


def _check_vectors(offsets, mask, lane, size):
    """The emitter tells Triton that these are whole and aligned, and nothing checks that there."""
    dim = int(np.argmax(lane.shape))
    offsets, mask = (np.moveaxis(x, dim, -1).reshape(-1, size) for x in (offsets, mask))
    offsets = offsets[mask.any(1)]
    if (offsets != offsets[:, :1] // size * size + np.arange(size)).any():
        raise ScheduleError("a vector is not contiguous and aligned")
