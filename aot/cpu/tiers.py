"""The classes of processor that get code of their own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tier:
    name: str
    # Beyond x86-64 itself, by their names in compilers' -m flags.
    features: tuple[str, ...]
    register_bytes: int
    registers: int

    @property
    def flags(self) -> tuple[str, ...]:
        return (*_EXACT_ARITHMETIC, *(f"-m{feature}" for feature in self.features))

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features

    @property
    def has_f16c(self) -> bool:
        return "f16c" in self.features

    @property
    def has_avx512(self) -> bool:
        return "avx512f" in self.features


_EXACT_ARITHMETIC = (
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fwrapv",
    "-fno-strict-aliasing",
    # Vectors wider than a register pass only between inlined functions.
    "-Wno-psabi",
)
# For Clang alone, whose scheduler would otherwise undo the interleaving to save registers.
CLANG_FLAGS = ("-mllvm", "-enable-misched=false", "-mllvm", "-pre-RA-sched=source")
_AVX2 = ("avx2", "fma", "f16c")

TIERS = {
    tier.name: tier
    for tier in (
        Tier("baseline", (), 16, 16),
        Tier("avx2", _AVX2, 32, 16),
        Tier("avx512", (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq"), 64, 32),
        # The AVX-512 tier's loops in portable code, to test them on any processor.
        Tier("portable16", (), 64, 32),
    )
}
