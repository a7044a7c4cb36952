"""Runs a built package against eager PyTorch, on every target that this machine can run."""

import functools
import importlib.util
import json
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from aot.driver.coverage import account, schedules_of
from aot.driver.failures import FailedOpsError
from aot.driver.lower import LoweredOp, compiler_digest, load_function, load_module, programs_digest
from aot.driver.options import Options
from aot.driver.progress import Progress
from aot.driver.workers import for_each_op
from aot.errors import AuthorError
from aot.manifest.model import Project
from aot.reference.check import check_built_op
from aot.reference.expected import Expected
from aot.reference.trials import Trials
from aot.store.cache import Cache, digest
from aot.store.graphs import graph_digest
from aot.trace.functions import Function
from aot.trace.model import TracedOp
from aot.trace.samples import sample_arguments
from aot.trace.weights import state_of

T = TypeVar("T")


def import_package(folder: Path, name: str | None = None) -> ModuleType:
    """By default under a name of its own, so that it meets no installed copy."""
    name = name or f"_aot_{uuid.uuid4().hex}"
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (ImportError, OSError) as error:
        way_out = "If it needs a library that an extern names, add its folder to LD_LIBRARY_PATH."
        raise AuthorError(f"the built package does not load: {error}", way_out) from None
    return module


def ops_of(project: Project, package: ModuleType) -> Any:
    """What has the ops as attributes, on the weights that the author's functions use."""
    if project.weights and not project.weights.embed:
        return package.load(state_of(load_module(project)))
    return package


def verify(
    project: Project,
    ops: Mapping[str, LoweredOp],
    folder: Path,
    record: Mapping[str, Any],
    options: Options,
    progress: Progress,
    fingerprints: Mapping[str, str],
) -> dict[str, Any]:
    """Returns what ran, as the record's `check` holds it."""
    wanted = {name: op for name, op in ops.items() if op.traced.declaration.verify}
    tiers, accounts = _verify_on_cpu(project, wanted, folder, options, progress, fingerprints)
    runnable = {name: op.traced for name, op in wanted.items() if accounts[name]["calls"]}
    images = _verify_on_gpu(project, runnable, folder, record, progress)
    targets = [*tiers, *images] if runnable else []
    return {"targets": targets, "skipped": [x for x in ops if x not in wanted], "ops": accounts}


def _verify_on_cpu(
    project: Project,
    ops: Mapping[str, LoweredOp],
    folder: Path,
    options: Options,
    progress: Progress,
    fingerprints: Mapping[str, str],
) -> tuple[list[str], dict[str, Any]]:
    """The tiers and each op's account. One with a fingerprint gets a glance once it has passed."""
    # Only workers load the package: this process must stay safe to fork, and outlive a crash.
    package = functools.cache(lambda: import_package(folder))
    built = functools.cache(lambda: ops_of(project, package()))

    def usable_tiers(_: str) -> list[str]:
        package().runtime.set_cpu("baseline")  # whatever AOT_CPU says
        return list(package().runtime.info()["cpu_tiers"])

    found, failed = for_each_op(usable_tiers, [""], options.jobs)
    if failed:
        raise failed[""]
    tiers = found[""]
    cache = Cache(options.cache)
    keys = {
        name: _key_of_check(op.traced, fingerprints[name], tiers)
        for name, op in ops.items()
        if name in fingerprints
        # The trace does not show what these do in eager.
        if not op.calls_externs and not isinstance(op.traced.declaration.samples, str)
    }

    def on_tier(tier: str, name: str, /, *args: object, **keywords: object) -> Any:
        package().runtime.set_cpu(tier)
        package().runtime.set_num_threads(2)  # a worker's torch has one
        return _with_tensors(getattr(built(), name), *args, **keywords)

    def check(name: str) -> Any:
        kernels = {tier: functools.partial(on_tier, tier, name) for tier in tiers}
        traced, function, key = ops[name].traced, load_function(project, name), keys.get(name)
        stored = cache.get(key) if key else None
        if stored and _agrees_at_a_glance(traced, function, kernels[tiers[-1]]):
            return json.loads(stored)
        schedules = schedules_of(ops[name], [options.stand_ins.get(x, x) for x in tiers])
        ran = account(
            traced, check_built_op(traced, function, kernels, "cpu", schedules), schedules
        )
        if key:
            cache.put(key, json.dumps(ran).encode())
        return ran

    return tiers, _check_each(check, list(ops), options.jobs, progress, "Verifying on the CPU")


def _verify_on_gpu(
    project: Project,
    ops: Mapping[str, TracedOp],
    folder: Path,
    record: Mapping[str, Any],
    progress: Progress,
) -> list[str]:
    """Returns the images that ran: the device's own cubin, if there is one, and the PTX."""
    names = [name for name in ops if record["ops"][name]["gpu"]]
    if not names or not torch.cuda.is_available():
        return []
    images: list[str] = []
    for forced in ("cubin", "ptx"):
        with _fresh_copy(folder, {"AOT_CPU": "", "AOT_CUDA": forced}) as package:
            image = package.runtime.info()["cuda"].get(torch.cuda.current_device())
            if image in record["cuda"] and image not in images:
                check = functools.partial(
                    _check_on_gpu, project, ops, ops_of(project, package), image
                )
                _check_each(check, names, 0, progress, f"Verifying on {image}")
                images.append(image)
    return images


def _with_tensors(kernel: Function, /, *args: object, **keywords: object) -> Any:
    """With no array among the arguments, a kernel's own results are NumPy's."""
    return tree_map_only((np.ndarray, np.generic), _as_tensor, kernel(*args, **keywords))


def _as_tensor(array: np.ndarray[Any, Any] | np.generic) -> torch.Tensor:
    """By its bits, since torch does not read NumPy's bfloat16 or float8."""
    bits = torch.from_numpy(np.asarray(array).view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def _agrees_at_a_glance(op: TracedOp, function: Function, kernel: Function) -> bool:
    """One call of each variant, since an edit may change eager's answer and not the trace."""
    try:
        return not any(
            Expected(op, function, sample_arguments(op, variant, trial.sizes)).mismatch(kernel)
            for variant in op.variants
            for trial in Trials(op, variant).plain[:1]
        )
    except Exception:  # the whole check knows which errors to excuse
        return False


def _check_on_gpu(
    project: Project, ops: Mapping[str, TracedOp], built: Any, image: str, name: str
) -> None:
    kernel = functools.partial(_with_tensors, getattr(built, name))
    check_built_op(ops[name], load_function(project, name), {image: kernel}, "cuda")


@contextmanager
def _fresh_copy(folder: Path, environment: Mapping[str, str]) -> Iterator[ModuleType]:
    """A library picks its GPU image once, and a process loads each file once."""
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, environment):
        yield import_package(shutil.copytree(folder, Path(scratch, "package")))


def _check_each(
    check: Callable[[str], T], names: list[str], jobs: int, progress: Progress, title: str
) -> dict[str, T]:
    with progress.stage(title) as advance:
        results, failures = for_each_op(check, names, jobs, advance)
    if failures:
        raise FailedOpsError(failures)
    return results


def _key_of_check(op: TracedOp, fingerprint: str, tiers: list[str]) -> str:
    declaration = replace(op.declaration, origin=replace(op.declaration.origin, file="", line=0))
    calls = graph_digest([declaration, op.defaults, [v.applies for v in op.variants]])
    variants = [*op.variants, *(op.gradient.variants if op.gradient else ())]
    versions = (compiler_digest(), torch.__version__)
    return digest("check", fingerprint, calls, *map(programs_digest, variants), *versions, *tiers)
