"""Element types."""

from enum import Enum


class Kind(Enum):
    BOOL = "bool"
    SIGNED = "signed"
    UNSIGNED = "unsigned"
    FLOAT = "float"


class DType(Enum):
    """Named as in torch. `uint64` is the compiler's own, for bit patterns."""

    bool = (Kind.BOOL, 1, "bool")
    int8 = (Kind.SIGNED, 1, "int8")
    int16 = (Kind.SIGNED, 2, "int16")
    int32 = (Kind.SIGNED, 4, "int32")
    int64 = (Kind.SIGNED, 8, "int64")
    uint8 = (Kind.UNSIGNED, 1, "uint8")
    uint16 = (Kind.UNSIGNED, 2, "uint16")
    uint32 = (Kind.UNSIGNED, 4, "uint32")
    uint64 = (Kind.UNSIGNED, 8, "uint64")
    float8_e4m3fn = (Kind.FLOAT, 1, "float8_e4m3fn")
    float8_e5m2 = (Kind.FLOAT, 1, "float8_e5m2")
    float16 = (Kind.FLOAT, 2, "float16")
    bfloat16 = (Kind.FLOAT, 2, "bfloat16")
    float32 = (Kind.FLOAT, 4, "float32")
    float64 = (Kind.FLOAT, 8, "float64")

    def __init__(self, kind: Kind, itemsize: int, _name: str) -> None:
        self.kind = kind
        self.itemsize = itemsize
        self.bits = 8 * itemsize
        self.is_float = kind is Kind.FLOAT
        self.is_integer = kind in (Kind.SIGNED, Kind.UNSIGNED)
        # Narrow floats are only loaded, selected, cast and stored; arithmetic is in float32.
        self.is_narrow_float = self.is_float and itemsize < 4

    # Nodes are looked up by their fields, and an enum's own hash runs in Python.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.name

    @property
    def widened(self) -> "DType":
        """The dtype that arithmetic on this one runs in."""
        return DType.float32 if self.is_narrow_float else self

    @property
    def lowest(self) -> float:
        if self.is_float:
            return float("-inf")
        return -(1 << self.bits - 1) if self.kind is Kind.SIGNED else 0

    @property
    def highest(self) -> float:
        if self.is_float:
            return float("inf")
        return 1 if self is DType.bool else self.lowest + (1 << self.bits) - 1


def signed(itemsize: int) -> DType:
    return DType[f"int{8 * itemsize}"]


def unsigned(itemsize: int) -> DType:
    return DType[f"uint{8 * itemsize}"]
