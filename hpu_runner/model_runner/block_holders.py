"""The inverse of the block tables, kept for the check that no request overwrites another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType

Place = tuple[int, int]  # which of a request's tables, and the column in it
_NOBODY: Mapping[str, Place] = MappingProxyType({})


class BlockHolders:
    """The requests that hold each block, and those that may yet write to a shared one."""

    def __init__(self) -> None:
        self._places: dict[int, dict[str, Place]] = {}
        # By request, the column of its last shared block. One that is past it can be dropped.
        self.last_shared: dict[str, int] = {}
        self.count = 0  # of blocks, once for each holder

    def of(self, block: int) -> Mapping[str, Place]:
        """By request id, where that request has the block."""
        return self._places.get(block, _NOBODY)

    def are_unheld(self, blocks: Sequence[int]) -> bool:
        """Whether nobody holds any of these, and none is among them twice."""
        return self._places.keys().isdisjoint(blocks) and len(set(blocks)) == len(blocks)

    def add(self, request_id: str, table: int, first_column: int, blocks: Sequence[int]) -> None:
        last_shared = self.last_shared
        self.count += len(blocks)
        for column, block in enumerate(blocks, first_column):
            holders = self._places.setdefault(block, {})
            if len(holders) == 1:  # with more, each was noted as it came
                ((other, (_, its_column)),) = holders.items()
                last_shared[other] = max(last_shared.get(other, 0), its_column)
            if holders:
                last_shared[request_id] = max(last_shared.get(request_id, 0), column)
            holders[request_id] = (table, column)

    def remove(self, request_id: str, blocks: Sequence[int]) -> None:
        self.count -= len(blocks)
        for block in blocks:
            if holders := self._places.get(block):  # warmup has the pad block many times over
                holders.pop(request_id, None)
                if not holders:
                    del self._places[block]
