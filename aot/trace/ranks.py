"""Shows, by eager, that a program for one rank serves the others that a signature allows.

A `...` is traced as one dimension, and a `B|1` at its full extent. That is right only for a
function that gives the same values when it is handed the other forms.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from aot.errors import AuthorError
from aot.ir.expr import same_index
from aot.ir.index import evaluate
from aot.ir.tensor import LEADING
from aot.manifest.model import ArrayType
from aot.trace.functions import Function, call_authors_function
from aot.trace.model import TracedOp, Variant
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
        probe.check_broadcasts()
        settled.append(
            probe.with_leading() if LEADING in variant.program.interface.integers else variant
        )
    return tuple(settled)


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
                expected = self._outputs(arguments | {name: narrow.expand_as(whole)}, must_run=True)
                found = self._outputs(arguments | {name: narrow})
                if not _are_same(found, expected, compare_shapes=True):
                    raise AuthorError(
                        f"the function does not broadcast dimension {dim} of {name} when it is 1",
                        "Remove its `|1`, or expand it to its full size first.",
                        self.declaration.origin,
                    )

    def with_leading(self) -> Variant:
        # For each result, whether its `...` comes back as the dimensions that went in.
        unfolds: dict[int, bool] = {}
        for leading in self._leading_shapes():
            sizes = self._sizes(math.prod(leading))
            if sizes[LEADING.name] != math.prod(leading):
                continue
            flat = sample_arguments(self.traced, self.variant, sizes)
            expected = self._outputs(flat, must_run=True)
            found = self._outputs(
                flat | {name: self._unfolded(name, flat, leading) for name in self.arrays}
            )
            if found is None and len(leading) not in (2, 3):
                continue  # eager takes no such rank, and so nothing can differ
            is_right = _are_same(found, expected, compare_shapes=False)
            for at, (result, value) in enumerate(zip(self.results, found or (), strict=False)):
                shape = [evaluate(extent, sizes) for extent in result.shape]
                dim = leading_dim(result.shape)
                if dim is not None and unfolds.setdefault(at, list(value.shape) != shape):
                    shape[dim : dim + 1] = leading
                is_right &= list(value.shape) == shape
            if not is_right:
                raise AuthorError(
                    f"the function gives other results when `...` is {tuple(leading)} "
                    "than when that is flattened",
                    "Count dimensions from the end (dim=-1), or name each one in `args`.",
                    self.declaration.origin,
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

    def _outputs(self, arguments: Arguments, must_run: bool = False) -> list[torch.Tensor] | None:
        """The results, then the written arguments. None if eager raises."""
        written = {name: arguments[name].clone() for name, x in self.arrays.items() if x.written}
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                returned = call_authors_function(
                    self.declaration, self.function, {**arguments, **written}
                )
        except Exception as error:
            if must_run:
                raise fails_on_samples(self.declaration, error) from error
            return None
        return [*unpack(returned)[1], *written.values()]


def _are_same(
    found: Sequence[torch.Tensor] | None,
    expected: Sequence[torch.Tensor] | None,
    compare_shapes: bool,
) -> bool:
    def is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
        if a.dtype != b.dtype or a.numel() != b.numel() or (compare_shapes and a.shape != b.shape):
            return False
        if not a.is_floating_point():
            return torch.equal(a.flatten(), b.flatten())
        # Only the order of a sum may differ.
        slack = max(4 * torch.finfo(a.dtype).eps, 1e-4)
        a, b = a.flatten().double(), b.flatten().double()
        scale = float(b.nan_to_num(0, 0, 0).abs().mean()) if b.numel() else 0
        return torch.allclose(a, b, slack, slack * scale, equal_nan=True)

    if found is None or expected is None or len(found) != len(expected):
        return False
    return all(map(is_same, found, expected))
