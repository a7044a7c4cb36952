"""Tests the laws that an author's `combine` must obey, on the values that it really gets."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from aot.errors import AuthorError
from aot.ir.dtypes import DType
from aot.manifest.model import ArrayType
from aot.trace.eager import folds
from aot.trace.eager.folds import Combine, Tensors, combined
from aot.trace.functions import Function, call_authors_function
from aot.trace.hard_values import MODERATE, hard_values, moderate_limit
from aot.trace.model import TracedOp, Variant
from aot.trace.refusal import current_line
from aot.trace.samples import fails_on_samples, sample_arguments, small_sizes

_TRIALS = 256
_TOLERANCE = 1e-3
# Partial results stand for up to 2 to the power of this many elements,
_DOUBLINGS = 20
# but stay where no product of three leaves float32's range.
_LARGEST = 1e12


def check_laws(
    traced: TracedOp, function: Function, variant: Variant, example: Mapping[str, int]
) -> None:
    """Raises AuthorError at a combiner of `aot.reduce` or `aot.scan` that breaks one."""
    sizes = small_sizes(traced, variant, example)

    def run(arguments: Mapping[str, Any], hard: bool) -> None:
        with torch.set_grad_enabled(traced.uses_autograd), _Checking(hard):
            call_authors_function(traced.declaration, function, arguments)

    arguments = sample_arguments(traced, variant, sizes)
    try:
        run(arguments, hard=False)
    except AuthorError:
        raise
    except Exception as error:
        raise fails_on_samples(traced.declaration, error) from error
    try:
        if traced.declaration.verify:
            run(sample_arguments(traced, variant, sizes, draw_array=_draw_hard), hard=True)
    except AuthorError:
        raise
    except Exception:  # the function is not defined on these
        return


def _draw_hard(
    shape: Sequence[int],
    dtype: DType,
    bounds: tuple[float, float] | None,
    generator: torch.Generator,
    _: ArrayType,
) -> torch.Tensor:
    return hard_values(shape, dtype, generator, bounds, along=(), limit=moderate_limit(dtype))


class _Checking(TorchFunctionMode):
    def __init__(self, hard: bool) -> None:
        super().__init__()
        self._hard = hard

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (folds.reduce, folds.scan):
            combine, tensors = args[:2]
            pool = tuple(x.flatten() for x in torch.broadcast_tensors(*tensors))
            laws = _Laws(combine, args[2] if function is folds.reduce else None, self._hard)
            if pool[0].numel():
                laws.check_hard(pool) if self._hard else laws.check_plain(pool)
        return function(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Laws:
    combine: Combine
    # Only a reduction has one, and must also commute.
    init: Sequence[float] | None
    hard: bool

    def check_plain(self, pool: Tensors) -> None:
        for a, b, c in _with_ties(*_picks(pool)):
            self._check_order(a, b, c)
            self._check_identity(a)

    def check_hard(self, pool: Tensors) -> None:
        """In float64, so that what rounding does to such values is not taken for a broken law."""
        wide = tuple(x.double() if x.is_floating_point() else x for x in pool)
        moderate = torch.stack([x.double().abs() <= MODERATE for x in wide]).all(0)
        with contextlib.suppress(TypeError, RuntimeError):  # it takes only its own dtypes
            if moderate.any():
                a, b, c = _picks(tuple(x[moderate] for x in wide))
                self._check_order(a, b, c)
                self._check_identity(a)
                # Narrower integers would wrap, as they need not in the rows that the op is for.
                if all(x.dtype in (torch.float64, torch.int64, torch.bool) for x in wide):
                    self._check_order(*(self._grown(x, seed) for seed, x in enumerate((a, b, c))))

    def _join(self, left: Tensors, right: Tensors) -> Tensors:
        return combined(self.combine, left, right)

    def _grown(self, values: Tensors, seed: int) -> Tensors:
        """What runs of equal elements combine to."""
        generator = torch.Generator().manual_seed(seed)
        doublings = torch.randint(_DOUBLINGS + 1, (_TRIALS,), generator=generator)
        for done in range(_DOUBLINGS):
            doubled, wanted = self._join(values, values), doublings > done
            for x in doubled:
                size, most = x.double().abs(), _LARGEST if x.is_floating_point() else 2**31
                wanted &= (size <= most) & ((size >= 1 / _LARGEST) | (size == 0))
            values = tuple(x.where(wanted, old) for x, old in zip(doubled, values, strict=True))
        return values

    def _check_order(self, a: Tensors, b: Tensors, c: Tensors) -> None:
        join = self._join
        self._require_same(
            join(join(a, b), c),
            join(a, join(b, c)),
            {"a": a, "b": b, "c": c},
            "`combine` is not associative: (a, b) then c gives {}, but a then (b, c) gives {}",
            "Carry enough that partial results can be merged: a count with a mean, say.",
        )
        if self.init is not None:
            self._require_same(
                join(a, b),
                join(b, a),
                {"a": a, "b": b},
                "`combine` is not commutative: (a, b) gives {}, but (b, a) gives {}",
                "aot.reduce combines in any order. Break ties by an index, or use aot.scan.",
            )

    def _check_identity(self, a: Tensors) -> None:
        if self.init is None:
            return
        identity = tuple(torch.full_like(x, value) for x, value in zip(a, self.init, strict=True))
        for x in (a, identity):
            self._require_same(
                self._join(identity, x),
                x,
                {"init": identity, "a": x},
                "`init` is not the identity of `combine`: (init, a) gives {}, not {}",
                "Unused lanes hold `init`, so it must change nothing, not even another `init`.",
            )

    def _require_same(
        self, left: Tensors, right: Tensors, operands: dict[str, Tensors], cause: str, way_out: str
    ) -> None:
        wrong = torch.zeros(_TRIALS, dtype=torch.bool)
        for at, (x, y) in enumerate(zip(left, right, strict=True)):
            if x.is_floating_point():
                wrong |= self._are_apart(x, y, [v[at] for v in operands.values()])
            else:
                wrong |= x != y
        # A lone failure is cancellation, or a rounding at a tie.
        if wrong.sum() > _TRIALS // 50:
            trial = int(wrong.nonzero()[0])

            def text(values: Tensors) -> str:
                return f"({', '.join(f'{x[trial].item():.6g}' for x in values)})"

            example = ", ".join(f"{name} = {text(values)}" for name, values in operands.items())
            raise AuthorError(
                f"{cause.format(text(left), text(right))}, for {example}", way_out, current_line()
            )

    def _are_apart(
        self, x: torch.Tensor, y: torch.Tensor, operands: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        slack = max(_TOLERANCE, 16 * torch.finfo(x.dtype).eps)
        sizes = torch.stack([z.double().nan_to_num(0, 0, 0).abs() for z in (y, *operands)]).amax(0)
        if self.hard:  # an epsilon that guards a division is no fault, nor is an overflow
            return ((x - y).abs() > slack * (sizes + 1)) & (x - y).isfinite()
        floor = slack * float(sizes.mean())
        return ~torch.isclose(x.double(), y.double(), slack, floor, equal_nan=True)


def _picks(pool: Tensors) -> tuple[Tensors, Tensors, Tensors]:
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(len(pool[0]), (3, _TRIALS), generator=generator)
    a, b, c = (tuple(x[pick] for x in pool) for pick in picks)
    return a, b, c


def _with_ties(a: Tensors, b: Tensors, c: Tensors) -> Iterator[tuple[Tensors, Tensors, Tensors]]:
    yield a, b, c
    for tied in range(len(a)):  # random floats never tie by themselves
        yield a, *((*x[:tied], a[tied], *x[tied + 1 :]) for x in (b, c))  # type: ignore[misc]
