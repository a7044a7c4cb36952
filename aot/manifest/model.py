"""A project's declarations, as the later stages see them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from aot.errors import Origin
from aot.ir.dtypes import DType
from aot.ir.expr import Expr
from aot.ir.index import Index, Size

# Beside pyproject.toml, from `aot tune`.
TUNING_FILE = "aot-tuning.json"
SEED = "seed"
# The room for each size that depends on data and has no bound.
CAPACITY = Size("capacity")


class DataSizes(IntEnum):
    """What an op does about sizes that depend on data. Each level includes those before it."""

    NONE = 0
    # The rows that a mask picks are moved together.
    COMPACTED = 1
    # Its last result is a report on them, which callers do not see.
    REPORTED = 2
    # It takes CAPACITY.
    UNBOUNDED = 3


@dataclass(frozen=True)
class Dimension:
    """An extent, over `Size`s. A `...` is `aot.ir.tensor.LEADING`."""

    extent: Index
    may_broadcast: bool = False


@dataclass(frozen=True)
class ArrayType:
    # A dtype, or the name of a dtype variable.
    dtype: DType | str
    dimensions: tuple[Dimension, ...]
    written: bool = False
    optional: bool = False


@dataclass(frozen=True)
class ScalarType:
    kind: type[float] | type[int] | type[bool]
    # The `W` of `int=W`.
    size: Size | None = None
    optional: bool = False


@dataclass(frozen=True)
class Requirement:
    text: str
    condition: Expr


@dataclass(frozen=True)
class Extern:
    """A custom op, bound to the author's C++."""

    name: str
    symbol: str
    sources: tuple[Path, ...]
    libraries: tuple[str, ...] = ()
    include_dirs: tuple[Path, ...] = ()
    library_dirs: tuple[Path, ...] = ()
    origin: Origin | None = None


@dataclass(frozen=True)
class OpDeclaration:
    name: str
    origin: Origin
    function: str
    args: Mapping[str, ArrayType | ScalarType]
    # Every combination of the dtype variables to build; one empty table if there are none.
    dtypes: tuple[Mapping[str, DType], ...] = ({},)
    # Each constant's values. The caller picks by keyword where there are several.
    constants: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    require: tuple[Requirement, ...] = ()
    sizes: tuple[Mapping[str, int], ...] = ()
    # Half-open bounds for each argument, or the `module:attribute` that makes the arguments.
    samples: Mapping[str, tuple[Index | float, Index | float]] | str = field(default_factory=dict)
    # `True` for every floating-point array that is not written.
    backward: bool | tuple[str, ...] = False
    cuda_function: str | None = None
    # The check against eager also passes errors up to this share of a result's size.
    tolerance: float = 0.0
    verify: bool = True
    # "numpy" gives the Python function the habits of a generalized ufunc.
    style: str | None = None
    # The trace sets these. `added` has the last of `args`, which the function is not given.
    added: tuple[str, ...] = ()
    data_sizes: DataSizes = DataSizes.NONE

    @property
    def is_seeded(self) -> bool:
        return SEED in self.added

    @property
    def reports_extents(self) -> bool:
        return self.data_sizes >= DataSizes.REPORTED

    # "tf32" lets a GPU round the factors of float32 products to TF32.
    precision: str | None = None


@dataclass(frozen=True)
class WeightsDeclaration:
    """The module whose state_dict names the weights that `load` replaces."""

    module: str
    # Whether the package holds the module's own values.
    embed: bool
    origin: Origin


@dataclass(frozen=True)
class Project:
    root: Path
    module: str
    name: str
    # Where the functions are imported from.
    path: Path
    cpu: tuple[str, ...]
    cuda: tuple[str, ...]
    ops: Mapping[str, OpDeclaration]
    externs: Mapping[str, Extern] = field(default_factory=dict)
    weights: WeightsDeclaration | None = None
