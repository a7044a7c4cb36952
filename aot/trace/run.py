"""One run of a function, at one choice of dtypes and example sizes, into a program."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from aot.errors import AuthorError, Origin
from aot.ir.dtypes import DType
from aot.ir.expr import Fault, Parameter, Tensor, all_of, checked
from aot.ir.index import Index, Size, Symbol, as_index
from aot.ir.node import Node, postorder
from aot.ir.tensor import LEADING, LEADING_PARTS, Buffer, Interface, Program, Role, compute
from aot.manifest.model import ArrayType, OpDeclaration, ScalarType
from aot.manifest.signature import MAX_RANK, named_integers
from aot.trace.disguise import disguised_numbers
from aot.trace.functions import Function, call_authors_function
from aot.trace.launches import capturing_launches
from aot.trace.methods import GpuMethods, Methods
from aot.trace.model import Returns
from aot.trace.numbers import Numbers
from aot.trace.path import Path
from aot.trace.refusal import EagerError, failing_line, refusals_upheld
from aot.trace.samples import largest_argument
from aot.trace.tracer import Traced, Tracer
from aot.trace.transform import Rewritten, rewrite_tensors, substitute_sizes
from aot.trace.view import View

# Past this, examples have no data. Torch then checks less, and starts more slowly.
_MOST_EXAMPLE_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class Case:
    """A function, and all that is fixed about a call but its sizes."""

    declaration: OpDeclaration
    function: Function
    externs: Collection[str]
    dtypes: Mapping[str, DType]
    choices: Mapping[str, object]
    absent: frozenset[str]
    # An example of each run-time float.
    reals: Mapping[str, float]
    # If there are any, the run gives these arguments' gradients in place of the results.
    differentiated: tuple[str, ...] = ()
    # Whether the function is a `cuda_function`.
    launches_kernels: bool = False

    @property
    def present(self) -> dict[str, ArrayType | ScalarType]:
        return {name: x for name, x in self.declaration.args.items() if name not in self.absent}

    def buffer(self, name: str, declared: ArrayType) -> Buffer:
        dtype = self.dtypes[declared.dtype] if isinstance(declared.dtype, str) else declared.dtype
        shape = tuple(dimension.extent for dimension in declared.dimensions)
        return Buffer(dtype, shape, name, Role.ARGUMENT, leading_dim(shape))


def leading_dim(shape: Sequence[Index]) -> int | None:
    return next((dim for dim, extent in enumerate(shape) if extent.atom is LEADING), None)


def results_of(program: Program) -> list[Buffer]:
    return [array for array in program.interface.arrays if array.role is Role.RESULT]


@dataclass(frozen=True)
class Outcome:
    program: Program
    returns: Returns
    has_own_combiner: bool

    @property
    def form(self) -> tuple[Returns, int]:
        return self.returns, len(results_of(self.program))


def run(case: Case, path: Path) -> Outcome:
    is_huge = largest_argument(case.declaration, path.sizes) > _MOST_EXAMPLE_ELEMENTS
    device = "meta" if is_huge else "cpu"
    tracer = Tracer(Numbers(path, 1), case.externs, device)
    outcome = _run(case, tracer)
    if tracer.numbers.first_loan:
        # A float that torch held as a double has been followed only if no trace of it is left.
        again = Numbers(Path(path.sizes, path.given, path.optimistic), 15 / 16)
        if _run(case, Tracer(again, case.externs, device)) != outcome:
            raise tracer.numbers.first_loan
    return outcome


def _run(case: Case, tracer: Tracer) -> Outcome:
    methods = (GpuMethods if case.launches_kernels else Methods)(tracer)
    launches = capturing_launches(tracer) if case.launches_kernels else contextlib.nullcontext()
    with _blaming_the_author(case.declaration), _autograd(enabled=bool(case.differentiated)):
        arguments = _arguments(case, tracer)
        tracer.has_autograd = bool(case.differentiated)
        with disguised_numbers(), launches, methods, tracer:
            given = arguments | dict(case.choices)
            returns, results = unpack(call_authors_function(case.declaration, case.function, given))
        arrays = [x.traced for x in arguments.values() if isinstance(x, Traced)]
        if case.differentiated:
            with disguised_numbers(), methods, tracer:
                cotangents, results = _gradients(case, tracer, arguments, results)
            returns, arrays = Returns.TUPLE, arrays + cotangents
        if tracer.postponed:
            raise tracer.postponed
        views = [tracer.adopt(result).traced for result in results]
    tracer.note_reads(views)
    extents = [extent for view in views for extent in view.shape]
    if tracer.selections.occur_in([*extents, *tracer.path.guards]):
        raise tracer.selections.refusal()
    program = _program(case, tracer, arrays, views)
    for size, full in tracer.selections.full_sizes.items():
        program = specialised(program, size, full)
        del tracer.path.sizes[size.name]
    return Outcome(program, returns, methods.saw_combiner)


@contextlib.contextmanager
def _autograd(enabled: bool) -> Iterator[None]:
    # Below autograd, layers such as layer_norm reach the tracer whole. With it, views must be
    # replayed, or the gradient of a write into one would go through as_strided.
    tracking = torch.autograd.grad_mode._force_original_view_tracking
    with (
        torch.set_grad_enabled(enabled),
        tracking(True) if enabled else torch._C._AutoDispatchBelowADInplaceOrView(),
        sdpa_kernel(SDPBackend.MATH) if enabled else contextlib.nullcontext(),
    ):
        yield


def _gradients(
    case: Case, tracer: Tracer, arguments: Mapping[str, Any], results: Sequence[torch.Tensor]
) -> tuple[list[View], list[torch.Tensor]]:
    floats = [tracer.adopt(x) for x in results if x.is_floating_point()]
    cotangents = [
        View.of(Buffer(x.traced.dtype, x.traced.shape, name, Role.ARGUMENT, None))
        for x, name in zip(floats, cotangent_names(case.declaration), strict=False)
    ]
    live = [
        (x, tracer.stand_in(v)) for x, v in zip(floats, cotangents, strict=True) if x.requires_grad
    ]
    inputs = [arguments[name] for name in case.differentiated if name not in case.absent]
    found: Sequence[torch.Tensor | None] = [None] * len(inputs)
    if live and inputs:
        outputs, seeds = zip(*live, strict=True)
        # torch.autograd.grad would run the author's backward with our function mode off.
        with _blaming_the_forward(tracer, outputs):
            found = torch.autograd.Variable._execution_engine.run_backward(
                outputs,
                seeds,
                False,
                False,
                tuple(inputs),
                allow_unreachable=True,
                accumulate_grad=False,
            )
    pairs = zip(inputs, found, strict=True)
    return cotangents, [torch.zeros_like(x) if grad is None else grad for x, grad in pairs]


@contextlib.contextmanager
def _blaming_the_forward(tracer: Tracer, outputs: Sequence[torch.Tensor]) -> Iterator[None]:
    """Torch's formulas run under no line of the author's, so name the one that they are for."""
    started: list[int] = []
    roots: list[Any] = [x.grad_fn for x in outputs if x.grad_fn]
    for node in postorder(roots, lambda node: [x for x, _ in node.next_functions if x]):
        node.register_prehook(functools.partial(_note_start, started, node._sequence_nr()))
    try:
        yield
    except Exception as error:
        line = tracer.recorded_at.get(started[-1]) if started else None
        found = _as_authors(error, line)
        if found.origin != line:  # in a backward of the author's own
            raise
        raise type(found)(f"in this line's gradient, {found.cause}", found.way_out, line) from error


def _note_start(started: list[int], sequence_number: int, _: object) -> None:
    started.append(sequence_number)


def cotangent_names(declaration: OpDeclaration) -> Iterator[str]:
    names = (f"cotangent{at}" for at in itertools.count())
    return (name for name in names if name not in {**declaration.args, **declaration.constants})


@contextlib.contextmanager
def _blaming_the_author(declaration: OpDeclaration) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"), refusals_upheld():
            yield
    except (Exception, SystemExit) as error:
        raise _as_authors(error, declaration.origin) from error


def _as_authors(error: BaseException, otherwise_at: Origin | None) -> AuthorError:
    if isinstance(error, AuthorError):
        return type(error)(error.cause, error.way_out, error.origin or otherwise_at)
    cause = f"the function raises {type(error).__name__}: {error}".partition("\n")[0]
    return EagerError(cause, "", failing_line(error) or otherwise_at)


def _arguments(case: Case, tracer: Tracer) -> dict[str, object]:
    arguments: dict[str, object] = dict.fromkeys(case.declaration.args)
    for name, declared in case.present.items():
        if isinstance(declared, ArrayType):
            buffer = case.buffer(name, declared)
            array = arguments[name] = tracer.stand_in(View.of(buffer))
            if name in case.differentiated:
                array.requires_grad_()
            if declared.written:
                tracer.writable.add(buffer)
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
        if view.rank > MAX_RANK:
            cause = f"a result has {view.rank} dimensions, past the limit of {MAX_RANK}"
            raise AuthorError(cause, "Merge some with reshape.", case.declaration.origin)
        finals[Buffer(view.dtype, view.shape, f"result{at}", Role.RESULT, None)] = view
    arguments = [view.storage.home for view in arrays if view.storage.home]
    written = zip(arguments, arrays, strict=True)
    finals |= {home: view for home, view in written if view.storage.tensor is not home}
    outputs = {buffer: _final_tensor(view, tracer.path) for buffer, view in finals.items()}
    settled = tracer.roundings.settle(list(outputs.values()), finals.values())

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
    late = frozenset(tracer.reads_after_writes)
    program = Program(interface, outputs, constants, origins, reads_after_writes=late)
    return _rewritten(program, settled)


def _final_tensor(view: View, path: Path) -> Tensor:
    if path.value_checks:
        ok = all_of(*path.value_checks)
        return compute(view.shape, lambda i: checked(view.load(i), ok, Fault.VALUE_OUT_OF_DOMAIN))
    tensor = view.as_tensor()
    return compute(view.shape, view.load) if isinstance(tensor, Buffer) else tensor


def _rewritten(program: Program, new: Rewritten) -> Program:
    def renamed(buffer: Buffer) -> Buffer:
        found = new.get(buffer, buffer)
        assert isinstance(found, Buffer)
        return found

    origins: dict[Tensor, Origin] = {}
    for tensor, line in program.origins.items():
        if tensor in new:
            origins.setdefault(new[tensor], line)
    return Program(
        replace(program.interface, arrays=tuple(map(renamed, program.interface.arrays))),
        {renamed(buffer): new[tensor] for buffer, tensor in program.outputs.items()},
        {renamed(buffer): data for buffer, data in program.constants.items()},
        origins,
        reads_after_writes=frozenset(
            (renamed(a), renamed(b)) for a, b in program.reads_after_writes
        ),
    )


def specialised(program: Program, size: Size, value: Node) -> Program:
    """The program for calls in which a size is known to equal something else."""
    roots = [*program.interface.arrays, *program.outputs.values()]
    return _rewritten(program, substitute_sizes(roots, {size: value}))


def with_leading(program: Program, leading: Mapping[Buffer, int | None]) -> Program:
    """Say which dimension of some of the arrays is the signature's `...`."""

    def marked(old: Tensor, new: Tensor) -> Tensor:
        return (
            Buffer(old.dtype, old.shape, old.name, old.role, leading[old])
            if isinstance(old, Buffer) and old in leading
            else new
        )

    return _rewritten(
        program, rewrite_tensors([*program.interface.arrays, *program.outputs.values()], marked)
    )
