"""A pass over Triton's IR that hides where integers come from, so that no negation is fused.

A fence is an xor with a zero that neither LLVM nor the assembler can know. It costs an instruction,
and all that Triton knew of the value's alignment, so `negations.py` says which kernels need any.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aot.ir.node import postorder

# Picks the operations whose results get a fence.
Choice = Callable[[Sequence[Any]], list[Any]]

_TYPE = re.compile(r"(?:tensor<((?:\d+x)+))?i(8|16|32|64)>?")
_ZERO = "mov.u32 zero, %dynamic_smem_size; shr.u32 zero, zero, 31;"
_FENCES = {
    32: (f"{{ .reg .b32 zero; {_ZERO} xor.b32 $0, $1, zero; }}", "=r,r"),
    64: (
        f"{{ .reg .b32 zero; .reg .b64 zeros; {_ZERO} mov.b64 zeros, {{zero, zero}}; "
        "xor.b64 $0, $1, zeros; }",
        "=l,l",
    ),
}

_NEGATING = frozenset(["arith.subi", "arith.muli"])
_CHOOSING = frozenset(
    [
        *(f"arith.{x}" for x in ("minsi", "maxsi", "minui", "maxui", "select")),
        "tt.reduce",
        "tt.scan",
    ]
)
_PASSING = frozenset(
    ["arith.extsi", "arith.trunci", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape"]
)


def likely_negations(operations: Sequence[Any]) -> list[Any]:
    """What negates in most kernels. It leaves alone the sums that make addresses and masks."""
    makers = {x.get_result(0).id(): x for x in operations}

    def passed(value: int) -> list[int]:
        is_passed = value in makers and makers[value].get_name() in _PASSING
        return list(_operands(makers[value])) if is_passed else []

    chosen = (y for x in operations if x.get_name() in _CHOOSING for y in _operands(x))
    choices = set(postorder(chosen, passed))
    return [
        x
        for value, x in makers.items()
        if x.get_name() == "math.absi"
        or (x.get_name() in _NEGATING and (value in choices or _bits(x) == 16))
    ]


def all_arithmetic(operations: Sequence[Any]) -> list[Any]:
    """After this, LLVM sees each integer operation by itself."""
    arithmetic = (x for x in operations if x.get_name().startswith(("arith.", "math.")))
    return [x for x in arithmetic if x.get_name() != "arith.constant"]


def add_fences(module: Any, context: Any, choose: Choice) -> None:
    from triton._C.libtriton import ir

    operations: list[Any] = []
    module.walk(operations.append)
    builder = ir.builder(context)
    for operation in choose([x for x in operations if x.get_num_results()]):
        if _bits(operation):
            _fence(builder, operation)


def _fence(builder: Any, operation: Any) -> None:
    value = operation.get_result(0)
    shape = [int(n) for n in re.findall(r"(\d+)x", str(value.get_type()))]
    bits = max(_bits(operation), 32)
    element = builder.get_int64_ty() if bits == 64 else builder.get_int32_ty()
    wide = builder.get_block_ty(element, shape) if shape else element
    builder.set_insertion_point_after(operation)
    # The fence is built on a placeholder, or it would be among the uses that it replaces.
    placeholder = builder.create_poison(value.get_type())
    is_narrow = _bits(operation) < bits
    operand = builder.create_int_cast(placeholder, wide, False) if is_narrow else placeholder
    fenced = builder.create_inline_asm(*_FENCES[bits], [operand], [wide], True, 1).get_result(0)
    value.replace_all_uses_with(
        builder.create_int_cast(fenced, value.get_type(), False) if is_narrow else fenced
    )
    placeholder.replace_all_uses_with(value)


def _operands(operation: Any) -> Iterator[int]:
    return (operation.get_operand(at).id() for at in range(operation.get_num_operands()))


def _bits(operation: Any) -> int:
    """The width of its result, or 0 for anything but an integer."""
    found = _TYPE.fullmatch(str(operation.get_result(0).get_type()))
    return int(found[2]) if found else 0
