"""What an author should know about an op that builds."""

from collections.abc import Iterator, Mapping

from aot.driver.progress import size_text
from aot.ir.weights import Weight
from aot.manifest.model import Project
from aot.trace.model import TracedOp, Variant
from aot.trace.samples import variant_sizes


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


def _serves(op: TracedOp, variant: Variant, typical: Mapping[str, int]) -> bool:
    sizes = variant_sizes(op, variant, typical)
    return sizes is not None and typical.items() <= sizes.items()


def weights_of(op: TracedOp) -> set[Weight]:
    return {weight for variant in op.variants for weight in variant.program.constants.values()}
