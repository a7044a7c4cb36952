"""The primitive operations on values."""

from enum import Enum, auto


class Op(Enum):
    # Integers wrap. Booleans take only the bitwise operations, EQ, NE and SELECT.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    # On integers these truncate, and the divisor is never 0, nor -1 under the lowest value.
    DIV = auto()
    REM = auto()
    NEG = auto()
    ABS = auto()
    # NaN wins. Between 0.0 and -0.0, either may.
    MIN = auto()
    MAX = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    # The count is always in [0, bits).
    SHL = auto()
    SHR = auto()
    EQ = auto()
    NE = auto()
    LT = auto()
    LE = auto()
    SELECT = auto()

    # The rest take float32 or float64. These are correctly rounded:
    FMA = auto()  # or rounded twice, on a target with no such instruction
    SQRT = auto()
    COPYSIGN = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    RINT = auto()

    # And these are within their ULP limits:
    RSQRT = auto()
    EXP = auto()
    EXP2 = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG2 = auto()
    LOG10 = auto()
    LOG1P = auto()
    POW = auto()
    HYPOT = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    ATAN2 = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    ERF = auto()
    ERFC = auto()
    LGAMMA = auto()

    __hash__ = object.__hash__  # as in DType

    def __str__(self) -> str:
        return self.name.lower()


COMPARISONS = frozenset([Op.EQ, Op.NE, Op.LT, Op.LE])
MATH_FUNCTIONS = frozenset(op for op in Op if op.value >= Op.RSQRT.value)
