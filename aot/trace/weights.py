"""The data of captured tensors. A large one is hashed once for all of an op's runs, not copied."""

import hashlib
from collections.abc import Hashable

import numpy as np
import torch

from aot.ir.weights import Weight

_MOST_COPIED_BYTES = 1 << 16


class Weights:
    def __init__(self) -> None:
        # With the tensor, whose address no other may take.
        self._by_place: dict[Hashable, tuple[torch.Tensor, Weight]] = {}
        self._distinct: dict[Weight, Weight] = {}

    def of(self, tensor: torch.Tensor) -> Weight:
        place = _place(tensor), 0 if tensor.is_inference() else tensor._version
        if place in self._by_place:
            return self._by_place[place][1]
        # Memory that is not torch's own, such as NumPy's, may change unseen while the trace runs.
        is_steady = isinstance(tensor, torch.nn.Parameter) or tensor.untyped_storage().resizable()
        is_borrowed = is_steady and tensor.nbytes > _MOST_COPIED_BYTES
        dense = tensor.detach().cpu().resolve_neg().contiguous()
        raw = (dense if is_borrowed else dense.clone()).as_strided([dense.numel()], [1])
        # `numpy()` would mark the storage as no longer torch's own.
        data = np.from_dlpack(raw.view(torch.uint8)).data
        weight = Weight(hashlib.sha256(data).hexdigest(), data)
        if is_borrowed and weight not in self._distinct:
            self._by_place[place] = tensor, weight
        return self._distinct.setdefault(weight, weight)


def _place(tensor: torch.Tensor) -> Hashable:
    layout = tuple(tensor.shape), tensor.stride(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, layout
