"""What schedules know of a class of processor. Its numbers steer speed, and never legality."""

from dataclasses import dataclass

_EXACT_ARITHMETIC = (
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fwrapv",
    "-fno-strict-aliasing",
    # Vectors wider than a register pass only between inlined functions.
    "-Wno-psabi",
)


@dataclass(frozen=True)
class Target:
    name: str
    # Beyond x86-64 itself, by their names in compilers' -m flags.
    features: tuple[str, ...]
    register_bytes: int
    registers: int
    # Whether it gets schedules for special sizes and layouts, or only the general ones.
    is_tuned: bool = True
    # If it has AMX: the target that it adds that to, whose code it shares for all else.
    base: "Target | None" = None
    first_level_bytes: int = 32 << 10
    second_level_bytes: int = 512 << 10

    # Fewer tasks than this would leave threads idle, and fewer points are not worth sharing.
    few_tasks: int = 32
    small_work: int = 1 << 16
    # Along rows: the longest that one task takes, the shortest worth sharing, and a share.
    longest_row: int = 1 << 18
    long_row: int = 1 << 15
    row_part: int = 1 << 14
    # The same down columns, where a lane adds every value by itself.
    tallest_column: int = 1 << 12
    tall_column: int = 1 << 8
    column_part: int = 1 << 7
    # The elements along the lanes that one task takes: of pointwise work, of folds down columns,
    # and of those whose later passes read the strip again from the cache.
    pointwise_block: int = 4096
    strip: int = 2048
    reread_strip: int = 256
    # How many rows go into registers before those go back to the strip. Each row that comes from
    # memory is one more stream for the prefetcher to follow.
    streamed_rows: int = 8
    cached_rows: int = 64
    # How far ahead a stream is fetched. The processor's own prefetcher stops at each page's end.
    prefetched_bytes: int = 2048
    # A product's block: its words along the depth, its rows, and the bytes of its packed columns.
    depth_block: int = 384
    row_block: int = 576
    panel_bytes: int = 192 << 10
    # How many of the next rows each of its register tiles prefetches.
    prefetched_rows: int = 1
    # The most rows in a chain's block, which is also the pitch of its scratch.
    chain_rows: int = 64
    # A product of fewer results stays in the caches, and gains nothing by not being stored.
    small_product: int = 1 << 19
    # The fewest terms in a part, where tasks share the long sums of a small product.
    sum_part: int = 2048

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

    @property
    def uses_tables(self) -> bool:
        """Whether a lookup in a register runs beside the multiply-adds, and so can replace some."""
        return "avx2" in self.features and not self.has_avx512

    @property
    def has_amx(self) -> bool:
        return self.base is not None

    @property
    def without_amx(self) -> "Target":
        return self.base or self
