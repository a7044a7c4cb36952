"""The primitives whose results, or loops, have sizes that depend on data."""

from aot.ir.dtypes import DType
from aot.ir.expr import Tensor, Unspecified, at_least, cast, const, index_value
from aot.ir.index import Indirect, as_index, product, ravel
from aot.ir.ops import Op
from aot.ir.reduce import SegmentSums, Values, elementary
from aot.ir.tensor import Call, Returned, Scattered, compute, make_axes, positions
from aot.trace.primitives import NAMESPACE, UNBOUNDED_EXAMPLE
from aot.trace.refusal import current_line
from aot.trace.rules.build import at_least_1d, fold, scan
from aot.trace.rules.movement.views import reshape
from aot.trace.rules.table import Step, rule
from aot.trace.sizes.counts import Count
from aot.trace.tensors.maps import Position
from aot.trace.tensors.view import View, generate


@rule(f"{NAMESPACE}::range_of")
def _range_of(step: Step, count: View) -> View:
    size = step.path.add_count(
        Count(compute((), count.load), None, current_line()), UNBOUNDED_EXAMPLE
    )
    return generate([size], lambda index: index_value(index[0]))


@rule(f"{NAMESPACE}::segment_sums")
def _segment_sums(step: Step, terms: View, bounds: View) -> View:
    sums = Tensor(terms.dtype.widened, (*bounds.shape[:-1], bounds.shape[-1] - 1))
    wide = terms.as_tensor() if terms.dtype is sums.dtype else compute(terms.shape, terms.load)
    operands = wide, compute(bounds.shape, bounds.load)
    returned = Returned(sums.dtype, sums.shape, Call(SegmentSums(), operands), (sums,), 0)
    return View.of(returned).typed(terms.dtype)


@rule(f"{NAMESPACE}::compacted")
def _compacted(step: Step, values: View, keep: View) -> View:
    """Each kept value goes to the place that the number of kept ones before it gives."""
    values, keep, length = at_least_1d(values), at_least_1d(keep), product(keep.shape)
    if not step.path.example(length) and not step.path.holds(at_least(length, 1)):
        return generate([0], lambda _: const(0, values.dtype.widened)).typed(values.dtype)
    flags, adding = reshape(keep, [length]), elementary(Op.ADD, DType.int64)

    def flag(index: Position) -> Values:
        return (cast(flags.load(index), DType.int64),)

    (running,) = scan(adding, flags.shape, 0, flag)
    # Not the scan's last element, for which all of them would go to memory.
    (total,) = fold(adding, (), flags.shape, lambda _, index: flag(index))
    count = Count(total.as_tensor(), length, current_line())
    size = step.path.add_count(count, max(step.path.example(length), 2))
    result = compute([size], lambda _: Unspecified(*const(0, values.dtype.widened).fields))
    axes = make_axes("i", keep.shape)
    here = positions(axes)
    place = Indirect(running.load([ravel(here, keep.shape)]) - 1, size)
    write = axes, (as_index(place),), values.load(here), keep.load(here), None, axes
    return View.of(Scattered(result.dtype, result.shape, result, *write)).typed(values.dtype)
