"""Times built ops beside eager PyTorch, torch.compile and a plain copy."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from aot.driver import timing
from aot.driver.lower import load_function, variant_label
from aot.driver.verify import ops_of
from aot.ir.index import evaluate, product
from aot.ir.tensor import Program, Role, Scattered
from aot.manifest.model import Project
from aot.reference.placement import beside
from aot.trace.functions import authors_arguments
from aot.trace.model import TracedOp
from aot.trace.samples import sample_arguments, variant_sizes


@dataclass(frozen=True)
class Measurement:
    """Times are in microseconds."""

    case: str
    sizes: Mapping[str, int]
    copy: float
    eager: float
    # None where torch.compile fails.
    inductor: float | None
    ours: float

    @property
    def speed_up(self) -> float:
        return min(self.eager, self.inductor or self.eager) / self.ours


@dataclass(frozen=True)
class Skipped:
    case: str
    reason: str


def measure_op(
    project: Project, op: TracedOp, package: ModuleType, device: str
) -> Iterator[Measurement | Skipped]:
    """Each variant that serves the op's first typical size on a CPU, or its last on a GPU."""
    name = op.declaration.name
    function, kernel = load_function(project, name), getattr(ops_of(project, package), name)
    wanted = (op.declaration.sizes or ({},))[-1 if device == "cuda" else 0]
    measured = set()
    for variant in op.variants:
        label, sizes = variant_label(name, op, variant), variant_sizes(op, variant, wanted)
        if sizes is not None and wanted.items() <= sizes.items() and label not in measured:
            measured.add(label)
            arguments = sample_arguments(op, variant, sizes, device)
            moved = _bytes_moved(variant.program, sizes)
            try:
                times = _time(op, function, kernel, arguments, moved, device)
            except NotImplementedError as error:  # as for a dtype that eager lacks on this device
                yield Skipped(label, "eager cannot run it: " + str(error).partition("\n")[0])
                continue
            inductor = times.get("inductor")
            yield Measurement(label, sizes, times["copy"], times["eager"], inductor, times["ours"])
    if not measured:
        yield Skipped(name, f"it takes no call of the sizes {dict(wanted)}")


def _time(
    op: TracedOp,
    function: Callable[..., Any],
    kernel: Callable[..., Any],
    arguments: Mapping[str, Any],
    moved: int,
    device: str,
) -> dict[str, float]:
    args, keywords = authors_arguments(op.declaration, function, arguments)
    torch.compiler.reset()
    if isinstance(function, torch.nn.Module):
        function = copy.deepcopy(function).to(device)
    compiled = torch.compile(function, dynamic=False)
    # Half of the bytes are read and half written. A `copy_` might go to a slower engine.
    source = torch.ones(moved // 8, device=device)
    contenders: dict[str, Callable[[], object]] = {
        "copy": functools.partial(torch.neg, source, out=torch.empty_like(source)),
        "eager": functools.partial(beside([*arguments.values()], function), *args, **keywords),
        "inductor": functools.partial(compiled, *args, **keywords),
        "ours": functools.partial(kernel, **arguments),
    }
    with torch.no_grad():
        try:
            contenders["inductor"]()
        except Exception:
            del contenders["inductor"]
        return (timing.time_on_gpu if device == "cuda" else timing.time_on_cpu)(contenders)


def _bytes_moved(program: Program, sizes: Mapping[str, int]) -> int:
    """Each array once and a written argument twice, but an indexed write only where it writes."""
    moved = 0
    for array in program.interface.arrays:
        value = program.outputs.get(array)
        count = product(array.shape)
        if array.role is Role.ARGUMENT and isinstance(value, Scattered):
            count = product(axis.extent for axis in value.axes)
        elif array.role is Role.ARGUMENT and value is not None:
            count *= 2
        moved += evaluate(count, sizes) * array.dtype.itemsize
    return moved
