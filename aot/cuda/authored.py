"""The routes of the author's own Triton kernel, specialized much as Triton's JIT would."""

import functools
import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from aot.cuda.arguments import Argument, Flag, Integer, Offset, is_computable, words_of
from aot.cuda.emit.source import signature_type
from aot.cuda.nodes import Descriptor
from aot.cuda.routes import Dispatch, Launch, Route, Wanted
from aot.cuda.toolchain.compile import Compiler, TritonInput, capability
from aot.errors import AuthorError, Origin
from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, TRUE, Expr, all_of, cast, index_value, within
from aot.ir.index import ONE, Index, product, total
from aot.ir.kernel import ExternalCall
from aot.ir.launch import Candidate, Described, Pointer, TritonLaunch
from aot.store.cache import digest

_ALIGNMENT = 16
_FIRST_WITH_DESCRIPTORS = 90
_POINTER_TYPES = {DType.float8_e4m3fn: "*fp8e4nv", DType.float8_e5m2: "*fp8e5", DType.bool: "*i1"}


@dataclass(frozen=True)
class AuthoredSource:
    kernel: str
    source_hash: str
    # Each one's name, Triton type, and what it is a multiple of, or 0.
    parameters: tuple[tuple[str, str, int], ...]
    constants: tuple[tuple[str, object], ...]
    options: tuple[tuple[str, object], ...]
    # Compiled for this very GPU, so that tl.dot gets its matrix instructions.
    target: str
    nan_padded: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return str(_jit_function(self.kernel).__name__)

    def text(self) -> str:
        return str(_jit_function(self.kernel).src)

    def triton_input(self) -> TritonInput:
        function = _jit_function(self.kernel)
        constants, options = dict(self.constants), dict(self.options)
        how = options, self.target, True, self.nan_padded
        return TritonInput(function, self.parameters, constants, *how)


def _jit_function(reference: str) -> Any:
    from triton.runtime import JITFunction

    kernel = pkgutil.resolve_name(reference)
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    return kernel


