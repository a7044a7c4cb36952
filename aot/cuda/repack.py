"""The two kernels of the strided copy, which runtime/cuda_copy.cpp launches.

Both take the pointers, the bytes in a piece, the number of pieces, the rank, and then each
dimension's extent and its two strides in bytes, the target's fastest dimension first.
"""

from aot.cuda.emit.source import Source
from aot.cuda.toolchain.images import FLAT_COPY, TILED_COPY
from aot.emit.writer import Writer

_RANK = 17
_FLAT_BLOCK = 512
_TILE_SIDE = 32

_PARAMETERS = (
    ("target", "*u8", 0),
    ("source", "*u8", 0),
    *((name, "i64", 0) for name in ("piece", "count", "rank")),
    *((f"{name}{dim}", "i64", 0) for dim in range(_RANK) for name in ("extent", "to", "of")),
)


def flat_copy() -> Source:
    out = Writer("    ")
    out.line(f"rest = tl.program_id(0).to(tl.int64) * {_FLAT_BLOCK} + tl.arange(0, {_FLAT_BLOCK})")
    out.line("inside = rest < count")
    _write_offsets(out, first=0)
    _write_move(out, "tl.load({}, mask=inside)", "{}")
    return Source("", _PARAMETERS, out.text(), 8, FLAT_COPY)


def tiled_copy() -> Source:
    out = Writer("    ")
    out.line("rest = tl.program_id(0).to(tl.int64)")
    for dim in (0, 1):
        out.line(f"tiles = tl.cdiv(extent{dim}, {_TILE_SIDE})")
        out.line(f"at{dim} = rest % tiles * {_TILE_SIDE} + tl.arange(0, {_TILE_SIDE})")
        out.line("rest //= tiles")
    _write_offsets(out, first=2)
    out.line("read = read + at0[:, None] * of0 + at1[None, :] * of1")
    out.line("written = written + at1[:, None] * to1 + at0[None, :] * to0")
    out.line("readable = (at0 < extent0)[:, None] & (at1 < extent1)[None, :]")
    out.line("inside = (at1 < extent1)[:, None] & (at0 < extent0)[None, :]")
    # The hint puts neighbouring threads along the last dimension.
    _write_move(out, "tl.trans(tl.load({}, mask=readable))", "tl.max_contiguous({}, (1, 2))")
    return Source("", _PARAMETERS, out.text(), 8, TILED_COPY)


def _write_offsets(out: Writer, first: int) -> None:
    out.line("read, written = rest * 0, rest * 0")
    for dim in range(first, _RANK):
        with out.indented(f"if rank > {dim}:"):
            out.line(f"read += rest % extent{dim} * of{dim}")
            out.line(f"written += rest % extent{dim} * to{dim}")
            out.line(f"rest //= extent{dim}")


def _write_move(out: Writer, load: str, hint: str) -> None:
    for size in (1, 2, 4, 8):
        source, target = (
            hint.format(f"({address}).to(tl.pointer_type(tl.uint{8 * size}))")
            for address in ("source + read", "target + written")
        )
        with out.indented(f"if piece == {size}:"):
            out.line(f"tl.store({target}, {load.format(source)}, mask=inside)")
