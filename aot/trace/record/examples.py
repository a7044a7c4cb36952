"""Runs each op eagerly on example tensors, for eager's own errors, dtypes, layouts and aliasing."""

import math
import mmap
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from aot.trace import schema
from aot.trace.record.arguments import mapped
from aot.trace.record.standin import Traced, stand_ins
from aot.trace.refusal import EagerError, current_line, watched
from aot.trace.sizes.numbers import SYMBOLIC

# A captured tensor up to this size is its own example, since torch may read it as a shape.
_MOST_COPIED_BYTES = 1 << 16
_MOVES = ("to", "_to_copy", "stack", "cat")


class Examples:
    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        # The forms of costly calls' results. A model's equal layers repeat them.
        self._results: dict[Hashable, Any] = {}

    def zeros(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()
    ) -> torch.Tensor:
        """Row-major, or else dense with these strides."""
        size = math.prod(shape) * dtype.itemsize
        if size > _MOST_COPIED_BYTES and self._device.type != "meta":
            # Mapped zeros take no memory until they are used.
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            memory = torch.frombuffer(pages, dtype=dtype).untyped_storage()
            return torch.empty(0, dtype=dtype).set_(memory, 0, shape, strides)
        zeros = torch.zeros(shape, dtype=dtype, device=self._device)
        return zeros.set_(zeros.untyped_storage(), 0, shape, strides) if strides else zeros

    def like(self, constant: torch.Tensor) -> torch.Tensor:
        if constant.nbytes > _MOST_COPIED_BYTES:
            return self.zeros(constant.shape, constant.dtype)
        dense = constant.resolve_neg()
        return dense.to(self._device, copy=True, memory_format=torch.contiguous_format)

    def of(self, arguments: Any) -> Any:
        return mapped(self._example, arguments)

    def run(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        tensors = [x.example for x in stand_ins(args, kwargs)]
        is_costly = any(x.nbytes > _MOST_COPIED_BYTES for x in tensors)
        if not is_costly or op._schema.is_mutable or _may_be_shaped_by_values(op, tensors):
            return self._call(op, args, kwargs)
        key = op, repr(mapped(_form, self.of((args, kwargs))))
        if key in self._results:
            return self.zeros(*self._results[key])
        result = self._call(op, args, kwargs)
        if torch.is_tensor(result) and _is_fresh(result, tensors):
            self._results[key] = _form(result)
        return result

    def _call(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        ordered, keywords = self.of((args, kwargs))
        # The examples' values mean nothing, but an index or a divisor must still be valid.
        for filler in (None, 0, 1):
            if filler is not None:
                for x in stand_ins(args, kwargs):
                    x.example.fill_(filler)
            for mask in schema.index_masks(op, args):
                mask.example.fill_(1)  # so that every row is picked
            try:
                return op(*ordered, **keywords)
            except Exception as error:
                message = str(error).partition("\n")[0]
        raise watched(EagerError(f"{schema.plain_name(op)} fails: {message}", "", current_line()))

    def _example(self, value: Any) -> Any:
        if isinstance(value, Traced):
            return value.example
        if isinstance(value, torch.device) and value.type == "cpu":
            return self._device
        return value.node.hint if isinstance(value, SYMBOLIC) else value


def _may_be_shaped_by_values(op: OpOverload, tensors: Sequence[torch.Tensor]) -> bool:
    is_plain = torch.Tag.pointwise in op.tags or schema.plain_name(op) in _MOVES
    return not is_plain and not all(map(torch.is_floating_point, tensors))


def _form(value: Any) -> Any:
    return (value.shape, value.dtype, value.stride()) if torch.is_tensor(value) else value


def _is_fresh(result: torch.Tensor, operands: Sequence[torch.Tensor]) -> bool:
    memory = result.untyped_storage()
    is_shared = any(x.untyped_storage() is memory for x in operands)
    return not is_shared and memory.nbytes() == result.nbytes
