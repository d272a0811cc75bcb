"""Hands out KV blocks, counts their holders, and finds the ones that hold a known prefix."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Final

# Each cached block has a number, never used again, for "these tokens after that prefix". Keys
# hold the tokens themselves, so unlike a hash they cannot collide.
EMPTY_PREFIX: Final = 0
_Key = tuple[int, tuple[int, ...]]  # (the prefix before the block, its tokens)


class BlockPool:
    """`max_idle`: with more unheld blocks cached than this, evict one rather than touch a new one.

    Host memory costs nothing until it is written, so that keeps the process small.
    """

    def __init__(self, num_blocks: int, block_size: int, max_idle: int | None = None) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._max_idle = num_blocks if max_idle is None else max_idle
        self._holders: list[int] = []  # by block; those past its end were never used
        self._empty: list[int] = []  # used before, and hold nothing of value
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, unheld; oldest first
        self._cached: dict[_Key, tuple[int, int]] = {}  # -> (block, the prefix that it ends)
        self._keys: dict[int, _Key] = {}
        self._prefixes = itertools.count(EMPTY_PREFIX + 1)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders) + len(self._empty) + len(self._idle)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def count_idle(self, blocks: Iterable[int]) -> int:
        """How many of these would stop being free if they were held."""
        return sum(block in self._idle for block in blocks)

    def allocate(self) -> int:
        """A block with one holder. The caller has checked `num_free`."""
        if self._empty:
            block = self._empty.pop()
        elif len(self._idle) > self._max_idle or len(self._holders) == self.num_blocks:
            block, _ = self._idle.popitem(last=False)
            del self._cached[self._keys.pop(block)]
        else:
            block = len(self._holders)
            self._holders.append(0)
        self._holders[block] = 1
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._holders[block]:
                del self._idle[block]
            self._holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a prefix is evicted from its end and the rest stays of use.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def find_prefix(self, tokens: Sequence[int], limit: int) -> tuple[list[int], int]:
        """The cached blocks that `tokens[:limit]` starts with, and the prefix that they make."""
        blocks, prefix, size = [], EMPTY_PREFIX, self.block_size
        for start in range(0, limit - size + 1, size):
            found = self._cached.get((prefix, tuple(tokens[start : start + size])))
            if found is None:
                break
            block, prefix = found
            blocks.append(block)
        return blocks, prefix

    def cache(self, block: int, prefix: int, tokens: Sequence[int]) -> int:
        """Note that a held, full `block` has `tokens` after `prefix`. Returns the longer prefix."""
        key = (prefix, tuple(tokens))
        if key not in self._cached:
            if block in self._keys:  # shared, and noted by a holder whose prefix was since evicted
                del self._cached[self._keys[block]]
            self._cached[key] = (block, next(self._prefixes))
            self._keys[block] = key
        return self._cached[key][1]
