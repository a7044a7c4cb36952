"""The columns of a chain that a mask rules out, for a whole block of rows.

Where a bound on the column fails, every score is one constant, and each later value is the same in
all those columns. Leaving them out is right if that value changes no fold: a softmax's weight is 0
there, unless the whole row is masked. That is known only as the chain runs, so it stores a flag for
each row, and a block with a false one runs again over all its columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from aot.fuse.products.chain import offset_in_row
from aot.fuse.products.sides import Product, product_of
from aot.ir.expr import (
    FALSE,
    TRUE,
    Apply,
    Cast,
    Checked,
    Expr,
    Load,
    NonNegative,
    Round,
    all_of,
    apply,
    at_least,
    const,
    index_value,
    load,
)
from aot.ir.index import ONE, Axis, Index, Indirect, as_index, axes_of, points_in
from aot.ir.kernel import Chain, Kernel, Store, filling
from aot.ir.node import Node, find
from aot.ir.node import replace as replace_nodes
from aot.ir.ops import Op
from aot.ir.reduce import Component, Contract, Fold, Reduce, elementary, is_elementary
from aot.ir.tensor import Buffer, temporary

# By the operand that each looks through, and the batch axes that it keeps.
_Preparations = dict[tuple[Expr, tuple[Axis, ...]], Kernel]


@dataclass(frozen=True)
class Skipping:
    # With more stores, and more kernels.
    chain: Chain
    # A column is dead for a row if one of these is negative. They are over the first kernel's axes.
    margins: tuple[Index, ...]
    # The temporaries with a value for each column, and those with a flag for each row.
    wide: frozenset[Buffer]
    flags: tuple[Buffer, ...]
    # What has to run before the chain.
    preparations: tuple[Kernel, ...]


def column_axis(kernel: Kernel, is_first: bool, wide: frozenset[Buffer]) -> Axis | None:
    """The axis along which the kernel walks the wide temporaries."""
    if wide.isdisjoint((*kernel.reads, *kernel.writes)):
        return None
    return kernel.outer[-1] if is_first else kernel.inner[0]


def skipping_dead_columns(chain: Chain) -> Skipping | None:
    first, *others = chain.kernels
    wide = frozenset([*first.writes, *(x.buffer for k in others for x in k.stores if x.axes)])
    if find(Checked, *chain.kernels) or not _walks_in_step(chain, wide):
        return None
    chain = _with_lengths_as_bounds(chain, wide)
    additions, margins = _Additions(chain, wide), []
    for margin in _bounds(chain, wide):
        if attempt := additions.for_bound(margin):
            additions = attempt
            margins.append(margin)
    if not margins:
        return None
    kernels = tuple(
        part for at, kernel in enumerate(chain.kernels) for part in additions.around(at, kernel)
    )
    private = chain.private | {x.buffer for x in additions.stores}
    longer = replace(chain, kernels=kernels, private=private)
    preparations = tuple(additions.preparations.values())
    return Skipping(longer, tuple(margins), wide, additions.flags, preparations)


def _walks_in_step(chain: Chain, wide: frozenset[Buffer]) -> bool:
    """Whether the wide temporaries are only ever read and written at the column at hand."""
    for at, kernel in enumerate(chain.kernels):
        accesses = [x for x in kernel.accesses if x.tensor in wide]
        if not accesses:
            continue
        if at and (
            len(kernel.inner) != 1 or any(x.axes and x.buffer not in wide for x in kernel.stores)
        ):
            return False
        axis = column_axis(kernel, at == 0, wide)
        assert axis
        whole = as_index(axis), chain.kernels[0].outer[-1].extent
        if axis.extent is not whole[1] or any(
            offset_in_row(x, chain.rows) != whole for x in accesses
        ):
            return False
    return True


def _with_lengths_as_bounds(chain: Chain, wide: frozenset[Buffer]) -> Chain:
    """Turns a comparison of the column with a length that a block's rows share into a margin."""

    def bounded(kernel: Kernel, column: Axis) -> Kernel:
        position, margins = index_value(column), dict[Node, Node]()
        for test in (x for x in find(Apply, kernel) if x.op in (Op.LT, Op.LE)):
            length = next((x for x in test.operands if x is not position), position)
            if position in test.operands and _is_given(length, chain):
                clamped = apply(Op.MIN, apply(Op.MAX, length, -1), index_value(column.extent))
                limit = as_index(Indirect(clamped + 1, column.extent + 2)) - 1
                low, high = (column, limit)[:: 1 if test.operands[0] is position else -1]
                margins[test] = at_least(high, low + (test.op is Op.LT))
        return replace_nodes(kernel, margins)

    columns = (column_axis(x, at == 0, wide) for at, x in enumerate(chain.kernels))
    pairs = zip(chain.kernels, columns, strict=True)
    return replace(chain, kernels=tuple(bounded(x, axis) if axis else x for x, axis in pairs))


