"""The inverse of the block tables, kept for the check that no request overwrites another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import MappingProxyType

_NOBODY: Mapping[str, int] = MappingProxyType({})


class BlockHolders:
    """The requests that hold each block, and those that may yet write to a shared one."""

    def __init__(self) -> None:
        self._columns: dict[int, dict[str, int]] = {}
        # By request, the column of its last shared block. One that is past it can be dropped.
        self.last_shared: dict[str, int] = {}

    def of(self, block: int) -> Mapping[str, int]:
        """By request id, the block's column in that request's table."""
        return self._columns.get(block, _NOBODY)

    def add(self, request_id: str, first_column: int, blocks: Iterable[int]) -> None:
        last_shared = self.last_shared
        for column, block in enumerate(blocks, first_column):
            holders = self._columns.setdefault(block, {})
            if len(holders) == 1:  # with more, each was noted as it came
                ((other, its_column),) = holders.items()
                last_shared[other] = max(last_shared.get(other, 0), its_column)
            if holders:
                last_shared[request_id] = column
            holders[request_id] = column

    def remove(self, request_id: str, blocks: Iterable[int]) -> None:
        self.last_shared.pop(request_id, None)
        for block in set(blocks):
            holders = self._columns[block]
            del holders[request_id]
            if not holders:
                del self._columns[block]
