"""One run of a function, at one choice of dtypes and example sizes, into a program."""

import contextlib
import itertools
import traceback
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from aot.errors import AuthorError
from aot.ir.control.loop import open_steps
from aot.ir.dtypes import DType
from aot.ir.expr import Expr, Fault, Parameter, Tensor, all_of, checked
from aot.ir.index import Index, Symbol, as_index
from aot.ir.tensor import LEADING, LEADING_PARTS, Buffer, Interface, Program, Role, compute
from aot.manifest.model import ArrayType, DataSizes, OpDeclaration, ScalarType
from aot.manifest.signature import MAX_RANK, named_integers
from aot.trace.capture.autograd import NeedsAutograd, has_own_backward, recording, run_backward
from aot.trace.capture.disguise import disguised
from aot.trace.capture.methods import GpuMethods, Methods
from aot.trace.capture.queries import GRAD_MODE, Queries, Question, other_answers
from aot.trace.case import Case
from aot.trace.counted.extents import with_fixed_shapes
from aot.trace.equivalence import NormalForm
from aot.trace.functions import call_authors_function
from aot.trace.model import Returns
from aot.trace.record.standin import Traced
from aot.trace.record.tracer import Tracer
from aot.trace.refusal import EagerError, as_authors, refusals_upheld
from aot.trace.samples import largest_argument
from aot.trace.sizes.counts import NeedsDataSizes
from aot.trace.sizes.integers import Integers
from aot.trace.sizes.numbers import Numbers
from aot.trace.sizes.path import Path
from aot.trace.tensors.view import View
from aot.trace.transform import rewritten, specialised
from aot.trace.triton.gpu import Gpu
from aot.trace.triton.launches import Launches

# Past this, examples have no data. Torch then checks less, and starts more slowly.
_MOST_EXAMPLE_ELEMENTS = 1 << 25
_MOST_SPELLED_OUT_ELEMENTS = 1 << 22
# A function that reads autograd's real state is run for each subset of its float arrays.
_MOST_STATEFUL_ARGUMENTS = 8


class NoOwnGradient(BaseException):
    """Ends the run for a launcher's gradient, if no `autograd.Function` gives it one."""


@dataclass(frozen=True)
class Outcome:
    program: Program
    returns: Returns
    has_own_combiner: bool
    # Whether the function takes gradients itself.
    uses_autograd: bool
    # The ints that it computes and that may not fit int64.
    checked_integers: tuple[Index, ...]
    # Whether its Python code has seen how many dimensions a tensor has.
    reads_rank: bool
    # Of a gradient: whether some of its formulas are the author's, which need not be linear.
    has_own_backward: bool
    dataflow: Hashable = field(compare=False)
    # What a launcher has asked about its GPU.
    gpu_questions: frozenset[str] = field(compare=False)

    @property
    def form(self) -> tuple[Returns, int]:
        return self.returns, len(self.program.results)


def run(case: Case, path: Path) -> Outcome:
    queries = Queries(frozenset(), is_known=bool(case.differentiated))
    try:
        outcome = _answered(case, path, queries)
        if case.uses_autograd and not case.differentiated:
            queries.ask(GRAD_MODE)  # it decides what the function's own gradients follow
        real = queries.real
        for others, question in other_answers(queries):
            try:
                other = _answered(case, path, others).program
            except EagerError:  # which a made-up answer may have caused, as in register_hook
                real = real or (None if others.affirmed == {GRAD_MODE} else question)
                continue
            if not NormalForm(outcome.program).serves(NormalForm(other)):
                raise question.refusal()
            real = real or others.real
    except NeedsAutograd:
        return run(replace(case, uses_autograd=True), path)
    # A launcher must agree with `function` in each state, so any one state will do.
    if real and not case.launches_kernels and not _is_same_in_every_state(case, path):
        raise real.refusal()
    return outcome


