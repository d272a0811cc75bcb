"""The table of running requests: host arrays in which each request keeps one row, its slot."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from hpu_runner.forward_meta.build import Tables
from hpu_runner.forward_meta.meta import Indices, Ints
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.model_runner.block_holders import BlockHolders
from hpu_runner.model_runner.checked import Changes, CheckedRequest
from hpu_runner.model_runner.retention import Retention


class Lengths(NamedTuple):
    """How far some requests are. Each field has an entry for each of them."""

    tokens: Ints  # prompt and output, a token not yet read included
    prompt: Ints
    computed: Ints  # positions in the cache once all submitted steps have run
    unsplit: Ints  # leading positions that must run in one step
    blocks: Ints  # entries in each of its block tables
    ended: Ints  # 1 if it runs no more, though the engine has yet to hear of that


def _on_joining(request: CheckedRequest) -> tuple[int, ...]:
    return len(request.tokens), request.num_prompt, request.num_computed, request.unsplit, 0, 0


class RequestTable:
    """The only writer of the requests' tokens, lengths and block tables. S: slots.

    A request joins in `apply`. Each step then does `reserve` before the device runs, and `commit`
    once it is read. The request leaves in `apply`, or by `retire` and `release`. A row's stale tail
    is never read, so joining and leaving clear nothing.

    `retention` describes the engine's tables, and `windows` the cache groups. If the engine has
    just one table, every group gets a copy of it.
    """

    def __init__(
        self, limits: Limits, pad_block: int, retention: Retention, windows: tuple[int | None, ...]
    ) -> None:
        slots = limits.max_num_seqs
        width = limits.max_model_len + 1  # a request of full length may still sample a token
        self.limits, self.retention = limits, retention
        self.slot_of: dict[str, int] = {}  # in order of joining
        self.tables = Tables(
            token_ids=np.zeros((slots, width), np.int32),
            block_tables=np.zeros((len(windows), slots, limits.max_blocks_per_seq), np.int32),
            block_size=limits.block_size,
            pad_block=pad_block,
            windows=windows,
        )
        self._lengths = np.zeros((len(Lengths._fields), slots), np.int32)
        self.lengths = Lengths(*self._lengths)  # [S] each
        # [S] changes with the slot's holder, so that a late token never reaches a newcomer
        self.generation = np.zeros(slots, np.int64)
        self.holders = BlockHolders()
        self.loras: list[str | None] = [None] * slots  # keys and values depend on the adapter
        self._windows = {window for window in retention.windows if window}
        self._names = [""] * slots
        self._retired: dict[str, int] = {}  # by request id, the step whose output tells of its end
        self._free = list(range(slots))  # a heap: low slots first keeps few rows resident

    # Reading.

    def slots_of(self, request_ids: Sequence[str]) -> Indices:
        return _look_up(self.slot_of, request_ids)

    def blocks_of(self, slot: int) -> list[list[int]]:
        """Its tables, as the engine gave them."""
        tables = self.tables.block_tables[: len(self.retention.windows), slot]
        blocks: list[list[int]] = tables[:, : self.lengths.blocks[slot]].tolist()
        return blocks

    def first_columns(self, slot: int) -> list[int]:
        """By table, where the blocks start that it still holds."""
        return self.retention.first_columns(self.lengths.computed.item(slot))

    def output_of(self, slot: int, length: int) -> Ints:
        """The generated tokens among the request's first `length`."""
        return self.tables.token_ids[slot, self.lengths.prompt[slot] : length]

    def preview(self, changes: Changes, request_ids: Sequence[str]) -> tuple[Indices, Lengths]:
        """These requests' slots (-1 if joining), and their lengths as they would be after `apply`.

        Raises `KeyError` for one that would not be running.
        """
        slot_of = self.slot_of
        if changes.leaving or changes.joining:
            slot_of = {name: slot for name, slot in slot_of.items() if name not in changes.leaving}
            slot_of |= dict.fromkeys(changes.joining, -1)
        slots = _look_up(slot_of, request_ids)
        columns = self._lengths.take(slots, 1)
        lengths = Lengths(*columns)
        if new_blocks := changes.new_blocks:
            given = map(new_blocks.__contains__, request_ids)
            for row in compress(range(len(slots)), given):
                name = request_ids[row]
                if name in changes.joining:
                    columns[:, row] = _on_joining(changes.joining[name])
                lengths.blocks[row] = lengths.blocks.item(row) + len(new_blocks[name][0])
        return slots, lengths

    # Writing, in the order of a request's life.

    def apply(self, changes: Changes) -> None:
        for request_id in changes.leaving:
            self._leave(request_id)
        for request_id, request in changes.joining.items():
            slot = self.slot_of[request_id] = heapq.heappop(self._free)
            self.tables.token_ids[slot, : len(request.tokens)] = request.tokens
            self._lengths[:, slot] = _on_joining(request)
            self._names[slot], self.loras[slot] = request_id, request.params.lora
        for request_id, blocks in changes.new_blocks.items():
            slot = self.slot_of[request_id]
            held = self.lengths.blocks.item(slot)
            self.lengths.blocks[slot] = held + len(blocks[0])
            if len(blocks[0]) == 1 and self.tables.windows == (None,):  # the usual case, quickly
                self.tables.block_tables[0, slot, held] = blocks[0][0]
                self.holders.add(request_id, 0, held, blocks[0])
                continue
            self.tables.block_tables[:, slot, held : held + len(blocks[0])] = blocks
            for table, first in enumerate(self.first_columns(slot)):
                stale = max(first - held, 0)
                self.holders.add(request_id, table, held + stale, blocks[table][stale:])

    def put_drafts(self, slot: int, start: int, tokens: Ints) -> None:
        """Write guesses after the request's last token. No length counts them."""
        self.tables.token_ids[slot, start : start + len(tokens)] = tokens

    def reserve(self, slots: Indices, ends: Indices) -> None:
        """Count the positions before `ends` as computed, since a step will run them."""
        computed, last_shared = self.lengths.computed, self.holders.last_shared
        for window in self._windows:
            self._slide(window, slots, ends)
        computed[slots] = ends
        for request_id, column in list(last_shared.items()):
            if computed.item(self.slot_of[request_id]) // self.limits.block_size > column:
                del last_shared[request_id]

    def reserve_token(self, slots: Indices, positions: Indices) -> None:
        """Count a token that a step will sample. Until `commit` it stands as 0."""
        self.tables.token_ids[slots, positions] = 0
        self.lengths.tokens[slots] = positions + 1

    def end_after_this_step(self, slots: Indices) -> None:
        self.lengths.ended[slots] = 1

    def accept_drafts(self, slots: Indices, positions: Indices) -> None:
        """The drafts before `positions` stand, and the new token goes there."""
        self.reserve(slots, positions)
        self.lengths.tokens[slots] = positions + 1

    def commit(self, slots: Indices, positions: Indices, tokens: Indices) -> None:
        self.tables.token_ids[slots, positions] = tokens

    def retire(self, request_id: str, step: int) -> None:
        """End a request, but keep its id known until the engine has this step's output."""
        slot = self.slot_of[request_id]
        self.lengths.ended[slot] = 1
        self.generation[slot] += 1
        self._retired[request_id] = step

    def release(self, step: int) -> None:
        """Free the slots of the requests that were retired in this step or an earlier one."""
        for request_id in [name for name, ended_in in self._retired.items() if ended_in <= step]:
            self._leave(request_id)

    def _slide(self, window: int, slots: Indices, ends: Indices) -> None:
        """Forget the blocks that leave this window, since the engine may now reuse them."""
        size = self.limits.block_size
        firsts = np.maximum(self.lengths.computed[slots] - (window - 1), 0) // size
        stops = (ends - (window - 1)) // size
        tables = [table for table, its in enumerate(self.retention.windows) if its == window]
        for row in (firsts < stops).nonzero()[0].tolist():
            blocks = self.tables.block_tables[tables, slots[row], firsts[row] : stops[row]]
            self.holders.remove(self._names[slots[row]], blocks.ravel().tolist())

    def _leave(self, request_id: str) -> None:
        slot = self.slot_of.pop(request_id)
        self._retired.pop(request_id, None)
        self.holders.last_shared.pop(request_id, None)
        for blocks, first in zip(self.blocks_of(slot), self.first_columns(slot), strict=True):
            self.holders.remove(request_id, blocks[first:])
        self.generation[slot] += 1
        heapq.heappush(self._free, slot)


def _look_up(slot_of: dict[str, int], request_ids: Sequence[str]) -> Indices:
    return np.fromiter(map(slot_of.__getitem__, request_ids), np.intp, len(request_ids))
