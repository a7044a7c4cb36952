"""The gradients of linear ops, each found by transposing the op's own rule.

Every load becomes an indexed add, which is right for any window but not fast.
"""

from collections.abc import Callable, Sequence
from typing import Any

from aot.ir.expr import Apply, Expr, Load, Tensor, const, index_value, select
from aot.ir.index import Axis, IndexLike, Indirect, as_index, product
from aot.ir.node import Node, postorder, substitute, walk
from aot.ir.ops import Op
from aot.ir.reduce import Component
from aot.ir.tensor import Buffer, Computed, Role, inputs_of, positions
from aot.trace.rules import assembly, resampling, windows  # noqa: F401
from aot.trace.rules.build import reduce_dims
from aot.trace.rules.creation import full
from aot.trace.rules.table import RULES, Step, rule
from aot.trace.rules.views import reshape
from aot.trace.view import Position, View, generate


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
    for load, share in _shares(body, grad.load(positions(tensor.axes)), linear).items():
        _add_at(linear[load.tensor], axes, load, share)


def _shares(body: Expr, grad: Expr, linear: dict[Tensor, View]) -> dict[Load, Expr]:
    """How much of the gradient goes to each load."""
    varying: dict[Node, None] = {}
    for node in walk(body):
        is_source = isinstance(node, Load) and node.tensor in linear
        if is_source or any(child in varying for child in node.children):
            varying[node] = None
    shares: dict[Node, Expr] = {body: grad}
    for node in reversed(varying):
        if isinstance(node, Apply):
            for operand, share in _operands_shares(node, shares[node]):
                if operand in varying:
                    shares[operand] = shares[operand] + share if operand in shares else share
    return {node: shares[node] for node in varying if isinstance(node, Load)}


def _operands_shares(node: Apply, grad: Expr) -> list[tuple[Expr, Expr]]:
    match node.op, node.operands:
        case Op.ADD, (a, b):
            return [(a, grad), (b, grad)]
        case Op.MUL, (a, b):
            return [(a, grad * b), (b, grad * a)]
        case Op.DIV, (a, b):
            return [(a, grad / b)]
        case Op.SELECT, (condition, a, b):
            return [(a, select(condition, grad, 0)), (b, select(condition, 0, grad))]
    raise TypeError(f"{node.op} is not linear")


def _add_at(total: View, axes: Sequence[Axis], load: Load, share: Expr) -> None:
    def at(index: Position) -> tuple[Position, Expr, Expr]:
        renamed = dict(zip(axes, index, strict=True))
        # As data, since an index that is not may never repeat.
        places = (index_value(substitute(place, renamed)) for place in load.index)
        position = tuple(
            as_index(Indirect(*pair)) for pair in zip(places, total.shape, strict=True)
        )
        return position, substitute(share, renamed), substitute(load.mask, renamed)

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


@rule("convolution_backward")
def _convolution_backward(
    step: Step, grad: View, x: View, weight: View, _: object, *settings: Any
) -> list[View]:
    *rest, _wanted = settings

    def through(varied: View, arguments: Callable[[View], Any]) -> View:
        return transposed(step, grad, varied.shape, "convolution", arguments)

    per_channel = reduce_dims(Op.ADD, grad, [0, *range(2, grad.rank)])
    return [
        through(x, lambda unknown: (unknown, weight, None, *rest)),
        through(weight, lambda unknown: (x, unknown, None, *rest)),
        reshape(per_channel, grad.shape[1:2]),
    ]