def _is_same_in_every_state(case: Case, path: Path) -> bool:
    """Whichever arguments require a gradient, and in either grad mode.

    Under autograd, torch takes layers apart, so these runs are compared only with one another.
    """
    arrays = [case.buffer(*x) for x in case.present.items() if isinstance(x[1], ArrayType)]  # type: ignore[arg-type]
    names = case.gradients if case.differentiated else [x.name for x in arrays if x.dtype.is_float]
    if len(names) > _MOST_STATEFUL_ARGUMENTS:
        return False
    subsets = [x for n in range(len(names) + 1) for x in itertools.combinations(names, n)]

    def program_in(subset: Sequence[str], *affirmed: Question) -> Iterator[Program]:
        state = replace(case, uses_autograd=True, requiring_grad=frozenset(subset))
        with contextlib.suppress(EagerError):  # a call in that state has no right answer
            yield _answered(state, path, Queries(frozenset(affirmed), is_known=True)).program

    def only(subset: Sequence[str], whole: Program) -> NormalForm:
        kept = itertools.compress(whole.results, (name in subset for name in names))
        return NormalForm(replace(whole, outputs={x: whole.outputs[x] for x in kept}))

    if case.differentiated:
        (whole,) = program_in(names)
        others = ((x, other) for x in subsets[1:-1] for other in program_in(x))
        return all(only(x, whole).serves(only(x, other)) for x, other in others)
    states = itertools.product(subsets, ((), (GRAD_MODE,)))
    forms = (NormalForm(other) for subset, mode in states for other in program_in(subset, *mode))
    first = next(forms, None)
    return first is not None and all(map(first.serves, forms))


def _answered(case: Case, path: Path, queries: Queries) -> Outcome:
    most = _MOST_SPELLED_OUT_ELEMENTS if case.is_spelled_out else _MOST_EXAMPLE_ELEMENTS
    is_huge = largest_argument(case.declaration, path.sizes) > most
    arrays = [x for x in case.present.values() if isinstance(x, ArrayType)]
    shapes = [[dimension.extent for dimension in x.dimensions] for x in arrays]

    def tracer_on(path: Path, is_distorted: bool) -> Tracer:
        numbers = Numbers(path, Integers(shapes), is_distorted, case.has_plain_bools)
        return Tracer(numbers, case.externs, case.weights, "meta" if is_huge else "cpu")

    try:
        outcome = _run(case, tracer := tracer_on(path, False), queries)
    except AuthorError as error:
        if tracer.selections.full_sizes and not isinstance(error, EagerError):
            raise NeedsDataSizes(DataSizes.COMPACTED) from None
        raise
    if tracer.numbers.first_loan:
        # A number that left as a double, or as text, was followed only if no trace of it is left.
        again = tracer_on(Path(path.sizes, path.given, path.optimistic), True)
        if _run(case, again, queries) != outcome:
            raise tracer.numbers.first_loan
    if outcome.gpu_questions:
        again = tracer_on(Path(path.sizes, path.given, path.optimistic), False)
        if kept := outcome.gpu_questions - _run(case, again, queries).gpu_questions:
            raise AuthorError(
                f"the launcher keeps the GPU's {min(kept)} from one call to the next",
                "Ask each time, or in a top-level function under functools.cache.",
                case.declaration.origin,
            )
    return outcome


