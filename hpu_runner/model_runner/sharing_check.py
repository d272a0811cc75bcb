"""The part of the batch check that keeps one request's keys and values from another's writes.

Requests may share a block, and even write to it, as long as they put the same text there.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.meta import Indices, Ints
from hpu_runner.model_runner.checked import CheckedBatch
from hpu_runner.model_runner.requests import RequestTable


def check_sharing(table: RequestTable, batch: CheckedBatch) -> None:
    if batch.changes.new_blocks or table.holders.last_shared:
        _Sharing(table, batch).check()


def may_write_shared(table: RequestTable, slots: Indices) -> bool:
    """Whether one of these requests has yet to get past a block that another holds too."""
    return any(table.slot_of[name] in slots for name in table.holders.last_shared)


@dataclass
class _Sharing:
    """The requests' blocks as they will be once the batch's changes are made."""

    table: RequestTable
    batch: CheckedBatch
    granted: dict[int, dict[str, int]] = field(default_factory=dict)  # as `BlockHolders.of`

    def check(self) -> None:
        suspects = {*self.table.holders.last_shared, *self._grant()}
        if suspects:
            for row, request_id in enumerate(self.batch.req_ids):
                if request_id in suspects:
                    self._check_writes(request_id, row)

    def _grant(self) -> set[str]:
        """Refuses a block that is twice in one table. Returns the requests that come to share."""
        table, changes, sharing = self.table, self.batch.changes, set[str]()
        for name, blocks in changes.new_blocks.items():
            joins = name in changes.joining
            first = 0 if joins else table.lengths.blocks.item(table.slot_of[name])
            for column, block in enumerate(blocks, first):
                if block == table.tables.pad_block:  # warmup's
                    continue
                old, new = table.holders.of(block), self.granted.setdefault(block, {})
                if name in new or (name in old and not joins):
                    raise RequestError(f"block {block} is in its table twice", name)
                new[name] = column
                if len(old) + len(new) > 1:
                    sharing.update(new, old if len(old) == 1 else ())  # else they are noted
        return sharing

    def _check_writes(self, name: str, row: int) -> None:
        size, changes = self.table.limits.block_size, self.batch.changes
        start = self.batch.starts.item(row)
        end = start + self.batch.counts.item(row)
        blocks = [] if name in changes.joining else self.table.blocks_of(self.table.slot_of[name])
        blocks += changes.new_blocks.get(name, ())
        for column in range(start // size, (end - 1) // size + 1):
            block = blocks[column]
            staying = self.table.holders.of(block).items()
            holders = {other: at for other, at in staying if other not in changes.leaving}
            for other, its_column in (holders | self.granted.get(block, {})).items():
                # The offsets in the block that this one writes, and the other has in use.
                first = max(start - column * size, 0)
                stop = min(end - column * size, self._in_use(other) - its_column * size, size)
                if other != name and first < stop and block != self.table.tables.pad_block:
                    ours = self._context(name, column * size + stop)
                    if not np.array_equal(ours, self._context(other, its_column * size + stop)):
                        raise RequestError(
                            f"it would overwrite what request {other!r} has in block {block}", name
                        )

    def _in_use(self, name: str) -> int:
        """The positions that the request relies on, once this step has run."""
        batch, table = self.batch, self.table
        if name in batch.req_ids:
            row = batch.req_ids.index(name)
            return int(batch.starts[row] + batch.counts[row])
        _, lengths = table.preview(batch.changes, [name])
        return 0 if lengths.ended[0] else int(lengths.computed[0])

    def _context(self, name: str, stop: int) -> Ints:
        """The tokens that decide the keys and values before `stop`.

        Positions that must run together all see one another.
        """
        if joining := self.batch.changes.joining.get(name):
            return joining.tokens[: max(stop, joining.unsplit)]
        slot = self.table.slot_of[name]
        return self.table.tables.token_ids[slot, : max(stop, self.table.lengths.unsplit.item(slot))]
