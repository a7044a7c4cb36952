"""Which tensors go to memory. Every other one is recomputed wherever it is read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aot.fuse.products.codes import is_dequantized
from aot.fuse.products.find import picks_from_product
from aot.ir.control.recurrence import Recurred, Recurrence
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Apply, Const, Expr, Load, Round, Tensor, load
from aot.ir.index import ONE, ZERO, Axis, Index, axes_of, is_short, written_length
from aot.ir.node import Node, find, walk
from aot.ir.ops import Op
from aot.ir.reduce import Component, Contract, Fold
from aot.ir.tensor import Buffer, Computed, Returned, Scattered, inputs_of, make_axes, positions
from aot.passes.components import counts_components
from aot.passes.cost import total_cost
from aot.passes.inline import Bodies

# What a trip through memory costs, in the units of `cost`.
_ROUND_TRIP = 48
# Readers that walk a tensor in step mostly end up in one kernel, which computes it once or so.
_ROUND_TRIP_IN_STEP = 160
# A value that is read many times over is recomputed only if it costs no more than this.
_CHEAP = 12
# A load and a cast.
_PLAIN = 3
# A product unpacks quantized weights as it reads them, if that costs no more than this.
_MOST_DEQUANTIZING = 64
# Inlining composes indices, masks and values. These bound the work on any one kernel, and the depth
# of any recursion over an index or a mask, however long the program is.
_LONGEST_INDEX = 1000
_TALLEST_LOAD = 80
_TALLEST_VALUE = 1000


@dataclass(frozen=True)
class _Access:
    """A load, as it will stand in the kernel that stores `reader`."""

    reader: Tensor
    domain: tuple[Axis, ...]
    load: Load

    @property
    def place(self) -> tuple[Index, ...]:
        """The index but for short dimensions, whose elements are all computed together."""
        dimensions = zip(self.load.index, self.load.tensor.shape, strict=True)
        return tuple(at for at, extent in dimensions if not is_short(extent))

    @property
    def in_step(self) -> bool:
        return self.load.mask is TRUE and all(isinstance(at.atom, Axis) for at in self.place)

    @property
    def repeats(self) -> bool:
        """Whether a loop visits each element many times, where hoisting would not help."""
        used = axes_of(*self.load.index)
        unused = [axis for axis in self.domain if axis not in used and axis.extent is not ONE]
        if self.is_term and len(unused) == 1 and counts_components(unused[0]):
            return False
        return bool(used and unused) and self.domain.index(unused[0]) < max(
            self.domain.index(axis) for axis in used
        )

    @property
    def is_operand(self) -> bool:
        """Whether a product reads it as one of its two sides, and not through a window."""
        is_product = isinstance(self.reader, Computed) and bool(find(Contract, self.reader.body))
        long_axes = [axis for axis in self.domain if axis.extent is not ONE]
        is_window = not all(map(_is_one_to_one, self.load.index))
        return is_product and not (is_window or self.load.free.issuperset(long_axes))

    @property
    def is_same_for_all_terms(self) -> bool:
        return self.is_term and self.load.free.isdisjoint(self.domain[len(self.reader.shape) :])

    @property
    def is_unwieldy(self) -> bool:
        # Plain indices are too low to be long, which saves measuring them.
        lengths = (written_length(at) for at in self.load.index if at.height > 8)
        return self.load.height > _TALLEST_LOAD or sum(lengths) > _LONGEST_INDEX

    @property
    def is_start_of_row(self) -> bool:
        folded = self.domain[len(self.reader.shape) :]
        return self.is_term and ZERO in self.place and self.load.free.isdisjoint(folded)

    @property
    def is_term(self) -> bool:
        """Whether it is read inside a fold, whose axes follow the reader's own."""
        return len(self.domain) > len(self.reader.shape)


def _is_one_to_one(index: Index) -> bool:
    """Whether its axes lie one within another, as those of heads and their elements do."""
    strides = {axis: index.stride(axis) for axis in axes_of(index)}
    spans = [stride and stride * axis.extent for axis, stride in strides.items()]
    return sum(span is None or span not in strides.values() for span in spans) <= 1


