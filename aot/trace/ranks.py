"""Shows, by eager, that a program for one rank serves the others that a signature allows.

A `...` is traced as one dimension, and a `B|1` at its full extent. That is right only for a
function that gives the same values when it is handed the other forms.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from aot.errors import AuthorError, Origin
from aot.ir.expr import same_index
from aot.ir.index import evaluate
from aot.ir.tensor import LEADING
from aot.manifest.model import ArrayType
from aot.trace.functions import Function, call_authors_function
from aot.trace.model import TracedOp, Variant
from aot.trace.replay import Conversion, Recording, are_close, first_difference
from aot.trace.run import leading_dim, results_of, unpack, with_leading
from aot.trace.samples import fails_on_samples, sample_arguments, small_sizes

Arguments = Mapping[str, Any]


def settle_ranks(
    traced: TracedOp, function: Function, examples: Sequence[Mapping[str, int]]
) -> tuple[Variant, ...]:
    """The variants, with each result's `...` marked."""
    settled = []
    for variant, sizes in zip(traced.variants, examples, strict=True):
        probe = _Probe(traced, function, variant, sizes)
        has_leading = LEADING in variant.program.interface.integers
        with torch.no_grad(), _repeatably(), warnings.catch_warnings(action="ignore"):
            probe.check_broadcasts()
            settled.append(probe.with_leading() if has_leading else variant)
    return tuple(settled)


@contextlib.contextmanager
def _repeatably() -> Iterator[None]:
    """Torch then fills what `empty` gives, and keeps writes to one index in order."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _flattened(x: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return x.reshape(shape) if x.numel() == shape.numel() else x


@dataclass(frozen=True)
class _Run:
    # The results, then the written arguments.
    outputs: list[torch.Tensor]
    calls: Recording


class _Probe:
    def __init__(
        self, traced: TracedOp, function: Function, variant: Variant, sizes: Mapping[str, int]
    ) -> None:
        self.traced, self.function, self.variant = traced, function, variant
        self.declaration = traced.declaration
        self.example = sizes
        self.arrays = {
            name: declared
            for name, declared in self.declaration.args.items()
            if isinstance(declared, ArrayType) and name not in variant.absent
        }
        self.results = results_of(variant.program)

    def check_broadcasts(self) -> None:
        for name, declared in self.arrays.items():
            for dim, dimension in enumerate(declared.dimensions):
                if not dimension.may_broadcast:
                    continue
                arguments = sample_arguments(self.traced, self.variant, self._sizes())
                whole = arguments[name]
                narrow = whole.narrow(dim, 0, min(whole.shape[dim], 1))
                expected = self._traced_form(arguments | {name: narrow.expand_as(whole)})
                found = self._other_form(arguments | {name: narrow})
                shapes = [list(x.shape) for x in expected.outputs]
                if difference := self._difference(expected, found, torch.broadcast_to, shapes):
                    culprit, line = difference
                    raise AuthorError(
                        f"{culprit} does not broadcast dimension {dim} of {name} when it is 1",
                        "Remove its `|1`, or expand it to its full size first.",
                        line,
                    )

    def with_leading(self) -> Variant:
        # For each result, whether its `...` comes back as the dimensions that went in.
        unfolds: dict[int, bool] = {}
        for leading in self._leading_shapes():
            sizes = self._sizes(math.prod(leading))
            if sizes[LEADING.name] != math.prod(leading):
                continue
            flat = sample_arguments(self.traced, self.variant, sizes)
            expected = self._traced_form(flat)
            found = self._other_form(
                flat | {name: self._unfolded(name, flat, leading) for name in self.arrays}
            )
            if found is None and len(leading) not in (2, 3):
                continue  # eager takes no such rank, and so nothing can differ
            shapes = [[evaluate(extent, sizes) for extent in x.shape] for x in self.results]
            for at, value in enumerate(found.outputs[: len(shapes)] if found else ()):
                dim = leading_dim(self.results[at].shape)
                if dim is not None and unfolds.setdefault(at, list(value.shape) != shapes[at]):
                    shapes[at][dim : dim + 1] = leading
            if difference := self._difference(expected, found, _flattened, shapes):
                culprit, line = difference
                raise AuthorError(
                    f"{culprit} gives other results when `...` is {tuple(leading)} "
                    "than when that is flattened",
                    "Count dimensions from the end (dim=-1), or name each one in `args`.",
                    line,
                )

        marks = {
            x: leading_dim(x.shape) for at, x in enumerate(self.results) if unfolds.get(at, True)
        }
        return replace(self.variant, program=with_leading(self.variant.program, marks))

    def _leading_shapes(self) -> list[list[int]]:
        count = self._sizes(6)[LEADING.name]
        factor = next((n for n in (2, 3, 5, 7) if count % n == 0), 1)
        return [[factor, count // factor], [2, 3, 2], [1, count, 1], [], [2, 1, 3, 1]]

    def _sizes(self, leading: int = 6) -> Mapping[str, int]:
        pinned = [same_index(LEADING, leading)] if LEADING.name in self.example else []
        return small_sizes(self.traced, self.variant, self.example, pinned)

    def _unfolded(self, name: str, arguments: Arguments, leading: Sequence[int]) -> torch.Tensor:
        value: torch.Tensor = arguments[name]
        dim = leading_dim([dimension.extent for dimension in self.arrays[name].dimensions])
        if dim is None:
            return value
        return value.reshape([*value.shape[:dim], *leading, *value.shape[dim + 1 :]])

    def _run(self, arguments: Arguments) -> _Run:
        written = {name: arguments[name].clone() for name, x in self.arrays.items() if x.written}
        with Recording() as calls:
            returned = call_authors_function(
                self.declaration, self.function, {**arguments, **written}
            )
        return _Run([*unpack(returned)[1], *written.values()], calls)

    def _traced_form(self, arguments: Arguments) -> _Run:
        try:
            return self._run(arguments)
        except Exception as error:
            raise fails_on_samples(self.declaration, error) from error

    def _other_form(self, arguments: Arguments) -> _Run | None:
        """None if eager raises."""
        try:
            return self._run(arguments)
        except Exception:
            return None

    def _difference(
        self, traced: _Run, given: _Run | None, convert: Conversion, shapes: Sequence[list[int]]
    ) -> tuple[str, Origin | None] | None:
        """What tells the forms apart, and where. `shapes` are those that the results must have."""
        if given and (call := first_difference(traced.calls, given.calls, convert)):
            line, name = call
            return f"`{name.strip('_')}`", line or self.declaration.origin
        is_same = (
            given is not None
            and len(given.outputs) == len(traced.outputs)
            and all(map(are_close, given.outputs, traced.outputs))
            and all(list(x.shape) == shape for x, shape in zip(given.outputs, shapes, strict=False))
        )
        return None if is_same else ("the function", self.declaration.origin)
