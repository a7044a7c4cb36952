"""Sorting, as callees of a `Call`. Each works on the rows along its operand's last dimension.

Only a run of ranks is wanted, all of which exist. The second operand has the first of them for
each row, as an int64.
"""

from typing import ClassVar

from aot.ir.index import Index
from aot.ir.node import Node

# A position and a sign share 32 bits.
LONGEST_ROW = 2**31 - 1


class Sorting(Node):
    closed: ClassVar[bool] = True


class Ranking(Sorting):
    """What a trace holds. Its outputs have just the wanted ranks: their values and positions.

    NaN is the largest value, and equal ones keep their order.
    """

    descending: bool
    # Whether that order must show in the values too, where 0.0 and -0.0 are equal.
    orders_zeros: bool


class KeySort(Sorting):
    """What a plan holds. It sorts int32 or int64 in place, from rank 0 if it has one operand.

    It leaves the wanted ranks in their places, and the rest of a row unspecified.
    """

    count: Index
