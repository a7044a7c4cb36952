"""The account of a build that travels in its package."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from aot import __version__
from aot.driver.assemble import Gpu, Ops
from aot.driver.lower import LoweredOp
from aot.driver.notes import weights_of
from aot.errors import AuthorError
from aot.ir.printer import index_text
from aot.link.folder import RECORD_FILE, RECORD_FORMAT
from aot.link.library import Library
from aot.manifest.model import ArrayType, Project, ScalarType


def make_record(
    project: Project, machine: str, ops: Ops, gpu: Gpu, library: Library
) -> dict[str, Any]:
    sizes, drivers = gpu.code.image_bytes, gpu.code.oldest_drivers
    return {
        "format": RECORD_FORMAT,
        "module": project.module,
        "name": project.name,
        "machine": machine,
        "aotwheel": __version__,
        "torch": torch.__version__.partition("+")[0],
        "library_bytes": library.file.stat().st_size,
        "cpu": project.cpu,
        "cuda": {
            target: {"image_bytes": sizes[target], "oldest_driver": drivers.get(target)}
            for target in (*project.cuda, "ptx")
            if target in sizes
        },
        "ops": {name: _op_record(project, name, op, gpu) for name, op in ops.items()},
        "left_out": [name for name in project.ops if name not in ops],
        # What the check against eager ran. Records of the first release lack it.
        "check": {"targets": [], "skipped": [], "ops": {}},
    }


def write_record(folder: Path, record: Mapping[str, Any]) -> None:
    (folder / RECORD_FILE).write_text(json.dumps(record, separators=(",", ":")) + "\n")


def _op_record(project: Project, name: str, op: LoweredOp, gpu: Gpu) -> dict[str, Any]:
    weights, embeds = weights_of(op.traced), not project.weights or project.weights.embed
    variants = []
    for (label, _, lowered), place in zip(op.labelled(name), gpu.places[name], strict=True):
        kernels = [
            {"name": kernel.name, "schedule": kernel.schedule, "when": kernel.when}
            | {"resources": {target: asdict(used) for target, used in kernel.resources.items()}}
            | ({"authored": True} if kernel.is_authored else {})
            for kernel in gpu.code.kernels[place]
        ]
        variants.append({"label": label, "steps": len(lowered.plan.steps), "gpu_kernels": kernels})
    return {
        "args": _signature(op.traced.declaration.args),
        "backward": op.traced.differentiable,
        "gpu": any(gpu.units(name)),
        "captured_bytes": sum(len(x.data) for x in weights if embeds or not x.names),
        "loaded_bytes": sum(len(x.data) for x in weights if x.names),
        "variants": variants,
    }


def built_part_of(project: Project, record: Mapping[str, Any]) -> Project:
    """The project without the ops that a partial build left out."""
    ops = {name: op for name, op in project.ops.items() if name in record["ops"]}
    way_out = "Name the project that it was built from, as it was then, or build it again."
    if record["module"] != project.module or not ops:
        raise AuthorError(
            f"{record['module']} holds none of these ops of {project.module}", way_out
        )
    for name, op in ops.items():
        if (built := record["ops"][name]["args"]) != _signature(op.args):
            raise AuthorError(f"{name} was built for other arguments: {built}", way_out, op.origin)
    return replace(project, ops=ops)


def _signature(args: Mapping[str, ArrayType | ScalarType]) -> dict[str, str]:
    return {name: _type_text(kind) + "?" * kind.optional for name, kind in args.items()}


def _type_text(declared: ArrayType | ScalarType) -> str:
    if isinstance(declared, ScalarType):
        return declared.kind.__name__ + (f"={declared.size.name}" if declared.size else "")
    shape = (index_text(d.extent) + "|1" * d.may_broadcast for d in declared.dimensions)
    return f"{declared.dtype}[{', '.join(shape)}]" + "!" * declared.written