def _run(case: Case, tracer: Tracer, queries: Queries) -> Outcome:
    methods = (GpuMethods if case.launches_kernels else Methods)(tracer, queries)
    methods.is_comparing_states = case.requiring_grad is not None
    gpu = Gpu(tracer.numbers, case.capabilities)
    launches = Launches(tracer, gpu)
    capturing = launches.capturing if case.launches_kernels else contextlib.nullcontext
    tracer.has_autograd = case.uses_autograd or bool(case.differentiated)
    tracer.compacts = case.declaration.data_sizes >= DataSizes.COMPACTED
    is_grad_mode = tracer.has_autograd != (GRAD_MODE in queries.affirmed)
    is_own = False
    with _blaming_the_author(case.declaration), recording(tracer.has_autograd, is_grad_mode):
        arguments = _arguments(case, tracer)
        arrays = [_kept(x.traced, tracer) for x in arguments.values() if isinstance(x, Traced)]
        with disguised(queries.substitutes), capturing(), methods, tracer:
            given = arguments | dict(case.choices)
            returns, results = unpack(call_authors_function(case.declaration, case.function, given))
        methods.dataflow.note("return", results, None)
        views = [tracer.adopt(result).traced for result in results]
        if case.differentiated:
            is_own = methods.saw_hook or has_own_backward(results)
            if case.launches_kernels:
                if not has_own_backward(results):
                    raise NoOwnGradient
                launches.check_differentiable()
            with disguised(queries.substitutes), capturing(), methods, tracer:
                cotangents, results = _gradients(case, tracer, arguments, results)
            returns, arrays = Returns.TUPLE, arrays + cotangents
            views = [tracer.adopt(result).traced for result in results]
        if tracer.postponed:
            raise tracer.postponed
    tracer.writes.note_reads(views)
    extents = [extent for view in views for extent in view.shape]
    if tracer.selections.occur_in([*extents, *tracer.path.guards]):
        raise tracer.selections.refusal()
    program = _program(case, tracer, arrays, views)
    if gpu.sizes:
        symbols = (*program.interface.integers, *gpu.sizes)
        program = replace(program, interface=replace(program.interface, integers=symbols))
    for size in (*tracer.selections.full_sizes, *tracer.path.counts):
        del tracer.path.sizes[size.name]
    integers = tracer.numbers.integers.checked
    return Outcome(
        program,
        returns,
        methods.saw_combiner,
        case.uses_autograd,
        tuple(x for x in integers if not tracer.selections.occur_in([x])),
        methods.saw_rank or queries.saw_script,
        is_own,
        methods.dataflow.calls(),
        frozenset(gpu.questions),
    )


def _kept(argument: View, tracer: Tracer) -> View:
    """As the caller will find it, whatever is written into a copy of it."""
    is_written = argument.storage.home in tracer.writes.writable
    return argument if is_written else replace(argument, storage=replace(argument.storage))


def _gradients(
    case: Case, tracer: Tracer, arguments: Mapping[str, Any], results: Sequence[torch.Tensor]
) -> tuple[list[View], list[torch.Tensor]]:
    floats = [tracer.adopt(x) for x in results if x.is_floating_point()]
    seeded = [
        (x, View.of(Buffer(x.traced.dtype, x.traced.shape, name, Role.ARGUMENT, None)))
        for x, name in zip(floats, cotangent_names(case.declaration), strict=False)
        if name not in case.absent
    ]
    live = [(x, tracer.stand_in(seed)) for x, seed in seeded if x.requires_grad]
    if case.launches_kernels:  # whose backward may write over its cotangents
        tracer.writes.expendable |= {seed.storage.home for _, seed in seeded if seed.storage.home}
    cotangents = [_kept(seed, tracer) for _, seed in seeded]
    inputs = [arguments[name] for name in case.gradients]
    wanted = {name: arguments[name] for name in case.gradients if case.requires_grad(name)}
    found: dict[str, torch.Tensor | None] = {}
    if live and wanted:
        outputs, seeds = zip(*live, strict=True)
        computed = run_backward(tracer, outputs, seeds, [*wanted.values()])
        found = dict(zip(wanted, computed, strict=True))
    pairs = zip(inputs, map(found.get, case.gradients), strict=True)
    gradients = [torch.zeros_like(x) if grad is None else grad for x, grad in pairs]
    return cotangents, gradients


def cotangent_names(declaration: OpDeclaration) -> Iterator[str]:
    names = (f"cotangent{at}" for at in itertools.count())
    return (name for name in names if name not in {**declaration.args, **declaration.constants})


@contextlib.contextmanager
def _blaming_the_author(declaration: OpDeclaration) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"), refusals_upheld():
            yield
    except BaseException as error:
        is_authors = isinstance(error, Exception | SystemExit)
        refusal = as_authors(error, declaration.origin) if is_authors else None
        # A suspended generator, such as checkpoint's, keeps its hooks on until it is freed.
        traceback.clear_frames(error.__traceback__)
        if refusal is None:
            raise
        raise refusal from error


