"""The author's functions: finding them, reading their parameters, and calling them."""

import functools
import importlib
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from aot.errors import AuthorError, Origin
from aot.manifest.model import SEED, ArrayType, OpDeclaration, Project
from aot.manifest.ops import frozen
from aot.manifest.table import suggestion
from aot.trace.eager.loops import plain_control_flow
from aot.trace.random.eager import EagerStream
from aot.trace.random.stream import Stream
from aot.trace.refusal import failing_line

Function = Callable[..., Any]

_Kind = inspect.Parameter


def import_function(project: Project, reference: str, origin: Origin) -> Function:
    return _as_function(import_object(project, reference, origin), reference, origin)


def import_object(project: Project, reference: str, origin: Origin) -> Any:
    """What `module:attribute` names, with the project's `path` searched first."""
    if str(project.path) not in sys.path:
        sys.path.insert(0, str(project.path))
    return _find(reference, origin)


def resolve(reference: str, origin: Origin) -> Function:
    return _as_function(_find(reference, origin), reference, origin)


def _find(reference: str, origin: Origin) -> Any:
    module, _, path = reference.partition(":")
    try:
        found: Any = importlib.import_module(module)
    except SyntaxError as error:
        where = Origin(error.filename or module, error.lineno or 1)
        raise AuthorError(f"importing {module} fails: {error.msg}", "", where) from error
    except (Exception, SystemExit) as error:
        is_missing = isinstance(error, ModuleNotFoundError) and module.startswith(error.name or "")
        way_out = "Check its name, and `path` under [tool.aot]." if is_missing else ""
        cause = f"importing {module} fails: {type(error).__name__}: {error}"
        raise AuthorError(cause, way_out, origin if is_missing else failing_line(error)) from error
    for name in path.split("."):
        if not hasattr(found, name):
            names = [x for x in dir(found) if not x.startswith("__")]
            raise AuthorError(f"{module} has no `{path}`", suggestion(name, names), origin)
        found = getattr(found, name)
    return found


def _as_function(found: Any, reference: str, origin: Origin) -> Function:
    if not callable(found) or inspect.isclass(found):
        way_out = "Name a function, an instance of a module, or an autograd.Function's `apply`."
        raise AuthorError(f"{reference} is not a function", way_out, origin)
    return found  # type: ignore[no-any-return]


def _body(function: Function) -> Function:
    return function.forward if isinstance(function, torch.nn.Module) else function


def _formals(function: Function) -> Mapping[str, inspect.Parameter] | None:
    """None for a function that takes what it is given, in order."""
    try:
        formals = inspect.signature(_body(function)).parameters
    except ValueError:
        return None
    return None if any(x.kind is _Kind.VAR_POSITIONAL for x in formals.values()) else formals


def formal_names(function: Function) -> tuple[str, ...]:
    return tuple(_formals(function) or ())


def docstring(function: Function) -> str:
    described = function.func if isinstance(function, functools.partial) else function
    if isinstance(function, torch.nn.Module):
        return inspect.cleandoc(function.forward.__doc__ or type(function).__doc__ or "")
    return inspect.cleandoc(described.__doc__ or "")


def parameters_of(declaration: OpDeclaration, function: Function) -> dict[str, object]:
    """What a caller passes, in order, each with its default or `inspect.Parameter.empty`."""
    if declaration.added:
        return parameters_of(_as_declared(declaration), function) | dict.fromkeys(declaration.added)
    given = [*declaration.args, *declaration.constants]
    picked = [name for name, values in declaration.constants.items() if len(values) > 1]
    formals = _formals(function)
    if formals is None:
        return dict.fromkeys([*declaration.args, *picked], _Kind.empty)
    named = {name: x for name, x in formals.items() if x.kind is not _Kind.VAR_KEYWORD}
    for name in given:
        if name not in named and len(named) == len(formals):
            cause = f"{declaration.function} has no parameter `{name}`"
            raise AuthorError(cause, suggestion(name, named), declaration.origin)
    for name, formal in named.items():
        if name not in given and formal.default is _Kind.empty:
            cause = f"the parameter `{name}` of {declaration.function} has no value"
            way_out = "Add it to `args` or `constants`, or give it a default."
            raise AuthorError(cause, way_out, declaration.origin)
    order = [name for name in {**named, **declaration.args} if name in declaration.args] + picked
    defaults = {name: formal.default for name, formal in named.items()}
    return {name: _default(declaration, name, defaults.get(name, _Kind.empty)) for name in order}


def _as_declared(declaration: OpDeclaration) -> OpDeclaration:
    args = {name: x for name, x in declaration.args.items() if name not in declaration.added}
    return replace(declaration, args=args, added=())


def _default(declaration: OpDeclaration, name: str, default: object) -> object:
    """The function's default, if a caller could pass that value."""
    declared = declaration.args.get(name)
    if declared is None:
        values = declaration.constants[name]
        wanted = frozen(default) if isinstance(default, list) else default
        # By its text first, since 1 equals 1.0 and yet traces differently.
        same = [x for x in values if repr(x) == repr(wanted)] or [x for x in values if x == wanted]
        return same[0] if same else _Kind.empty
    if default is None:
        return None if declared.optional else _Kind.empty
    if isinstance(declared, ArrayType) or not isinstance(default, int | float):
        return _Kind.empty
    if declared.kind is float or (math.isfinite(default) and declared.kind(default) == default):
        return declared.kind(default)
    return _Kind.empty


def authors_arguments(
    declaration: OpDeclaration, function: Function, arguments: Mapping[str, object]
) -> tuple[list[object], dict[str, object]]:
    """The function's arguments, from a built op's: constants that have one value are added."""
    keywords = {name: values[0] for name, values in declaration.constants.items()} | dict(arguments)
    keywords = {name: x for name, x in keywords.items() if name not in declaration.added}
    declaration = _as_declared(declaration)
    formals = _formals(function)
    if formals is None:
        ordered = [keywords.pop(name) for name in declaration.args]
    else:
        by_position = [x for x in formals.values() if x.kind is _Kind.POSITIONAL_ONLY]
        ordered = [keywords.pop(formal.name, formal.default) for formal in by_position]
        # A module's hooks, and many a decorator, see only what is passed by position.
        for formal in [*formals.values()][len(ordered) :]:
            if formal.kind is not _Kind.POSITIONAL_OR_KEYWORD or formal.default is not _Kind.empty:
                break
            ordered.append(keywords.pop(formal.name))
    return ordered, keywords


def call_authors_function(
    declaration: OpDeclaration, function: Function, arguments: Mapping[str, object]
) -> Any:
    ordered, keywords = authors_arguments(declaration, function, arguments)
    seed = arguments.get(SEED) if declaration.is_seeded else None
    stream = EagerStream(seed) if isinstance(seed, int) else Stream(seed)
    # It may be under torch.jit.script, whose optimizer reads sizes, or under torch.compile.
    with stream.in_use(), plain_control_flow(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        if "torch._dynamo" not in sys.modules:
            return function(*ordered, **keywords)
        with torch.compiler.set_stance("force_eager"):
            return function(*ordered, **keywords)
