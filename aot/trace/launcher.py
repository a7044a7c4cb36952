"""Pairs the paths of an op's `cuda_function`, and of its gradient, with those of `function`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse

from aot.errors import AuthorError
from aot.ir.expr import Expr, all_of, same_index
from aot.ir.index import Index, evaluate
from aot.ir.tensor import Program
from aot.manifest.forms import Form
from aot.trace.case import Case
from aot.trace.explore import Branch, explore
from aot.trace.functions import parameters_of, resolve
from aot.trace.model import TracedOp, Variant
from aot.trace.run import NoOwnGradient
from aot.trace.samples import example_sizes
from aot.trace.sizes.conditions import Sizes, any_of, conjuncts, solve, symbols_of
from aot.trace.sizes.prover import implies
from aot.trace.transform import with_leading
from aot.trace.triton.gpu import EXAMPLE_GPU, TRUE_OF_EVERY_GPU


def with_launcher(traced: TracedOp, cases: Sequence[Case], capabilities: Sequence[int]) -> TracedOp:
    """`capabilities` are those of the GPUs that are built for."""
    assert traced.declaration.cuda_function
    declaration = replace(traced.declaration, function=traced.declaration.cuda_function)
    launcher = resolve(declaration.function, declaration.origin)
    parameters_of(declaration, launcher)
    cases = [
        replace(case, function=launcher, launches_kernels=True, capabilities=capabilities)
        for case in cases
    ]
    traced = _launching(traced, cases)
    if not traced.gradient:
        return traced
    cases = [replace(case, differentiated=traced.differentiable) for case in cases]
    try:
        return replace(traced, gradient=_launching(traced.gradient, cases))
    except NoOwnGradient:
        return traced
    except AuthorError as error:
        note = (
            f"{error.origin or declaration.origin}: {declaration.name} gets the gradient of"
            f" `function` on the GPU too, since {error.cause}. {error.way_out}"
        )
        return replace(traced, notes=(note.strip(),))


def _launching(traced: TracedOp, cases: Sequence[Case]) -> TracedOp:
    explored: dict[tuple[int, frozenset[str]], list[Branch]] = {}
    variants: list[Variant] = []
    for variant in traced.variants:
        at, case = next(pair for pair in enumerate(cases) if _is_of(variant, pair[1]))
        if (key := (at, variant.absent)) not in explored:
            examples = (sizes | EXAMPLE_GPU for sizes in example_sizes(case.declaration))
            explored[key] = explore(replace(case, absent=variant.absent), examples)
        variants += _paired(case, variant, explored[key])
    return replace(traced, variants=tuple(variants))


def _is_of(variant: Variant, case: Case) -> bool:
    is_alike = variant.dtypes is case.dtypes and variant.choices is case.choices
    declared = {*case.declaration.args}
    return is_alike and variant.absent & declared == case.absent


def _paired(case: Case, variant: Variant, branches: Sequence[Branch]) -> Iterator[Variant]:
    required = (x.condition for x in case.declaration.require)
    given = [variant.condition, *required, *TRUE_OF_EVERY_GPU]
    covered = []
    for branch in branches if variant.form == Form() else ():
        if (sizes := solve([*given, branch.condition], branch.sizes)) is None:
            continue
        ours, theirs = _form(variant.program, sizes), _form(branch.outcome.program, sizes)
        if ours != theirs:
            raise AuthorError(
                f"cuda_function returns {theirs}, where function returns {ours}",
                "They must agree, since either may serve a call.",
                case.declaration.origin,
            )
        programs = branch.outcome.program, variant.program
        arrays = [*zip(*(case.undeclared(x) for x in programs), strict=True)]
        # The shapes have agreed only at one example.
        extents = (pair for a, b in arrays for pair in zip(a.shape, b.shape, strict=True))
        covered.append(all_of(branch.condition, *(same_index(*pair) for pair in extents)))
        parts, checked = conjuncts(covered[-1]), branch.outcome.checked_integers
        yield replace(
            variant,
            condition=variant.condition & all_of(*filterfalse(_is_of_gpu, parts)),
            checked_integers=(*variant.checked_integers, *filterfalse(_is_of_gpu, checked)),
            cuda_program=with_leading(branch.outcome.program, {a: b.leading for a, b in arrays}),
            gpus=all_of(*filter(_is_of_gpu, parts)),
            checked_on_gpu=tuple(filter(_is_of_gpu, checked)),
        )
    # Where the launcher raises, `function` is compiled for the GPU as well.
    if not implies(given, any_of(*covered)):
        yield variant


def _is_of_gpu(node: Expr | Index) -> bool:
    return any(size.name in EXAMPLE_GPU for size in symbols_of(node))


def _form(program: Program, sizes: Sizes) -> str:
    forms = [f"{x.dtype}{[evaluate(n, sizes) for n in x.shape]}" for x in program.results]
    return ", ".join(forms) or "nothing"
