"""An op's gradient: an ordinary op, from its arguments and cotangents, that recomputes it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from aot.errors import AuthorError
from aot.ir.index import evaluate
from aot.ir.tensor import Buffer, Role
from aot.manifest.model import ArrayType, Dimension, OpDeclaration
from aot.trace.explore import Branch, explore
from aot.trace.model import Returns, TracedOp, Variant
from aot.trace.run import Case, cotangent_names, leading_dim, results_of, with_leading


def with_gradient(traced: TracedOp, cases: Sequence[Case]) -> TracedOp:
    declaration = traced.declaration
    names = _differentiable(declaration, cases)
    _check_results(traced)
    explored = [
        (x, branch) for x in cases for branch in _branches(replace(x, differentiated=names))
    ]
    branches = [branch for _, branch in explored]
    cotangents = dict(_cotangent_types(declaration, branches))
    backward = replace(
        declaration,
        name=f"{declaration.name}_backward",
        args={**declaration.args, **cotangents},
        backward=False,
        cuda_function=None,
    )
    variants = tuple(_with_leading(branch.as_variant(case)) for case, branch in explored)
    parameters = (*cotangents, *traced.parameters)
    doc = f"The gradients of {', '.join(names)} in {declaration.name}."
    gradient = TracedOp(backward, parameters, traced.defaults, doc, Returns.TUPLE, variants)
    return replace(traced, gradient=gradient, differentiable=names)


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
    kinds = {tuple(x.dtype.is_float for x in results_of(v.program)) for v in traced.variants}
    results = [result for variant in traced.variants for result in results_of(variant.program)]
    if len(kinds) > 1 or not any(kinds.pop()):
        cause, way_out = "no result is always floating-point", "Leave out `backward`."
    elif any(result.leading != leading_dim(result.shape) for result in results):
        cause = "`backward` cannot follow a result whose `...` is flattened"
        way_out = "Flatten it after the call, or name the dimensions in `args`."
    else:
        return
    raise AuthorError(cause, way_out, traced.declaration.origin)


def _cotangent_types(
    declaration: OpDeclaration, branches: Sequence[Branch]
) -> Iterator[tuple[str, ArrayType]]:
    def given(branch: Branch) -> Mapping[str, Buffer]:
        return {
            x.name: x for x in branch.outcome.program.interface.arrays if x.role is Role.ARGUMENT
        }

    def serves(buffer: Buffer, branch: Branch) -> bool:
        shapes = (x.shape for x in (buffer, given(branch)[buffer.name]))
        first, second = ([evaluate(extent, branch.sizes) for extent in x] for x in shapes)
        return first == second

    for name in cotangent_names(declaration):
        if name not in given(branches[0]):
            return
        candidates = (given(branch)[name] for branch in branches)
        general = next((x for x in candidates if all(serves(x, other) for other in branches)), None)
        if general is None:
            raise AuthorError(
                "`backward` needs each result's shape to be one formula of the sizes",
                "Make each form an op of its own, or rule some sizes out in `require`.",
                declaration.origin,
            )
        yield name, ArrayType(general.dtype, tuple(map(Dimension, general.shape)))


def _with_leading(variant: Variant) -> Variant:
    arrays = [x for x in variant.program.interface.arrays if x.role is not Role.CONSTANT]
    marks = {array: leading_dim(array.shape) for array in arrays}
    return replace(variant, program=with_leading(variant.program, marks))
