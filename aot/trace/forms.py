"""Which calls the programs traced for `...` as one dimension, and for `B|1` at full size, serve.

The function is traced again in the other forms that a call can have. Where that gives the same
program, nothing is added. Otherwise the form gets variants of its own, or its calls are refused.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from aot.errors import AuthorError
from aot.ir.expr import TRUE, Expr, Tensor, all_of, at_least, load, select
from aot.ir.index import ZERO, ravel, unravel
from aot.ir.node import substitute
from aot.ir.tensor import (
    LEADING,
    LEADING_PARTS,
    Buffer,
    Program,
    Role,
    compute,
    is_external,
)
from aot.manifest.forms import (
    LEADING_RANK,
    Form,
    broadcast_dimensions,
    leading_sizes,
    narrowings_of,
    ranks_of,
)
from aot.manifest.model import ArrayType
from aot.manifest.signature import MAX_RANK
from aot.trace.case import Case, leading_dim
from aot.trace.equivalence import NormalForm
from aot.trace.explore import Branch, explore
from aot.trace.model import Variant
from aot.trace.sizes.conditions import Sizes, any_of
from aot.trace.sizes.prover import implies
from aot.trace.tensors.maps import Position
from aot.trace.transform import rewrite_tensors, rewritten, specialised, with_leading

MAX_FORMS = 4096
# A `...` that does not flatten is compiled for each rank up to this.
MAX_OWN_RANK = 4
_MOST_OWN_VARIANTS = 32

Marks = dict[Buffer, int | None]


@dataclass
class _Served:
    """What is known of one of the flat programs."""

    branch: Branch
    # The forms in which it serves just the sizes that it was traced for.
    forms: list[Form] = field(default_factory=lambda: [Form()])
    # The calls that it serves in the others.
    other_calls: list[Expr] = field(default_factory=list)
    # Those in which the function gets the same values by other torch calls.
    rewired: set[Form] = field(default_factory=set)
    # For each result and cotangent, the dimension that stands for those of the `...`.
    marks: Marks | None = None

    def serves_every_rank(self, form: Form) -> bool:
        """From 2 up, for code that never sees a rank, and so calls the same ops at all of them.

        An op that reaches inside the `...`, or takes only some ranks, shows it at 2 or 3.
        """
        return len(form.run) > 3 and all(replace(form, rank=n) in self.forms for n in (2, 3))


def variants_of(
    case: Case, branches: Sequence[Branch], known: Collection[Form] = ()
) -> tuple[list[Variant], set[Form]]:
    """One for each branch, then those of other forms. The branches serve `known` without a trace.

    Also returns the forms in which the function is the same, and is so by the same torch calls.
    There, by the chain rule, torch's formulas give it the same gradient too.
    """
    served, own = [_Served(branch) for branch in branches], list[Variant]()
    ranks = ranks_of(case.present)
    forms = (Form(rank, narrow) for narrow in narrowings_of(case.present) for rank in ranks)
    reads_rank = any(branch.outcome.reads_rank for branch in branches)
    tried, alike, is_flat = list[Form](), set[Form](), True
    for form in itertools.islice(forms, MAX_FORMS):
        tried.append(form)
        is_high = len(form.run) > MAX_OWN_RANK
        if form == Form() or (is_high and not is_flat):
            continue
        is_uniform = not reads_rank and all(x.serves_every_rank(form) for x in served)
        if form in known or is_uniform:
            alike |= {form} if replace(form, rank=3) in alike else set()
            for each in served:
                each.forms.append(form)
            continue
        found = _explore_form(case, form, branches)
        # A narrow form may run code that the full one does not.
        reads_rank |= form.rank is None and any(x.outcome.reads_rank for x in found)
        unserved = _serve(served, case, form, found)
        if not unserved and all(form in x.forms and form not in x.rewired for x in served):
            alike.add(form)
        is_flat = len(form.run) < MAX_OWN_RANK or bool(found and not unserved)
        if not is_high and len(own) + len(unserved) <= _MOST_OWN_VARIANTS:
            fitting = (x for x in unserved if x.outcome.form == branches[0].outcome.form)
            own += (_own_variant(case, form, x) for x in fitting if _can_stand_alone(x))
    is_whole = next(forms, None) is None
    flat = [_flat_variant(case, x, is_whole and len(x.forms) == len(tried)) for x in served]
    return flat + own, alike


def _explore_form(case: Case, form: Form, flat: Sequence[Branch]) -> list[Branch]:
    """None of them where the function raises or is refused."""
    spelled = replace(case, declaration=form.declared(case.declaration), is_spelled_out=True)
    with contextlib.suppress(AuthorError):
        return explore(spelled, _examples(form, flat))
    return []


def _examples(form: Form, flat: Sequence[Branch]) -> Iterator[Sizes]:
    """Small ones first, then those with as many elements as a branch was traced at."""
    for branch in flat:
        count, ones = branch.sizes.get(LEADING.name, 1), [1] * len(form.run)
        wishes = [[2, 3, *[2] * len(ones)], [count, *ones], [*ones[1:], count], [3, 3, 3, 3, *ones]]
        for extents in wishes[: len(wishes) if form.rank else 1]:
            leading = {} if form.rank is None else leading_sizes(extents[: form.rank])
            yield {**branch.sizes, **leading}


def _serve(
    served: Sequence[_Served], case: Case, form: Form, branches: Sequence[Branch]
) -> list[Branch]:
    """Gives each of the form's branches to a flat program that equals it. Returns the rest."""
    values = form.values(case.present)
    given = [substitute(x.condition, values) for x in case.declaration.require]
    left = list(branches)
    for flat in served:
        wanted = substitute(flat.branch.condition, values)
        inside = (x for x in left if implies([*given, x.condition], wanted))
        same = [x for x in inside if _is_served_by(flat, case, form, x)]
        left = [x for x in left if x not in same]
        if any(x.outcome.dataflow != flat.branch.outcome.dataflow for x in same):
            flat.rewired.add(form)
        if implies([*given, wanted], any_of(*(x.condition for x in same))):
            flat.forms.append(form)
        else:
            flat.other_calls += (form.condition(case.present) & x.condition for x in same)
    return left


