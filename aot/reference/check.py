"""Checks a built op against eager: every variant, at sizes that reach tails and threads."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from aot.errors import AuthorError
from aot.ir.index import Size, evaluate, product
from aot.ir.node import find
from aot.ir.reduce import Reduce
from aot.manifest.signature import named_integers
from aot.reference.expected import Expected
from aot.trace.functions import Function
from aot.trace.model import TracedOp, Variant
from aot.trace.samples import (
    fails_on_samples,
    halved,
    sample_arguments,
    shrunk,
    variant_sizes,
)

__all__ = ["Expected", "check_op", "sizes_to_check"]

# From the last size back: past two vectors of any tier with a tail, then short odd ones.
_RAGGED = (147, 19, 3, 5, 2)
_SMALL_ELEMENTS = 1 << 15
_THREADED_ELEMENTS = 1 << 19
_MOST_ELEMENTS = 1 << 21
_STEPS_PER_ELEMENT = 16  # of a reduction, which takes time but no memory


def check_op(
    traced: TracedOp, function: Function, kernels: Mapping[str, Function], device: str = "cpu"
) -> int:
    """Raises AuthorError at the first wrong answer. Returns how many calls each kernel took."""
    calls = 0
    for variant in traced.variants:
        errors, before = [], calls
        for seed, sizes in enumerate(sizes_to_check(traced, variant)):
            try:
                arguments = sample_arguments(traced, variant, sizes, device, seed)
                answers = [Expected(traced, function, arguments)]
                if traced.gradient:
                    answers.append(Expected(traced, function, arguments, gradients=True))
            except Exception as error:  # no index is valid in an empty dimension, for one
                errors.append((error, sizes))
                continue
            for expected, (target, kernel) in itertools.product(answers, kernels.items()):
                _judge(expected, kernel, target, variant, sizes)
            calls += 1
        failure = next((error for error, sizes in errors if 0 not in sizes.values()), None)
        if failure is not None and calls == before:
            raise (
                failure
                if isinstance(failure, AuthorError)
                else fails_on_samples(traced.declaration, failure)
            )
    return calls


def sizes_to_check(traced: TracedOp, variant: Variant) -> list[dict[str, int]]:
    tensors = [*variant.program.interface.arrays, *variant.program.tensors()]
    counts = {product(tensor.shape) for tensor in tensors}
    counts |= {
        product(tensor.shape) * product(axis.extent for axis in fold.axes) // _STEPS_PER_ELEMENT
        for tensor in tensors
        for fold in find(Reduce, tensor)
    }

    def cost(sizes: Mapping[str, int]) -> int:
        """Counts each shape once. An outer product is far larger than its arguments."""
        return sum(evaluate(count, sizes) for count in counts)

    found: list[dict[str, int]] = []
    for wish in _wishes(traced):
        sizes = variant_sizes(traced, variant, wish)
        if sizes is not None and cost(sizes) > _MOST_ELEMENTS:
            sizes = variant_sizes(traced, variant, halved(sizes, cost, _MOST_ELEMENTS))
        if sizes is not None and sizes not in found:
            found.append(sizes)
    # A variant for huge sizes alone is left unchecked.
    return [sizes for sizes in found if cost(sizes) <= _MOST_ELEMENTS * 32]


def _wishes(traced: TracedOp) -> Iterator[Mapping[str, int]]:
    declaration = traced.declaration
    names = [name for name, x in named_integers(declaration.args).items() if isinstance(x, Size)]
    ragged = [_RAGGED[min(at, len(_RAGGED) - 1)] for at in range(len(names))]
    forwards = dict(zip(reversed(names), ragged, strict=True))
    yield forwards
    yield dict(zip(names, ragged, strict=True))
    yield dict.fromkeys(names, 1)
    for name in (*names[:1], *names[-1:]):
        yield forwards | {name: 0}
    large = {name: round(_THREADED_ELEMENTS ** (1 / len(names))) | 1 for name in names}
    yield shrunk(declaration, large, _THREADED_ELEMENTS)
    for typical in declaration.sizes[:1]:
        yield shrunk(declaration, forwards | dict(typical), _SMALL_ELEMENTS)


def _judge(
    expected: Expected, kernel: Function, target: str, variant: Variant, sizes: Mapping[str, int]
) -> None:
    try:
        problem = expected.mismatch(kernel)
    except Exception as error:
        problem = f"it raises {type(error).__name__}: {error}"
    if problem is not None:
        declaration = expected.traced.declaration
        settings: dict[str, Any] = {**variant.dtypes, **variant.choices, **sizes}
        case = ", ".join(f"{name} = {value}" for name, value in settings.items())
        raise AuthorError(
            f"{declaration.name} differs from eager on {target} ({case}): {problem}",
            "If the function is undefined on the values drawn, bound them in `samples`; "
            "if at these sizes, rule them out in `require`. "
            "Otherwise this is a fault in aotwheel: please report it.",
            declaration.origin,
        )
