"""The data of captured tensors. A large one is hashed once for all of an op's runs, not copied."""

import hashlib
from collections.abc import Hashable

import numpy as np
import torch

from aot.ir.weights import Weight
from aot.trace.refusal import refuse

_MOST_COPIED_BYTES = 1 << 16


class Weights:
    def __init__(self, module: torch.nn.Module | None = None) -> None:
        """`load` replaces the tensors of the module's state_dict."""
        self._state = state_of(module)
        self._names: dict[Hashable, tuple[str, ...]] = {}
        self._sharing: dict[int, list[tuple[str, torch.Tensor]]] = {}
        for name, tensor in self._state.items():
            self._names[_place(tensor)] = (*self._names.get(_place(tensor), ()), name)
        parameters = module.named_parameters() if module is not None else ()
        for name, tensor in (*self._state.items(), *parameters):
            self._sharing.setdefault(_storage(tensor), []).append((name, tensor))
        # With the tensor, whose address no other may take.
        self._by_place: dict[Hashable, tuple[torch.Tensor, Weight]] = {}
        self._distinct: dict[Weight, Weight] = {}

    def names_of(self, tensor: torch.Tensor) -> tuple[str, ...]:
        """Its names, if `load` replaces it. Then nothing may depend on its present values."""
        with torch._C.DisableTorchFunction():
            if not (self._sharing and _has_memory(tensor)):
                return ()
            if names := self._names.get(_place(tensor)):
                return names
            ours = _span(tensor)
            for name, other in self._sharing.get(_storage(tensor), ()):
                if max(ours.start, _span(other).start) < min(ours.stop, _span(other).stop):
                    raise refuse(
                        f"a captured tensor shares memory with the weight {name}, but is not in the"
                        " module's state_dict, so `load` would not replace it",
                        "Take views of weights inside the function.",
                    )
            return ()

    def check_fixed(self, tensor: torch.Tensor) -> None:
        """For a tensor whose values are about to be read into Python."""
        if names := self.names_of(tensor):
            raise refuse(
                f"this reads the weight {names[0]} into Python, but `load` may replace it",
                "Keep it a tensor, or make it a buffer with persistent=False.",
            )

    def of(self, tensor: torch.Tensor) -> Weight:
        place = _place(tensor), 0 if tensor.is_inference() else tensor._version
        if place in self._by_place:
            return self._by_place[place][1]
        # Memory that is not torch's own, such as NumPy's, may change unseen while the trace runs.
        names = self.names_of(tensor)
        is_parameter = bool(names) or isinstance(tensor, torch.nn.Parameter)
        is_steady = is_parameter or tensor.untyped_storage().resizable()
        is_borrowed = is_steady and tensor.nbytes > _MOST_COPIED_BYTES
        dense = tensor.detach().cpu().resolve_neg().contiguous()
        raw = (dense if is_borrowed else dense.clone()).as_strided([dense.numel()], [1])
        # `numpy()` would mark the storage as no longer torch's own.
        data = np.from_dlpack(raw.view(torch.uint8)).data
        weight = Weight(hashlib.sha256(data).hexdigest(), data, names)
        if is_borrowed and weight not in self._distinct:
            self._by_place[place] = tensor, weight
        return self._distinct.setdefault(weight, weight)


def state_of(module: torch.nn.Module | None) -> dict[str, torch.Tensor]:
    state = {} if module is None else module.state_dict(keep_vars=True)
    return {name: x for name, x in state.items() if torch.is_tensor(x) and _has_memory(x)}


def _has_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta and tensor.numel() > 0


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if _has_memory(tensor) else 0


def _span(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _place(tensor: torch.Tensor) -> Hashable:
    layout = tuple(tensor.shape), tensor.stride(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, layout
