"""Traces every variant of an op."""

import inspect
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from aot.errors import AuthorError
from aot.ir.tensor import Role
from aot.manifest.model import OpDeclaration, ScalarType
from aot.trace.explore import Branch, explore
from aot.trace.functions import Function, docstring, parameters_of
from aot.trace.model import TracedOp, Variant
from aot.trace.ranks import settle_ranks
from aot.trace.run import Case
from aot.trace.samples import example_reals


def trace_op(
    declaration: OpDeclaration, function: Function, externs: Collection[str] = ()
) -> TracedOp:
    """`externs` has the names of the custom ops that are bound to C++."""
    parameters = parameters_of(declaration, function)
    defaults = {name: x for name, x in parameters.items() if x is not inspect.Parameter.empty}
    cases = _cases(declaration, function, externs, example_reals(declaration, defaults))
    explored = [(case, branch) for case in cases for branch in explore(case)]
    _check_same_results(declaration, [branch for _, branch in explored])
    variants = tuple(
        Variant(case.dtypes, case.choices, case.absent, branch.condition, branch.program)
        for case, branch in explored
    )
    returns = explored[0][1].returns
    traced = TracedOp(
        declaration, tuple(parameters), defaults, docstring(function), returns, variants
    )
    examples = [branch.sizes for _, branch in explored]
    return replace(traced, variants=settle_ranks(traced, function, examples))


def _cases(
    declaration: OpDeclaration,
    function: Function,
    externs: Collection[str],
    reals: Mapping[str, float],
) -> Iterator[Case]:
    options = {name: values for name, values in declaration.constants.items() if len(values) > 1}
    for name, declared in declaration.args.items():
        if isinstance(declared, ScalarType) and declared.kind is bool:
            options[name] = (False, True) + (None,) * declared.optional
    optional = [name for name, x in declaration.args.items() if x.optional and name not in options]
    omissions = [
        frozenset(itertools.compress(optional, flags))
        for flags in itertools.product((False, True), repeat=len(optional))
    ]
    for dtypes, omitted, *values in itertools.product(
        declaration.dtypes, omissions, *options.values()
    ):
        choices = dict(zip(options, values, strict=True))
        absent = omitted | {name for name in declaration.args if choices.get(name, True) is None}
        yield Case(declaration, function, externs, dtypes, choices, absent, reals)


def _check_same_results(declaration: OpDeclaration, branches: list[Branch]) -> None:
    def form(branch: Branch) -> object:
        arrays = branch.program.interface.arrays
        return branch.returns, sum(array.role is Role.RESULT for array in arrays)

    if len(set(map(form, branches))) > 1:
        raise AuthorError(
            "the function returns different numbers of tensors for different arguments",
            "Make each form an op of its own, or rule some sizes out in `require`.",
            declaration.origin,
        )
