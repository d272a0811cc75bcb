"""Which blocks a request must keep in each of its block tables, and how many those come to."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Retention:
    """The rule that a runner and its engine share. A column is a block's place in a table."""

    block_size: int
    windows: tuple[int | None, ...] = (None,)  # by table; None keeps every position

    @cached_property
    def slides(self) -> bool:
        return any(self.windows)

    def first_columns(self, position: int) -> list[int]:
        """By table, the first column that the query at `position`, or any later one, can see."""
        if not self.slides:
            return [0] * len(self.windows)
        size = self.block_size
        return [max(position - window + 1, 0) // size if window else 0 for window in self.windows]

    def blocks_for(self, length: int, chunk: int = 1) -> int:
        """The most blocks held at once, in running `length` positions, `chunk` in a step."""
        size = self.block_size
        whole = -(-length // size)
        return sum(
            min(whole, 1 - (2 - window - chunk) // size) if window else whole
            for window in self.windows
        )

    def longest(self, num_blocks: int, limit: int) -> int:
        """The most positions, up to `limit`, that a request can run with this many blocks."""
        return bisect_right(range(1, limit + 1), num_blocks, key=self.blocks_for)
