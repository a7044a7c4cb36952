"""Hands lowered ops to the stages that work on the whole package."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from aot.cuda import generate as cuda
from aot.cuda.model import GpuCode, Request
from aot.driver.failures import FailedOpsError
from aot.driver.lower import LoweredOp
from aot.driver.options import Options
from aot.driver.progress import Advance
from aot.driver.workers import for_each_op
from aot.emit.cxx import Unit
from aot.host.model import CompiledOp, CompiledVariant, Host
from aot.link.library import GPU_LAUNCHERS, Code
from aot.manifest.model import TUNING_FILE, Project

Ops = Mapping[str, LoweredOp]


@dataclass(frozen=True)
class Gpu:
    code: GpuCode
    # For each op, where its variants stand in the code's lists.
    places: Mapping[str, range]

    def units(self, op: str) -> list[Unit | None]:
        return [self.code.units[place] for place in self.places[op]]


def gpu_requests(name: str, op: LoweredOp) -> list[Request]:
    return [Request(label, v.cuda_plan or v.plan) for label, _, v in op.labelled(name)]


def generate_gpu(project: Project, ops: Ops, options: Options, progress: Advance) -> Gpu:
    def generate(*names: str) -> Gpu:
        requests: list[Request] = []
        places = {}
        for name in names:
            start = len(requests)
            requests += gpu_requests(name, ops[name])
            places[name] = range(start, len(requests))
        cache, tuning = options.cache / "cuda", project.root / TUNING_FILE
        code = cuda.generate(requests, project.cuda, cache, tuning, options.jobs or 1, progress)
        return Gpu(code, places)

    try:
        return generate(*ops)
    except Exception:
        generate()  # raises again if no op is to blame
        if failures := for_each_op(generate, list(ops), 0)[1]:
            raise FailedOpsError(failures) from None
        raise


def compiled_ops(ops: Ops, tiers: Mapping[str, str], gpu: Gpu) -> list[CompiledOp]:
    """`tiers` says which tier fills each of the runtime's places."""

    def compiled(op: LoweredOp, launchers: Iterator[Unit | None]) -> CompiledOp:
        variants = []
        for variant in op.variants:
            cpu = {place: variant.units[tier].symbol for place, tier in tiers.items()}
            symbol = launcher.symbol if (launcher := next(launchers)) else None
            variants.append(CompiledVariant(variant.plan, cpu, symbol, variant.cuda_plan))
        gradient = compiled(op.gradient, launchers) if op.gradient else None
        return CompiledOp(op.traced, tuple(variants), gradient)

    return [compiled(op, iter(gpu.units(name))) for name, op in ops.items()]


def library_code(ops: Ops, gpu: Gpu, host: Host) -> Code:
    units: dict[str, dict[str, list[Unit]]] = {}
    for name, op in ops.items():
        units[name] = {GPU_LAUNCHERS: [unit for unit in gpu.units(name) if unit]}
        for _, _, variant in op.labelled(name):
            for tier, unit in variant.units.items():
                units[name].setdefault(tier, []).append(unit)
    return Code(units, {**host.sources, "gpu_images.cpp": gpu.code.images})
