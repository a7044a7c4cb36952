"""One op, from its function to fused plans and C++."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import aot
from aot.cpu.generate import generate
from aot.cpu.tiers import TIERS
from aot.driver.unbuilt import make_importable
from aot.driver.workers import for_each_op
from aot.emit.cxx import Unit
from aot.errors import AuthorError
from aot.fuse.plan import make_plan
from aot.ir.kernel import Plan
from aot.ir.tensor import Program, Returned
from aot.manifest.model import OpDeclaration, Project
from aot.passes.regroup import regrouped
from aot.passes.windows.moments import scans_moments
from aot.store.cache import Cache, digest, digest_of_modules
from aot.store.graphs import dump_graph, graph_digest, load_graph
from aot.trace.functions import import_function, import_object
from aot.trace.model import TracedOp, Variant
from aot.trace.ops import trace_op
from aot.trace.weights import Weights


@dataclass(frozen=True)
class LoweredVariant:
    plan: Plan
    cuda_plan: Plan | None
    # By tier.
    units: Mapping[str, Unit]
    # With a `cuda_function`: the plan of `function`, for GPUs that cannot run its kernels.
    spare_plan: Plan | None = None


@dataclass(frozen=True)
class LoweredOp:
    traced: TracedOp
    variants: tuple[LoweredVariant, ...]
    gradient: LoweredOp | None

    @property
    def calls_externs(self) -> bool:
        return any(externs_of(variant.program) for _, variant, _ in self.labelled(""))

    def labelled(self, name: str) -> Iterator[tuple[str, Variant, LoweredVariant]]:
        """Every variant, the gradient's too."""
        for variant, lowered in zip(self.traced.variants, self.variants, strict=True):
            yield variant_label(name, self.traced, variant), variant, lowered
        if self.gradient:
            yield from self.gradient.labelled(f"{name} backward")


def externs_of(program: Program) -> list[str]:
    callees = (x.call.callee for x in program.tensors() if isinstance(x, Returned))
    return sorted({callee for callee in callees if isinstance(callee, str)})


def variant_label(name: str, op: TracedOp, variant: Variant) -> str:
    """As in "norm bfloat16 dim=1 bias=None"."""
    choices = [f"{key}={value!r}" for key, value in variant.choices.items() if key in op.parameters]
    absent = [f"{key}=None" for key in sorted(variant.absent)]
    form = [f"len(...)={variant.form.rank}"] * (variant.form.rank is not None)
    form += [f"{key}[{dim}]=1" for key, dim in sorted(variant.form.narrow)]
    return " ".join([name, *map(str, variant.dtypes.values()), *choices, *absent, *form])


def load_function(project: Project, op: str) -> Any:
    make_importable(project)
    declaration = project.ops[op]
    # Bytecode would litter the project, and could hide an edit made within the same second.
    with mock.patch.object(sys, "dont_write_bytecode", True):
        try:
            return import_function(project, declaration.function, declaration.origin)
        finally:
            _refuse_hidden_module(project, declaration)


def load_module(project: Project) -> torch.nn.Module | None:
    """The one whose weights `load` replaces."""
    if not (declared := project.weights):
        return None
    make_importable(project)
    with mock.patch.object(sys, "dont_write_bytecode", True):
        module = import_object(project, declared.module, declared.origin)
    if not isinstance(module, torch.nn.Module):
        way_out = "Name the instance of nn.Module that the functions use."
        raise AuthorError(f"{declared.module} is not a module of torch's", way_out, declared.origin)
    return module


def _refuse_hidden_module(project: Project, declaration: OpDeclaration) -> None:
    """An author's `signal.py` would lose to Python's, and `src/mylib` to an installed copy."""
    name = declaration.function.partition(":")[0].partition(".")[0]
    own, loaded = (
        PathFinder.find_spec(name, [str(project.path), str(project.root / "src")]),
        sys.modules.get(name),
    )
    if not (own and own.origin and loaded):
        return
    if Path(getattr(loaded, "__file__", None) or "").resolve() != Path(own.origin).resolve():
        cause = f"{own.origin} is hidden by another module named `{name}`, which the build uses"
        raise AuthorError(cause, "Rename yours, or set `path` to its folder.", declaration.origin)


def trace(project: Project, op: str) -> TracedOp:
    function, weights = load_function(project, op), Weights(load_module(project))
    return trace_op(project.ops[op], function, project.externs, project.cuda, weights)


def lower(
    project: Project, op: TracedOp, tiers: Sequence[str], cache: Cache, jobs: int = 0
) -> LoweredOp:
    """`jobs` are the processors that no other op needs, as where a project is one model."""

    def lower_variant(position: str) -> LoweredVariant:
        return _lower_variant(project, op.variants[int(position)], tiers, cache)

    positions = [str(position) for position in range(len(op.variants))]
    if min(jobs, len(positions)) > 1:
        lowered, failures = for_each_op(lower_variant, positions, jobs)
        for failure in failures.values():
            raise failure
        variants = tuple(lowered.values())
    else:
        variants = tuple(map(lower_variant, positions))
    gradient = lower(project, op.gradient, tiers, cache, jobs) if op.gradient else None
    return LoweredOp(op, variants, gradient)


def _lower_variant(
    project: Project, variant: Variant, tiers: Sequence[str], cache: Cache
) -> LoweredVariant:
    if variant.cuda_program:
        plain = _lower_variant(project, replace(variant, cuda_program=None), tiers, cache)
        spare = plain.cuda_plan or plain.plan
        return LoweredVariant(plain.plan, make_plan(variant.cuda_program), plain.units, spare)
    symbols = [project.externs[name].symbol for name in externs_of(variant.program)]
    # Code does not depend on the values of weights.
    program = graph_digest(_in_order(variant.program) | {"constants": None})
    key = digest(compiler_digest(), program, repr(symbols), *tiers)
    if stored := cache.get(key):
        lowered: LoweredVariant = load_graph(stored)
        return lowered
    plan = make_plan(variant.program, serial=True)
    units = generate(plan, [TIERS[tier] for tier in tiers], project.externs)
    for_gpu = regrouped(variant.program)
    is_shared = for_gpu is variant.program and not scans_moments(plan)
    cuda_plan = None if is_shared else make_plan(for_gpu)
    lowered = LoweredVariant(plan, cuda_plan, units)
    cache.put(key, dump_graph(lowered))
    return lowered


def programs_digest(variant: Variant) -> str:
    """Leaves out source lines, which an edit of another function moves."""
    programs = [program for program in (variant.program, variant.cuda_program) if program]
    return graph_digest([_in_order(program) for program in programs])


def _in_order(program: Program) -> dict[str, object]:
    pairs = sorted((written.name, read.name) for written, read in program.reads_after_writes)
    return vars(program) | {"origins": None, "reads_after_writes": pairs}


@functools.cache
def compiler_digest() -> str:
    return digest_of_modules(Path(aot.__file__).parent.rglob("*.py"))
