"""An op's gradient: an ordinary op, from its arguments and cotangents, that recomputes it."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from aot.errors import AuthorError
from aot.ir.index import evaluate
from aot.ir.tensor import Buffer, Role
from aot.manifest.forms import Form
from aot.manifest.model import ArrayType, Dimension, OpDeclaration
from aot.trace.case import Case, leading_dim
from aot.trace.counted.padding import own_extent
from aot.trace.explore import Branch, explore
from aot.trace.forms import variants_of
from aot.trace.model import Returns, TracedOp, Variant
from aot.trace.run import cotangent_names

_MOST_OMISSIONS = 62


def with_gradient(
    traced: TracedOp, cases: Sequence[Case], alike: Sequence[Collection[Form]]
) -> TracedOp:
    """`alike` has, for each case, the forms in which it makes the same torch calls."""
    declaration = traced.declaration
    names = _differentiable(declaration, cases)
    _check_results(traced)
    count = sum(x.dtype.is_float for x in traced.variants[0].program.results)
    seeds = list(itertools.islice(cotangent_names(declaration), count))
    whole = [replace(case, differentiated=names) for case in cases]
    explored = [(case, _branches(case)) for case in whole]
    branches = [branch for _, found in explored for branch in found]
    cotangents = dict(_cotangent_types(declaration, seeds, branches))
    is_linear = not any(branch.outcome.has_own_backward for branch in branches)
    variants: list[Variant] = []
    for (case, found), forms in zip(explored, alike, strict=True):
        known = forms if is_linear else ()
        variants += variants_of(case, found, known)[0]
        for omitted in _omissions(seeds, is_linear):
            part = replace(case, absent=case.absent | omitted)
            variants += variants_of(part, _branches(part), known)[0]
    backward = replace(
        declaration,
        name=f"{declaration.name}_backward",
        args={**declaration.args, **cotangents},
        backward=False,
        cuda_function=None,
    )
    parameters = (*cotangents, *traced.parameters)
    doc = f"The gradients of {', '.join(names)} in {declaration.name}."
    gradient = TracedOp(backward, parameters, traced.defaults, doc, Returns.TUPLE, (*variants,))
    return replace(traced, gradient=replace(gradient, is_linear=is_linear), differentiable=names)


def _omissions(seeds: Sequence[str], is_linear: bool) -> list[frozenset[str]]:
    """Eager skips a result that the loss does not use. Zeros would not do: 0 * inf is NaN.

    A linear gradient is built for each cotangent alone, and the caller adds those up.
    """
    counts = range(len(seeds) - 1, 0, -1)[: 1 if is_linear else None]
    choices = (x for count in counts for x in itertools.combinations(seeds, count))
    return [*map(frozenset, itertools.islice(choices, max(_MOST_OMISSIONS, len(seeds))))]


def _branches(case: Case) -> list[Branch]:
    """Less those at which the function returns another number of results, and is refused."""

    def argument_count(branch: Branch) -> int:
        return sum(x.role is Role.ARGUMENT for x in branch.outcome.program.interface.arrays)

    branches = explore(case)
    return [branch for branch in branches if argument_count(branch) == argument_count(branches[0])]


def _differentiable(declaration: OpDeclaration, cases: Sequence[Case]) -> tuple[str, ...]:
    def refusal(cause: str, way_out: str) -> AuthorError:
        return AuthorError(cause, way_out, declaration.origin)

    arrays = {name: x for name, x in declaration.args.items() if isinstance(x, ArrayType)}
    if written := [name for name, declared in arrays.items() if declared.written]:
        raise refusal(
            f"the gradient recomputes the op, which has by then written into {written[0]}",
            "Return the new value instead, or leave out `backward`.",
        )
    floats = [
        name
        for name, declared in arrays.items()
        if all(case.buffer(name, declared).dtype.is_float for case in cases)
    ]
    names = declaration.backward if isinstance(declaration.backward, tuple) else tuple(floats)
    if not names or not set(names) <= set(floats):
        culprit = next((name for name in names if name not in floats), "")
        raise refusal(
            f"{culprit} is not always floating-point"
            if culprit
            else "no argument is always floating-point",
            "Only such arrays have gradients. Make the integer dtypes an op of their own.",
        )
    return tuple(name for name in arrays if name in names)


def _check_results(traced: TracedOp) -> None:
    kinds = {tuple(x.dtype.is_float for x in v.program.results) for v in traced.variants}
    flat = (variant for variant in traced.variants if variant.form == Form())
    results = [result for variant in flat for result in variant.program.results]
    if len(kinds) > 1 or not any(kinds.pop()):
        cause, way_out = "no result is always floating-point", "Leave out `backward`."
    elif any(result.leading != leading_dim(result.shape) for result in results):
        cause = "`backward` cannot follow a result whose `...` is flattened"
        way_out = "Flatten it after the call, or name the dimensions in `args`."
    else:
        return
    raise AuthorError(cause, way_out, traced.declaration.origin)


def _cotangent_types(
    declaration: OpDeclaration, names: Sequence[str], branches: Sequence[Branch]
) -> Iterator[tuple[str, ArrayType]]:
    def given(branch: Branch) -> Mapping[str, Buffer]:
        return {
            x.name: x for x in branch.outcome.program.interface.arrays if x.role is Role.ARGUMENT
        }

    def serves(buffer: Buffer, branch: Branch) -> bool:
        shapes = buffer.shape, given(branch)[buffer.name].shape
        return len(shapes[0]) == len(shapes[1]) and all(
            ours is own_extent(buffer, dim) or evaluate(ours - theirs, branch.sizes) == 0
            for dim, (ours, theirs) in enumerate(zip(*shapes, strict=True))
        )

    for name in names:
        candidates = (given(branch)[name] for branch in branches)
        general = next((x for x in candidates if all(serves(x, other) for other in branches)), None)
        if general is None:
            raise AuthorError(
                "`backward` needs each result's shape to be one formula of the sizes",
                "Make each form an op of its own, or rule some sizes out in `require`.",
                declaration.origin,
            )
        dimensions = tuple(map(Dimension, general.shape))
        yield name, ArrayType(general.dtype, dimensions, optional=len(names) > 1)