def _is_given(node: Node, chain: Chain) -> bool:
    """Whether it is known before a block begins, and is the same for all of its rows."""
    written = {buffer for kernel in chain.kernels for buffer in kernel.writes}
    is_shared = {*axes_of(node)} <= {*chain.rows[:-1]} and not find(Fold, node)
    return is_shared and written.isdisjoint(x.tensor for x in find(Load, node))


def _bounds(chain: Chain, wide: frozenset[Buffer]) -> list[Index]:
    """Both sides of each condition that a column crosses once, and that rows move evenly."""
    column, margins = chain.kernels[0].outer[-1], []
    for at, kernel in enumerate(chain.kernels):
        if not (axis := column_axis(kernel, at == 0, wide)):
            continue
        for margin in (x.index for x in find(NonNegative, kernel)):
            by_row = margin.stride(chain.rows[-1])
            is_even = margin.stride(axis) in (ONE, -ONE) and by_row and by_row.constant is not None
            is_shared = all(_is_given(x, chain) for x in find(Indirect, margin))
            if is_even and is_shared and {*axes_of(margin)} <= {*chain.rows, axis}:
                margin = replace_nodes(margin, {axis: as_index(column)})
                margins += [margin, -margin - 1]
    return list(dict.fromkeys(margins))


@dataclass(frozen=True)
class _Additions:
    """Stores of one value a row, by the number of the kernel that can compute them."""

    chain: Chain
    wide: frozenset[Buffer]
    added: tuple[tuple[int, Store], ...] = ()
    flags: tuple[Buffer, ...] = ()
    preparations: _Preparations = field(default_factory=dict)

    @property
    def stores(self) -> list[Store]:
        return [store for _, store in self.added]

    def around(self, at: int, kernel: Kernel) -> Iterator[Kernel]:
        """The kernel with its new stores. A product's are a kernel of their own."""
        stores = tuple(store for number, store in self.added if number == at)
        if stores and find(Contract, kernel):
            yield from (kernel, Kernel(self.chain.rows, stores))
        else:
            yield Kernel(kernel.outer, kernel.stores + stores)

    def for_bound(self, margin: Index) -> _Additions | None:
        """With what shows that the columns where the margin is negative change nothing."""
        rows, added, preparations = self.chain.rows, list(self.added), dict(self.preparations)
        flags = list(self.flags)
        # What each wide temporary holds in those columns.
        dead: dict[Node, Expr] = {}

        def kept(at: int, name: str, value: Expr) -> Buffer:
            buffer = temporary(value.dtype, f"{name}{len(added)}", *(x.extent for x in rows))
            added.append((at, filling(buffer, (), tuple(map(as_index, rows)), value)))
            return buffer

        for at, kernel in enumerate(self.chain.kernels):
            if not (axis := column_axis(kernel, at == 0, self.wide)):
                continue
            alive = NonNegative(
                TRUE.dtype, replace_nodes(margin, {self.chain.kernels[0].outer[-1]: as_index(axis)})
            )
            known: dict[Node, Node] = {x: x for x in find(Component, kernel)}
            known |= {x: dead[x.tensor] for x in kernel.loads if x.tensor in dead}
            known |= {alive: FALSE, ~alive: TRUE}
            masked = _sums_with_a_mask(self.chain, kernel, known, preparations) if at else {}
            known |= {x: const(-math.inf, x.dtype) for x in masked}

            def when_dead(value: Expr, known: dict[Node, Node] = known) -> Expr | None:
                value = replace_nodes(value, known)
                return value if {*axes_of(value)} <= {*rows} else None

            checks = [
                _is_harmless(x, kernel, when_dead, preparations) for x in find(Reduce, kernel) if at
            ]
            checks += masked.values()
            if not all(checks) or (at and kernel.outer != rows and not find(Contract, kernel)):
                return None
            if checks:
                flags.append(kept(at, "harmless", all_of(*filter(None, checks))))
            for store in (x for x in kernel.stores if x.buffer in self.wide):
                if value := when_dead(store.value):
                    dead[store.buffer] = load(kept(at, "dead", value), rows)
        return replace(self, added=tuple(added), flags=tuple(flags), preparations=preparations)


