"""The tensors that a function is traced on."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch._ops import OpOverload

from aot.ir.expr import Tensor
from aot.trace.record import unsupported
from aot.trace.record.arguments import leaves
from aot.trace.record.folding import Known
from aot.trace.tensors.view import View

if TYPE_CHECKING:
    from aot.trace.record.tracer import Tracer


class Traced(torch.Tensor):
    """A tensor with no data: a view in the IR, and an example of the same shape and dtype."""

    traced: View
    example: torch.Tensor
    tracer: Tracer
    # The stand-ins that are one Python object in eager, as `x` and `x.float()` may be.
    same_objects: list[weakref.ref[Traced]]
    # Its name, if it is an argument.
    argument: str | None = None
    # How to find its values, and the storage's contents for which that holds.
    _known: tuple[Known, Tensor] | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        if op is torch.ops.aten._has_compatible_shallow_copy_type.default:  # setting `.data`
            return True
        raise unsupported.leaked()

    @property
    def known(self) -> Known | None:
        """If it comes from constants alone, and has not been written since."""
        is_current = self._known and self._known[1] is self.traced.storage.tensor
        return self._known[0] if self._known and is_current else None

    @known.setter
    def known(self, known: Known | None) -> None:
        self._known = (known, self.traced.storage.tensor) if known else None

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, _: torch.Tensor) -> None:
        raise unsupported.assigns_data()

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"<traced {self.traced.dtype} tensor of shape {list(self.shape)}>"


def stand_ins(*values: Any) -> list[Traced]:
    return [x for x in leaves(*values) if isinstance(x, Traced)]


def views_of(*values: Any) -> list[View]:
    return [x.traced for x in stand_ins(*values)]
