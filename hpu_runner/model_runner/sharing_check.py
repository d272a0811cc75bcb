"""The part of the batch check that keeps one request's keys and values from another's writes.

Requests may share a block, and even write to it, as long as they put the same text there, under
the same adapter. A block that has left a request's window is no longer that request's, though its
id stays in the table.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.meta import Indices, Ints
from hpu_runner.model_runner.block_holders import Place
from hpu_runner.model_runner.checked import CheckedBatch
from hpu_runner.model_runner.requests import RequestTable


def check_sharing(table: RequestTable, batch: CheckedBatch) -> None:
    given = [
        block for tables in batch.changes.new_blocks.values() for own in tables for block in own
    ]
    if table.holders.last_shared or not table.holders.are_unheld(given):
        _Sharing(table, batch).check()


def may_write_shared(table: RequestTable, slots: Indices) -> bool:
    """Whether one of these requests has yet to get past a block that another holds too."""
    return any(table.slot_of[name] in slots for name in table.holders.last_shared)


@dataclass
class _Sharing:
    """The requests' blocks as they will be once the batch's changes are made."""

    table: RequestTable
    batch: CheckedBatch
    granted: dict[int, dict[str, Place]] = field(default_factory=dict)  # as `BlockHolders.of`

    def check(self) -> None:
        suspects = {*self.table.holders.last_shared, *self._grant()}
        if suspects:
            for row, request_id in enumerate(self.batch.req_ids):
                if request_id in suspects:
                    self._check_writes(request_id, row)

    def _grant(self) -> set[str]:
        """Refuses a block that one request has twice. Returns the requests that come to share."""
        table, changes, sharing = self.table, self.batch.changes, set[str]()
        for name in changes.new_blocks:
            joins = name in changes.joining
            for block, place in self._new_blocks(name):
                if block == table.tables.pad_block:  # warmup's
                    continue
                old, new = table.holders.of(block), self.granted.setdefault(block, {})
                if name in new or (name in old and not joins):
                    raise RequestError(f"block {block} is in its table twice", name)
                new[name] = place
                if len(old) + len(new) > 1:
                    sharing.update(new, old if len(old) == 1 else ())  # else they are noted
        return sharing

    def _new_blocks(self, name: str) -> Iterator[tuple[int, Place]]:
        """Less those that lie before a window."""
        table, changes = self.table, self.batch.changes
        if joining := changes.joining.get(name):
            held, firsts = 0, table.retention.first_columns(joining.num_computed)
        else:
            slot = table.slot_of[name]
            held, firsts = table.lengths.blocks.item(slot), table.first_columns(slot)
        for index, blocks in enumerate(changes.new_blocks[name]):
            for column in range(max(held, firsts[index]), held + len(blocks)):
                yield blocks[column - held], (index, column)

    def _check_writes(self, name: str, row: int) -> None:
        table, changes, size = self.table, self.batch.changes, self.table.limits.block_size
        start = self.batch.starts.item(row)
        end = start + self.batch.counts.item(row)
        tables = changes.new_blocks.get(name) or [[] for _ in table.retention.windows]
        if name not in changes.joining:
            held = table.blocks_of(table.slot_of[name])
            tables = [old + new for old, new in zip(held, tables, strict=True)]
        for index, blocks in enumerate(tables):
            for column in range(start // size, (end - 1) // size + 1):
                self._check_block(name, blocks[column], (index, column), start, end)

    def _check_block(self, name: str, block: int, place: Place, start: int, end: int) -> None:
        size, (index, column) = self.table.limits.block_size, place
        staying = self.table.holders.of(block).items()
        holders = {other: at for other, at in staying if other not in self.batch.changes.leaving}
        for other, (its_index, its_column) in (holders | self.granted.get(block, {})).items():
            if other == name or block == self.table.tables.pad_block:
                continue
            # The offsets in the block that this one writes, and the other has in use.
            first = max(start - column * size, 0)
            stop = min(end - column * size, self._in_use(other) - its_column * size, size)
            if first < stop:
                ours = self._context(name, column * size + stop)
                theirs = self._context(other, its_column * size + stop)
                alike = index == its_index and self._lora(name) == self._lora(other)
                if not (alike and np.array_equal(ours, theirs)):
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

    def _lora(self, name: str) -> str | None:
        joining = self.batch.changes.joining.get(name)
        return joining.params.lora if joining else self.table.loras[self.table.slot_of[name]]

    def _context(self, name: str, stop: int) -> Ints:
        """The tokens that decide the keys and values before `stop`.

        Positions that must run together all see one another.
        """
        if joining := self.batch.changes.joining.get(name):
            return joining.tokens[: max(stop, joining.unsplit)]
        slot = self.table.slot_of[name]
        return self.table.tables.token_ids[slot, : max(stop, self.table.lengths.unsplit.item(slot))]
