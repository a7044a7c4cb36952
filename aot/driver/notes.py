"""What an author should know about an op that builds."""

from collections.abc import Iterator, Mapping

from aot.driver.progress import size_text
from aot.ir.expr import Apply, Load
from aot.ir.index import Axis, Index, as_index, product
from aot.ir.node import find, substitute
from aot.ir.ops import Op
from aot.ir.reduce import Reduce
from aot.ir.tensor import Computed
from aot.ir.weights import Weight
from aot.manifest.model import Project
from aot.trace.model import TracedOp, Variant
from aot.trace.samples import variant_sizes

# A BLAS wins once it can reuse both factors about this many times, over this long a sum.
_LARGE_SIDE = 32


def notes_on(project: Project, name: str, op: TracedOp) -> Iterator[str]:
    yield from op.notes
    for typical in op.declaration.sizes:
        if not any(_serves(op, variant, typical) for variant in op.variants):
            listed = ", ".join(f"{size} = {value}" for size, value in typical.items())
            yield f"{name} refuses {listed} from its `sizes`, since the function raises there"
    weights = weights_of(op)
    if fixed := sum(len(x.data) for x in weights if not x.names):
        note = f"{name} embeds {size_text(fixed)} of captured tensors"
        if project.weights:
            note += f" that are not in {project.weights.module}'s state_dict, and that `load` keeps"
        yield note
    for variant in op.variants[:1]:
        tensors = [] if variant.cuda_program else variant.program.tensors()
        for tensor in tensors:
            if isinstance(tensor, Computed) and _is_large_product(tensor, op):
                origin = variant.program.origins.get(tensor, op.declaration.origin)
                yield (
                    f"{origin}: {name} has a matrix product, which is right at any size but slower"
                    f" than a BLAS once all its sides pass about {_LARGE_SIDE}."
                    " Leave large products to your framework, and compile what is around them."
                )
                return


def _serves(op: TracedOp, variant: Variant, typical: Mapping[str, int]) -> bool:
    sizes = variant_sizes(op, variant, typical)
    return sizes is not None and typical.items() <= sizes.items()


def weights_of(op: TracedOp) -> set[Weight]:
    return {weight for variant in op.variants for weight in variant.program.constants.values()}


def _is_large_product(tensor: Computed, op: TracedOp) -> bool:
    """A sum of products in which each factor is reused along axes of the other."""
    for fold in find(Reduce, tensor.body):
        for node in find(Apply, *fold.operands):
            if node.op is Op.MUL and all(find(Load, factor) for factor in node.operands):
                left, right = (factor.free for factor in node.operands)
                rows = [axis for axis in tensor.axes if axis in left - right]
                columns = [axis for axis in tensor.axes if axis in right - left]
                if _may_be_large(op, rows, columns, list(fold.axes)):
                    return True
    return False


def _may_be_large(op: TracedOp, *sides: list[Axis]) -> bool:
    """At one of the typical sizes. A size that none of them gives may be anything."""

    def is_large(extent: Index, typical: dict[str, int]) -> bool:
        names = {symbol: getattr(symbol, "name", "") for symbol in extent.free}
        known = {s: as_index(typical[name]) for s, name in names.items() if name in typical}
        value = substitute(extent, known).constant
        return value is None or value > _LARGE_SIDE

    extents = [product(axis.extent for axis in side) for side in sides]
    typical_sizes = op.declaration.sizes or ({},)
    return any(all(is_large(e, dict(typical)) for e in extents) for typical in typical_sizes)
