"""The package's ops on other weights than its own."""

from __future__ import annotations

import os

from ._functions import bind, public
from .runtime import _library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any


class Model:
    """Has each of the package's ops as an attribute. The weights last as long as any of them."""

    def __init__(self, functions: Mapping[str, Any]) -> None:
        vars(self).update(functions)

    def __repr__(self) -> str:
        return f"<{__package__} on loaded weights: {', '.join(vars(self))}>"


def load(source: str | os.PathLike[str] | Mapping[str, Any], prefix: str = "") -> Model:
    """The package's ops, on the weights of a checkpoint.

    source: a safetensors file, a folder of shards with their index, or a dict of arrays.
    prefix: what the checkpoint's names have in front of those in the module's state_dict.

    Floats are cast to the dtypes that were built, and extra tensors are ignored. A missing or
    misshapen weight, or a damaged file, raises ValueError.
    """
    if isinstance(source, str | bytes | os.PathLike):
        os.stat(source)  # for Python's own error
        weights = _library.load_file(os.fsencode(source), prefix)
    elif hasattr(source, "keys") and hasattr(source, "__getitem__"):
        names = set(source.keys())
        weights = _library.load_arrays(
            lambda name: _on_the_cpu(source[name]) if name in names else None, prefix
        )
    else:
        kind = type(source).__name__
        raise TypeError(f"load: takes a path or a dict of arrays, such as a state_dict, not {kind}")
    return Model(public(bind(weights)))


def _on_the_cpu(array: Any) -> Any:
    return array.detach().cpu() if hasattr(array, "detach") else array
