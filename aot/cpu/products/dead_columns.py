"""The columns of a chain that a mask rules out, for a whole block of rows.

Where a bound on the column fails, every score is one constant, and each later value is the same in
all those columns. Leaving them out is right if that value changes no fold: a softmax's weight is 0
there, unless the whole row is masked. That is known only as the chain runs, so it stores a flag for
each row, and a block with a false one runs again over all its columns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from aot.fuse.products.chain import offset_in_row
from aot.fuse.products.sides import product_of
from aot.ir.expr import FALSE, TRUE, Checked, Expr, NonNegative, all_of, load
from aot.ir.index import ONE, Axis, Index, Indirect, as_index, axes_of
from aot.ir.kernel import Chain, Kernel, Store, filling
from aot.ir.node import Node, find
from aot.ir.node import replace as replace_nodes
from aot.ir.ops import Op
from aot.ir.reduce import Component, Contract, Reduce, elementary, is_elementary
from aot.ir.tensor import Buffer, temporary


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


def _bounds(chain: Chain, wide: frozenset[Buffer]) -> list[Index]:
    """Both sides of each condition that a column crosses once, and that rows move evenly."""
    column, margins = chain.kernels[0].outer[-1], []
    for at, kernel in enumerate(chain.kernels):
        if not (axis := column_axis(kernel, at == 0, wide)):
            continue
        for margin in (x.index for x in find(NonNegative, kernel)):
            by_row = margin.stride(chain.rows[-1])
            is_even = margin.stride(axis) in (ONE, -ONE) and by_row and by_row.constant is not None
            if is_even and {*axes_of(margin)} <= {*chain.rows, axis} and not find(Indirect, margin):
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
    preparations: dict[Expr, Kernel] = field(default_factory=dict)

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

            def when_dead(value: Expr, known: dict[Node, Node] = known) -> Expr | None:
                value = replace_nodes(value, known)
                return value if {*axes_of(value)} <= {*rows} else None

            checks = [
                _is_harmless(x, kernel, when_dead, preparations) for x in find(Reduce, kernel) if at
            ]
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
    preparations: dict[Expr, Kernel],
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
    other, batch = factors[1], product.batch
    if other not in preparations:
        summed = (*product.summed, *product.columns)
        (zero,) = Reduce(summed, (other * 0,), elementary(Op.ADD, other.dtype)).components
        buffer = temporary(other.dtype, f"finite{len(preparations)}", *(x.extent for x in batch))
        preparations[other] = Kernel(
            batch, (filling(buffer, (), tuple(map(as_index, batch)), zero),)
        )
    return weight.eq(0) & load(preparations[other].writes[0], batch).eq(0)
