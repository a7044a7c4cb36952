"""A whole project."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from aot.errors import AuthorError, Origin
from aot.manifest import names, targets
from aot.manifest.model import Extern, OpDeclaration, Project, WeightsDeclaration
from aot.manifest.ops import read_op
from aot.manifest.table import Table, expect, listed, read_toml

MANIFEST_FORMAT = 1


def load_project(root: Path) -> Project:
    """Takes the folder, or its pyproject.toml."""
    file = (root if root.name == "pyproject.toml" else root / "pyproject.toml").absolute()
    if not file.is_file():
        way_out = "Name the folder of a kernel project, or start one with `aot init DIR`."
        raise AuthorError(f"there is no {file}", way_out)
    root = file.parent.resolve()
    manifest = read_toml(root / file.name)
    settings = manifest.table("tool").table("aot")
    settings.read("format", _check_format, None)
    settings.allow_only(
        "format", "module", "name", "path", "cpu", "cuda", "ops", "externs", "weights"
    )
    ops = _read_ops(settings.table("ops"))
    module = settings.read("module", names.module_name, "")
    module = module or manifest.table("project").read_required("name", _module_of, '"my-kernels"')
    externs = settings.table("externs")
    return Project(
        root=root,
        module=module,
        name=settings.read("name", names.c_name, module.partition(".")[0]),
        path=settings.read("path", partial(_existing, root), root),
        cpu=settings.read("cpu", targets.parse_cpu, targets.CPU_TIERS),
        cuda=settings.read("cuda", targets.parse_cuda, targets.DEFAULT_CUDA),
        ops=ops,
        externs={name: _read_extern(root, name, externs.table(name)) for name in externs.values},
        weights=_read_weights(settings, ops),
    )


def parse_op(name: str, table: Mapping[str, Any], origin: Origin) -> OpDeclaration:
    """An op's table that comes from no file."""
    return _read_ops(Table({name: dict(table)}, ("tool", "aot", "ops"), lambda _: origin))[name]


def _check_format(value: Any) -> None:
    if expect(value, int) != MANIFEST_FORMAT:
        cause = f"this aotwheel reads format {MANIFEST_FORMAT}, not {value}"
        raise AuthorError(cause, "Upgrade aotwheel.")


def _module_of(distribution: Any) -> str:
    try:
        return names.module_name(re.sub(r"[-.]", "_", expect(distribution, str)))
    except AuthorError as error:
        raise AuthorError(error.cause, "Set `module` under [tool.aot].") from None


def _read_ops(table: Table) -> dict[str, OpDeclaration]:
    """Reports the first mistake of every op."""
    ops, mistakes = {}, []
    for name in table.values:
        try:
            with table.blaming(name):
                ops[name] = read_op(names.op_name(name, table.values), table.table(name))
        except AuthorError as mistake:
            mistakes.append(mistake)
    if mistakes:
        raise mistakes[0] if len(mistakes) == 1 else AuthorError("\n".join(map(str, mistakes)))
    if not ops:
        with table.blaming():
            way_out = "Add a table [tool.aot.ops.NAME] with `function` and `args`."
            raise AuthorError("the project declares no ops", way_out)
    return ops


def _read_weights(settings: Table, ops: Mapping[str, OpDeclaration]) -> WeightsDeclaration | None:
    if "weights" not in settings.values:
        return None
    table = settings.table("weights")
    table.allow_only("module", "embed")
    for name in (name for name in ops if name in names.WEIGHTS_FUNCTIONS):
        cause = f"with [tool.aot.weights], the C library has its own use for the name `{name}`"
        raise AuthorError(cause, "Choose another.", ops[name].origin)
    return WeightsDeclaration(
        module=table.read_required("module", names.function_reference, '"model:encoder"'),
        embed=table.read("embed", lambda value: expect(value, bool), True),
        origin=table.origin,
    )


def _read_extern(root: Path, name: str, table: Table) -> Extern:
    def paths(value: Any) -> tuple[Path, ...]:
        return tuple(_existing(root, item) for item in listed(value))

    def libraries(value: Any) -> tuple[str, ...]:
        return tuple(expect(library, str) for library in listed(value))

    table.allow_only("sources", "symbol", "libraries", "include_dirs", "library_dirs")
    with table.blaming():
        if not re.fullmatch(r"\w+::\w+", name):
            raise AuthorError("this is not a custom op's name", 'Write it as "namespace::op".')
        symbol = table.read("symbol", names.c_name, "") or names.c_name(name.partition("::")[2])
    return Extern(
        name=name,
        symbol=symbol,
        sources=table.read_required("sources", paths, f'["{symbol}.cpp"]'),
        libraries=table.read("libraries", libraries, ()),
        include_dirs=table.read("include_dirs", paths, ()),
        library_dirs=table.read("library_dirs", paths, ()),
        origin=table.origin,
    )


def _existing(root: Path, value: Any) -> Path:
    path = root / expect(value, str).replace("\\", "/")
    if not path.exists():
        raise AuthorError(f"there is no {path}", "Paths start at the folder of pyproject.toml.")
    return path.resolve()
