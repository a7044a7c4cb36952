"""The host stage: from compiled ops to the files that make them callable."""

from collections.abc import Iterable, Mapping, Sequence

from aot.emit.cxx import Unit
from aot.host import c_api, python_api
from aot.host.constants import Constants
from aot.host.model import CompiledOp, Host
from aot.host.numpy_style import numpy_style_module
from aot.host.signature import Signature, signatures
from aot.host.statics import Statics, braces
from aot.host.tables import OpTable
from aot.host.torch_api import torch_module
from aot.ir.expr import Tensor
from aot.manifest.model import Project
from aot.manifest.targets import CPU_TIERS
from aot.runtime import sources as runtime


def generate(project: Project, ops: Sequence[CompiledOp], recipes: Mapping[Tensor, Unit]) -> Host:
    described = list(signatures(ops))
    statics = Statics()
    constants = Constants(project, recipes, statics)
    tables = _tables(described, recipes.values(), constants, statics)
    sources = {"tables.cpp": tables + c_api.definitions(project, described)}
    headers = {f"aot/{path.name}": path.read_text() for path in runtime.PUBLIC_HEADERS} | {
        f"{project.name}.h": c_api.header(project, described)
    }
    can_load = project.weights is not None
    python = {path.name: path.read_text() for path in runtime.PACKAGE_FILES} | {
        "__init__.py": python_api.init_module(described, can_load),
        "__init__.pyi": python_api.stub(described, can_load),
        "_functions.py": python_api.functions_module(described),
        "_about.py": _about(project, described, headers["aot/abi.h"]),
        "torch.py": torch_module(project.name, described),
        "py.typed": "",
    }
    if any(signature.has_numpy_style for signature in described):
        python["_numpy_style.py"] = numpy_style_module(described)
        python |= {path.name: path.read_text() for path in runtime.NUMPY_STYLE_FILES}
    if can_load:
        python[runtime.WEIGHTS_FILE.name] = runtime.WEIGHTS_FILE.read_text()
    return Host(sources, headers, python, constants.data_file())


def _tables(
    described: Sequence[Signature], recipes: Iterable[Unit], constants: Constants, statics: Statics
) -> str:
    variants = [variant for signature in described for variant in signature.compiled.variants]
    variants += [variant.spare for variant in variants if variant.spare]
    units = [unit for variant in variants for unit in (*variant.cpu.values(), variant.cuda) if unit]
    codes = [unit.symbol for unit in (*units, *recipes)]
    built = [all(tier in variant.cpu for variant in variants) for tier in CPU_TIERS]
    has_gpu = any(variant.cuda for variant in variants)
    ops = statics.list("const Op*", [OpTable(op, statics, constants).pointer() for op in described])
    tiers = sum(is_built << target for target, is_built in enumerate(built))
    package = braces(ops, tiers, "&cuda_gpu" if has_gpu else None, constants.table())
    headers = ["call.h", "error.h", "exact.h", "loader.h", *["gpu_table.h"] * has_gpu]
    return (
        "".join(f'#include "runtime/{header}"\n' for header in headers)
        + "".join(f"\nextern const aot::Code {code};" for code in dict.fromkeys(codes))
        + f"\n\nnamespace aot {{\nnamespace {{\n\n{statics.text()}\n}}\n\n"
        + f"const Package package = {package};\n"
        + "\n}\n\n"
    )


def _about(project: Project, described: Sequence[Signature], abi: str) -> str:
    # cffi has no preprocessor.
    types = "".join(line for line in abi.splitlines(keepends=True) if not line.startswith("#"))
    declarations = types + c_api.declarations(project, described, comments=False)
    return (
        f"NAME = {project.name!r}\n"
        f"LIBRARY = '{runtime.LIBRARY_FOLDER}/lib{project.name}.so'\n"
        f'DECLARATIONS = """\n{declarations}"""\n'
    )
