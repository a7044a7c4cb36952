"""The classes of processor that get code of their own."""

from aot.cpu.target import Target

# For Clang alone. Its scheduler would undo the interleaving to save registers, and its vectorizing
# and unrolling of loops that have had both would only cost time.
CLANG_FLAGS = (
    *("-mllvm", "-enable-misched=false", "-mllvm", "-pre-RA-sched=source"),
    *("-mllvm", "-unroll-runtime=false", "-fno-vectorize", "-fno-slp-vectorize"),
)
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")

TIERS = {
    target.name: target
    for target in (
        Target("baseline", (), 16, 16, is_tuned=False),
        Target("avx2", _AVX2, 32, 16),
        Target("avx512", _AVX512, 64, 32),
        # The AVX-512 tier's loops in portable code, to test them on any processor.
        Target("portable16", (), 64, 32),
    )
}
