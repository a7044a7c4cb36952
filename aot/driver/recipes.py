"""Code for the constants that are derived from others. It runs on the CPU, for every target."""

from collections.abc import Iterable
from dataclasses import replace

from aot.cpu.generate import generate
from aot.cpu.tiers import TIERS
from aot.emit.cxx import Unit
from aot.fuse.plan import plan_of_relaxed
from aot.ir.derived import Derived, recipe_program
from aot.ir.expr import Tensor


def recipe_units(users: Iterable[Unit], tier: str, known: dict[Tensor, Unit]) -> list[Unit]:
    """Those that the units need, however indirectly. Any new one is added to `known`."""
    pending = [constant for unit in users for constant in unit.constants]
    needed: dict[Tensor, Unit] = {}
    while pending:
        if not isinstance(constant := pending.pop(), Derived):
            continue
        pending += constant.inputs
        if constant.recipe not in known:
            known[constant.recipe] = _unit(constant, tier)
        if constant.recipe not in needed:
            needed[constant.recipe] = known[constant.recipe]
            pending += needed[constant.recipe].constants
    return list(needed.values())


def _unit(constant: Derived, tier: str) -> Unit:
    # The precision of its values was settled along with the program that they came from.
    plan = plan_of_relaxed(recipe_program(constant))
    dense = {array: len(array.shape) for array in plan.interface.arrays}
    return generate(replace(plan, dense_ranks=dense), [TIERS[tier]], {})[tier]
