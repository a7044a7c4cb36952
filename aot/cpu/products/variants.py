"""Which schedule a product takes, by its sizes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from aot.cpu.products.banded import Banded
from aot.cpu.products.blocked import Blocked
from aot.cpu.products.chain import ByRows
from aot.cpu.products.constant_filters import ConstantFilters
from aot.cpu.products.constant_weights import ConstantWeights, is_plain_weight
from aot.cpu.products.dead_columns import skipping_dead_columns
from aot.cpu.products.few_rows import MOST_ROWS, Dots, Streams
from aot.cpu.products.packed import Packed
from aot.cpu.products.panels import runs_along_depth
from aot.cpu.products.units import unit_for
from aot.cpu.products.word_bands import WordBands
from aot.cpu.schedule.base import Schedule
from aot.cpu.schedule.variants import Variant, nest_of, reachable
from aot.cpu.target import Target
from aot.fuse.products.sides import Product, product_of
from aot.ir.expr import FALSE, TRUE, Expr, at_least
from aot.ir.index import minimum, points_in
from aot.ir.kernel import Chain, Kernel, Plan
from aot.ir.node import find, walk
from aot.ir.reduce import Contract
from aot.passes.address import addressed
from aot.passes.cost import total_cost

# With fewer terms, transposing the results would cost more than packing the weights.
_DEEP = 128
# The rows in a block of a product that has fewer terms than that.
_SHALLOW_ROWS = 96
# More columns than this do not make up for too few rows, where a chain's rows are its tasks.
_WIDE_PRODUCT = 1024
# So many times a small product is too much to store, however few its rows.
_HUGE = 32
# A term that costs more leaves no registers for a tile of sums.
_CHEAP_TERM = 16
# Dot products that are shorter, or fewer, do as well in an ordinary nest.
_SHORT_DOT, _FEW_DOTS = 32, 16


def chain_variant(chain: Chain, plan: Plan, target: Target) -> Variant | None:
    """Only for more than a few rows. Fewer would leave lanes idle, and their product is small."""
    skipping = skipping_dead_columns(chain)
    products = (x for x in map(product_of, chain.kernels) if x)
    schedule = ByRows.of(chain, skipping, plan, _target_for(products, target))
    has_rows = at_least(schedule.rows[-1].extent, MOST_ROWS + 1)
    if not is_batched(chain):  # its only tasks are blocks of rows, too few unless it is large
        *rows, columns = chain.kernels[0].outer
        size = points_in(rows) * minimum(columns.extent, _WIDE_PRODUCT)
        is_huge = at_least(points_in((*rows, columns)), _HUGE * target.small_product)
        has_rows &= at_least(size, target.small_product) | is_huge
    if has_rows is FALSE or not schedule.is_legal():
        return None
    before = skipping.preparations if skipping else ()
    nests = (
        nest_of(addressed(kernel, plan, dense=False), target.without_amx, False)
        for kernel in before
    )
    return Variant("by blocks of rows", has_rows, (*nests, schedule))


def is_batched(chain: Chain) -> bool:
    product = product_of(chain.kernels[0])
    return bool(product and product.batch)


def product_variants(
    kernel: Kernel, plan: Plan, target: Target, has_few_rows: bool = False, may_pack: bool = True
) -> list[Variant]:
    """Empty unless these schedules serve the kernel at every size. They read any strides.

    Without `may_pack`, other code reads its weights as they are, and a copy would double them.
    """
    kernel = addressed(kernel, plan, dense=False)
    if not (product := product_of(kernel)) or not Packed(target, kernel, False).is_legal():
        return []
    if _term_cost(product) > _CHEAP_TERM:
        return []
    if may_pack and target.is_tuned and (layer := on_constant_weights(product, target)):
        return [Variant("any size", TRUE, layer)]
    few_rows = _few_rows(product, target.without_amx)
    if not (product.rows and find(Contract, kernel)):  # dot products of one vector with many
        length, count = (points_in(x).constant or 0 for x in (product.summed, product.columns))
        pays = isinstance(few_rows, Dots) and length >= _SHORT_DOT and count >= _FEW_DOTS
        return list(reachable(_by_parts("one row", TRUE, few_rows))) if few_rows and pays else []
    packed = Packed(_target_for([product], target), kernel, False)
    if (banded := Banded(packed.target, kernel, False)).is_legal():
        return list(reachable(_convolutions(banded)))
    ways: list[Variant] = []
    if few_rows and target.is_tuned:
        is_few = TRUE if has_few_rows else at_least(MOST_ROWS, points_in(product.rows))
        ways += _by_parts("few rows", is_few, few_rows)
    if target.is_tuned:
        ways += _few_columns(packed)
    depth = points_in(product.summed)
    # A depth such as `128 * K` counts as deep, though it may be 0, which saves a variant.
    is_deep = TRUE if all(n >= _DEEP for _, n in depth.terms) else at_least(depth, _DEEP)
    if _has_columns_along_depth(product) and not product.batch and target.is_tuned:
        # A linear layer's weights need no packing if the lanes run along its rows instead.
        ways += _by_parts("weights in place", is_deep, replace(packed, transposed=True))
    elif is_deep is not FALSE:
        ways += _by_parts("any size", TRUE, packed)
    # Storing the results is most of a shallow product's work, and goes best in long runs.
    # Its sums are too short to split, and `few_tasks=0` leaves out the code for that.
    wide = replace(
        packed.target, depth_block=_DEEP, row_block=_SHALLOW_ROWS, few_tasks=0, prefetched_rows=1
    )
    return list(
        reachable(
            [*ways, Variant("shallow", TRUE, (replace(packed, target=wide, is_shallow=True),))]
        )
    )


def _convolutions(banded: Banded) -> Iterator[Variant]:
    target, kernel = banded.target, banded.kernel
    if (words := WordBands(target, kernel, False)).is_legal():
        nests = (nest_of(x, target.without_amx, False) for x in words.preparations)
        yield Variant("in words", words.pays, (*nests, words))
    yield Variant("any size", TRUE, (banded,))


def on_constant_weights(product: Product, target: Target) -> tuple[Schedule, ...]:
    is_transposed = all(map(is_plain_weight, product.row_operands))
    filters = ConstantFilters(target.without_amx, product.kernel, is_transposed)
    if filters.is_legal() and filters.pays:
        return (filters,)
    if not all(map(is_plain_weight, product.column_operands)):
        return ()
    target = _target_for([product], target)
    prologues, layer = ConstantWeights(target, product.kernel, False).with_rows_stored()
    if not (layer.is_legal() and layer.pays):
        return ()
    return *(nest_of(x, target, False) for x in prologues), layer


def _term_cost(product: Product) -> int:
    """Of the costliest term, without its operands."""
    operands = {*product.row_operands, *product.column_operands}
    terms = (
        walk(x, into=lambda x: () if x in operands else x.children) for x in product.reductions
    )
    return max(total_cost(node for node in term if node not in operands) for term in terms)


def _by_parts(name: str, condition: Expr, schedule: Blocked) -> Iterator[Variant]:
    if (is_split := condition & at_least(schedule.parts, 2)) is not FALSE:
        yield Variant(f"{name}, split", is_split, (schedule, schedule.joining))
    yield Variant(name, condition, (schedule,))


def _target_for(products: Iterable[Product], target: Target) -> Target:
    uses_amx = any(unit_for(product, target).loads_tiles for product in products)
    return target if uses_amx else target.without_amx


def _few_rows(product: Product, target: Target) -> Blocked | None:
    kind = Dots if _has_columns_along_depth(product) else Streams
    schedule = kind(target, product.kernel, False)
    return schedule if schedule.is_legal() else None


def _few_columns(packed: Packed) -> Iterator[Variant]:
    """They would leave most lanes idle, so the lanes run along the depth instead."""
    product, target = packed.product, replace(packed.target.without_amx, few_tasks=0)
    dots = Dots(target, packed.kernel, True, has_short_tiles=False)
    if _has_columns_along_depth(product.transposed) and dots.is_legal():
        is_few = at_least(dots.width.lanes // 2, points_in(product.columns))
        is_long = at_least(points_in(product.summed), _SHORT_DOT)
        yield Variant("few columns", is_few & is_long & at_least(1, packed.parts), (dots,))


def _has_columns_along_depth(product: Product) -> bool:
    return all(
        runs_along_depth(x, product.columns, product.summed) for x in product.column_operands
    )
