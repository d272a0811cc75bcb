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
_REMEMBERED_TOKENS = 2**17  # of evicted blocks; their keys take up to 8 MB
# What idle blocks may take of host memory at first: the larger of these.
_IDLE_BYTES = 64 * 2**20
_IDLE_TOKENS = 4096


class BlockPool:
    """The KV blocks of one replica: held, empty, or idle (unheld, and cached for their prefix).

    Host memory costs nothing until it is written. So with more than `max_idle` idle blocks, the
    pool evicts one rather than touch a new one. That limit rises by one for each block that was
    evicted to keep it, and then had to be computed again.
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
        self._evicted: OrderedDict[_Key, int] = OrderedDict()  # for `max_idle`; -> its prefix
        self._prefixes = itertools.count(EMPTY_PREFIX + 1)

    @classmethod
    def in_host_memory(cls, num_blocks: int, block_size: int, block_bytes: int) -> BlockPool:
        """A pool that keeps the process small until prefixes prove to be worth more memory."""
        max_idle = max(_IDLE_BYTES // block_bytes, _IDLE_TOKENS // block_size)
        return cls(num_blocks, block_size, max_idle)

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
            key = self._keys.pop(block)
            _, prefix = self._cached.pop(key)
            if len(self._holders) < self.num_blocks:
                self._evicted[key] = prefix
                if len(self._evicted) > min(self.num_blocks, _REMEMBERED_TOKENS // self.block_size):
                    self._evicted.popitem(last=False)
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
            # With its old number, the blocks that came after it are known again too.
            known = self._evicted.pop(key, None)
            self._max_idle += known is not None
            self._cached[key] = (block, known or next(self._prefixes))
            self._keys[block] = key
        return self._cached[key][1]