def _is_harmless(
    reduce: Reduce,
    kernel: Kernel,
    when_dead: Callable[[Expr], Expr | None],
    preparations: _Preparations,
) -> Expr | None:
    """The condition under which dead terms leave the fold as it is."""
    if not isinstance(reduce, Contract):
        if not (term := when_dead(reduce.operands[0])):
            return None
        if is_elementary(reduce, Op.ADD):
            return term.eq(0)
        total = reduce.components
        is_extremum = is_elementary(reduce, Op.MIN, Op.MAX)
        return reduce.combiner(total, [term])[0].eq(total[0]) if is_extremum else None
    product = product_of(kernel)
    if not (product and (factors := product.factors(reduce)) and (weight := when_dead(factors[0]))):
        return None
    # Zero times an infinity is NaN, so the other factor must be finite throughout.
    return weight.eq(0) & (_largest(factors[1], product, preparations) < math.inf)


def _sums_with_a_mask(
    chain: Chain, kernel: Kernel, known: dict[Node, Node], preparations: _Preparations
) -> dict[Expr, Expr]:
    """Those of a scaled score and -inf, each with the condition under which it is -inf too."""
    first, found = chain.kernels[0], dict[Expr, Expr]()
    product, stored = product_of(first), {x.buffer: x.value for x in first.stores}
    if not (product and (factors := product.factors(product.reductions[0]))):
        return {}

    def largest(value: Expr) -> Expr | None:
        """A value of at least that magnitude, for every column."""
        match value:
            case Component(dtype, fold) if fold is product.reductions[0] and dtype.is_float:
                left, right = (_largest(x, product, preparations) for x in factors)
                # Twice over, for the sum's roundings.
                return left * right * index_value(2 * points_in(product.summed), dtype)
            case Load(_, Buffer() as buffer) if buffer in stored:
                return largest(stored[buffer])
            case Cast(_, operand) | Round(_, operand) if value.dtype.is_float:
                return (bound := largest(operand)) and replace_nodes(value, {operand: bound})
            case Apply(_, Op.MUL | Op.DIV, (operand, scale)) if _is_given(scale, chain):
                return (bound := largest(operand)) and apply(value.op, bound, scale)
        return None

    for total in (x for x in find(Apply, kernel) if x.op is Op.ADD and x.dtype.is_float):
        for score, mask in (total.operands, total.operands[::-1]):
            is_mask = replace_nodes(mask, known) is const(-math.inf, mask.dtype)
            if is_mask and (bound := largest(score)):
                found[total] = abs(bound) < math.inf
    return found


def _largest(operand: Expr, product: Product, preparations: _Preparations) -> Expr:
    """The largest magnitude in one matrix of the batch, or NaN if it has one."""
    batch, key = product.batch, (operand, product.batch)
    if key not in preparations:
        own = (x for x in (*product.rows, *product.columns, *product.summed) if x in operand.free)
        (largest,) = Reduce(
            tuple(own), (abs(operand),), elementary(Op.MAX, operand.dtype)
        ).components
        extents = (axis.extent for axis in batch)
        buffer = temporary(operand.dtype, f"largest{len(preparations)}", *extents)
        store = filling(buffer, (), tuple(map(as_index, batch)), largest)
        preparations[key] = Kernel(batch, (store,))
    return load(preparations[key].writes[0], batch)