def _arguments(case: Case, tracer: Tracer) -> dict[str, object]:
    arguments: dict[str, object] = dict.fromkeys(case.declaration.args)
    for name, declared in case.present.items():
        if isinstance(declared, ArrayType):
            buffer = case.buffer(name, declared)
            array = arguments[name] = tracer.stand_in(View.of(buffer))
            array.argument = name
            if case.requires_grad(name):
                array.requires_grad_()
            if declared.written:
                tracer.writes.writable.add(buffer)
            elif case.launches_kernels and case.differentiated:
                tracer.writes.expendable.add(buffer)
        elif declared.kind is float:
            arguments[name] = tracer.numbers.real(Parameter(DType.float64, name), case.reals[name])
        elif declared.kind is int:
            arguments[name] = tracer.numbers.integer(as_index(declared.size or Symbol(name)))
    return arguments


def unpack(returned: Any) -> tuple[Returns, list[torch.Tensor]]:
    if returned is None:
        return Returns.NOTHING, []
    if isinstance(returned, torch.Tensor):
        return Returns.ARRAY, [returned]
    if isinstance(returned, tuple | list):
        strays = [x for x in returned if not isinstance(x, torch.Tensor)]
        if not strays:
            return (Returns.TUPLE if returned else Returns.NOTHING), list(returned)
        returned = strays[0]
    raise AuthorError(
        f"the function returns a Python {type(returned).__name__.removeprefix('Sym').lower()}",
        "An op returns a tensor, a flat tuple of tensors, or nothing.",
    )


def _program(
    case: Case, tracer: Tracer, arrays: Sequence[View], results: Sequence[View]
) -> Program:
    finals: dict[Buffer, View] = {}
    for at, view in enumerate(results):
        if view.rank > MAX_RANK and not case.is_spelled_out:
            cause = f"a result has {view.rank} dimensions, past the limit of {MAX_RANK}"
            raise AuthorError(cause, "Merge some with reshape.", case.declaration.origin)
        finals[Buffer(view.dtype, view.shape, f"result{at}", Role.RESULT, None)] = view
    arguments = [view.storage.home for view in arrays if view.storage.home]
    written = zip(arguments, arrays, strict=True)
    finals |= {home: view for home, view in written if view.storage.tensor is not home}
    outputs = {
        buffer: _final_tensor(view, tracer.numbers.value_checks) for buffer, view in finals.items()
    }
    if tracer.numbers.loop_count and any(map(open_steps(outputs.values()).get, outputs.values())):
        cause = "a tensor leaves a loop's step, or a branch, other than by being returned from it"
        way_out = "Return it in the state, or among the outputs of aot.recur."
        raise AuthorError(cause, way_out, case.declaration.origin)
    counts = [count.value for count in tracer.path.counts.values()]
    settled = tracer.roundings.settle([*outputs.values(), *counts], finals.values())

    # An `int?` that is present is an `int`.
    given = {name: replace(declared, optional=False) for name, declared in case.present.items()}
    integers = list(named_integers(given).values())
    integers += LEADING_PARTS if LEADING in integers else ()
    reals = [
        name for name, x in case.present.items() if isinstance(x, ScalarType) and x.kind is float
    ]
    constants = {buffer: data for buffer, data in tracer.constants.items() if buffer in settled}
    interface = Interface(
        tuple(integers),
        tuple(Parameter(DType.float64, name) for name in reals),
        (*arguments, *(x for x in finals if x.role is Role.RESULT), *constants),
    )
    origins = {tensor: line for tensor, line in tracer.origins.items() if line}
    late = frozenset(tracer.writes.reads_after_writes)
    program = Program(interface, outputs, constants, origins, reads_after_writes=late)
    program = rewritten(program, settled)
    for size, full in tracer.selections.full_sizes.items():
        program = specialised(program, {size: full})
    if counts and tracer.selections.full_sizes:
        raise NeedsDataSizes(DataSizes.COMPACTED)
    if counts or case.declaration.reports_extents:
        level = case.declaration.data_sizes
        program = with_fixed_shapes(program, tracer.path, tracer.numbers.integers, settled, level)
    return program


def _final_tensor(view: View, value_checks: Sequence[Expr]) -> Tensor:
    if value_checks:
        ok = all_of(*value_checks)
        return compute(view.shape, lambda i: checked(view.load(i), ok, Fault.VALUE_OUT_OF_DOMAIN))
    tensor = view.as_tensor()
    return compute(view.shape, view.load) if isinstance(tensor, Buffer) else tensor
