"""Decides which of eager's roundings to 16 bits are kept.

Narrow floats compute in float32. A rounding stays where the author casts, where the value is
returned, and wherever it leads to a discrete decision, which one bit of difference could turn.
"""

from collections.abc import Iterable, Sequence

from aot.ir.dtypes import DType
from aot.ir.expr import Tensor
from aot.ir.node import postorder
from aot.ir.tensor import inputs_of
from aot.trace.dtypes import convert
from aot.trace.transform import Rewritten, rewrite_tensors
from aot.trace.view import View, generate


class Roundings:
    def __init__(self) -> None:
        # Tensors that only round another.
        self._optional: set[Tensor] = set()
        self._kept: set[Tensor] = set()
        self._decisive: dict[Tensor, None] = {}

    def cast(self, view: View, dtype: DType, *, required: bool) -> View:
        if view.dtype is dtype:
            return view
        if dtype.is_narrow_float and view.dtype.widened is not DType.float32:
            view = self.cast(view, DType.float32, required=required)
        source = view.copy() if dtype.is_narrow_float else view
        result = generate(view.shape, lambda index: convert(source.load(index), dtype))
        if required:
            self._kept.add(result.storage.tensor)
        elif dtype.is_narrow_float:
            self._optional.add(result.storage.tensor)
        return result.typed(dtype)

    def decide_on(self, views: Iterable[View]) -> None:
        self._decisive |= dict.fromkeys(view.storage.tensor for view in views)

    def settle(self, outputs: Sequence[Tensor], returned: Iterable[View]) -> Rewritten:
        kept = self._kept.union(
            postorder(self._decisive, inputs_of), (view.storage.tensor for view in returned)
        )

        def rule(old: Tensor, new: Tensor) -> Tensor:
            if old in self._optional and old not in kept:
                return next(iter(inputs_of(new)), new)
            return new

        return rewrite_tensors(outputs, rule)
