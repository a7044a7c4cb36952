"""The package's constants, each once: their table, and the file that holds their data."""

import hashlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass

from aot.emit.cxx import Unit, string
from aot.host.statics import Statics, braces, dtype_text
from aot.ir.derived import Derived, rebound
from aot.ir.expr import Tensor
from aot.ir.index import evaluate, product
from aot.ir.tensor import Buffer
from aot.ir.weights import Weight
from aot.manifest.model import Project
from aot.runtime.sources import DATA_SUFFIX

DATA_FORMAT = 1
_MAGIC = b"aotwheel weights"
# The magic, the format, the file's size and a hash of its contents.
_HEADER = struct.Struct("<16sQQ32s")
_ALIGNMENT = 64


@dataclass(frozen=True)
class DataFile:
    """It lies beside the library, whose tables have the offsets."""

    name: str
    # To write one after another.
    parts: tuple[bytes | memoryview, ...]


class Constants:
    def __init__(self, project: Project, recipes: Mapping[Tensor, Unit], statics: Statics) -> None:
        self._file_name = f"lib{project.name}{DATA_SUFFIX}"
        self._declared = project.weights
        self._recipes = recipes
        self._statics = statics
        # The rows of the runtime's table, and their positions. Inputs come before what they make.
        self._rows: dict[str, int] = {}
        self._stored: dict[str, tuple[int, memoryview]] = {}
        self._file_bytes = _HEADER.size
        self._replaceable: dict[tuple[str, ...], tuple[int, Buffer]] = {}
        self._executables: dict[str, int] = {}

    def executable(self, unit: Unit, weights: Mapping[Buffer, Weight]) -> str:
        """The runtime's `Executable`: the code, with the constants that it reads."""
        constants = [self._position(buffer, weights) for buffer in unit.constants]
        listed = self._statics.list("int", constants)
        number = self._executables.setdefault(listed, len(self._executables))
        return braces(f"&{unit.symbol}", listed, number, sum(map(_bytes, unit.constants)))

    def table(self) -> str:
        """The runtime's `Constants`, once every executable has been asked for."""
        names = sorted(
            (name.encode(), position, precedence)
            for tied, (position, _) in self._replaceable.items()
            for precedence, name in enumerate(tied, 1)
        )
        return braces(
            self._statics.list("Constant", self._rows),
            len(self._executables),
            string(self._file_name) if self._stored else None,
            string(self._header()),
            "&checkpoint_loader" if self._declared else None,
            self._statics.list("Weight", map(self._weight, self._replaceable)),
            self._statics.list("WeightName", (braces(string(x), *rest) for x, *rest in names)),
        )

    def data_file(self) -> DataFile | None:
        parts: list[bytes | memoryview] = [self._header()]
        for _, data in self._stored.values():
            parts += [data, bytes(-len(data) % _ALIGNMENT)]
        return DataFile(self._file_name, tuple(parts)) if self._stored else None

    def _header(self) -> bytes:
        contents = hashlib.sha256(" ".join(self._stored).encode()).digest()
        return _HEADER.pack(_MAGIC, DATA_FORMAT, self._file_bytes, contents)

    def _position(self, buffer: Buffer, weights: Mapping[Buffer, Weight]) -> int:
        if isinstance(buffer, Derived):
            unit = self._recipes[buffer.recipe]
            inputs = [self._position(rebound(x, buffer.operands), weights) for x in unit.constants]
            listed = self._statics.list("int", inputs)
            row = braces(_bytes(buffer), -1, -1, f"&{unit.symbol}", listed)
        else:
            weight, number = weights[buffer], -1
            if weight.names:
                entry = len(self._replaceable), buffer
                number, _ = self._replaceable.setdefault(weight.names, entry)
            row = braces(_bytes(buffer), self._offset(weight), number, None, "{}")
        return self._rows.setdefault(row, len(self._rows))

    def _weight(self, names: tuple[str, ...]) -> str:
        _, buffer = self._replaceable[names]
        return braces(
            self._statics.list("const char*", map(string, names)),
            dtype_text(buffer.dtype),
            self._statics.list("int64_t", (extent.constant for extent in buffer.shape)),
        )

    def _offset(self, weight: Weight) -> int:
        if weight.names and self._declared and not self._declared.embed:
            return -1
        if weight.digest not in self._stored:
            self._stored[weight.digest] = self._file_bytes, weight.data
            self._file_bytes += len(weight.data) + -len(weight.data) % _ALIGNMENT
        return self._stored[weight.digest][0]


def _bytes(buffer: Buffer) -> int:
    return evaluate(product(buffer.shape), {}) * buffer.dtype.itemsize
