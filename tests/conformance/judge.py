"""Compiles samples and compares them with eager."""

import collections
import contextlib
import re
import shutil
import traceback
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from aot.errors import AuthorError, Origin
from aot.link import library
from aot.manifest.load import parse_op
from aot.reference.check import check_op
from aot.reference.expected import Expected
from aot.reference.interpreted import interpreted
from aot.trace.ops import trace_op
from tests.harness import build

RIGHT, FIXED_SIZES, REFUSED, WRONG = "right", "right at fixed sizes", "refused", "wrong"


@dataclass(frozen=True)
class Verdict:
    sample: str
    status: str
    detail: str = ""


def traced_table(sample, general=False, **keys):
    """The table that traces, with names for its sizes if it can have them."""
    written, namings = [], sample.namings()
    while True:
        table = sample.table(namings[0], written, general) | keys
        try:
            declaration = parse_op("sample", table | {"function": "m:f"}, Origin("sample", 1))
            return table, trace_op(declaration, sample.function), len(namings) > 1
        except AuthorError as error:
            if found := re.search(r"writes into the argument (\w+)", error.cause):
                written.append(found[1])
            elif len(namings) > 1:
                del namings[0]
            else:
                raise


def _verdict(sample, attempt):
    try:
        return attempt()
    except AuthorError as error:
        return Verdict(
            str(sample), WRONG if "differs from eager" in error.cause else REFUSED, error.cause
        )
    except Exception:
        return Verdict(str(sample), WRONG, traceback.format_exc(limit=-3))


def best_tier():
    return {"AVX512": "avx512", "AVX2": "avx2"}.get(
        torch.backends.cpu.get_cpu_capability(), "baseline"
    )


def package_for(tables, tier, device="cpu", jobs=0):
    targets = {"cpu": (tier,)}
    if device == "cuda":
        targets = {"cuda": ("sm_{}{}".format(*torch.cuda.get_device_capability()),)}
    if not jobs:
        with contextlib.suppress(_SharedFileError), _ops_sharing_files():
            return build(tables, keep_going=True, **targets)
    return build(tables, keep_going=True, jobs=jobs, **targets)


class _SharedFileError(Exception):
    """The compiler refused one. Only a build with a file for each op tells which is at fault."""


def _ops_sharing_files():
    """A tiny op takes less time to compile than the headers that it includes."""
    sources_by_op = library._kernel_sources

    def sources(code, *flags):
        pooled = collections.defaultdict(list)
        for units in code.units.values():
            for target in units:
                pooled[target] += units[target]
        return sources_by_op(replace(code, units={next(iter(code.units)): pooled}), *flags)

    return mock.patch.multiple(
        library, _kernel_sources=sources, RefusedKernelsError=_SharedFileError
    )


def moved_to(device, traced, kernel):
    """The kernel, run on a device but with its arguments and results on the CPU."""

    def call(**arguments):
        moved = tree_map_only(torch.Tensor, lambda x: x.to(device), arguments)
        results = kernel(**moved)
        for name, x in arguments.items():
            if torch.is_tensor(x) and traced.declaration.args[name].written:
                x.copy_(moved[name])
        if isinstance(results, np.ndarray):  # from an op that takes no array
            dtype = getattr(torch, results.dtype.name)
            return torch.from_numpy(results.view(f"i{results.itemsize}")).view(dtype)
        return results.cpu() if torch.is_tensor(results) else [x.cpu() for x in results or ()]

    return call


def _compared(sample, traced, symbolic, kernel, device="cpu", gradients=False):
    on_device = moved_to(device, traced, kernel)
    arguments = sample.arguments | dict.fromkeys(traced.declaration.added, sample.number)
    problem = Expected(traced, sample.function, arguments, gradients).mismatch(on_device)
    return Verdict(
        str(sample), WRONG if problem else RIGHT if symbolic else FIXED_SIZES, problem or ""
    )


def on_interpreter(samples, resize=False, backward=False):
    """With `resize`, each op is also tried at other sizes, 0 and 1 among them."""

    def attempt(sample):
        # Index 0 is valid wherever any is.
        indices = {name: [0, 1] for name, x in sample.arguments.items() if x.dtype == torch.int64}
        keys = {"backward": backward, "samples": indices if sample.dtype != "int64" else {}}
        _, traced, symbolic = traced_table(sample, general=resize, **keys)
        verdict = _compared(sample, traced, symbolic, interpreted(traced), gradients=backward)
        if resize and verdict.status != WRONG:
            try:
                check_op(traced, sample.function, {"the interpreter": interpreted(traced)})
            except AuthorError as error:
                if "on sample arguments" not in error.cause:
                    raise
        return verdict

    return [_verdict(sample, lambda sample=sample: attempt(sample)) for sample in samples]


def in_package(samples, tier, device="cpu", jobs=0):
    """Builds all the samples into one package. A failure after tracing counts as wrong."""
    verdicts, accepted = [], {}
    for sample in samples:
        found = _verdict(sample, lambda sample=sample: traced_table(sample))
        if isinstance(found, Verdict):
            verdicts.append(found)
        else:
            accepted[f"op{len(accepted)}"] = sample, *found
    if not accepted:
        return verdicts
    tables = {name: table for name, (_, table, _, _) in accepted.items()}

    def as_traced(project, name):
        traced = accepted[name][2]
        return replace(traced, declaration=replace(traced.declaration, name=name))

    with mock.patch("aot.pipeline.trace", as_traced):  # a second time would give the same
        built = package_for(tables, tier, device, jobs)
    for name, (sample, _, traced, symbolic) in accepted.items():
        if name in built.failures:
            verdicts.append(Verdict(str(sample), WRONG, str(built.failures[name])))
        else:
            arguments = sample, traced, symbolic, getattr(built.module, name), device
            verdicts.append(_verdict(sample, lambda arguments=arguments: _compared(*arguments)))
    shutil.rmtree(built.project.root)
    return verdicts
