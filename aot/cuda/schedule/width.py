"""Whether a call's indices fit in 32 bits, which are cheaper on a GPU than 64."""

from collections.abc import Iterable, Iterator

from aot.cuda.arguments import coefficients, is_fixed
from aot.cuda.nodes import GlobalLoad, GlobalWrite
from aot.cuda.schedule.lanes import longest
from aot.ir.expr import Expr, IndexValue, Load, NonNegative, all_of, at_least
from aot.ir.index import (
    Atom,
    Axis,
    Index,
    Indirect,
    Minimum,
    Quotient,
    Size,
    as_index,
    maximum,
    minimum,
    product,
    total,
)
from aot.ir.kernel import Kernel, Store
from aot.ir.node import Node, find, walk
from aot.loops.statements import Routine

# Leaves room for the lanes past a domain's end.
_NARROW_LIMIT = 2**31 - 2**20


def fits_32_bits(kernel: Kernel, with_offsets: bool, others: Iterable[Index]) -> Expr:
    """Whether the kernel's indices do, and some others."""
    sizes = [product(map(longest, axes)) for axes in (kernel.outer, kernel.inner)]
    indices = [
        index
        for node in walk(kernel)
        for index in node.children
        if isinstance(index, Index)
        and not isinstance(node, Axis)
        and (with_offsets or not isinstance(node, Load | Store))
    ]
    return _all_fit([*sizes, *map(_magnitude, dict.fromkeys([*indices, *others]))], walk(kernel))


def routine_fits_32_bits(routine: Routine) -> Expr:
    """The same from the loops alone. It errs high where lanes walk several axes as one."""
    tested = (x.index for x in routine.nodes if isinstance(x, NonNegative | IndexValue))
    extents = (x.extent for x in routine.nodes if isinstance(x, Axis))
    indices = [*narrow_offsets(routine), *dividends(routine), *tested, *extents]
    return _all_fit([*map(_magnitude, dict.fromkeys(indices))], routine.nodes)


def _all_fit(sizes: list[Index], nodes: Iterable[Node]) -> Expr:
    # The host adds those up in int64, which a huge `int` could wrap to something small.
    tested = (x for x in nodes if isinstance(x, NonNegative | IndexValue | Minimum | Quotient))
    for index in find(Index, *tested):
        for factor in coefficients(index).values():
            if not all(isinstance(symbol, Size) for symbol in factor.free):
                sizes += factor, -factor
    return all_of(*(at_least(_NARROW_LIMIT, size) for size in dict.fromkeys(sizes)))


def dividends(routine: Routine) -> Iterator[Index]:
    """A sum may wrap on the way to a result that fits, but a dividend may not."""
    return (x.dividend for x in routine.nodes if isinstance(x, Quotient) and not is_fixed(x))


def narrow_offsets(routine: Routine) -> Iterator[Index]:
    """The part of each offset that is not added in 64 bits."""
    for node in routine.nodes:
        if isinstance(node, GlobalLoad):
            yield node.index[0] - node.addressing.base
        elif isinstance(node, GlobalWrite):
            yield node.offset - node.addressing.base


def _magnitude(index: Index) -> Index:
    return total(
        maximum(factor, -factor) * product(map(largest, atoms))
        for atoms, factor in coefficients(index).items()
    )


def largest(atom: Atom) -> Index:
    match atom:
        case Axis():
            extent = longest(atom)
            return (extent if is_fixed(extent) else _magnitude(extent)) - 1
        case Indirect(_, limit):
            return _magnitude(limit)
        case Quotient(dividend, divisor):
            return _magnitude(dividend) // (divisor if is_fixed(divisor) else 1) + 1
        case Minimum():
            return maximum(_at_most(as_index(atom)), _at_most(-as_index(atom)))
    raise TypeError(f"{atom!r} has no known range")


def _at_most(index: Index) -> Index:
    """Unlike the magnitude, this sees that a part of a long row is short."""
    terms = []
    for atoms, factor in coefficients(index).items():
        match atoms, factor.constant:
            case (), _:
                terms.append(factor)
            case (Minimum(left, right),), int(by):
                sides = _at_most(left * by), _at_most(right * by)
                terms.append(minimum(*sides) if by > 0 else maximum(*sides))
            case _:
                terms.append(maximum(factor, -factor) * product(map(largest, atoms)))
    return total(terms)
