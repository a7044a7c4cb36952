"""The gradients of linear ops, each found by transposing the op's own rule.

Every load becomes an indexed add, which is right for any window but not fast.
"""

from collections.abc import Callable, Sequence
from typing import Any

from aot.ir.expr import TRUE, Apply, Expr, Load, Tensor, all_of, const, index_value
from aot.ir.index import Axis, IndexLike, Indirect, as_index, product
from aot.ir.node import Node, postorder, substitute, walk
from aot.ir.ops import Op
from aot.ir.reduce import Component
from aot.ir.tensor import Buffer, Computed, Role, inputs_of, positions
from aot.trace.rules.layers import resampling, windows  # noqa: F401
from aot.trace.rules.movement import assembly  # noqa: F401
from aot.trace.rules.pointwise.creation import full
from aot.trace.rules.table import RULES, Step, rule
from aot.trace.sizes.conditions import conjuncts
from aot.trace.tensors.maps import Position
from aot.trace.tensors.view import View, generate


def transposed(
    step: Step, grad: View, shape: Sequence[IndexLike], name: str, arguments: Callable[[View], Any]
) -> View:
    """The gradient of one input, of this shape, of the op that has this name."""
    unknown = Buffer(step.working, tuple(map(as_index, shape)), "linear", Role.TEMPORARY, None)
    result = RULES[name].lower(step, *arguments(View.of(unknown))).as_tensor()
    step.path.require_equal(result.shape, grad.shape)
    linear: dict[Tensor, View] = {}
    for tensor in postorder([result], inputs_of):
        if tensor is unknown or any(source in linear for source in inputs_of(tensor)):
            linear[tensor] = generate(tensor.shape, lambda _: const(0, step.working))
    for tensor in reversed(linear):
        if isinstance(tensor, Computed):
            _spread(tensor, grad if tensor is result else linear[tensor], linear)
    return grad if result is unknown else linear.get(unknown) or full(step, shape, 0)


def _spread(tensor: Computed, grad: View, linear: dict[Tensor, View]) -> None:
    axes, body = tensor.axes, tensor.body
    if isinstance(body, Component):
        axes, (body,) = axes + body.fold.axes, body.fold.operands
    for load, share, is_used in _shares(body, grad.load(positions(tensor.axes)), linear):
        _add_at(linear[load.tensor], axes, load, share, is_used)


def _shares(body: Expr, grad: Expr, linear: dict[Tensor, View]) -> list[tuple[Load, Expr, Expr]]:
    """How much of the gradient goes to each use of a load, and whether that use is selected.

    One that is not gets nothing. A share of 0 would be NaN, once multiplied by an infinity.
    """
    varying: set[Node] = set()
    for node in walk(body):
        is_source = isinstance(node, Load) and node.tensor in linear
        if is_source or not varying.isdisjoint(node.children):
            varying.add(node)

    def through(node: Expr, share: Expr, is_used: Expr) -> list[tuple[Load, Expr, Expr]]:
        match node:
            case _ if node not in varying:
                return []
            case Load():
                return [(node, share, is_used)]
            case Apply(_, Op.ADD, (a, b)):
                return through(a, share, is_used) + through(b, share, is_used)
            case Apply(_, Op.MUL | Op.FMA, (a, b, *added)):
                parts = (a, share * b), (b, share * a), *((c, share) for c in added)
                return [use for part in parts for use in through(*part, is_used)]
            case Apply(_, Op.DIV, (a, b)):
                return through(a, share / b, is_used)
            case Apply(_, Op.SELECT, (test, a, b)):
                return through(a, share, is_used & test) + through(b, share, is_used & ~test)
        raise TypeError(f"{node!r} is not linear")

    return through(body, grad, TRUE)


def _add_at(total: View, axes: Sequence[Axis], load: Load, share: Expr, is_used: Expr) -> None:
    def at(index: Position) -> tuple[Position, Expr, Expr]:
        renamed = dict(zip(axes, index, strict=True))
        # As data, since an index that is not may never repeat.
        places = (index_value(substitute(place, renamed)) for place in load.index)
        position = tuple(
            as_index(Indirect(*pair)) for pair in zip(places, total.shape, strict=True)
        )
        mask = all_of(*dict.fromkeys(conjuncts(load.mask & is_used)))
        return position, substitute(share, renamed), substitute(mask, renamed)

    total.scatter([axis.extent for axis in axes], at, Op.ADD)


def _of_input(step: Step, grad: View, x: View, *settings: object) -> View:
    name = step.name.removesuffix("_backward")
    if "adaptive" in name:
        settings = (grad.shape[-int(name[-2]) :],)
    return transposed(step, grad, x.shape, name, lambda unknown: (unknown, *settings))


def _of_resampled(
    step: Step,
    grad: View,
    sizes: Sequence[IndexLike],
    shape: Sequence[IndexLike],
    *settings: object,
) -> View:
    name = step.name.removesuffix("_backward")
    return transposed(step, grad, shape, name, lambda unknown: (unknown, sizes, *settings))


for _name in list(RULES):
    if _name.startswith(("avg_pool", "_adaptive_avg_pool", "reflection_pad", "replication_pad")):
        rule(f"{_name}_backward")(_of_input)
    elif "upsample" in _name:
        rule(f"{_name}_backward")(_of_resampled)


@rule("unfold_backward")
def _unfold_backward(step: Step, grad: View, shape: Sequence[IndexLike], *settings: int) -> View:
    return transposed(step, grad, shape, "unfold", lambda unknown: (unknown, *settings))


@rule("col2im")
def _fold(
    step: Step, x: View, extents: Sequence[IndexLike], size: Sequence[int], *settings: object
) -> View:
    shape = (*x.shape[:-2], x.shape[-2] // product(size), *extents)
    return transposed(step, x, shape, "im2col", lambda unknown: (unknown, size, *settings))
