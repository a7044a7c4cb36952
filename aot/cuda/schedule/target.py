"""The thresholds by which schedules are chosen. They come from timings on an H100 and an H200."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """They are the same for every GPU, so that a call gives the same bits on all of them."""

    # Costs of a kernel, in simple operations for each element. From `costly` on, threads take
    # half as many elements. From `very_costly` on, arithmetic takes the time and not memory, so a
    # few plain schedules are as good as many.
    costly: int = 128
    very_costly: int = 384
    # From this cost on, a looped row runs better in two blocks to a processor than in one.
    busy: int = 32
    # From this many loads on, a few results take all the registers that a thread should have.
    many_loads: int = 8
    # And from this many on, one result does.
    very_many_loads: int = 48

    # The longest row that each resident schedule takes. A row that is reduced and then read again
    # gets the closer steps, since its idle lanes cost more.
    close_lengths: tuple[int, ...] = (64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
    far_lengths: tuple[int, ...] = (64, 256, 1024, 4096)
    # One more for 16-bit elements, where a warp has a whole row and arithmetic is the limit.
    narrow_length: int = 768
    # For rows too short to peel: the longest, the rows in a block, and the threads for each.
    short_rows: tuple[tuple[int, int, int], ...] = ((16, 32, 4), (64, 16, 16))
    # One more for 16-bit elements, whose longer vectors leave longer ends.
    short_narrow_rows: tuple[int, int, int] = (128, 8, 16)

    # Blocks share a row if it is longer than this, and there are at most so many: one figure for
    # a kernel that stores its rows, and one for a kernel that only reduces them.
    long_row: int = 32768
    few_stored_rows: int = 96
    few_reduced_rows: int = 640
    # The same for columns.
    long_column: int = 1024
    few_columns: int = 1 << 14
    # From this many columns on, each thread may have one of its own.
    many_columns: int = 1 << 18
    # And from this many results on, each thread may have several planes.
    many_results: int = 1 << 21
    # A split makes two kernels of each pass, so a kernel of more passes is not split.
    most_split_passes: int = 3
    # About the warps that a large GPU holds at once.
    warps: int = 8192
    # It holds a quarter as many once the sums of each column take so many bytes.
    heavy_sums: int = 16

    # A thread adds up a pairwise reduction's terms one by one, which is accurate enough for these.
    most_pairwise_terms: int = 4096


TARGET = Target()