def scatter_depths(tensors: Sequence[Tensor]) -> dict[Tensor, int]:
    """How many scatters lie, one after another, between the arguments and each tensor."""
    depths: dict[Tensor, int] = {}
    for tensor in tensors:
        below = max((depths[source] for source in inputs_of(tensor)), default=0)
        depths[tensor] = below + isinstance(tensor, Scattered)
    return depths


def stored_tensors(
    tensors: Sequence[Tensor], finals: Sequence[Tensor], bodies: Bodies
) -> frozenset[Tensor]:
    """Decide from the outputs backwards, so that each tensor's readers are already known."""
    costs = _recomputing_costs(tensors, bodies)
    stored = _snapshots(tensors)
    accesses: dict[Tensor, dict[_Access, None]] = defaultdict(dict)
    # About how far below the top of a kernel each tensor would be inlined.
    beneath: dict[Tensor, int] = defaultdict(int)

    def read(reader: Tensor, domain: tuple[Axis, ...], *values: Node) -> None:
        for access in find(Load, *values):
            accesses[access.tensor][_Access(reader, domain, access)] = None

    def read_whole(reader: Tensor, tensor: Tensor) -> None:
        axes = make_axes("i", tensor.shape)
        read(reader, axes, load(tensor, positions(axes)))

    for final in finals:
        read_whole(final, final)
    for tensor in reversed(tensors):
        wanted = list(accesses.pop(tensor, ()))
        match tensor:
            case Computed(_, _, axes):
                body = bodies.of(tensor)
                is_deep = beneath[tensor] > _TALLEST_VALUE and costs[tensor] > _CHEAP
                is_needed = is_deep or (_adds_bias(tensor) and any(x.is_operand for x in wanted))
                if tensor in stored or is_needed or _is_worth_storing(body, costs[tensor], wanted):
                    stored.add(tensor)
                    inner = [axis for fold in find(Fold, body) for axis in fold.axes]
                    read(tensor, tuple(dict.fromkeys((*axes, *inner))), body)
                    continue
                for source in inputs_of(tensor):
                    beneath[source] = max(beneath[source], beneath[tensor] + body.height)
                for access in wanted:
                    for inner_load in _new_loads(bodies.expand(access.load), access.load):
                        entry = _Access(access.reader, access.domain, inner_load)
                        accesses[inner_load.tensor][entry] = None
            case Scattered(_, _, base, axes):
                stored.add(tensor)
                read(tensor, axes, tensor)
                read_whole(tensor, base)
            case Recurred(_, _, kernel):
                stored.add(tensor)
                point = Tensor(DType.bool, tuple(axis.extent for axis in kernel.outer))
                read(point, (*kernel.outer, *(x.step for x in find(Recurrence, kernel))), kernel)
            case Returned():
                stored.add(tensor)
                stored.update(x for x in inputs_of(tensor) if not isinstance(x, Buffer))
    return frozenset(stored)


def _new_loads(expansion: Expr, access: Load) -> list[Load]:
    """The loads that an expansion adds to those of the index and mask that it was given."""
    given = {atom for at in access.index for atom in at.children} | {access.mask}
    nodes = walk(expansion, into=lambda node: () if node in given else node.children)
    return [node for node in nodes if isinstance(node, Load) and node not in given]


def _adds_bias(tensor: Computed) -> bool:
    """To a product, in whose place it is stored, so that the next product reads it as it lies."""
    if not (isinstance(body := tensor.body, Apply) and body.op is Op.ADD):
        return False
    whole = [x for x in find(Load, body) if len(axes_of(x)) > 1]
    source = whole[0].tensor if len(whole) == 1 else None
    is_product = isinstance(source, Computed) and bool(find(Contract, source.body))
    return is_product and whole[0].index == positions(tensor.axes)


