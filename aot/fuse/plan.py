"""A program's plan: its kernels, their order, and the memory between them."""

import itertools
from collections.abc import Sequence

from aot.fuse.control.close import with_loops_closed
from aot.fuse.control.over_kernels import flattened, without_needless_masks
from aot.fuse.hazards import aliasable_pairs
from aot.fuse.merge import merge_kernels
from aot.fuse.products.chain import gather_chains
from aot.fuse.products.codes import without_exact_roundings
from aot.fuse.products.find import with_contracts
from aot.fuse.products.masks import with_conditions_on_indices
from aot.fuse.stages import unfused_steps
from aot.ir.check import check_kernel
from aot.ir.control.recurrence import recurrence_of
from aot.ir.control.steps import Assignments
from aot.ir.index import ZERO
from aot.ir.kernel import Chain, ExternalCall, Kernel, Plan, Step
from aot.ir.layout import memory_shape
from aot.ir.tensor import Buffer, Interface, Program, Role
from aot.passes.blame import with_arguments_blamed
from aot.passes.components import with_components_together
from aot.passes.division import with_exact_reciprocals
from aot.passes.pieces import cut_at_seams
from aot.passes.precision import relaxed
from aot.passes.regroup import regrouped
from aot.passes.selections import with_known_selections
from aot.passes.sorting.rankings import with_rankings_lowered
from aot.passes.weights import with_weights_folded
from aot.passes.windows.find import with_windows_scanned

# Constant trailing dimensions of up to this many elements are packed with the one before them.
_SHORT_ROW = 8


def make_plan(program: Program, serial: bool = False) -> Plan:
    """Only a `serial` plan, for a target that runs a row in order, is not `regrouped`."""
    program = with_rankings_lowered(program)
    program = with_windows_scanned(relaxed(program if serial else regrouped(program)), serial)
    return plan_of_relaxed(with_weights_folded(program))


def plan_of_relaxed(program: Program) -> Plan:
    interface = program.interface
    merged = _merged_steps(program)
    steps = list(flattened(_simplified(merged), _steps_of_part, itertools.count()))
    steps, chains = gather_chains(with_arguments_blamed(steps, interface))
    dense_ranks = {array: _dense_rank(array, steps) for array in interface.arrays}
    may_alias = aliasable_pairs(interface, merged) - program.reads_after_writes
    if chains:  # they move steps, and write some rows before they have read the others
        may_alias = frozenset(x for x in may_alias if not _is_read_by(chains, x[1]))
    return Plan(interface, tuple(steps), dense_ranks, may_alias, tuple(chains))


def _merged_steps(program: Program) -> list[Step]:
    unfused = unfused_steps(with_contracts(with_loops_closed(program)))
    return merge_kernels([step for step in unfused if not _is_empty(step)])


def _simplified(merged: Sequence[Step]) -> list[Step]:
    steps: list[Step] = []
    for step in merged:
        if not isinstance(step, Kernel):
            steps.append(step)
            continue
        check_kernel(step)
        simpler = without_exact_roundings(with_exact_reciprocals(with_known_selections(step)))
        if recurrence_of(simpler):  # of which each piece would need a copy
            steps.append(simpler)
            continue
        if step.inner:
            simpler = with_conditions_on_indices(simpler)
        steps += cut_at_seams(with_components_together(simpler))
    return steps


def _steps_of_part(assignments: Assignments) -> list[Step]:
    """Of a loop over kernels."""
    merged = _merged_steps(Program(Interface((), (), ()), dict(assignments)))
    return _simplified([*map(without_needless_masks, _with_borders_apart(merged))])


def _with_borders_apart(steps: list[Step]) -> list[Step]:
    """So that a recurrence stores straight into a row with a border, as dynamic programs have."""
    recurrences = [x for x in steps if isinstance(x, Kernel) and recurrence_of(x)]
    rows = {x for kernel in recurrences for x in kernel.writes if x.role is Role.TEMPORARY}

    def pieces(step: Step) -> Sequence[Step]:
        if not isinstance(step, Kernel) or step in recurrences or rows.isdisjoint(step.reads):
            return [step]
        # Only one piece can join the recurrence, so the border goes last.
        return sorted(cut_at_seams(step, thinnest=1), key=lambda x: rows.isdisjoint(x.reads))

    cut = merge_kernels([piece for step in steps for piece in pieces(step)]) if rows else steps
    return steps if rows <= {x for step in cut for x in step.writes} else cut


def _is_read_by(chains: Sequence[Chain], argument: Buffer) -> bool:
    return any(argument in kernel.reads for chain in chains for kernel in chain.kernels)


def _is_empty(step: Step) -> bool:
    return isinstance(step, Kernel) and any(axis.extent is ZERO for axis in step.outer)


def _dense_rank(array: Buffer, steps: Sequence[Step]) -> int:
    shape = memory_shape(array)
    calls = [step for step in steps if isinstance(step, ExternalCall)]
    if array.role is Role.CONSTANT or any(array in (*call.reads, *call.writes) for call in calls):
        return len(shape)
    rank, row = 1, 1
    for extent in reversed(shape):
        if extent.constant is None or (row := row * extent.constant) > _SHORT_ROW:
            break
        rank += 1
    return min(rank, len(shape))
