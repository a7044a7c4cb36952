"""Eager with its ties settled as a built op settles them: by position."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from aot.dispatch_mode import DispatchMode
from aot.trace import schema


class StableTies(DispatchMode):
    """Eager leaves open which of equal elements these ops give, and an unsorted `topk`'s order."""

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, results = schema.plain_name(op), op(*args, **(kwargs or {}))
        if name == "nanmedian" and isinstance(results, tuple) and args[0].ndim:
            results[1].masked_fill_(results[0].isnan(), (args[0].shape[args[1]] - 1) // 2)
        if name not in ("sort", "topk", "kthvalue") or not args[0].ndim:
            return results
        given = schema.named_arguments(op, args, kwargs or {})
        dim, descending = given["dim"], bool(given.get("descending") or given.get("largest"))
        ordered = torch.sort(args[0], stable=True, dim=dim, descending=descending)
        for result, whole in zip(results, ordered, strict=True):
            first, count = (given["k"] - 1, 1) if name == "kthvalue" else (0, result.shape[dim])
            result.copy_(whole.narrow(dim, first, count).reshape(result.shape))
        return results
