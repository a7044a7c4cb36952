"""The schedules that products and attention get with no tuning, and the sizes that each is for.

The shapes and thresholds come from timings on an H200.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from aot.cuda.products.attention import Attend
from aot.cuda.products.block import as_plain_load
from aot.cuda.products.chains import Attention
from aot.cuda.products.formats import Format
from aot.cuda.products.matmul import Matmul, Sum
from aot.cuda.products.prepare import image_of
from aot.cuda.products.schedule import Dot, TileSchedule
from aot.cuda.toolchain.compile import PTX
from aot.fuse.products.codes import is_dequantized
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Apply, Checked, Expr, Load, at_least
from aot.ir.index import Index, ceil_divide, points_in
from aot.ir.node import find
from aot.ir.ops import MATH_FUNCTIONS


@dataclass(frozen=True)
class Architecture:
    """A kind of GPU that products are compiled for."""

    # None for the code that runs on all of them.
    name: str | None
    # What one block may have.
    shared_bytes: int


PORTABLE = Architecture(None, 99 << 10)
HOPPER = Architecture("sm_90", 227 << 10)
NATIVE = (HOPPER, Architecture("sm_100", 227 << 10))

# A product of up to so many rows streams its other operand.
FEW_ROWS = 16
# About the blocks that keep a large GPU busy: large ones, and small ones that wait on memory.
LARGE_BLOCKS, SMALL_BLOCKS = 100, 528
# The processors of a large GPU.
_ONE_WAVE = 132
# A sum is split only from this length on.
_LONG_SUM = 2048
# An operand of up to so many elements comes from the cache when it is read again.
_CACHED_ELEMENTS = 1 << 22
# Packing repays its trip through memory once each element meets so many of the other operand.
_REUSES_TO_PACK = 160
# For barriers and for moving the epilogue's values between threads.
_SPARE_SHARED_BYTES = 2 << 10
_LONGEST_HEAD, _FEW_KEYS = 256, 256


@dataclass(frozen=True)
class Choice:
    schedule: TileSchedule
    when: Expr
    target: str | None = None


def architectures_for(targets: Sequence[str]) -> list[Architecture]:
    """If every listed GPU has native code, the PTX makes do with the general schedules."""
    native = [x for x in NATIVE if x.name in targets]
    others = {*targets} - {PTX, *(x.name for x in native)}
    return [*native, *[PORTABLE] * bool(others or not native)]


def tile_count(matmul: Matmul, rows: int, columns: int) -> Index:
    down, across = points_in(matmul.rows), points_in(matmul.columns)
    return points_in(matmul.batch) * ceil_divide(down, rows) * ceil_divide(across, columns)


def default_dots(matmul: Matmul, targets: Sequence[str]) -> Iterator[Choice]:
    """In the order that a call tries them. The last is right for every call."""
    if found := image_of(matmul):
        yield from _convolutions(matmul, found[1], targets)
    else:
        yield from _streamed(matmul, targets)
        for architecture in architectures_for(targets):
            yield from _tiled(matmul, architecture)
        yield from _small(matmul, TRUE, targets)
    yield Choice(Dot(32, 32, 4, 1, depth=32, wide=True), TRUE)


def _accumulators(matmul: Matmul) -> int:
    """The tiles of 32-bit registers that its sums take, as a power of two."""
    form = matmul.format
    count = len(matmul.sums) * (1 + form.adds_outside) * form.total.itemsize // 4
    return 1 << (count - 1).bit_length()


def _parts(form: Format, operands: Sequence[Expr]) -> int:
    return sum(len(form.parts(x)) for x in operands)


def _is_in_parts(matmul: Matmul) -> bool:
    return any(len(matmul.format.parts(x)) > 1 for side in (0, 1) for x in matmul.operands(side))


def _depth(matmul: Matmul) -> int:
    """A step takes 128 bytes of each row."""
    return 32 if _is_in_parts(matmul) else 128 // matmul.format.dtype.itemsize


def _stage_bytes(matmul: Matmul, dot: Dot) -> int:
    form = matmul.format
    down, across = (_parts(form, matmul.operands(side)) for side in (0, 1))
    return (dot.rows * down + dot.columns * across) * dot.depth * form.dtype.itemsize


def _staged(matmul: Matmul, dot: Dot, shared_bytes: int) -> Dot:
    """With as many of its stages as fit."""
    fitting = (shared_bytes - _SPARE_SHARED_BYTES) // _stage_bytes(matmul, dot)
    return replace(dot, stages=max(min(dot.stages, fitting), 2))


def _is_long_and_small(matmul: Matmul, most_tiles: int) -> Expr:
    is_long = at_least(points_in(matmul.summed), _LONG_SUM)
    return is_long & at_least(most_tiles, tile_count(matmul, 64, 64))


def _small(
    matmul: Matmul, when: Expr, targets: Sequence[str], split: bool = False
) -> Iterator[Choice]:
    """Tiles that compute their operands themselves."""
    columns = 64 if _accumulators(matmul) <= 4 else 32
    dot = Dot(64, columns, 4, 3, depth=_depth(matmul), split=split, aligned=True)
    is_in_parts = _is_in_parts(matmul)
    if is_in_parts:
        # Splitting takes the time, and several blocks on a processor hide their loads behind it.
        dot = replace(dot, stages=1)
        if HOPPER.name in targets:
            yield Choice(replace(dot, native=True), when, HOPPER.name)
    yield Choice(dot, when)
    # An element that is loaded by itself takes a register for its address.
    yield Choice(replace(dot, stages=1, depth=16 if is_in_parts else 32, aligned=False), when)


def _streamed(matmul: Matmul, targets: Sequence[str]) -> Iterator[Choice]:
    """For products that memory bounds: a few rows, or a long sum into a small result."""
    rows, columns = points_in(matmul.rows), points_in(matmul.columns)
    has_codes = any(map(is_dequantized, matmul.operands(1))) and matmul.format.dtype.is_float
    few = at_least(4 * FEW_ROWS if has_codes else FEW_ROWS, rows) & at_least(columns, 32)
    if not (matmul.folds or has_codes):
        long = _is_long_and_small(matmul, 40) | (_is_long_and_small(matmul, LARGE_BLOCKS) & ~few)
        yield from _small(matmul, long, targets, split=True)
    widest = max(x.dtype.itemsize for x in find(Load, *matmul.operands(1)) or matmul.operands(1))
    dot = Dot(32, FEW_ROWS, 4, 3, depth=512 // widest // min(len(matmul.sums), 2), transposed=True)
    if has_codes:
        dot = replace(dot, warps=2, depth=64, unroll=1 if _is_in_parts(matmul) else 2)
    fewest = few & at_least(FEW_ROWS // 2, rows)
    if _is_in_parts(matmul):
        dot = replace(dot, rows=64, columns=FEW_ROWS // 2, warps=4, stages=4, depth=64)
        if not has_codes:
            yield Choice(replace(dot, rows=16, warps=1, aligned=True), fewest)
            # Loaded one by one, elements would take longer to split than to multiply.
            yield Choice(replace(dot, rows=4, warps=2, stages=1, unroll=4, scalar=True), fewest)
    elif has_codes:
        yield Choice(replace(dot, columns=FEW_ROWS // 2, aligned=True), fewest)
    else:
        # A short sum waits on latency, so each warp asks for nearly all of its part at once.
        narrow = replace(dot, columns=FEW_ROWS // 2, depth=256 // widest, aligned=True)
        is_short = at_least(_LONG_SUM, points_in(matmul.summed))
        is_cached = at_least(_CACHED_ELEMENTS, columns * points_in(matmul.summed))
        by_warps = replace(narrow, rows=16, warps=1, stages=6)
        yield Choice(by_warps, is_short & (fewest | (few & is_cached)))
        yield Choice(replace(narrow, warps=2, stages=4), fewest)
    yield Choice(replace(dot, aligned=True), few)
    yield Choice(replace(dot, rows=32, warps=4, stages=1, unroll=1), few)


def _tiled(matmul: Matmul, architecture: Architecture) -> Iterator[Choice]:
    """For products that arithmetic bounds."""
    rows, columns, name = points_in(matmul.rows), points_in(matmul.columns), architecture.name
    operands = [x for side in (0, 1) for x in matmul.operands(side)]
    is_cheap = all(as_plain_load(x, matmul.format) or is_dequantized(x) for x in operands)
    repays = at_least(rows, _REUSES_TO_PACK) & at_least(columns, _REUSES_TO_PACK)
    fills = at_least(rows, 65) & at_least(columns, 65) if is_cheap else repays
    paired = _paired_tile(matmul, architecture)
    many = at_least(tile_count(matmul, paired.rows, paired.columns), LARGE_BLOCKS)
    if architecture is HOPPER and _is_narrow(matmul):
        for small, when in _small_tiles(matmul, replace(paired, stages=6), (32, 64)):
            yield Choice(small, when & at_least(rows, 33) & at_least(columns, 33), name)
    if name and (largest := _persistent_tile(matmul, architecture)):
        enough = at_least(tile_count(matmul, largest.rows, largest.columns), LARGE_BLOCKS)
        yield Choice(largest, fills & enough, name)
        # The rest are too few to fill the GPU with square tiles.
        yield Choice(replace(paired, rows=64, stages=4, aligned=True), fills, name)
    else:
        yield Choice(replace(paired, aligned=True), fills & (TRUE if name else many), name)
    yield Choice(replace(paired, tile_stores=False), repays, name)


def _is_narrow(matmul: Matmul) -> bool:
    return matmul.format.dtype.itemsize == 2 and not (_is_in_parts(matmul) or matmul.folds)


def _small_tiles(matmul: Matmul, like: Dot, widths: Sequence[int]) -> Iterator[tuple[Dot, Expr]]:
    """For a product whose larger tiles would leave most of a GPU idle, as a small model's do."""
    plain = replace(like, rows=64, descriptors=False, tile_stores=False, aligned=True)
    oriented = matmul.transposed if like.transposed else matmul
    for columns in widths:
        is_few = at_least(_ONE_WAVE, tile_count(oriented, 64, columns))
        yield _staged(matmul, replace(plain, columns=columns), HOPPER.shared_bytes // 2), is_few


def _paired_tile(matmul: Matmul, architecture: Architecture) -> Dot:
    """Two such blocks share a processor, so that one computes while the other stores."""
    is_native, count = bool(architecture.name), _accumulators(matmul)
    if matmul.format.dtype is DType.float64:
        return Dot(
            64,
            64 // len(matmul.sums),
            2 if is_native else 4,
            3,
            depth=16,
            packed=True,
            native=is_native,
        )
    rows, columns = {1: (128, 128), 2: (64, 128), 4: (64, 64)}.get(count, (64, 32))
    if len(matmul.sums) == count == 2:
        rows, columns = columns, rows
    dot = Dot(rows, columns, 4, 3, depth=_depth(matmul), packed=True)
    if not is_native:
        return _staged(matmul, dot, architecture.shared_bytes)
    tile_stores = not (matmul.folds or _is_in_parts(matmul))
    dot = replace(dot, native=True, descriptors=True, tile_stores=tile_stores)
    return _staged(matmul, dot, architecture.shared_bytes // 2)


def _persistent_tile(matmul: Matmul, architecture: Architecture) -> Dot | None:
    """The largest. It stores one tile while the next one's stages are in use, so both must fit."""
    epilogue = matmul.folds or matmul.stores
    # Triton does not pipeline a loop that holds an assert or a barrier.
    if _accumulators(matmul) > 1 or find(Checked, *epilogue):
        return None
    stored = 0 if matmul.folds else sum(x.buffer.dtype.itemsize for x in matmul.stores)
    if stored > 2 or (stored and len(matmul.stores) > 1):
        return None
    dot = replace(_paired_tile(matmul, architecture), columns=256, warps=8, stages=4)
    room = architecture.shared_bytes - dot.rows * dot.columns * stored
    return _staged(matmul, replace(dot, persistent=True, aligned=True), room)


def _convolutions(matmul: Matmul, image_side: int, targets: Sequence[str]) -> Iterator[Choice]:
    """The filters lie along the tile's rows, and the pixels along its columns."""
    filters = points_in(matmul.rows if image_side else matmul.columns)
    if not matmul.folds:
        split = Dot(64, 64, 4, 3, depth=_depth(matmul), packed=True, split=True)
        yield Choice(_staged(matmul, split, PORTABLE.shared_bytes), _is_long_and_small(matmul, 24))
    for architecture in architectures_for(targets):
        dot = _paired_tile(matmul, architecture)
        dot, when = replace(dot, transposed=not image_side, tile_stores=False), TRUE
        if architecture is HOPPER and _is_narrow(matmul):
            widths = (32, 64, 128) if dot.rows > 64 else (32, 64)
            for small, is_few in _small_tiles(matmul, replace(dot, stages=4), widths):
                yield Choice(small, is_few, HOPPER.name)
        if architecture.name and dot.rows > 64:
            few = at_least(64, filters)
            yield Choice(replace(dot, rows=64, aligned=True), few, architecture.name)
            yield Choice(replace(dot, rows=64), few, architecture.name)
            when = ~few
        if architecture.name:
            yield Choice(replace(dot, aligned=True), when, architecture.name)
        yield Choice(dot, when, architecture.name)


def head_sizes(attention: Attention) -> list[tuple[int, int]]:
    """The depths and widths that get schedules, the smallest first."""
    extents = points_in(attention.scores.summed), points_in(attention.widths)
    sizes = [
        tuple(max(1 << (x.constant - 1).bit_length(), 16) if x.constant else n for x in extents)
        for n in (64, 128, _LONGEST_HEAD)
    ]
    return [(a, b) for a, b in dict.fromkeys(sizes) if max(a, b) <= _LONGEST_HEAD]


def default_attends(attention: Attention, targets: Sequence[str]) -> Iterator[Choice]:
    """For each size of head, the last is right for every call."""
    form, scores = attention.format, attention.scores
    # In bytes of shared memory for each element of a key or a value.
    size = len(form.parts(attention.value)) * form.dtype.itemsize
    sizes, is_short = head_sizes(attention), at_least(_FEW_KEYS, attention.key.extent)
    for depth, width in sizes:
        longest = max(depth, width)
        fits = at_least(depth, points_in(scores.summed)) & at_least(
            width, points_in(attention.widths)
        )
        keys = 32 if longest * size <= 768 else 16
        general = Attend(64 if longest * size <= 256 else 32, keys, 4, 1, depth=depth, width=width)
        if longest < _LONGEST_HEAD or len(sizes) == 1:
            few = at_least(FEW_ROWS, points_in(scores.rows))
            decoding = replace(
                general, rows=FEW_ROWS, stages=3 if size == 2 else 2, split=True, grouped=True
            )
            if size == 2:  # then joining parts would take as long as all the keys do
                yield Choice(replace(decoding, split=False, aligned=True), fits & few & is_short)
            if size > 2 and HOPPER.name in targets:
                deeper = replace(decoding, stages=3, native=True, descriptors=True, aligned=True)
                yield Choice(deeper, fits & few, HOPPER.name)
            yield Choice(replace(decoding, aligned=True), fits & few)
            for architecture in architectures_for(targets):
                tiled = _attending(general, size, architecture)
                if _has_costly_scores(attention):  # fewer keys leave registers for more blocks
                    tiled = replace(tiled, columns=min(tiled.columns, 32))
                elif architecture is HOPPER and size == 2 and longest <= 64:
                    # With one block on a processor, nothing else hides a step's latency.
                    tiles = points_in(scores.batch) * ceil_divide(
                        points_in(scores.rows), tiled.rows
                    )
                    is_sparse = at_least(3 * _ONE_WAVE // 2, tiles) & ~is_short
                    yield Choice(
                        replace(tiled, columns=128, stages=3), fits & ~few & is_sparse, HOPPER.name
                    )
                yield Choice(tiled, fits & ~few, architecture.name)
        yield Choice(replace(general, wide=True), fits)


def _has_costly_scores(attention: Attention) -> bool:
    operations = find(Apply, attention.logit) if attention.logit else []
    return any(x.op in MATH_FUNCTIONS and find(Sum, x) for x in operations)


def _attending(general: Attend, size: int, architecture: Architecture) -> Attend:
    is_narrow, longest = size == 2, max(general.depth, general.width)
    tiled = replace(general, rows=64, packed=True, aligned=True, peeled=is_narrow, stages=2)
    if is_narrow and (architecture.name or longest <= 128):
        tiled = replace(tiled, columns=64)
    if not architecture.name:
        return tiled if longest * size <= 384 else replace(tiled, rows=32, columns=16)
    tiled = replace(tiled, native=True, descriptors=True, tile_stores=is_narrow)
    if is_narrow:
        return replace(tiled, stages=3) if longest == 128 else tiled
    return replace(tiled, rows=128, warps=8) if longest == 128 else tiled
