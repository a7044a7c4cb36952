"""What cannot be compiled, and the ways round."""

import contextlib
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from aot.dispatch_mode import DispatchMode
from aot.errors import AuthorError
from aot.trace import schema
from aot.trace.counted.operations import is_sized_by_data
from aot.trace.refusal import (
    EagerError,
    UnsupportedError,
    ValueReadError,
    current_line,
    refuse,
    watched,
)
from aot.trace.sizes.advice import way_round_loop

_OUTSIDE = "Call it outside the op, and pass its result in"
_EXTERN = (
    "Or, for the CPU alone, wrap it in a torch.library custom op"
    " and bind your own C++ to that in [tool.aot.externs]."
)

_SORTING = {"sort", "argsort", "msort", "topk", "kthvalue", "median", "nanmedian"}
_SORTING |= {"quantile", "nanquantile"}
_VALUE_TESTS = {"equal", "allclose", "_is_all_true", "_is_any_true"}
_INTO_NUMPY = {"__array__", "numpy"}

# What gives the same values, where something that compiles does.
REWRITES = {
    "equal": "(x == y).all()",
    "allclose": "torch.isclose(x, y).all()",
}


def reads_a_value(name: str) -> AuthorError:
    way_out = "Keep it a tensor: branch with torch.where or torch.cond, or take a scalar argument."
    way_out = way_round_loop(current_line()) or way_out
    if name in REWRITES:
        way_out = f"Write {REWRITES[name]}, which is a tensor, and branch with torch.where."
    if name in _INTO_NUMPY:
        name, way_out = "NumPy", "Use torch's function in its place, as torch.exp for np.exp."
    frames = (frame for frame, _ in traceback.walk_stack(None))
    if name == "_is_all_true" and any("/distributions/" in x.f_code.co_filename for x in frames):
        name, way_out = "the distribution's check of its arguments", "Pass validate_args=False."
    cause = f"{name} reads a tensor's value into Python, which is not known at build time"
    return watched(ValueReadError(cause, way_out, current_line()))


def assigns_data() -> AuthorError:
    return refuse(
        "assigning to .data gives a tensor other memory, which an op cannot do",
        "Write x.copy_(...), or give the new tensor a name. Call a lazy module once beforehand.",
    )


def is_uncompilable(op: OpOverload) -> bool:
    """Whatever its arguments are."""
    return _is_listed(op) or not (schema.find_rule(op) or schema.find_decomposition(op))


def is_folded(op: OpOverload) -> bool:
    """Whether, on constants, eager runs it at build time."""
    return is_uncompilable(op) or schema.plain_name(op) in _SORTING


def _is_listed(op: OpOverload) -> bool:
    is_named = schema.plain_name(op) in _VALUE_TESTS
    return is_named or is_sized_by_data(op) or op.name() in schema.VALUE_READS


def refuse_early(op: OpOverload, externs: Collection[str]) -> None:
    """Refuse what must not even be run on the examples."""
    name = schema.plain_name(op)
    if op.namespace != "aten":
        known = schema.custom_name(op) in externs or schema.find_rule(op)
        if not (known or schema.find_decomposition(op)):
            raise refuse(
                f"the custom op {schema.custom_name(op)} has no implementation to compile",
                "Bind it to your C++ in [tool.aot.externs], or call its Python body directly.",
            )
    elif op.name() in schema.VALUE_READS:
        raise reads_a_value("a condition" if name == "is_nonzero" else ".item()")
    elif name in _VALUE_TESTS:
        raise reads_a_value(name)
    elif torch.Tag.nondeterministic_seeded in op.tags and not schema.find_decomposition(op):
        cause = f"{name} draws from a distribution that is not supported"
        raise refuse(cause, "Draw outside the op, and pass the numbers in.")


def refusal(op: OpOverload, circumstance: str = "") -> AuthorError:
    cause = f"{schema.plain_name(op)} is not supported {circumstance}".strip()
    return watched(UnsupportedError(cause, f"{_OUTSIDE}. {_EXTERN}", current_line()))


def leaked() -> AuthorError:
    return refuse(
        "this tensor was made during an earlier trace, and has no data",
        "Do not keep tensors from call to call: make tables when the module is imported.",
    )


@contextlib.contextmanager
def naming(op: OpOverload, examples: Callable[[], Any]) -> Iterator[None]:
    """An op that no arguments would make compile may first fail on the examples, or their sizes."""
    try:
        yield
    except AuthorError as error:
        is_refused_early = _is_listed(op) or torch.Tag.nondeterministic_seeded in op.tags
        if op.namespace != "aten" or schema.find_rule(op) or is_refused_early:
            raise
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, examples())
        part = _Parts().first_uncompilable(op, args, kwargs)
        if part is None or torch.Tag.nondeterministic_seeded in part.tags:
            raise
        if part.name() in schema.VALUE_READS:
            raise refusal(op, "where it reads a tensor's value") from error
        if torch.Tag.inplace_view in op.tags or (
            _is_listed(part) and not isinstance(error, EagerError)
        ):
            raise
        if _gives_complex(op, args, kwargs):
            raise refuse(
                f"{schema.plain_name(op)} is not supported, and nor are complex numbers",
                f"{_OUTSIDE} as torch.view_as_real gives it.",
            ) from error
        raise refusal(op) from error


def _gives_complex(op: OpOverload, args: Any, kwargs: Any) -> bool:
    with contextlib.suppress(Exception):
        return any(torch.is_tensor(x) and x.is_complex() for x in tree_leaves(op(*args, **kwargs)))
    return False


class _Parts(DispatchMode):
    """Runs an op on plain tensors, in the parts that a trace would see."""

    found: OpOverload | None = None

    def first_uncompilable(self, op: OpOverload, args: Any, kwargs: Any) -> OpOverload | None:
        with contextlib.suppress(Exception):
            self.__torch_dispatch__(op, (), args, kwargs)
        return self.found

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        twin = schema.functional_twin(op) if op._schema.is_mutable else None
        if is_uncompilable(twin or op):
            self.found = op
            raise NotImplementedError
        decomposition = None if schema.find_rule(op) else schema.find_decomposition(op)
        with self if decomposition else contextlib.nullcontext():
            return (decomposition or op)(*args, **(kwargs or {}))