def _is_served_by(flat: _Served, case: Case, form: Form, branch: Branch) -> bool:
    ours, theirs, values = flat.branch.outcome, branch.outcome, form.values(case.present)

    marks = _marks(case, form, ours.program, theirs.program)
    checked = {substitute(x, values) for x in ours.checked_integers}
    if marks is None or ours.form != theirs.form or not checked >= {*theirs.checked_integers}:
        return False
    if form.rank is not None and flat.marks not in (None, marks):
        return False
    general = NormalForm(specialised(ours.program, values), (), form.narrow)
    is_same = general.serves(NormalForm(theirs.program, form.run))
    if is_same and form.rank is not None:
        flat.marks = marks
    return is_same


def _marks(case: Case, form: Form, flat: Program, spelled: Program) -> Marks | None:
    """None if no marks give the flat program's arrays the shapes that eager's have."""
    arrays, others = case.undeclared(flat), case.undeclared(spelled)
    if [x.dtype for x in arrays] != [x.dtype for x in others]:
        return None
    values, marks = form.values(case.present), Marks()
    for array, other in zip(arrays, others, strict=True):
        shape, dim = [substitute(x, values) for x in array.shape], leading_dim(array.shape)
        unfolded = shape if dim is None else [*shape[:dim], *form.run, *shape[dim + 1 :]]
        if list(other.shape) == unfolded:
            marks[array] = dim
        elif list(other.shape) == shape:
            marks[array] = None
        else:
            return None
    return marks


