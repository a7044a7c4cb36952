"""`F.grid_sample`. Places are found by eager's own steps, as one bit of them can pick a pixel."""

from dataclasses import dataclass

from aot.ir.dtypes import DType
from aot.ir.expr import Expr, apply, at_least, cast, select
from aot.ir.index import Index
from aot.ir.ops import Op
from aot.trace.dtypes import Scalar, convert
from aot.trace.rules.build import index_if_inside
from aot.trace.rules.layers.resampling import tap_weights, weighted_sum
from aot.trace.rules.pointwise.arithmetic import multiply_add
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.maps import Position
from aot.trace.tensors.view import View, generate

# As torch numbers them.
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)

# A pixel's index along one side, and whether the image has it.
Pixel = tuple[Index, Expr]


@dataclass(frozen=True)
class _Side:
    extent: Index
    dtype: DType
    padding: int
    aligns_corners: bool

    def place(self, coordinate: Expr) -> Expr:
        """From [-1, 1] to pixels."""
        moved, scale = self._rounded(coordinate + 1), self._span / 2
        if self.aligns_corners:
            return self._rounded(moved * scale)
        return self._multiply_add(moved, scale, -0.5)

    def padded(self, place: Expr) -> Expr:
        if self.padding == _REFLECTION:
            low, period = 0.0 if self.aligns_corners else -0.5, self._rounded(self._span * 2)
            far = abs(self._rounded(place - low))
            rest = self._multiply_add(-apply(Op.TRUNC, self._rounded(far / period)), period, far)
            place = self._rounded(apply(Op.MIN, rest, self._rounded(period - rest)) + low)
        if self.padding == _ZEROS:
            return place
        return apply(Op.MIN, select(place > 0, place, 0), self._rounded(self.extent - 1))

    def pixel(self, whole: Expr, offset: int = 0) -> Pixel:
        if self.dtype.is_narrow_float:  # eager counts these in an int16, which wraps
            at = cast(convert(select(abs(whole) < 2.0**31, whole, 0), DType.int16), DType.int64)
        else:
            at = cast(select(abs(whole) < 2.0**62, whole, -2), DType.int64)
        return index_if_inside(at + offset, self.extent)

    def taps(self, coordinate: Expr, is_cubic: bool) -> list[tuple[Pixel, Expr]]:
        """The pixels around a coordinate, with their weights."""
        place = self.place(coordinate) if is_cubic else self.padded(self.place(coordinate))
        below = apply(Op.FLOOR, place)

        def pixel(tap: int) -> Pixel:
            if is_cubic:
                return self.pixel(self.padded(self._rounded(below + tap)))
            return self.pixel(below, tap)

        weights = tap_weights(self._rounded(place - below), is_cubic)
        return [(pixel(tap), weight) for tap, weight in weights.items()]

    @property
    def _span(self) -> Expr:
        return self._rounded(self.extent - 1 if self.aligns_corners else self.extent)

    def _rounded(self, value: Scalar) -> Expr:
        return convert(value, self.dtype)

    def _multiply_add(self, a: Expr, b: Expr, c: Expr | float) -> Expr:
        if self.dtype.is_narrow_float:
            return self._rounded(self._rounded(a * b) + c)
        return multiply_add(a, b, c)


@rule("grid_sampler_2d")
def _grid_sample(
    step: Step, x: View, grid: View, mode: int, padding: int, aligns_corners: bool
) -> View:
    step.path.require_equal([grid.shape[0], grid.shape[3]], [x.shape[0], 2])
    step.path.require(*(at_least(extent, 1) for extent in x.shape[2:]))
    height, width = (_Side(n, step.dtype, padding, aligns_corners) for n in x.shape[2:])

    def at(index: Position) -> Expr:
        image, channel, *point = index
        across, down = (grid.load((image, *point, n)) for n in (0, 1))

        def read(row: Pixel, column: Pixel) -> Expr:
            inside = row[1] & column[1]
            return select(inside, x.load((image, channel, row[0], column[0]), inside), 0)

        if mode == _NEAREST:
            return read(_nearest(height, down), _nearest(width, across))
        rows, columns = height.taps(down, mode == _BICUBIC), width.taps(across, mode == _BICUBIC)
        if mode == _BILINEAR:
            return weighted_sum((a * b, read(y, z)) for y, a in rows for z, b in columns)
        return weighted_sum((a, weighted_sum((b, read(y, z)) for z, b in columns)) for y, a in rows)

    result = generate((*x.shape[:2], *grid.shape[1:3]), at)
    return result.typed(step.dtype) if mode == _NEAREST else result


def _nearest(side: _Side, coordinate: Expr) -> Pixel:
    return side.pixel(apply(Op.RINT, side.padded(side.place(coordinate))))