def _pads_computed(body: Expr) -> bool:
    match body:
        case Apply(_, Op.SELECT, (inside, Load(_, Computed(), _, mask), Const())):
            return mask is inside and len(find(Load, body)) == 1
    return False


def _is_worth_storing(body: Expr, cost: int, accesses: Sequence[_Access]) -> bool:
    if isinstance(body, Component):
        return True
    if any(access.is_unwieldy for access in accesses):
        return True
    if isinstance(body, Load) and len(find(Load, body)) == 1:
        return False
    if _pads_computed(body):
        return False  # its source is stored instead, by the kernel that computes that anyway
    if any(access.is_term for access in accesses) and picks_from_product(body):
        return True  # beside the row's folds, so that a mean loss does not keep the product whole
    operands = [access for access in accesses if access.is_operand]
    if cost > _PLAIN and any(access.is_same_for_all_terms for access in operands):
        return True  # packing would compute it again for every term
    if operands and cost <= _MOST_DEQUANTIZING and is_dequantized(body):
        accesses = [access for access in accesses if not access.is_operand]
    elif operands and isinstance(body, Round):
        return True  # as a narrow float, which matrix units read in place
    if cost > _CHEAP and any(access.repeats for access in accesses):
        return True
    # A fold that also reads the first element of each row computes it once for the row.
    accesses = [x for x in accesses if not x.is_start_of_row]
    distinct = {(x.reader, x.place, x.load.mask): x.in_step for x in accesses}
    in_step = sum(distinct.values())
    places = len(distinct) - in_step + bool(in_step)
    return (places - 1) * cost > _ROUND_TRIP or (in_step - 1) * cost > _ROUND_TRIP_IN_STEP


def _recomputing_costs(tensors: Sequence[Tensor], bodies: Bodies) -> dict[Tensor, int]:
    """What an element costs from the nearest tensors that are sure to be in memory."""
    own: dict[Tensor, int] = {}
    # Capped, as past the largest threshold more makes no difference. That keeps this linear.
    upstream: dict[Tensor, Mapping[Tensor, None]] = defaultdict(dict)
    costs: dict[Tensor, int] = {}
    for tensor in tensors:
        if not isinstance(tensor, Computed):
            continue
        body = bodies.of(tensor)
        nodes = [] if isinstance(body, Component) else walk(body)
        loads = [node for node in nodes if isinstance(node, Load)]
        # What stays the same along a row is computed once for it, and then costs as a load does.
        along = {axis for axis in tensor.axes[-1:] if axis.extent is not ONE}
        expanded = [x for x in loads if upstream[x.tensor] and x.free.issuperset(along)]
        inlined = [x.tensor for x in expanded]
        own[tensor] = total_cost(node for node in nodes if node not in expanded)
        # A source that is read at several places is paid for at each.
        own[tensor] += sum(costs[x] for x in inlined) - sum(costs[x] for x in set(inlined))
        own[tensor] = min(own[tensor], 2 * _ROUND_TRIP_IN_STEP)
        reached = {x: None for source in inlined for x in upstream[source] if own[x]}
        if nodes:
            upstream[tensor] = dict.fromkeys([tensor, *reached][: _ROUND_TRIP_IN_STEP + 2])
        costs[tensor] = sum(own[x] for x in upstream[tensor])
    return costs


def _snapshots(tensors: Sequence[Tensor]) -> set[Tensor]:
    """Values that read what a scatter overwrites, and are needed after it.

    Storing these first lets the scatter work in place.
    """
    depths = scatter_depths(tensors)
    bases = {tensor.base for tensor in tensors if isinstance(tensor, Scattered)}
    stale = {base for base in bases if not isinstance(base, Computed)}
    snapshots: set[Tensor] = set()
    for tensor in tensors:
        sources = [source for source in inputs_of(tensor) if source in stale]
        snapshots.update(x for x in sources if depths[x] < depths[tensor] and x not in bases)
        if isinstance(tensor, Computed) and any(x not in snapshots for x in sources):
            stale.add(tensor)
    return snapshots
