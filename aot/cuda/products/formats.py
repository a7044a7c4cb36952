"""The dtype in which tensor cores take a product's operands, and how float32 keeps its accuracy.

A float32 is exactly the sum of three bfloat16 parts. Of the nine products of two such sums, three
are below float32's last bit, so six matrix instructions do the work of one.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from aot.fuse.products.sides import narrowed
from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Cast, Expr, Load, Round, bitcast, cast, const, select
from aot.ir.kernel import Kernel, Plan
from aot.ir.node import Node, walk
from aot.ir.ops import Op
from aot.ir.tensor import Role

_PARTS = 3
_BFLOAT16_BITS = 0xFFFF0000
# Of an infinity, these leave 1 or -1.
_UNIT_BITS = 0xBF800000
_TF32_DROPPED = 13


@dataclass(frozen=True)
class Format:
    # float32 stands for TF32.
    dtype: DType
    # Tensor cores round their sums toward zero, so a long sum drifts. Where the result would show
    # that, each step's sum is added to the total outside them.
    adds_outside: bool

    @property
    def total(self) -> DType:
        return DType.int32 if self.dtype.is_integer else self.dtype.widened

    @property
    def vector(self) -> int:
        """The elements in 16 bytes."""
        return 16 // self.dtype.itemsize

    def parts(self, operand: Expr, is_finite: bool = False) -> tuple[Expr, ...]:
        """Values of the format's dtype that add up to the operand, the largest first."""
        narrow = _narrowest(operand)
        if narrow.dtype is self.dtype:
            is_rounded = self.dtype is DType.float32 and not isinstance(narrow, Load)
            return (rounded_to_tf32(narrow) if is_rounded else narrow,)
        if narrow.dtype.itemsize == 1 or self.dtype is not DType.bfloat16:
            return (cast(narrow, self.dtype),)
        return _split(operand, is_finite)


def format_for(operands: Sequence[Expr], is_seen_wide: bool, allows_tf32: bool) -> Format | None:
    """None if no matrix instruction takes them."""
    dtypes, (wide,) = {_narrowest(x).dtype for x in operands}, {x.dtype for x in operands}
    if wide is DType.float64:
        return Format(wide, False)
    if wide is not DType.float32:
        return Format(DType.int8, False) if (wide, dtypes) == (DType.int32, {DType.int8}) else None
    # Both 16-bit floats hold every byte exactly, whether it is an integer or a float.
    match [x for x in dtypes if x.itemsize > 1] or [DType.float16]:
        case [narrow] if narrow.is_narrow_float:
            return Format(narrow, is_seen_wide)
    return Format(wide, False) if allows_tf32 else Format(DType.bfloat16, True)


def part_products(left: Sequence[Expr], right: Sequence[Expr]) -> Iterator[tuple[Expr, Expr]]:
    """The pairs of parts that matter, the smallest first."""
    for rank in reversed(range(_PARTS)):
        for at, part in enumerate(left):
            if 0 <= rank - at < len(right):
                yield part, right[rank - at]


def rounded_to_tf32(value: Expr) -> Expr:
    """Tensor cores would cut the last bits off."""
    bits = bitcast(value, DType.uint32) + (1 << _TF32_DROPPED - 1)
    return select(value.ne(value), value, bitcast(bits & -(1 << _TF32_DROPPED), value.dtype))


def _narrowest(operand: Expr) -> Expr:
    match operand:
        case Cast(DType.float32, code) if code.dtype.itemsize == 1:
            return code
    return narrowed(operand)


def _split(value: Expr, is_finite: bool) -> tuple[Expr, ...]:
    """An infinity goes into the last part, which meets only the other operand's first.

    In the first part it would meet the other's zero parts too, and make a NaN.
    """
    kept: Expr = const(_BFLOAT16_BITS, DType.uint32)
    if not is_finite:
        kept = select(abs(value) < math.inf, kept, _UNIT_BITS)
    parts = []
    for _ in range(_PARTS - 1):
        parts.append(bitcast(bitcast(value, DType.uint32) & kept, value.dtype))
        value -= parts[-1]
    return tuple(cast(part, DType.bfloat16) for part in (*parts, value))


@dataclass(frozen=True)
class Precision:
    """What a plan lets its products lose."""

    allows_tf32: bool
    # The temporaries that reach a result without being rounded to 16 bits on the way.
    unrounded: frozenset[Node]

    @staticmethod
    def of(plan: Plan, allows_tf32: bool) -> "Precision":
        precision = Precision(allows_tf32, frozenset())
        for step in reversed(plan.steps):
            read: Iterable[Node] = step.reads
            if isinstance(step, Kernel):
                read = (x.tensor for x in precision.seen_wide(step) if isinstance(x, Load))
            precision = Precision(allows_tf32, precision.unrounded.union(read))
        return precision

    def seen_wide(self, kernel: Kernel) -> list[Node]:
        """The same among a kernel's values."""

        def passed(node: Node) -> Sequence[Node]:
            is_narrow = isinstance(node, Expr) and node.dtype.is_narrow_float
            return () if is_narrow or isinstance(node, Round) else node.children

        kept = (x for x in kernel.writes if x.role is not Role.TEMPORARY or x in self.unrounded)
        buffers = set(kept)
        return walk(*(x for x in kernel.stores if x.buffer in buffers), into=passed)


def added(total: Expr, term: Expr) -> Expr:
    """As a multiply-add, since Triton would move a plain sum into the matrix instruction."""
    return Apply(total.dtype, Op.FMA, (term, const(1, total.dtype), total))
