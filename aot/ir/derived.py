"""Constants that are computed from other constants: a batch norm's scale, or a packed matrix.

Any stage may ask for one with `derive`, and then loads from it as from any buffer. The runtime
computes it at the first call that needs it, once for each set of weights, and keeps it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from aot.ir.expr import Checked, Parameter, Tensor
from aot.ir.index import Symbol
from aot.ir.node import Node, postorder
from aot.ir.tensor import Buffer, Call, Interface, Program, Role, sources_of


class Derived(Buffer):
    # The value, over stand-ins for the inputs. Equal layers have one recipe, and share its code.
    recipe: Tensor
    inputs: tuple[Buffer, ...]

    @property
    def operands(self) -> dict[Buffer, Buffer]:
        """The input that each of the recipe's stand-ins takes."""
        return {_stand_in(at, buffer): buffer for at, buffer in enumerate(self.inputs)}

    def with_inputs(self, new: Mapping[Buffer, Buffer]) -> Derived:
        """The same recipe on other constants, of the same dtypes and shapes."""
        return _derived(self.recipe, tuple(rebound(buffer, new) for buffer in self.inputs))


def rebound(constant: Buffer, new: Mapping[Buffer, Buffer]) -> Buffer:
    """The constant's replacement, or else what is derived from its inputs' replacements."""
    if constant not in new and isinstance(constant, Derived):
        return constant.with_inputs(new)
    return new.get(constant, constant)


def varies(node: Node) -> bool:
    """Whether the node itself, whatever it reads, may differ or fail from call to call."""
    if isinstance(node, Buffer):
        return node.role is not Role.CONSTANT
    return isinstance(node, Symbol | Parameter | Checked | Call)


def is_constant(*roots: Node) -> bool:
    """Whether these values or tensors depend on constants and axes of fixed extents alone."""
    return not any(map(varies, postorder(roots, sources_of)))


def derive(tensor: Tensor) -> Derived:
    """A constant with the tensor's values. `is_constant` must hold for it."""
    assert is_constant(tensor)
    inputs: list[Buffer] = []
    new: dict[Node, Any] = {}
    root: Node = tensor
    for node in postorder([root], lambda x: () if isinstance(x, Buffer) else sources_of(x)):
        if isinstance(node, Buffer):
            new[node] = _stand_in(len(inputs), node)
            inputs.append(node)
        else:
            new[node] = node.with_fields(new)
    return _derived(new[tensor], tuple(inputs))


def recipe_program(constant: Derived) -> Program:
    """What computes it. Its constants are the keys of `operands`, and have no data."""
    result = Buffer(constant.dtype, constant.shape, "result0", Role.RESULT, None)
    return Program(Interface((), (), (result, *constant.operands)), {result: constant.recipe})


def _stand_in(position: int, like: Buffer) -> Buffer:
    return Buffer(like.dtype, like.shape, f"input{position}", Role.CONSTANT, None)


def _derived(recipe: Tensor, inputs: tuple[Buffer, ...]) -> Derived:
    name = f"derived{hash((recipe.digest, *(x.digest for x in inputs))) % 16**12:012x}"
    return Derived(recipe.dtype, recipe.shape, name, Role.CONSTANT, None, recipe, inputs)
