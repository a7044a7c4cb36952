"""The classes of processor that get code of their own."""

from dataclasses import replace

from aot.cpu.target import Target

# For Clang alone. Its scheduler would undo the interleaving to save registers, and its vectorizing
# and unrolling of loops that have had both would only cost time. The constants that it hoists out
# of a whole task may take the registers of the innermost loop's sums.
CLANG_FLAGS = (
    *("-mllvm", "-enable-misched=false", "-mllvm", "-pre-RA-sched=source"),
    *("-mllvm", "-unroll-runtime=false", "-fno-vectorize", "-fno-slp-vectorize"),
    *("-mllvm", "-disable-machine-licm"),
)
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = Target(
    "avx512",
    (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq"),
    64,
    32,
    panel_bytes=384 << 10,
    prefetched_rows=3,
)
# The AVX-512 tier's loops in portable code, to test them on any processor.
_PORTABLE = replace(_AVX512, name="portable16", features=())


def _with_amx(base: Target, name: str, features: tuple[str, ...]) -> Target:
    """No compiler uses these features unasked, so the code that it shares is safe without them."""
    return replace(
        base,
        name=name,
        features=base.features + features,
        base=base,
        depth_block=256,
        row_block=512,
        panel_bytes=256 << 10,
    )


TIERS = {
    target.name: target
    for target in (
        Target("baseline", (), 16, 16, is_tuned=False),
        Target("avx2", _AVX2, 32, 16),
        _AVX512,
        _with_amx(_AVX512, "amx", ("amx-tile", "amx-bf16", "amx-int8")),
        _PORTABLE,
        _with_amx(_PORTABLE, "portable_amx", ()),
    )
}
