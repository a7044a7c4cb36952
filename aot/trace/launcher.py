"""Pairs the paths of an op's `cuda_function` with those of its `function`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from aot.errors import AuthorError
from aot.ir.index import evaluate
from aot.ir.tensor import Program
from aot.trace.conditions import Sizes, negated, solve
from aot.trace.explore import Branch, explore
from aot.trace.functions import parameters_of, resolve
from aot.trace.model import TracedOp, Variant
from aot.trace.run import Case, results_of, with_leading


def with_launcher(traced: TracedOp, cases: Sequence[Case]) -> TracedOp:
    assert traced.declaration.cuda_function
    declaration = replace(traced.declaration, function=traced.declaration.cuda_function)
    launcher = resolve(declaration.function, declaration.origin)
    parameters_of(declaration, launcher)
    variants: list[Variant] = []
    for case in cases:
        branches = explore(replace(case, function=launcher, launches_kernels=True))
        for variant in traced.variants:
            is_same_case = variant.dtypes is case.dtypes and variant.choices is case.choices
            if is_same_case and variant.absent == case.absent:
                variants += _paired(traced, variant, branches)
    return replace(traced, variants=tuple(variants))


def _paired(traced: TracedOp, variant: Variant, branches: Sequence[Branch]) -> Iterator[Variant]:
    given = [variant.condition, *(x.condition for x in traced.declaration.require)]
    for branch in branches:
        if (sizes := solve([*given, branch.condition], branch.sizes)) is None:
            continue
        ours, theirs = _form(variant.program, sizes), _form(branch.outcome.program, sizes)
        if ours != theirs:
            raise AuthorError(
                f"cuda_function returns {theirs}, where function returns {ours}",
                "They must agree, since either may serve a call.",
                traced.declaration.origin,
            )
        results = zip(results_of(branch.outcome.program), results_of(variant.program), strict=True)
        program = with_leading(branch.outcome.program, {a: b.leading for a, b in results})
        yield replace(variant, condition=variant.condition & branch.condition, cuda_program=program)
    # Where the launcher raises, `function` is compiled for the GPU as well.
    if solve([*given, *(negated(x.condition) for x in branches)], branches[0].sizes) is not None:
        yield variant


def _form(program: Program, sizes: Sizes) -> str:
    forms = [f"{x.dtype}{[evaluate(n, sizes) for n in x.shape]}" for x in results_of(program)]
    return ", ".join(forms) or "nothing"
