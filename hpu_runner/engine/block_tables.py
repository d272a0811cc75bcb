"""The blocks that one run of tokens holds, as it takes new ones and gives old ones back."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import chain

from hpu_runner.engine.block_pool import EMPTY_PREFIX, BlockPool, longer_prefix


@dataclass(slots=True)
class BlockTables:
    """A table for each cache group, all of one length. Ids before a window are stale."""

    tables: list[list[int]] = field(default_factory=list)
    room: int = 0  # the positions that they reach
    slid_to: int = 0  # it holds what a query at this position sees, and all after that
    cached: int = 0  # leading columns that the prefix cache has been told of
    prefix: bytes = EMPTY_PREFIX  # the pool's name for those

    def copy(self) -> BlockTables:
        return replace(self, tables=[list(table) for table in self.tables])

    def held(self, pool: BlockPool) -> list[int]:
        """Column by column where it can be, so that the pool evicts a prefix from its end."""
        firsts = pool.retention.first_columns(self.slid_to)
        common = max(firsts)
        early = (table[first:common] for table, first in zip(self.tables, firsts, strict=False))
        late = zip(*(table[common:] for table in self.tables), strict=True)
        return [*chain(*early), *chain.from_iterable(late)]

    def lacking(self, pool: BlockPool, end: int) -> int:
        """The columns that it needs to reach this position."""
        return -((self.room - end) // pool.block_size)

    def grow(self, pool: BlockPool, columns: int) -> list[list[int]]:
        """Returns each table's new blocks. The caller has checked that so many are free."""
        self.room += columns * pool.block_size
        added = []
        for table in self.tables:
            had = len(table)
            for _ in range(columns):
                table.append(pool.allocate())
            added.append(table[had:])
        return added

    def slide(self, pool: BlockPool, position: int) -> None:
        """Give back what no query from `position` on can see.

        An unread step may have yet to read those blocks, but it runs before any that reuses them.
        """
        before, after = map(pool.retention.first_columns, (self.slid_to, position))
        for table, first, stop in zip(self.tables, before, after, strict=True):
            pool.release(table[first:stop])
        self.slid_to = position

    def cache(self, pool: BlockPool, tokens: list[int], length: int) -> None:
        """Tell the prefix cache of the held blocks that `tokens[:length]` fill."""
        size, firsts = pool.block_size, pool.retention.first_columns(self.slid_to)
        for column in range(self.cached, length // size):
            self.prefix = longer_prefix(self.prefix, tokens[column * size : (column + 1) * size])
            for group, table in enumerate(self.tables):
                if column >= firsts[group]:
                    pool.cache(table[column], self.prefix, group)
            self.cached = column + 1
