"""An op's tables, as runtime/table.h lays them out."""

from collections.abc import Iterable, Iterator, Mapping

from aot.cpu.transposed import transposable_arrays
from aot.emit import cxx
from aot.emit.cxx import string
from aot.errors import AuthorError
from aot.host.constants import Constants
from aot.host.model import CompiledVariant
from aot.host.refusals import bad_indices, needs
from aot.host.signature import Kind, Parameter, Shape, Signature, dimension_text
from aot.host.statics import Statics, braces, dtype_text
from aot.ir.control.recurrence import has_loops
from aot.ir.expr import TRUE, Expr, at_least, same_index
from aot.ir.index import Index, Size, Symbol, product, total
from aot.ir.kernel import ExternalCall, Plan
from aot.ir.launch import CPU_TARGET, GPU_PROPERTIES, GPU_TARGET
from aot.ir.node import Node
from aot.ir.printer import index_text
from aot.ir.tensor import LEADING, LEADING_PARTS, Buffer, Role
from aot.ir.weights import Weight
from aot.manifest.forms import LEADING_EXTENTS, LEADING_RANK, broadcast_dimensions, given_extent
from aot.manifest.model import Dimension
from aot.manifest.targets import CPU_TIERS
from aot.passes.separable import pieces_of, separable_sizes
from aot.trace.model import Returns, Variant
from aot.trace.sizes.conditions import any_of

# The runtime's limits.
MAX_OPERANDS = 250
MAX_INTEGERS = 64
MAX_FRAME_RANK = 12
_OF_THE_GPU = -2  # in the place of a Reading's operand