def _flat_variant(case: Case, served: _Served, serves_all: bool) -> Variant:
    variant, arrays = (
        served.branch.as_variant(case),
        case.undeclared(served.branch.outcome.program),
    )
    marks = served.marks or {array: leading_dim(array.shape) for array in arrays}
    forms = TRUE if serves_all else any_of(_is_one_of(served.forms, case), *served.other_calls)
    return replace(variant, forms=forms, program=with_leading(variant.program, marks))


def _is_one_of(forms: Sequence[Form], case: Case) -> Expr:
    ranks = sorted(len(form.run) for form in forms)
    if broadcast_dimensions(case.present) or ranks != list(range(ranks[0], ranks[-1] + 1)):
        return any_of(*(form.condition(case.present) for form in forms))
    return at_least(LEADING_RANK, ranks[0]) & at_least(ranks[-1], LEADING_RANK)


def _can_stand_alone(branch: Branch) -> bool:
    """An extern is promised a `...` as one dimension."""
    program = branch.outcome.program
    return not any(map(is_external, program.tensors())) and all(
        len(x.shape) <= MAX_RANK for x in program.interface.arrays if x.role is Role.RESULT
    )


def _own_variant(case: Case, form: Form, branch: Branch) -> Variant:
    """The branch's program, on arguments as the runtime hands them over: flat, and broadcast."""
    program = branch.outcome.program
    declared = {
        name: case.buffer(name, x) for name, x in case.present.items() if isinstance(x, ArrayType)
    }
    arguments = {
        x: declared[x.name]
        for x in program.interface.arrays
        if x.role is Role.ARGUMENT and x.name in declared
    }

    def as_given(old: Tensor, new: Tensor) -> Tensor:
        if not (isinstance(old, Buffer) and old in arguments):
            return new
        flat = arguments[old]
        return compute(old.shape, lambda index: load(flat, _flattened(flat, form, index)))

    new = rewrite_tensors(program.outputs.values(), as_given)
    program = rewritten(program, new | dict[Tensor, Tensor](arguments.items()))
    results = [x for x in program.outputs if x.role is Role.RESULT]
    names = {x: x.name for x in program.outputs if x.role is Role.ARGUMENT}
    names |= zip(results, case.gradients, strict=False)
    homes, outputs = dict[Buffer, Buffer](), dict[Buffer, Tensor]()
    for output, tensor in program.outputs.items():
        if output in names:
            like = declared[names[output]]
            homes[output] = Buffer(like.dtype, like.shape, output.name, output.role, like.leading)
            tensor = _as_declared(tensor, like, form)
        outputs[homes.get(output, output)] = tensor
    sizes = [*form.values(case.present), *LEADING_PARTS * (form.rank is not None)]
    interface = replace(
        program.interface,
        integers=(*program.interface.integers, *sorted(sizes, key=lambda size: size.name)),
        arrays=tuple(homes.get(x, x) for x in program.interface.arrays),
    )
    full = broadcast_dimensions(case.present)
    condition = all_of(branch.condition, *(at_least(full[x], 1) for x in sorted(form.narrow)))
    program = replace(program, interface=interface, outputs=outputs)
    variant = replace(branch.as_variant(case), condition=condition, program=program)
    return replace(variant, form=form, forms=form.condition(case.present))


def _flattened(flat: Buffer, form: Form, index: Position) -> Position:
    if (dim := flat.leading) is None:
        return index
    end = dim + len(form.run)
    return (*index[:dim], ravel(index[dim:end], form.run), *index[end:])


def _as_declared(tensor: Tensor, like: Buffer, form: Form) -> Tensor:
    """A narrow argument's gradient goes into the first row, since the caller sums the rows."""

    def at(index: Position) -> Expr:
        dims = [dim for name, dim in sorted(form.narrow) if name == like.name]
        is_first = all_of(*(at_least(0, index[dim]) for dim in dims))
        place = [ZERO if dim in dims else x for dim, x in enumerate(index)]
        if like.leading is not None:
            place[like.leading : like.leading + 1] = unravel(index[like.leading], form.run)
        return select(is_first, load(tensor, tuple(place)), 0)

    return compute(like.shape, at)
