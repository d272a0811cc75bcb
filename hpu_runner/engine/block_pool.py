"""Hands out KV blocks, counts their holders, and finds the ones that hold a known prefix."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Final

from hpu_runner.model_runner.retention import Retention

EMPTY_PREFIX: Final = b""
_Key = tuple[int, bytes]  # (a cache group, the prefix that the block ends)
_REMEMBERED_BLOCKS = 2**15  # of the evicted; their keys take up to 8 MB
# What idle blocks may take of host memory at first: the larger of these.
_IDLE_BYTES = 64 * 2**20
_IDLE_TOKENS = 4096


def empty_prefix(lora: str | None) -> bytes:
    """The name of no tokens under this adapter. The names of all its prefixes derive from it."""
    return EMPTY_PREFIX if lora is None else lora.encode()


def longer_prefix(prefix: bytes, tokens: Sequence[int]) -> bytes:
    """The name of `prefix` followed by a block of tokens.

    It is a digest, so that a window's blocks can be found when those before them are gone.
    """
    return sha256(prefix + array("q", tokens).tobytes()).digest()


class BlockPool:
    """The KV blocks of one replica: held, empty, or idle (unheld, and cached for their prefix).

    Host memory costs nothing until it is written. So with more than `max_idle` idle blocks, the
    pool evicts one rather than touch a new one. That limit rises by one for each block that was
    evicted to keep it, and then had to be computed again.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        max_idle: int | None = None,
        windows: tuple[int | None, ...] = (None,),  # by cache group
    ) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.retention = Retention(block_size, windows)
        self._max_idle = num_blocks if max_idle is None else max_idle
        self._holders: list[int] = []  # by block; those past its end were never used
        self._empty: list[int] = []  # used before, and hold nothing of value
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, unheld; oldest first
        self._cached: dict[_Key, int] = {}
        self._keys: dict[int, _Key] = {}
        self._evicted: OrderedDict[_Key, int] = OrderedDict()  # what `max_idle` gains by each

    @classmethod
    def in_host_memory(
        cls, num_blocks: int, block_size: int, block_bytes: int, windows: tuple[int | None, ...]
    ) -> BlockPool:
        """A pool that keeps the process small until prefixes prove to be worth more memory."""
        max_idle = max(_IDLE_BYTES // block_bytes, _IDLE_TOKENS // block_size * len(windows))
        return cls(num_blocks, block_size, max_idle, windows)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders) + len(self._empty) + len(self._idle)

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
            del self._cached[key]
            if len(self._holders) < self.num_blocks:
                self._evicted[key] = 1
                if len(self._evicted) > min(self.num_blocks, _REMEMBERED_BLOCKS):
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

    def find_prefix(
        self, tokens: Sequence[int], limit: int, start: bytes = EMPTY_PREFIX
    ) -> tuple[list[list[int]], bytes]:
        """The tables and the name of the longest cached prefix of `tokens[:limit]`.

        That is the longest after which every group has the blocks that it can still see.
        """
        size, windows = self.block_size, self.retention.windows
        tables: list[list[int]] = [[] for _ in windows]
        prefix = best = start
        columns = usable_from = 0  # the first position whose queries see no missing block
        for end in range(size, limit + 1, size):
            prefix = longer_prefix(prefix, tokens[end - size : end])
            for group, table in enumerate(tables):
                block = self._cached.get((group, prefix))
                table.append(block or 0)
                if block is None:
                    usable_from = max(usable_from, end - 1 + (windows[group] or limit + 1))
            if usable_from <= end:
                columns, best = end // size, prefix
            elif usable_from > limit:
                break
        return [table[:columns] for table in tables], best

    def cache(self, block: int, prefix: bytes, group: int = 0) -> None:
        """Note that a held, full `block` has this group's keys and values of `prefix`'s end."""
        key = (group, prefix)
        if key not in self._cached:
            self._max_idle += self._evicted.pop(key, 0)
            self._cached[key] = block
            self._keys[block] = key
