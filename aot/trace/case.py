"""A function, and all that is fixed about a call of it but its sizes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from aot.ir.dtypes import DType
from aot.ir.index import Index
from aot.ir.tensor import LEADING, Buffer, Program, Role
from aot.manifest.model import ArrayType, OpDeclaration, ScalarType
from aot.trace.functions import Function
from aot.trace.weights import Weights


@dataclass(frozen=True)
class Case:
    declaration: OpDeclaration
    function: Function
    externs: Collection[str]
    dtypes: Mapping[str, DType]
    choices: Mapping[str, object]
    # The optional arguments, and the cotangents, that are None.
    absent: frozenset[str]
    # An example of each run-time float.
    reals: Mapping[str, float]
    weights: Weights
    # If there are any, the run gives these arguments' gradients in place of the results.
    differentiated: tuple[str, ...] = ()
    # The arguments that require a gradient, if they are not just those.
    requiring_grad: frozenset[str] | None = None
    # Whether the function is a `cuda_function`.
    launches_kernels: bool = False
    # For one that is: those of the GPUs that are built for, such as 90.
    capabilities: Sequence[int] = ()
    # Whether it takes gradients itself, and so is run under autograd.
    uses_autograd: bool = False
    # Whether each comparison of sizes in the author's code is a branch, and so gives a real bool.
    has_plain_bools: bool = True
    # Whether the declaration is that of one form, with no `...` and no `B|1`.
    is_spelled_out: bool = False

    @property
    def present(self) -> dict[str, ArrayType | ScalarType]:
        return {name: x for name, x in self.declaration.args.items() if name not in self.absent}

    @property
    def gradients(self) -> list[str]:
        """The arguments that the results are the gradients of."""
        return [name for name in self.differentiated if name not in self.absent]

    def requires_grad(self, name: str) -> bool:
        return name in (self.differentiated if self.requiring_grad is None else self.requiring_grad)

    def undeclared(self, program: Program) -> list[Buffer]:
        """Its cotangents and results."""
        arrays = [x for x in program.interface.arrays if x.role is not Role.CONSTANT]
        return [x for x in arrays if x.role is Role.RESULT or x.name not in self.present]

    def buffer(self, name: str, declared: ArrayType) -> Buffer:
        dtype = self.dtypes[declared.dtype] if isinstance(declared.dtype, str) else declared.dtype
        shape = tuple(dimension.extent for dimension in declared.dimensions)
        return Buffer(dtype, shape, name, Role.ARGUMENT, leading_dim(shape))


def leading_dim(shape: Sequence[Index]) -> int | None:
    return next((dim for dim, extent in enumerate(shape) if extent.atom is LEADING), None)
