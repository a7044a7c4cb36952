"""Tests the laws that an author's `combine` must obey, on the values that it really gets."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from aot.errors import AuthorError
from aot.trace import folds
from aot.trace.folds import Combine, Tensors, combined
from aot.trace.refusal import current_line

_TRIALS = 256
_TOLERANCE = 1e-3


class CheckingLaws(TorchFunctionMode):
    """Under it, `aot.reduce` and `aot.scan` raise AuthorError at a combiner that breaks one."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (folds.reduce, folds.scan):
            combine, tensors = args[:2]
            flat = [x.flatten() for x in torch.broadcast_tensors(*tensors)]
            if flat[0].numel():
                _check(combine, flat, args[2] if function is folds.reduce else None)
        return function(*args, **(kwargs or {}))


def _check(combine: Combine, pool: Sequence[torch.Tensor], init: Sequence[float] | None) -> None:
    def join(left: Tensors, right: Tensors) -> Tensors:
        return combined(combine, left, right)

    for a, b, c in _triples(pool):
        _require_same(
            join(join(a, b), c),
            join(a, join(b, c)),
            {"a": a, "b": b, "c": c},
            "`combine` is not associative: (a, b) then c gives {}, but a then (b, c) gives {}",
            "Carry enough that partial results can be merged: a count with a mean, say.",
        )
        if init is None:
            continue
        _require_same(
            join(a, b),
            join(b, a),
            {"a": a, "b": b},
            "`combine` is not commutative: (a, b) gives {}, but (b, a) gives {}",
            "aot.reduce combines in any order. Break ties by an index, or use aot.scan.",
        )
        identity = tuple(torch.full_like(x, value) for x, value in zip(a, init, strict=True))
        for x in (a, identity):
            _require_same(
                join(identity, x),
                x,
                {"init": identity, "a": x},
                "`init` is not the identity of `combine`: (init, a) gives {}, not {}",
                "Unused lanes hold `init`, so it must change nothing, not even another `init`.",
            )


def _triples(pool: Sequence[torch.Tensor]) -> Iterator[tuple[Tensors, Tensors, Tensors]]:
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(len(pool[0]), (3, _TRIALS), generator=generator)
    a, b, c = (tuple(x[pick] for x in pool) for pick in picks)
    yield a, b, c
    for tied in range(len(pool)):  # random floats never tie by themselves
        yield a, *((*x[:tied], a[tied], *x[tied + 1 :]) for x in (b, c))  # type: ignore[misc]


def _require_same(
    left: Tensors, right: Tensors, operands: dict[str, Tensors], cause: str, way_out: str
) -> None:
    wrong = torch.zeros(_TRIALS, dtype=torch.bool)
    for at, (x, y) in enumerate(zip(left, right, strict=True)):
        if not x.is_floating_point():
            wrong |= x != y
            continue
        slack = max(_TOLERANCE, 16 * torch.finfo(x.dtype).eps)
        sizes = [
            z.double().nan_to_num(0, 0, 0).abs() for z in (y, *(v[at] for v in operands.values()))
        ]
        floor = slack * float(torch.stack(sizes).amax(0).mean())
        wrong |= ~torch.isclose(x.double(), y.double(), slack, floor, equal_nan=True)
    # A lone failure is cancellation, or a rounding at a tie.
    if wrong.sum() > _TRIALS // 50:
        trial = int(wrong.nonzero()[0])

        def text(values: Tensors) -> str:
            return f"({', '.join(f'{x[trial].item():.6g}' for x in values)})"

        example = ", ".join(f"{name} = {text(values)}" for name, values in operands.items())
        raise AuthorError(
            f"{cause.format(text(left), text(right))}, for {example}", way_out, current_line()
        )