class OpTable:
    def __init__(self, signature: Signature, statics: Statics, constants: Constants) -> None:
        self._constants = constants
        self._signature = signature
        self._statics = statics
        self._slots: dict[str, int] = {}
        for symbol in (LEADING, *LEADING_PARTS):
            self._slot(symbol)
        self._rivals: dict[tuple[str, ...], list[Variant]] = {}
        for variant in signature.traced.variants:
            self._rivals.setdefault(self._arguments_key(variant), []).append(variant)

    def pointer(self) -> str:
        """Define the `Op`, and return its address."""
        signature, statics = self._signature, self._statics
        traced = signature.traced
        pairs = list(zip(traced.variants, signature.compiled.variants, strict=True))
        variants = [entry for pair in pairs for entry in self._entries(*pair)]
        operands = [*map(self._parameter, signature.parameters), *self._results()]
        requirements = [
            braces(string(need.text), self._bits(need.condition.free), self._holds(need.condition))
            for need in (signature.forward or signature).traced.declaration.require
        ]
        readings = self._readings()
        self._limit(len(operands), MAX_OPERANDS, "arguments and results")
        self._limit(len(self._slots) - 4, MAX_INTEGERS - 4, "sizes and integer arguments")
        builds = [x for _, built in pairs for x in (built, built.spare) if x]
        plans = [plan for built in builds for plan in (built.plan, built.cuda_plan) if plan]
        return statics.pointer(
            "Op",
            string(signature.name),
            statics.list("Parameter", operands),
            len(signature.parameters),
            traced.returns is Returns.TUPLE,
            statics.list("const char*", map(string, self._slots)),
            statics.list("Reading", readings),
            statics.list("Requirement", requirements),
            statics.list("Variant", variants),
            max(sum(x.role is not Role.CONSTANT for x in plan.interface.arrays) for plan in plans),
            signature.has_report,
        )

    def _readings(self) -> list[str]:
        """For the symbols of a call's form, and of its GPU, that some variant has used."""
        names = [parameter.name for parameter in self._signature.parameters]
        places = {size: (-1, dim) for dim, size in enumerate((LEADING_RANK, *LEADING_EXTENTS), -1)}
        for name, dim in broadcast_dimensions(self._signature.traced.declaration.args):
            places[given_extent(name, dim)] = names.index(name), dim
        places |= {GPU_TARGET: (_OF_THE_GPU, 0)}
        places |= {x.size: (_OF_THE_GPU, x.attribute) for x in GPU_PROPERTIES}
        return [braces(self._slot(x), *places[x]) for x in places if x.name in self._slots]

    def _range(self, integer: Index) -> str:
        fits = f"!Exact({cxx.index_text(integer, self._exact)}).overflowed()"
        text = string(f"{index_text(integer)} to fit int64")
        return braces(text, self._bits(integer.free), self._statics.function("bool", fits))

    def _limit(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise AuthorError(
                f"`{self._signature.name}` has {count} {what}, past the limit of {limit}",
                "Merge some, or split the op.",
                self._signature.traced.declaration.origin,
            )

    def _slot(self, symbol: Symbol) -> int:
        return self._slots.setdefault(symbol.name, len(self._slots))

    def _slots_of(self, symbols: Iterable[Node]) -> list[int]:
        return [self._slot(symbol) for symbol in _by_name(symbols)]

    def _bits(self, symbols: Iterable[Node]) -> str:
        return f"{sum(1 << slot for slot in self._slots_of(symbols)):#x}u"

    def _exact(self, symbol: Symbol) -> str:
        return f"Exact(integers[{self._slot(symbol)}])"

    def _formula(self, index: Index) -> str:
        value = f"Exact({cxx.index_text(index, self._exact)}).value"
        return self._statics.function("int64_t", value)

    def _holds(self, condition: Expr) -> str:
        return self._statics.function("bool", cxx.condition_text(condition, self._exact))

    def _parameter(self, parameter: Parameter) -> str:
        return braces(
            string(parameter.name),
            f"Kind::{parameter.kind.value}",
            parameter.optional,
            parameter.written,
            self._slot(parameter.symbol) if parameter.symbol else -1,
            isinstance(parameter.symbol, Size),
            len(parameter.choices),
        )

    def _results(self) -> list[str]:
        several = self._signature.traced.returns is Returns.TUPLE
        names = [f"out[{at}]" if several else "out" for at in range(self._signature.result_count)]
        names += ["the report of sizes"] * self._signature.has_report
        return [self._parameter(Parameter(name, Kind.ARRAY, written=True)) for name in names]

    def _dimension(self, dimension: Dimension, binds: bool) -> str:
        extent = dimension.extent
        text = string(dimension_text(Dimension(extent)))
        if extent.constant is not None:
            return braces(text, -1, 0, extent.constant, None, "{}", dimension.may_broadcast)
        solutions = []
        fields: tuple[object, ...]
        for size in _by_name(extent.free) if binds else ():
            parts = extent.linear_in(size)
            if parts is None or any(size in part.free for part in parts):
                continue
            if not isinstance(size, Size) or size is LEADING:
                continue
            scale, offset = (part.constant for part in parts)
            if scale is not None and offset is not None:
                fields = (self._slot(size), scale, offset, None, "{}")
                return braces(text, *fields, dimension.may_broadcast)
            needs = self._bits(extent.free - {size})
            solutions.append(braces(self._slot(size), needs, *map(self._formula, parts)))
        fields = (-1, 0, 0, self._formula(extent), self._statics.list("Solution", solutions))
        return braces(text, *fields, dimension.may_broadcast)

    def _shape(self, array: Buffer) -> str:
        shape: Shape = self._signature.shape(array)
        rank = len(shape.dimensions)
        self._limit(
            rank + 2 * (shape.leading is not None), MAX_FRAME_RANK, "dimensions in an array"
        )
        binds = array.role is Role.ARGUMENT
        dimensions = [self._dimension(dimension, binds) for dimension in shape.dimensions]
        return self._statics.pointer(
            "Shape",
            rank,
            -1 if shape.leading is None else shape.leading,
            self._statics.array("Dimension", dimensions),
            binds and any(len(dimension.extent.free) > 1 for dimension in shape.dimensions),
        )

    def _key(self, variant: Variant) -> list[str]:
        key = []
        parameters = self._signature.parameters
        for at, array in enumerate(self._signature.operands(variant)):
            if array is not None:
                key.append(f"uint8_t({dtype_text(array.dtype)})")
            elif at < len(parameters) and parameters[at].kind is not Kind.ARRAY:
                choice = self._signature.choice(parameters[at], variant)
                key.append("kAbsent" if choice is None else str(choice))
            else:
                key.append("kAbsent")
        return key

    def _refusal(self, variant: Variant) -> str | None:
        """For the last variant of some arguments: why a call may fit none of them."""
        rivals = self._rivals[self._arguments_key(variant)]
        if variant.applies is TRUE or rivals[-1] is not variant:
            return None
        indices = [
            braces(
                self._holds(bad.condition),
                string(index_text(bad.index)),
                self._formula(bad.index),
                self._formula(bad.extent),
                # An index that is just an argument is shown once.
                self._bits(bad.extent.free | bad.index.free - {bad.index.atom}),
            )
            for bad in bad_indices(rivals)
        ]
        conditions = [
            braces(string(need.text), self._bits(need.symbols), self._holds(need.condition))
            for need in needs(rivals)
        ]
        lists = (
            self._statics.list("BadIndex", indices),
            self._statics.list("Requirement", conditions),
        )
        return self._statics.pointer("Refusal", *lists)

    def _arguments_key(self, variant: Variant) -> tuple[str, ...]:
        return tuple(self._key(variant)[: len(self._signature.parameters)])

    def _entries(self, variant: Variant, compiled: CompiledVariant) -> Iterator[str]:
        constants = (variant.cuda_program or variant.program).constants
        if not compiled.spare:
            yield self._variant(variant, compiled, variant.gpus, constants)
            return
        has_kernels = any_of(*(same_index(GPU_TARGET, x) for x in compiled.capabilities))
        yield self._variant(variant, compiled, variant.gpus & has_kernels, constants)
        yield self._variant(variant, compiled.spare, variant.gpus, variant.program.constants)

    def _variant(
        self,
        variant: Variant,
        compiled: CompiledVariant,
        gpus: Expr,
        gpu_constants: Mapping[Buffer, Weight],
    ) -> str:
        applies, ranges = variant.applies, (*variant.checked_integers, *variant.checked_on_gpu)
        if gpus is not TRUE:
            applies &= any_of(at_least(CPU_TARGET, GPU_TARGET), gpus)
        arrays = self._signature.operands(variant)
        cpu = gpu = self._binding(compiled.plan, arrays)
        if compiled.cuda_plan:
            gpu = self._binding(compiled.cuda_plan, arrays)
        units = [(compiled.cpu.get(tier), variant.program.constants) for tier in CPU_TIERS]
        units.append((compiled.cuda, gpu_constants))
        return braces(
            self._statics.array("uint8_t", self._key(variant) or ["0"]),
            self._statics.array("const Shape*", (a and self._shape(a) for a in arrays)),
            None if applies is TRUE else self._holds(applies),
            self._refusal(variant),
            self._statics.list("Requirement", map(self._range, ranges)),
            cpu,
            gpu,
            braces(*(self._constants.executable(x, data) if x else "{}" for x, data in units)),
        )

    def _binding(self, plan: Plan, arrays: list[Buffer | None]) -> str:
        statics, interface = self._statics, plan.interface
        named = {parameter.name: at for at, parameter in enumerate(self._signature.parameters)}
        results = (at for at, array in enumerate(arrays) if array and array.role is Role.RESULT)
        operands = {
            array: named[array.name] if array.role is Role.ARGUMENT else next(results)
            for array in interface.arrays
            if array.role is not Role.CONSTANT
        }
        separable, transposable = separable_sizes(plan), transposable_arrays(plan)
        slots = (
            braces(
                at,
                plan.dense_ranks.get(array, 0),
                statics.array("int8_t", [self._slot(x) if x else -1 for x in sizes] or [-1]),
                pieces_of(array, sizes[-1]) if sizes else 1,
                array in transposable,
            )
            for array, at in operands.items()
            for sizes in [separable[array]]
        )
        aliases = sorted((operands[written], operands[other]) for written, other in plan.may_alias)
        temporaries = dict.fromkeys(
            product(array.shape) * array.dtype.itemsize for array in plan.temporaries
        )
        return statics.pointer(
            "Binding",
            statics.list("uint8_t", map(self._slot, interface.integers)),
            statics.list("uint8_t", (named[real.name] for real in interface.reals)),
            statics.list("ArraySlot", slots),
            statics.list("Alias", (braces(*pair) for pair in aliases)),
            self._formula(total(temporaries)) if temporaries else None,
            any(isinstance(x, ExternalCall) and isinstance(x.callee, str) for x in plan.steps),
            len(plan.steps),
            has_loops(plan),
        )


def _by_name(nodes: Iterable[Node]) -> list[Symbol]:
    return sorted((node for node in nodes if isinstance(node, Symbol)), key=lambda s: s.name)
