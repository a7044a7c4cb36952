"""Hands lowered ops to the stages that work on the whole package."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from aot.cuda import generate as cuda
from aot.cuda.model import GpuCode, Request, Spare
from aot.cuda.toolchain.compile import capability
from aot.driver.failures import FailedOpsError
from aot.driver.lower import LoweredOp
from aot.driver.options import Options
from aot.driver.progress import Advance
from aot.driver.recipes import recipe_units
from aot.driver.workers import for_each_op
from aot.emit.cxx import Unit
from aot.host.model import CompiledOp, CompiledVariant, Host
from aot.ir.expr import Tensor, same_index
from aot.ir.launch import GPU_TARGET
from aot.link.library import GPU_LAUNCHERS, Code
from aot.manifest.model import TUNING_FILE, Project
from aot.trace.model import Variant
from aot.trace.sizes.prover import is_impossible

Ops = Mapping[str, LoweredOp]


@dataclass(frozen=True)
class Gpu:
    code: GpuCode
    # For each op, where its variants stand in the code's lists.
    places: Mapping[str, range]

    def launchers(self, op: str) -> list[tuple[Unit | None, Spare | None]]:
        return [(self.code.units[at], self.code.spares.get(at)) for at in self.places[op]]

    def units(self, op: str) -> list[Unit]:
        pairs = ((unit, spare and spare.unit) for unit, spare in self.launchers(op))
        return [unit for pair in pairs for unit in pair if unit]


@dataclass(frozen=True)
class Derivations:
    """The code that computes derived constants."""

    tier: str
    by_recipe: Mapping[Tensor, Unit]
    by_op: Mapping[str, Sequence[Unit]]


def gpu_requests(name: str, op: LoweredOp, architectures: Sequence[str] = ()) -> list[Request]:
    def unreached(variant: Variant) -> Iterator[str]:
        for architecture in architectures if GPU_TARGET in variant.gpus.free else ():
            if is_impossible(variant.gpus, same_index(GPU_TARGET, capability(architecture))):
                yield architecture

    allows_tf32 = op.traced.declaration.precision == "tf32"
    return [
        Request(label, x.cuda_plan or x.plan, x.spare_plan, tuple(unreached(variant)), allows_tf32)
        for label, variant, x in op.labelled(name)
    ]


def generate_gpu(project: Project, ops: Ops, options: Options, progress: Advance) -> Gpu:
    def generate(*names: str) -> Gpu:
        requests: list[Request] = []
        places = {}
        for name in names:
            start = len(requests)
            requests += gpu_requests(name, ops[name], project.cuda)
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

    def compiled(
        op: LoweredOp, launchers: Iterator[tuple[Unit | None, Spare | None]]
    ) -> CompiledOp:
        variants = []
        for variant in op.variants:
            cpu = {place: variant.units[tier] for place, tier in tiers.items()}
            launcher, spare = next(launchers)
            built = CompiledVariant(variant.plan, cpu, launcher, variant.cuda_plan)
            if spare:
                other = replace(built, cuda=spare.unit, cuda_plan=variant.spare_plan)
                built = replace(built, spare=other, capabilities=spare.others)
            variants.append(built)
        gradient = compiled(op.gradient, launchers) if op.gradient else None
        return CompiledOp(op.traced, tuple(variants), gradient)

    return [compiled(op, iter(gpu.launchers(name))) for name, op in ops.items()]


def derivations(ops: Ops, gpu: Gpu, tier: str) -> Derivations:
    by_recipe: dict[Tensor, Unit] = {}
    by_op = {}
    for name, op in ops.items():
        on_cpu = [unit for _, _, variant in op.labelled(name) for unit in variant.units.values()]
        by_op[name] = recipe_units([*on_cpu, *gpu.units(name)], tier, by_recipe)
    return Derivations(tier, by_recipe, by_op)


def library_code(ops: Ops, gpu: Gpu, derived: Derivations, host: Host) -> Code:
    units: dict[str, dict[str, list[Unit]]] = {}
    for name, op in ops.items():
        units[name] = {GPU_LAUNCHERS: gpu.units(name)}
        for _, _, variant in op.labelled(name):
            for tier, unit in variant.units.items():
                units[name].setdefault(tier, []).append(unit)
        units[name][derived.tier] += derived.by_op[name]
    callers = [name for name, op in ops.items() if op.calls_externs]
    return Code(units, {**host.sources, "gpu_images.cpp": gpu.code.images}, callers)
