"""What an op's schema says: its rule, its arguments, and which of them it writes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

import aot.trace.rules  # noqa: F401
from aot.trace.counted.segments import SCATTERING_OPS
from aot.trace.random.distributions import draw, is_drawn
from aot.trace.rules.table import RULES, Rule

# Arguments that only describe the result, which eager has already made.
_DESCRIPTIVE = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}

VALUE_READS = {"aten::item", "aten::is_nonzero", "aten::_local_scalar_dense"}

# Ops whose decomposition in torch's Python is as accurate as eager, and keeps sizes symbolic.
_DECOMPOSED = {
    "_weight_norm_interface",
    "block_diag",
    "elu_backward",
    "gelu_backward",
    "glu_backward",
    "hardswish_backward",
    "hardtanh_backward",
    "huber_loss_backward",
    "is_same_size",
    "leaky_relu_backward",
    "logspace",
    "mish_backward",
    "mse_loss_backward",
    "native_dropout_backward",
    "soft_margin_loss",
    "softplus_backward",
    "tril_indices",
    "triu_indices",
}


def plain_name(op: OpOverload) -> str:
    return str(op._opname)


def custom_name(op: OpOverload) -> str:
    return f"{op.namespace}::{plain_name(op)}"


def is_in_place(op: OpOverload) -> bool:
    name = plain_name(op)
    return (name.startswith("__i") and op._schema.is_mutable) or name.rstrip("_") + "_" == name


def _functional_name(op: OpOverload) -> str:
    name = plain_name(op)
    if not is_in_place(op):
        return name
    return name.replace("__i", "__") if name.endswith("__") else name[:-1]


@functools.cache
def find_rule(op: OpOverload) -> Rule | None:
    if op.namespace != "aten":
        return RULES.get(custom_name(op))
    name = _functional_name(op)
    # The rule for a view serves its copying twin, since the tracer follows eager's aliasing.
    keys = [
        key for x in (name, name.removesuffix("_copy")) for key in (f"{x}.{op._overloadname}", x)
    ]
    return next((RULES[key] for key in keys if key in RULES), None)


def find_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if op in SCATTERING_OPS:
        return SCATTERING_OPS[op]
    if is_drawn(op):
        return functools.partial(draw, op)
    if op.namespace == "aten" and plain_name(op) in _DECOMPOSED:
        return decomposition_table.get(op)
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite):
        return functools.partial(op._op_dk, composite)
    return None


def _bound(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    return [
        (formal, args[at] if at < len(args) else kwargs.get(formal.name, formal.default_value))
        for at, formal in enumerate(op._schema.arguments)
    ]


def all_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [value for _, value in _bound(op, args, kwargs)]


def named_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    return {formal.name: value for formal, value in _bound(op, args, kwargs)}


def rule_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [value for formal, value in _bound(op, args, kwargs) if formal.name not in _DESCRIPTIVE]


def rule_formals(op: OpOverload) -> list[Any]:
    return [formal for formal in op._schema.arguments if formal.name not in _DESCRIPTIVE]


def is_scalar(formal: Any) -> bool:
    """Whether it is a value, and not a size or a place. An operator's number comes as a tensor."""
    return str(formal.type) in ("number", "float", "Optional[number]", "Optional[float]")


def takes_dtype(op: OpOverload) -> bool:
    return any(formal.name == "dtype" for formal in op._schema.arguments)


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    if not op._schema.is_mutable:
        return []
    written = [value for formal, value in _bound(op, args, kwargs) if formal.is_write]
    return [value for value in tree_leaves(written) if value is not None]


def index_masks(op: OpOverload, args: Sequence[Any]) -> list[Any]:
    if plain_name(op).strip("_") not in ("index", "index_put", "index_put_impl"):
        return []
    return [x for x in args[1] if x is not None and x.dtype in (torch.bool, torch.uint8)]


def fills_by_mask(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether eager runs this `index_put_` as `masked_fill_`."""
    if not index_masks(op, args):
        return False
    _, indices, values, accumulate, *_ = all_arguments(op, args, kwargs)
    return sum(x is not None for x in indices) == 1 and not (values.ndim or accumulate)


def out_names(op: OpOverload) -> list[str]:
    return [formal.name for formal in op._schema.arguments if formal.is_out]


def is_reduction(op: OpOverload) -> bool:
    return any(formal.name == "keepdim" for formal in op._schema.arguments)


def may_overwrite_input(op: OpOverload) -> bool:
    """Whether it may write over its first argument: it has such a form, or goes line by line."""
    has_dim = any(formal.name == "dim" for formal in op._schema.arguments)
    return has_dim or hasattr(torch.ops.aten, f"{_functional_name(op)}_")


def works_in_dtype_of_out(op: OpOverload, twin: OpOverload) -> bool:
    """As sums and factories do: the ops that can be told a dtype."""
    return bool(out_names(op)) and takes_dtype(twin)


@functools.cache
def functional_twin(op: OpOverload) -> OpOverload | None:
    """The op that returns what this one writes, from the same arguments."""

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        formals = (formal for formal in overload._schema.arguments if not formal.is_out)
        return [(x.name, str(x.type)) for x in formals if x.name not in _DESCRIPTIVE]

    if is_drawn(op) and is_in_place(op):  # whose twins have other defaults, or none
        return None
    packet = getattr(torch.ops.aten, _functional_name(op), None) if op.namespace == "aten" else None
    twins = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((x for x in twins if not x._schema.is_mutable and inputs(x) == inputs(op)), None)