class AuthoredDispatch(Dispatch):
    def __init__(self, position: int, call: ExternalCall, launch: TritonLaunch) -> None:
        self.position = position
        self.reads, self.writes = call.reads, call.writes
        self._call = call
        self._launch = launch
        self._configs = {_config_text(candidate): candidate for candidate in launch.candidates}
        # By target: the routes of the first config that compiles, and why the first does not.
        self._usable: dict[str, Sequence[Route]] = {}
        self._problems: dict[str, str] = {}

    @property
    def key(self) -> str:
        dtypes = (str(x.dtype) for x in (*self._call.reads, *self._call.writes))
        return digest(self._launch.source_hash, *dtypes, *self._configs)[:16]

    @property
    def shape(self) -> tuple[Index, Index]:
        """The elements that it may write, and read."""
        writes, reads = self._call.writes, self._call.reads
        return total(product(x.shape) for x in writes), total(product(x.shape) for x in reads)

    def default_routes(self, compiler: Compiler, wanted: Wanted = bool) -> Iterator[Route]:
        for target in compiler.targets:
            if not self.refusal(target, compiler):
                yield from filter(wanted, self._usable[target])

    def refusal(self, target: str, compiler: Compiler) -> AuthorError | None:
        """Why none of its configs compiles for the target, if none does."""
        if target not in self._usable and target not in self._problems:
            self._find_usable(target, compiler)
        if target in self._usable:
            return None
        cause = f"{self._launch.kernel} does not compile for {target}: {self._problems[target]}"
        way_out = "Mend it, add a smaller config, or add a GPU that can run it to `cuda`."
        return AuthorError(cause, way_out, self._origin)

    def _find_usable(self, target: str, compiler: Compiler) -> None:
        for config in self._configs:
            routes = self.routes(config, TRUE, target)
            try:
                for route in routes:
                    compiler.compile(route.launches[0].source, target)
            except AuthorError as error:
                self._problems.setdefault(target, error.cause)
            else:
                self._usable[target] = routes
                return

    @functools.cached_property
    def _origin(self) -> Origin:
        code = _jit_function(self._launch.kernel).fn.__code__
        return Origin(code.co_filename, code.co_firstlineno)

    def candidates(self, rows: int, length: int) -> list[str]:
        return list(self._configs)

    def routes(self, schedule: str, when: Expr, target: str) -> list[Route]:
        """One for calls whose arrays and row lengths are all aligned, and one for the others."""
        launches = (self._launched(self._configs[schedule], target, x) for x in (True, False))
        return [Route(schedule, (x,), when, when & x.condition) for x in launches]

    def _launched(self, config: Candidate, target: str, is_aligned: bool) -> Launch:
        declared = {x.name: x.annotation_type for x in _jit_function(self._launch.kernel).params}
        constants = dict(config.constants)
        parameters, limits, multiples, aligned = [], [], {}, {}
        arguments: list[Argument] = []
        for name, value in config.arguments:
            if value is ONE and not declared[name]:
                constants[name] = 1
                continue
            if isinstance(value, Described):
                described = self._descriptor(value)
                array = described.buffer
                aligned[array] = multiples[described.start * array.dtype.itemsize] = _ALIGNMENT
                element = _POINTER_TYPES.get(array.dtype, signature_type(array)).removeprefix("*")
                parameters.append((name, f"tensordesc<{element}{list(value.tile)}>", 0))
                arguments += _descriptor_arguments(described, target)
                continue
            argument = self._argument(name, value, declared[name])
            kind, hinted = declared[name] or signature_type(argument), False
            if isinstance(argument, Offset):
                array, offset = argument.buffer, argument.elements * argument.buffer.dtype.itemsize
                kind = _POINTER_TYPES.get(array.dtype, signature_type(array))
                if hinted := is_aligned and _may_be_aligned(offset):
                    aligned[array] = multiples[offset] = _ALIGNMENT
            elif isinstance(argument, Integer):
                if argument.bits == 32:
                    limits.append(within(argument.index, -(2**31), 2**31))
                if hinted := is_aligned and self._shapes_rows(argument.index):
                    multiples[argument.index] = _ALIGNMENT
            parameters.append((name, kind, _ALIGNMENT * hinted))
            arguments.append(argument)
        source = AuthoredSource(
            self._launch.kernel,
            self._launch.source_hash,
            tuple(parameters),
            tuple(constants.items()),
            config.options,
            target,
            tuple(x for x, y in config.arguments if isinstance(y, Described) and y.pads_with_nan),
        )
        needs = all_of(*limits), multiples, aligned
        return Launch(source, tuple(arguments), config.grid, *needs, target)

    def _descriptor(self, given: Described) -> Descriptor:
        buffer = (self._call.writes if given.base.is_written else self._call.reads)[
            given.base.position
        ]
        return Descriptor(buffer, given.base.offset, *given.fields[1:])

    def _argument(self, name: str, value: Pointer | Index | Expr, declared: str) -> Argument:
        if isinstance(value, Pointer):
            buffers = self._call.writes if value.is_written else self._call.reads
            return Offset(buffers[value.position], value.offset)
        if isinstance(value, Index) and declared.startswith(("fp", "bf")):
            value = index_value(value, DType.float64)
        if isinstance(value, Index):
            is_wide = declared in ("i64", "u64") or abs(value.constant or 0) >= 2**31
            return Integer(value, 64 if is_wide else 32)
        if not is_computable(value) or declared in ("fp16", "bf16"):
            cause = f"the host cannot work out the argument {name} of {self._launch.kernel}"
            way_out = "Pass the plain scalars, and compute it in the kernel."
            raise AuthorError(cause, way_out, self._origin)
        if value.dtype is DType.bool:
            return Flag(value)
        return cast(value, DType.float64 if declared == "fp64" else DType.float32)

    def _shapes_rows(self, index: Index) -> bool:
        """Whether vectors may hang on its being aligned. A count of rows is left free."""
        arrays = (*self._call.reads, *self._call.writes)
        row_sizes = {size for array in arrays for last in array.shape[-1:] for size in last.free}
        return _may_be_aligned(index) and not (index.free and index.free.isdisjoint(row_sizes))


def _descriptor_arguments(descriptor: Descriptor, target: str) -> list[Argument]:
    """For a GPU with no copy engine, Triton takes a descriptor apart into plain parameters."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    if capability(target) >= _FIRST_WITH_DESCRIPTORS:
        return [descriptor]
    pointer, *layout = words_of([descriptor])
    flags = [Flag(TRUE if descriptor.pads_with_nan else FALSE)]
    flags += [Flag(FALSE)] * ("round_f32_to_tf32" in TensorDescriptor.__dataclass_fields__)
    return [pointer, *layout, *flags, *layout]


def _may_be_aligned(index: Index) -> bool:
    return all(atoms or factor % _ALIGNMENT == 0 for atoms, factor in index.terms)


def _config_text(config: Candidate) -> str:
    settings = (*config.constants, *config.options)
    return (
        " ".join(f"{name}={value}" for name, value in settings if value is not None) or "as written"
    )
