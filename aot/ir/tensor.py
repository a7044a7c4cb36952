"""Tensors, each an expression of its indices, and the program that tracing makes of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar

from aot.errors import Origin
from aot.ir.dtypes import DType
from aot.ir.expr import Expr, Load, Parameter, Tensor
from aot.ir.index import ONE, ZERO, Axis, Index, IndexLike, Size, Symbol, as_index, axes_of
from aot.ir.launch import TritonLaunch
from aot.ir.node import Node, find, postorder
from aot.ir.ops import Op
from aot.ir.reduce import SegmentSums
from aot.ir.sort import Sorting
from aot.ir.weights import Weight

if TYPE_CHECKING:
    from aot.ir.control.steps import Repetition

# A signature's `...` is traced as one dimension of this size. In memory it is up to three, of
# the sizes below, so that a permuted or sliced view needs no copy.
LEADING = Size("...")
LEADING_PARTS = (Size("...0"), Size("...1"), Size("...2"))


class Role(Enum):
    ARGUMENT = auto()
    RESULT = auto()
    CONSTANT = auto()
    TEMPORARY = auto()


class Buffer(Tensor):
    """Memory. A load from an argument means its value when the call began."""

    name: str
    role: Role
    # Which dimension stands for the signature's `...`, if any.
    leading: int | None


def temporary(dtype: DType, name: str, *shape: Index) -> Buffer:
    return Buffer(dtype, shape, name, Role.TEMPORARY, None)


class Computed(Tensor):
    """The body at each point of the axes. A fold may stand only at the top of a body."""

    axes: tuple[Axis, ...]
    body: Expr


class Scattered(Tensor):
    """A copy of `base` in which, at each point of the axes, `value` is written at `index`.

    With `combine` (ADD, MUL, MIN, MAX, AND or OR) it is merged with what is there. The dtype is
    the base's and the value's.
    """

    base: Tensor
    axes: tuple[Axis, ...]
    index: tuple[Index, ...]
    value: Expr
    mask: Expr
    combine: Op | None
    # Two points that differ along one of these axes never write the same element.
    parallel: tuple[Axis, ...] = ()

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return cls(*fields[:8], *(tuple(axes_of(*parallel)) for parallel in fields[8:]))


class Call(Node):
    """The author's own code, a sort or a loop. From tensors and scalars, it fills outputs."""

    closed: ClassVar[bool] = True
    callee: str | TritonLaunch | Sorting | SegmentSums | Repetition
    operands: tuple[Tensor | Expr, ...]


class Returned(Tensor):
    """One output of a call; `outputs` describes them all, as dtypes and shapes."""

    call: Call
    outputs: tuple[Tensor, ...]
    position: int


def is_sorted(tensor: Tensor) -> bool:
    return isinstance(tensor, Returned) and isinstance(tensor.call.callee, Sorting)


def is_external(tensor: Tensor) -> bool:
    """Whether the author's own code makes it."""
    return isinstance(tensor, Returned) and not isinstance(
        tensor.call.callee, Sorting | SegmentSums
    )


class Region(Node):
    """Part of a tensor's definition that holds whole tensors, as a loop does."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        raise NotImplementedError


def make_axes(prefix: str, shape: Sequence[IndexLike]) -> tuple[Axis, ...]:
    """A tensor's own axes take the prefix "i", and those that it reduces "r"."""
    return tuple(Axis(f"{prefix}{dim}", as_index(extent)) for dim, extent in enumerate(shape))


def positions(axes: Iterable[Axis]) -> tuple[Index, ...]:
    return tuple(ZERO if axis.extent is ONE else as_index(axis) for axis in axes)


def compute(shape: Sequence[IndexLike], at: Callable[[tuple[Index, ...]], Expr]) -> Computed:
    axes = make_axes("i", shape)
    body = at(positions(axes))
    return Computed(body.dtype, tuple(axis.extent for axis in axes), axes, body)


def inputs_of(tensor: Tensor) -> list[Tensor]:
    """The tensors that this one is made from."""
    source = tensor.call if isinstance(tensor, Returned) else tensor
    inputs = [load.tensor for load in find(Load, source)]
    inputs += [x for part in tensor.children if isinstance(part, Region) for x in part.tensors]
    if isinstance(tensor, Scattered):
        inputs.append(tensor.base)
    if isinstance(source, Call):
        inputs += [operand for operand in source.operands if isinstance(operand, Tensor)]
    return list(dict.fromkeys(inputs))


def sources_of(node: Node) -> Sequence[Node]:
    """A node's children, and the tensors or the call that it reads."""
    match node:
        case Load(_, source) | Scattered(_, _, source) | Returned(_, _, source):
            return (*node.children, source)
        case Call(_, operands):
            return operands
        case Region():
            return (*node.children, *node.tensors)
    return node.children


@dataclass(frozen=True)
class Interface:
    """What a call hands to generated code, in the order of the runtime's `Frame`."""

    # Sizes and `int` arguments. With a `...`, it includes LEADING and LEADING_PARTS.
    integers: tuple[Symbol, ...]
    reals: tuple[Parameter, ...]
    # The arguments that are present, then the results, then the constants.
    arrays: tuple[Buffer, ...]


@dataclass(frozen=True)
class Program:
    interface: Interface
    # The final value of each result and written argument, cast to its dtype when it is stored.
    outputs: Mapping[Buffer, Tensor]
    # The data of each captured constant.
    constants: Mapping[Buffer, Weight] = field(default_factory=dict)
    # Pairs (written, argument) where the function reads the second after it writes the first.
    reads_after_writes: frozenset[tuple[Buffer, Buffer]] = field(default=frozenset(), kw_only=True)
    # Pairs (result's position, dimension) whose extents are only bounds: the data decides them.
    counted: tuple[tuple[int, int], ...] = field(default=(), kw_only=True)
    origins: Mapping[Tensor, Origin] = field(default_factory=dict, compare=False)

    @property
    def results(self) -> list[Buffer]:
        return [array for array in self.interface.arrays if array.role is Role.RESULT]

    def nodes(self) -> list[Node]:
        """Every tensor that the outputs need and every node within them, inputs first."""
        outputs: list[Node] = [*self.outputs.values()]
        return postorder(outputs, sources_of)

    def tensors(self) -> list[Tensor]:
        """Every tensor that the outputs need, inputs first."""
        return postorder(self.outputs.values(), inputs_of)
