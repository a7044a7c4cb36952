"""`torch.autocast` acts on the parts of a composite op, which reaches the tracer whole."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from aot.dispatch_mode import DispatchMode


def resumed() -> AbstractContextManager[Any]:
    """Torch turns autocast off for as long as a dispatch mode is at work."""
    return torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutocastCPU, False)


def may_act_inside(op: OpOverload) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    is_composite = has_kernel(op.name(), DispatchKey.CompositeImplicitAutograd)
    return is_composite and not has_kernel(op.name(), DispatchKey.AutocastCPU)


def acts_inside(op: OpOverload, examples: Sequence[Any], keywords: Any) -> bool:
    plain, cast = _Casts(), _Casts()
    # With autograd's key, torch takes the op apart before a mode sees it.
    with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False):
        try:
            with plain:
                op(*examples, **keywords)
        except Exception:  # operands of two dtypes, say
            plain.count = -1
        try:
            with resumed(), cast:
                op(*examples, **keywords)
        except Exception:
            return False
    return plain.count != cast.count


class _Casts(DispatchMode):
    count = 0

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.count += op in (torch.ops.aten._to_copy.default, torch.ops.aten.to.dtype)
        return op(*args, **(kwargs or {}))
