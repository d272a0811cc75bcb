"""The check of a batch against the running requests. It runs once, and changes nothing."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.meta import Ints
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.forward_meta.step import NO_COPIES
from hpu_runner.model_runner.batch import BlockIds, ModelForwardBatch, Request
from hpu_runner.model_runner.checked import Changes, CheckedBatch, as_ints
from hpu_runner.model_runner.drafts import check_drafts
from hpu_runner.model_runner.request_check import RequestChecker
from hpu_runner.model_runner.requests import Lengths, RequestTable
from hpu_runner.model_runner.sharing_check import check_sharing

# The concrete types come first, since they are much quicker to test for.
_LIST, _DICT = (tuple, list, Collection), (dict, Mapping)
_LISTS = (list, tuple, range, np.ndarray)  # what a table among several may be
_BATCH_FIELDS = {
    "finished_request_ids": _LIST,
    "new_requests": _LIST,
    "new_block_ids": _DICT,
    "block_copies": _LIST,
    "num_scheduled_tokens": _DICT,
    "draft_token_ids": _DICT,
}


def reach(lengths: Lengths, limits: Limits) -> Ints:
    """The position up to which each request has both tokens and blocks."""
    known = np.minimum(lengths.tokens, limits.max_model_len)
    return np.minimum(known, lengths.blocks * limits.block_size)


@dataclass(frozen=True)
class BatchChecker:
    """Turns a `ModelForwardBatch` into a `CheckedBatch`, or raises `RequestError`."""

    table: RequestTable
    requests: RequestChecker
    last_block: int  # the highest id that a batch may name

    def check(self, batch: ModelForwardBatch) -> CheckedBatch:
        for name, kinds in _BATCH_FIELDS.items():
            value = getattr(batch, name)
            if not isinstance(value, kinds) or isinstance(value, str) or _is_scalar(value):
                wanted = "a dict by request id" if kinds is _DICT else "a list"
                raise RequestError(f"{name} must be {wanted}, not {type(value).__name__}")
        changes = self.check_changes(
            batch.finished_request_ids, batch.new_requests, batch.new_block_ids
        )
        copies = self._copies(batch.block_copies) if len(batch.block_copies) else NO_COPIES
        if not batch.draft_token_ids:
            return self.check_rows(changes, batch.num_scheduled_tokens, copies)
        drafts, known = check_drafts(
            batch.draft_token_ids,
            batch.num_scheduled_tokens,
            self.requests.vocab_size,
            has_draft_model=any(feature.fills_drafts for feature in self.requests.features),
        )
        checked = self.check_rows(changes, known, copies)
        checked.drafts = drafts
        return checked

    def check_changes(
        self,
        finished: Sequence[str],
        joining: Sequence[Request],
        new_blocks: Mapping[str, BlockIds],
    ) -> Changes:
        running, changes = self.table.slot_of, Changes()
        if not all(isinstance(name, Hashable) for name in finished):
            raise RequestError("finished_request_ids must hold ids, which are strings")
        changes.leaving.update(name for name in finished if name in running)

        def stays(name: str) -> bool:
            return name in changes.joining or (name in running and name not in changes.leaving)

        most = self.table.limits.max_num_seqs
        for request in joining:
            checked = self.requests.check(request)
            name = checked.request_id
            if stays(name):
                raise RequestError("a request with this id is already running", name)
            if len(running) - len(changes.leaving) + len(changes.joining) == most:
                raise RequestError(f"no slot is free: max_num_seqs is {most}", name)
            changes.joining[name] = checked
            self._add_blocks(changes, name, request.block_tables)
        for name, blocks in new_blocks.items():
            if not stays(name):
                raise RequestError("it is given blocks, but is not running", name)
            self._add_blocks(changes, name, blocks)
        return changes

    def check_rows(
        self, changes: Changes, scheduled: Mapping[str, int], copies: Ints = NO_COPIES
    ) -> CheckedBatch:
        limits, names = self.table.limits, list(scheduled)
        try:
            slots, lengths = self.table.preview(changes, names)
        except KeyError as unknown:
            raise RequestError("it is scheduled, but is not running", unknown.args[0]) from None
        counts = as_ints(scheduled.values(), "token counts")
        if np.count_nonzero(lengths.ended):  # an overlapping engine could not have known
            alive = lengths.ended == 0
            names, slots, counts = list(compress(names, alive)), slots[alive], counts[alive]
            lengths = Lengths(*(column[alive] for column in lengths))

        starts = lengths.computed
        fewest = np.maximum(lengths.unsplit - starts, 1)
        wrong = (counts < fewest) | (counts > reach(lengths, limits) - starts)
        if np.count_nonzero(wrong):
            row = int(wrong.argmax())
            raise RequestError(_why_not(lengths, row, counts.item(row), limits), names[row])
        if (tokens := sum(counts.tolist())) > limits.max_num_batched_tokens:
            raise RequestError(
                f"the batch schedules {tokens} tokens, and max_num_batched_tokens is "
                f"{limits.max_num_batched_tokens}"
            )
        decoding = (counts == 1) & (starts >= lengths.prompt)
        batch = CheckedBatch(changes, copies, names, slots, starts, counts, decoding)
        check_sharing(self.table, batch)
        for feature in self.requests.features:
            feature.check_batch(batch)
        return batch

    def block_tables(self, blocks: BlockIds, request_id: str) -> list[list[int]]:
        """A list for each of the request's tables. One table's may come bare."""
        count = len(self.table.retention.windows)
        if count == 1 and (block := _only_block(blocks)) is not None and block <= self.last_block:
            return [[block]]
        nested = isinstance(blocks, list | tuple) and blocks and isinstance(blocks[0], _LISTS)
        lists: Sequence[Any] = blocks if nested else [blocks]
        tables = [self._block_ids(ids, request_id) for ids in lists]
        if tables == [[]]:
            return tables * count
        if len(tables) != count or len(set(map(len, tables))) > 1:
            wanted = f"{count} lists of one length, one for each of cache_windows"
            raise RequestError(
                f"block ids must be {wanted if count > 1 else 'one list'}", request_id
            )
        return tables

    def _block_ids(self, blocks: Iterable[int], request_id: str | None = None) -> list[int]:
        try:
            ids: list[int] = as_ints(blocks, "block ids").tolist()
        except RequestError as error:
            raise RequestError(error.reason, request_id) from None
        for block in ids:
            if not 0 <= block <= self.last_block:
                raise RequestError(
                    f"block {block} does not exist: the cache has blocks 0 to {self.last_block}",
                    request_id,
                )
        return ids

    def _add_blocks(self, changes: Changes, name: str, blocks: BlockIds) -> None:
        """Blocks past `max_model_len`, which some engines hand out ahead, are never needed."""
        table = self.table
        held = 0 if name in changes.joining else table.lengths.blocks.item(table.slot_of[name])
        tables, room = self.block_tables(blocks, name), table.limits.max_blocks_per_seq - held
        if earlier := changes.new_blocks.get(name):
            tables = [old + new for old, new in zip(earlier, tables, strict=True)]
        changes.new_blocks[name] = tables if len(tables[0]) <= room else [t[:room] for t in tables]

    def _copies(self, pairs: Sequence[tuple[int, int]]) -> Ints:
        paired = all(isinstance(pair, _LIST) and len(pair) == 2 for pair in pairs)
        most = self.table.limits.max_num_seqs * len(self.table.retention.windows)
        if not paired or len(pairs) > most:
            raise RequestError(
                "block_copies must be at most max_num_seqs pairs (from, to) for each block table"
            )
        sources, targets = (self._block_ids(side) for side in zip(*pairs, strict=True))
        if len(set(targets) - set(sources)) < len(targets):
            raise RequestError("block_copies names a target twice, or as a source too")
        return np.column_stack([sources, targets]).astype(np.int32)


def _only_block(blocks: Any) -> int | None:
    """The id in `[id]` or `[[id]]`, which is what a decode step gives, and is quick to check."""
    for _ in range(2):
        if type(blocks) not in (list, tuple) or len(blocks) != 1:
            return None
        (blocks,) = blocks
        if type(blocks) is int:
            return blocks if blocks >= 0 else None
    return None


def _is_scalar(value: object) -> bool:
    """An array with no axes passes for a collection."""
    return getattr(value, "ndim", None) == 0


def _why_not(lengths: Lengths, row: int, count: int, limits: Limits) -> str:
    tokens, _, start, unsplit, blocks, _ = (column.item(row) for column in lengths)
    end = start + count
    if count < 1:
        return f"it is scheduled for {count} tokens; leave it out to let it wait"
    if end > tokens:
        return f"it is scheduled for {count} tokens, and has {tokens - start} to run"
    if end > limits.max_model_len:
        return f"it has reached max_model_len ({limits.max_model_len})"
    if end > blocks * limits.block_size:
        return f"{end} positions need {-(-end // limits.block_size)} blocks, and it has {blocks}"
    return f"this model reads its whole prompt ({unsplit} tokens) in one step"
