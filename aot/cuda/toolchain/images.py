"""The package's compiled kernels, as C++ data that runtime/cuda_launch.h describes."""

import lzma
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from aot.cuda.toolchain import early_start
from aot.cuda.toolchain.compile import (
    DRIVER_RELEASES,
    PTX,
    Compiled,
    MapFormat,
    assembler_for,
    cached,
    capability,
)
from aot.emit.writer import Writer
from aot.store.cache import Cache, digest

# As runtime/cuda_unpack.cpp expects.
_LZMA = ({"id": lzma.FILTER_LZMA1, "preset": 6, "lc": 2, "lp": 0, "pb": 0},)
_ESCAPES = [chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:03o}" for b in range(256)]
_LINE_BYTES = 1024

FLAT_COPY, TILED_COPY = "aot_gpu_flat_copy", "aot_gpu_tiled_copy"


def pack(data: bytes) -> bytes:
    return lzma.compress(data, lzma.FORMAT_RAW, filters=_LZMA)


def cuda_major(target: str) -> int:
    """A cubin loads on every driver of its assembler's major version."""
    return min(DRIVER_RELEASES) if target == PTX else assembler_for(target).version[0]


def oldest_driver(target: str) -> int:
    first_for_the_gpu = 570 if capability(target) >= 100 else 0
    return max(
        DRIVER_RELEASES.get(cuda_major(target), max(DRIVER_RELEASES.values())), first_for_the_gpu
    )


def catalog(
    groups: Sequence[Mapping[str, Compiled]], targets: Sequence[str], cache: Cache, jobs: int
) -> tuple[str, dict[str, int]]:
    """The source, and each target's compressed bytes.

    A group's kernels, by symbol, are much alike and are compressed together. One that an earlier
    group has is left out.
    """
    kernels: dict[str, Compiled] = {}
    archives: list[tuple[str, bytes]] = []
    places: dict[tuple[str, str], tuple[int, int]] = {}
    for group in groups:
        new = {symbol: kernel for symbol, kernel in group.items() if symbol not in kernels}
        kernels |= new
        for target in targets:
            data = b""
            for symbol, kernel in new.items():
                if image := kernel.images.get(target):
                    places[symbol, target] = len(archives), len(data)
                    data += image + bytes(-len(image) % 16)
            archives += [(target, data)] * bool(data)

    def packed(data: bytes) -> bytes:
        return cached(cache, digest(repr(_LZMA), data), lambda: pack(data))

    with ThreadPoolExecutor(jobs) as pool:
        streams = list(pool.map(packed, (data for _, data in archives)))

    out = Writer()
    out.line('#include "runtime/cuda_launch.h"')
    out.line("using namespace aot::cuda;")
    sizes = dict.fromkeys(targets, 0)
    for at, ((target, data), stream) in enumerate(zip(archives, streams, strict=True)):
        sizes[target] += len(stream)
        with out.indented(f"static const Archive archive{at} = {{", "};"):
            for start in range(0, len(stream), _LINE_BYTES):
                out.line(f'"{"".join(_ESCAPES[b] for b in stream[start : start + _LINE_BYTES])}"')
            out.line(f", {len(stream)}, {len(data)}")
    for at, (symbol, kernel) in enumerate(kernels.items()):
        images = (_image(kernel, target, places.get((symbol, target))) for target in targets)
        out.line(f"static const Image images{at}[] = {{{', '.join(images)}}};")
        listed = f"{kernel.is_specific:d}, {not kernel.is_authored:d}, {kernel.is_cooperative:d}"
        maps = f"maps{at}, {len(kernel.maps)}" if kernel.maps else "nullptr, 0"
        if kernel.maps:
            out.line(
                f"static const TensorMap maps{at}[] = {{{', '.join(map(_map, kernel.maps))}}};"
            )
        fields = f'"{kernel.name}", {at}, {kernel.threads}, {listed}, {maps}, images{at}'
        out.line(f"extern const Kernel {symbol} = {{{fields}}};")
    _write_catalog(out, list(kernels), targets)
    return out.text(), sizes


def _image(kernel: Compiled, target: str, place: tuple[int, int] | None) -> str:
    if not place:
        return "{}"
    may_start_early = kernel.may_start_early and capability(target) >= early_start.FIRST_CAPABILITY
    return f"{{&archive{place[0]}, {place[1]}, {kernel.shared_bytes}, {may_start_early:d}}}"


def _map(form: MapFormat) -> str:
    element = form.element_type, form.element_bytes, form.swizzle, int(form.pads_with_nan)
    numbers = ", ".join(map(str, (form.position, len(form.box), *element)))
    return f"{{{numbers}, {{{', '.join(map(str, reversed(form.box)))}}}}}"


def _write_catalog(out: Writer, symbols: Sequence[str], targets: Sequence[str]) -> None:
    if not targets:
        out.line("const Catalog aot::cuda::kCatalog = {};")
        return
    with out.indented("static const Target targets[] = {", "};"):
        for target in targets:
            driver = f"{1000 * cuda_major(target)}, {oldest_driver(target)}"
            is_ptx = str(target == PTX).lower()
            out.line(f'{{"{target}", {capability(target)}, {is_ptx}, {driver}}},')
    out.line(f"static const Kernel* const kernels[] = {{{', '.join('&' + x for x in symbols)}}};")
    fields = f"targets, {len(targets)}, kernels, {len(symbols)}, &{FLAT_COPY}, &{TILED_COPY}"
    out.line(f"const Catalog aot::cuda::kCatalog = {{{fields}}};")
