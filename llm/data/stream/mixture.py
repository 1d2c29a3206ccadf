"""Interleaves the sources of a mixture: which source fills each position, counted from where the mixture begins."""

from collections.abc import Sequence
from typing import NamedTuple


class Draw(NamedTuple):
    """One position of the stream: the source that fills it, and how many positions that source has filled before."""

    source_index: int
    draw_index: int


def interleave_sources(shares: Sequence[float], start: int, count: int) -> list[Draw]:
    """Return the draws at `count` positions from `start`. `shares`, the sources' fractions of all draws, sum to 1.

    A source's n-th draw is due at time (n + 1/2) / share, and draws are taken as they come due. So every stretch of
    the stream holds each source's share to within a sequence or two, and a position is found without replaying the
    stream up to it.
    """
    counts_before, draws = _draws_around(shares, start, count)
    offset = start - sum(counts_before)
    return draws[offset : offset + count]


def count_draws(shares: Sequence[float], num_positions: int) -> list[int]:
    """Return how many of the first `num_positions` positions each source fills."""
    counts, draws = _draws_around(shares, num_positions, 0)
    for draw in draws[: num_positions - sum(counts)]:
        counts[draw.source_index] += 1
    return counts


def _draws_around(shares: Sequence[float], start: int, count: int) -> tuple[list[int], list[Draw]]:
    """Return the draws of a window that covers these positions, and each source's number of draws before it."""
    # A draw's position is near its due time but not equal to it, so the window has a margin on both sides.
    margin = 2 * len(shares)
    window_start = max(start - margin, 0)
    window_length = count + 2 * margin

    counts_before = []
    schedule = []
    for source_index, share in enumerate(shares):
        first_draw = int(window_start * share + 0.5)
        num_draws = int(window_length * share) + 2
        counts_before.append(first_draw)
        for draw_index in range(first_draw, first_draw + num_draws):
            due_time = (draw_index + 0.5) / share
            schedule.append((due_time, Draw(source_index, draw_index)))
    schedule.sort()
    return counts_before, [draw for _, draw in schedule]
