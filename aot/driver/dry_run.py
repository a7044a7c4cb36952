"""What the stages after fusion would refuse, as far as that shows without compiling."""

from dataclasses import replace

from aot.cuda.toolchain.compile import assembler_for
from aot.cuda.tune import tuning
from aot.driver import assemble
from aot.driver.options import Options
from aot.driver.workers import for_each_op
from aot.errors import AuthorError
from aot.host.c_api import refuse_shared_names
from aot.host.generate import generate as generate_host
from aot.host.signature import signatures
from aot.manifest.model import TUNING_FILE, Project
from aot.processes import unreported
from aot.reference.trials import Trials
from aot.trace.model import TracedOp, Variant
from aot.trace.samples import sample_arguments


def late_failures(project: Project, ops: assemble.Ops, options: Options) -> dict[str, AuthorError]:
    """Each op's. A mistake of the whole project is raised."""
    if project.cuda:
        tuning.read(project.root / TUNING_FILE)
    for architecture in project.cuda:
        assembler_for(architecture)

    no_gpu = assemble.generate_gpu(replace(project, cuda=()), ops, options, unreported)
    compiled = dict(zip(ops, assemble.compiled_ops(ops, {}, no_gpu), strict=True))

    def rehearse(name: str) -> None:
        traced = ops[name].traced
        generate_host(project, [compiled[name]], {})
        if isinstance(traced.declaration.samples, str):
            for variant in traced.variants:
                _draw_samples(traced, variant)

    failures = for_each_op(rehearse, list(ops), options.jobs)[1]
    sound = [op for name, op in compiled.items() if name not in failures]
    refuse_shared_names(project.name, list(signatures(sound)))
    return failures


def _draw_samples(traced: TracedOp, variant: Variant) -> None:
    """As for the build's check, it is enough that the author's function works at some sizes."""
    errors = []
    for sizes in (trial.sizes for trial in Trials(traced, variant).plain):
        try:
            sample_arguments(traced, variant, sizes)
            return
        except AuthorError as error:
            errors += [error] * (0 not in sizes.values())
    if errors:
        raise errors[0]
