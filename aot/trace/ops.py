"""Traces every variant of an op."""

import inspect
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from unittest import mock

import torch

from aot.errors import AuthorError
from aot.manifest.model import CAPACITY, SEED, DataSizes, OpDeclaration, ScalarType
from aot.manifest.signature import named_integers
from aot.trace.case import Case
from aot.trace.explore import Branch, check_repeatable, explore
from aot.trace.forms import variants_of
from aot.trace.functions import Function, docstring, formal_names, parameters_of
from aot.trace.gradient import with_gradient
from aot.trace.launcher import with_launcher
from aot.trace.laws import check_laws
from aot.trace.model import TracedOp
from aot.trace.random.stream import NeedsSeed
from aot.trace.refusal import ValueReadError
from aot.trace.samples import example_reals
from aot.trace.sizes.counts import NeedsDataSizes
from aot.trace.weights import Weights


def trace_op(
    declaration: OpDeclaration,
    function: Function,
    externs: Collection[str] = (),
    gpus: Sequence[str] = (),
    weights: Weights | None = None,
) -> TracedOp:
    """`externs` has the names of the custom ops that are bound to C++, and `gpus` the targets."""
    weights = weights or Weights()
    try:
        return _traced(declaration, function, externs, gpus, weights)
    except NeedsSeed:
        declaration = _with_argument(declaration, SEED, ScalarType(int), "draws random numbers")
        return trace_op(declaration, function, externs, gpus, weights)
    except NeedsDataSizes as need:
        declaration = replace(declaration, data_sizes=need.level)
        if need.level is DataSizes.UNBOUNDED:
            why = "makes a shape that its arguments' shapes do not bound"
            declaration = _with_argument(declaration, CAPACITY.name, ScalarType(int, CAPACITY), why)
        return trace_op(declaration, function, externs, gpus, weights)
    except ValueReadError:
        # Libraries look at values to take shortcuts, unless they are told that this is a trace.
        if torch.compiler.is_compiling():
            raise
        with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
            return trace_op(declaration, function, externs, gpus, weights)


def _with_argument(
    declaration: OpDeclaration, name: str, kind: ScalarType, why: str
) -> OpDeclaration:
    if name in (*declaration.args, *declaration.constants, *named_integers(declaration.args)):
        cause = f"the function {why}, so the op needs the name `{name}` for itself"
        raise AuthorError(cause, "Leave yours out, or rename it.", declaration.origin)
    return replace(
        declaration, args={**declaration.args, name: kind}, added=(*declaration.added, name)
    )


def _traced(
    declaration: OpDeclaration,
    function: Function,
    externs: Collection[str],
    gpus: Sequence[str],
    weights: Weights,
) -> TracedOp:
    parameters = parameters_of(declaration, function)
    defaults = {name: x for name, x in parameters.items() if x is not inspect.Parameter.empty}
    reals = example_reals(declaration, defaults)
    cases = list(_cases(declaration, function, externs, reals, weights))
    explored = [(case, explore(case)) for case in cases]
    branches = [branch for _, found in explored for branch in found]
    check_repeatable(cases[0], branches[0])
    _check_same_results(declaration, branches)
    settled = [variants_of(*pair) for pair in explored]
    variants = tuple(variant for found, _ in settled for variant in found)
    returns, doc = branches[0].outcome.returns, docstring(function)
    traced = TracedOp(declaration, tuple(parameters), defaults, doc, returns, variants)
    traced = replace(
        traced,
        formals=formal_names(function),
        has_own_combiner=any(x.outcome.has_own_combiner for x in branches),
        uses_autograd=any(x.outcome.uses_autograd for x in branches),
    )
    for case, found in explored:
        for branch in (x for x in found if x.outcome.has_own_combiner):
            check_laws(traced, function, branch.as_variant(case), branch.sizes)
    if declaration.backward:
        traced = with_gradient(traced, cases, [alike for _, alike in settled])
    if declaration.cuda_function:
        traced = with_launcher(traced, cases, [int(x.removeprefix("sm_")) for x in gpus])
    return traced


def _cases(
    declaration: OpDeclaration,
    function: Function,
    externs: Collection[str],
    reals: Mapping[str, float],
    weights: Weights,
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
    picks = [dict(zip(options, x, strict=True)) for x in itertools.product(*options.values())]
    for dtypes, omitted, choices in itertools.product(declaration.dtypes, omissions, picks):
        absent = omitted | {name for name in declaration.args if choices.get(name, True) is None}
        yield Case(declaration, function, externs, dtypes, choices, absent, reals, weights)


def _check_same_results(declaration: OpDeclaration, branches: Sequence[Branch]) -> None:
    if len({branch.outcome.form for branch in branches}) > 1:
        raise AuthorError(
            "the function returns different numbers of tensors for different arguments",
            "Make each form an op of its own.",
            declaration.origin,
        )
