"""aotwheel compiles plain PyTorch functions into a wheel of CPU and GPU kernels."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aot.trace.eager.folds import reduce, scan
    from aot.trace.eager.loops import iterate, loop, recur

__all__ = ["iterate", "loop", "recur", "reduce", "scan"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    # Loaded on first use, since they import torch and most commands need not.
    if name not in __all__:
        raise AttributeError(f"module 'aot' has no attribute {name!r}")
    from aot.trace.eager import folds, loops

    return getattr(folds if name in ("reduce", "scan") else loops, name)
