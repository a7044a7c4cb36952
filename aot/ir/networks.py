"""Sorting networks."""

from collections.abc import Iterator


def merge_exchange(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's network for any count, as pairs of places. The first of each gets the smaller."""
    top = 1 << max(count - 1, 1).bit_length() - 1
    run = top
    while run:
        half, side, distance = top, 0, run
        while True:
            yield from ((at, at + distance) for at in range(count - distance) if at & run == side)
            if half == run:
                break
            half, side, distance = half // 2, run, half - run
        run //= 2
