"""Kernels over stand-ins, so that a model's equal layers have equal kernels and compile once."""

from collections.abc import Sequence
from dataclasses import dataclass

from aot.ir.expr import Load
from aot.ir.index import Size, as_index
from aot.ir.kernel import Kernel, Step, Store, with_buffers
from aot.ir.node import Node, rewrite
from aot.ir.tensor import Buffer, Role

# An argument with so many slices along its first dimension may hold a cache for each layer.
_FEWEST_LAYERS, _LEAST_RANK = 4, 4


@dataclass(frozen=True)
class StandIns:
    kernels: tuple[Kernel, ...]
    # For each temporary and constant.
    buffers: dict[Buffer, Buffer]
    # The slice of an argument that each size stands for.
    layers: dict[Size, int]


def stand_in_buffers(steps: Sequence[Step]) -> dict[Buffer, Buffer]:
    buffers = (x for step in steps for x in (*step.reads, *step.writes))
    dense = (x for x in dict.fromkeys(buffers) if x.role in (Role.TEMPORARY, Role.CONSTANT))
    return {x: Buffer(x.dtype, x.shape, f"buffer{at}", x.role, None) for at, x in enumerate(dense)}


def with_stand_ins(kernels: Sequence[Kernel]) -> StandIns:
    buffers, sizes = stand_in_buffers(kernels), dict[int, Size]()

    def with_any_layer(node: Node) -> Node:
        if not isinstance(node, Load | Store) or (layer := _layer_of(node)) is None:
            return node
        index = (as_index(sizes.setdefault(layer, Size(f"layer {len(sizes)}"))), *node.index[1:])
        return node.build(*node.fields[:2], index, *node.fields[3:])

    general = tuple(rewrite(with_buffers(kernel, buffers), with_any_layer) for kernel in kernels)
    return StandIns(general, buffers, {size: layer for layer, size in sizes.items()})


def _layer_of(access: Load | Store) -> int | None:
    array = access.tensor
    if not isinstance(array, Buffer) or array.role is not Role.ARGUMENT:
        return None
    has_layers = (
        len(array.shape) >= _LEAST_RANK and (array.shape[0].constant or 0) >= _FEWEST_LAYERS
    )
    layer = access.index[0].constant if has_layers else None
    return layer if layer is not None and layer >= 0 else None
