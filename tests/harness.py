"""Builds an importable package from functions and op tables, in one call.

    built = build({"scale": op(lambda x, s: x * s, {"x": "float32[N]", "s": "float"})})
    built.module.scale(torch.ones(3), 2.0)

Each package costs a link and a table, so put many ops in one, in a module-scoped fixture.
"""

import atexit
import functools
import itertools
import shutil
import sys
import tempfile
import types
from dataclasses import dataclass
from pathlib import Path

import torch

from aot import pipeline
from aot.driver.options import Options
from aot.driver.progress import Progress
from aot.driver.verify import import_package
from aot.errors import AuthorError, Origin
from aot.manifest.load import parse_op
from aot.manifest.model import Project, WeightsDeclaration
from aot.manifest.targets import CPU_TIERS

_numbers = itertools.count()


@dataclass
class Built:
    project: Project
    # The package's own folder: put its parent on the path to import `project.module`.
    folder: Path
    # By name, each with `.traced` and `.variants` (plans and generated units).
    ops: dict
    # The AuthorError of each op that `keep_going` left out.
    failures: dict
    record: dict

    @functools.cached_property
    def module(self):
        return import_package(self.folder, self.project.module)

    @property
    def library(self):
        return self.folder / "lib" / f"lib{self.project.name}.so"

    @property
    def include_dir(self):
        return self.folder / "include"


def op(function, args, **table):
    """An op's table. Its `function`, `cuda_function` and `samples` may be callables."""
    return {"function": function, "args": args, **table}


def build(
    ops, *, cpu=("baseline",), cuda=(), externs=(), name=None, weights=None, embed=True, **options
):
    """Builds `ops`, a dict of tables by name.

    cpu: the tiers. Without "baseline", the first one fills its place too, so ("avx2",) compiles
        one tier only, and ("portable16",) runs the 16-lane loops anywhere. With several, switch by
        `module.runtime.set_cpu`, where "baseline" then names that first one.
    externs: `aot.manifest.model.Extern`s.
    weights: the nn.Module of [tool.aot.weights], to go with `embed`.
    options: those of `aot.driver.options.Options`, such as keep_going=True, verify=True,
        flags=("-fsanitize=address",), compiler="g++", python=False or jobs=2. The default, jobs=0,
        works in this process. Without keep_going, an op that fails raises FailedOpsError, an
        AuthorError whose `.failures` holds each op's.
    """
    name = name or f"built{next(_numbers)}"
    root = Path(tempfile.mkdtemp(prefix="aot-test-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    functions = sys.modules[f"{name}_functions"] = types.ModuleType(f"{name}_functions")
    declarations, failures = {}, {}
    for op_name, table in ops.items():
        try:
            table = _with_references(op_name, table, functions)
            declarations[op_name] = parse_op(op_name, table, Origin("pyproject.toml", 1))
        except AuthorError as error:
            if not options.get("keep_going"):
                raise
            failures[op_name] = error
    functions.weights, origin = weights, Origin("pyproject.toml", 1)
    declared = WeightsDeclaration(f"{functions.__name__}:weights", embed, origin)
    project = Project(
        root=root,
        module=name,
        name=name,
        path=root,
        cpu=tuple(tier for tier in CPU_TIERS if tier in ("baseline", *cpu)),
        cuda=tuple(cuda),
        ops=declarations,
        externs={extern.name: extern for extern in externs},
        weights=None if weights is None else declared,
    )
    stand_ins = {} if "baseline" in cpu else {"baseline": cpu[0]}
    if torch.cuda.is_available() and any(table.get("backward") for table in ops.values()):
        options["jobs"] = 0  # after an earlier test's backward on a GPU, a fork has no autograd
    settings = Options(**{"verify": False, "jobs": 0, "stand_ins": stand_ins, **options})
    with pipeline.build(project, settings, Progress(quiet=True)) as result:
        folder = shutil.copytree(result.folder, root / name)
    return Built(project, folder, result.ops, failures | result.failures, result.record)


def _with_references(op_name, table, functions):
    references = {}
    for key in ("function", "cuda_function", "samples"):
        if callable(table.get(key)):
            setattr(functions, f"{op_name}_{key}", table[key])
            references[key] = f"{functions.__name__}:{op_name}_{key}"
    return table | references
