"""Tells each check which of the call's arguments it is about, for the message if it fails."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from aot.ir.control.recurrence import Recurrence
from aot.ir.control.steps import Alternating
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Apply, Cast, Checked, Expr, Fault, Load, Parameter, links
from aot.ir.index import Axis, Indirect, Size
from aot.ir.kernel import ExternalCall, Kernel, Step
from aot.ir.node import Node, find, rewrite, walk
from aot.ir.ops import Op
from aot.ir.tensor import Buffer, Interface, Role

# With more, each layer of a model could add its own argument, and so need its own kernels.
_MOST_NAMED = 3


def with_arguments_blamed(steps: Sequence[Step], interface: Interface) -> list[Step]:
    checking = {x for x in steps if isinstance(x, Kernel) and find(Checked, x)}
    if not checking:
        return list(steps)
    flow = _Flow(steps, interface)
    return [
        rewrite(x, flow.blamed) if isinstance(x, Kernel) and x in checking else x for x in steps
    ]


class _Flow:
    """Follows values back through a plan's memory, whatever the order of its steps."""

    def __init__(self, steps: Sequence[Step], interface: Interface) -> None:
        arrays = (x for x in interface.arrays if x.role is Role.ARGUMENT)
        integers = (x for x in interface.integers if not isinstance(x, Size))
        self._names: dict[Node, str] = {x: x.name for x in arrays}
        self._names |= {x: x.name for x in integers} | {x: x.name for x in interface.reals}
        self._assigned: dict[Node, list[Node]] = defaultdict(list)
        for step in steps:
            if isinstance(step, ExternalCall):
                for buffer in step.writes:
                    self._assigned[buffer] += step.operands
            elif isinstance(step, Kernel):
                for store in step.stores:
                    self._assigned[store.buffer] += (store.value, *store.index)
                for loop in find(Recurrence, step):
                    for carry, *values in zip(loop.state, loop.initial, loop.next, strict=True):
                        self._assigned[carry] += values

    def blamed(self, node: Node) -> Node:
        if not isinstance(node, Checked):
            return node
        is_index, shown = node.fault is Fault.INDEX_OUT_OF_RANGE, node.shown
        # A condition's later links only excuse the places that do not count.
        tested = _unwrapped(node) if is_index else links(Op.OR, node.ok)[0]
        reached = set(walk(tested, into=self._inputs))
        sources = [x for x in self._names if x in reached]
        about = _listed([self._names[x] for x in sources])
        if is_index and (argument := _copied_argument(tested)):
            about = f"from {argument.name}"
        elif is_index and sources:
            about = f"computed from {about}"
        elif node.fault is Fault.VALUE_OUT_OF_DOMAIN and len(sources) == 1:
            shown = tuple(x for x in find(Parameter, tested) if x in sources)
        return Checked(node.dtype, node.operand, node.ok, node.fault, shown, about)

    def _inputs(self, node: Node) -> Iterable[Node]:
        if node in self._names or isinstance(node, Axis):
            return ()
        match node:
            case Load(_, tensor, index):
                return tensor, *index
            case Checked(_, value) | Indirect(value):
                return (value,)
            case Alternating():
                return node.other, *self._assigned[node]
        return self._assigned.get(node) or node.children


def _unwrapped(check: Checked) -> Expr:
    """The index as it was before a negative one was counted from the end."""
    value, _, wraps = check.shown
    if wraps is TRUE and isinstance(value, Apply) and value.op is Op.SELECT:
        return value.operands[2]
    return value


def _copied_argument(value: Expr) -> Buffer | None:
    match value:
        case Cast(DType.int64, operand) if operand.dtype.is_integer:
            return _copied_argument(operand)
        case Load(_, Buffer() as buffer) if buffer.role is Role.ARGUMENT:
            return buffer
    return None


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[:_MOST_NAMED], "others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
