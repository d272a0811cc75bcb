"""The input builder: lays a pass's rows out on the token axis, and pads them to a bucket."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hpu_runner.forward_meta.meta import BlockView, Bools, ForwardMeta, Indices, Ints, Part
from hpu_runner.forward_meta.shapes import StepShape

_NONE: Ints = np.empty(0, np.int32)


@dataclass(slots=True)
class Tables:
    """What the builder reads of the requests, by slot. S: slots. G: cache groups."""

    token_ids: Ints  # [S, max_model_len]
    block_tables: Ints  # [G, S, max_blocks_per_seq]
    block_size: int
    pad_block: int


class Rows(NamedTuple):
    """Runs of tokens: row r is `counts[r]` positions of request `slots[r]`, from `starts[r]`."""

    slots: Indices = _NONE.astype(np.intp)
    starts: Ints = _NONE
    counts: Ints = _NONE

    def where(self, chosen: Bools) -> Rows:
        return Rows(self.slots[chosen], self.starts[chosen], self.counts[chosen])

    def followed_by(self, other: Rows) -> Rows:
        return Rows(
            np.concatenate([self.slots, other.slots]),
            np.concatenate([self.starts, other.starts]),
            np.concatenate([self.counts, other.counts]),
        )

    def block_counts(self, block_size: int) -> Ints:
        return (self.starts + self.counts + (block_size - 1)) // block_size

    def token_by_token(self) -> Rows:
        """A row for each token. As decode rows they are right too, since writes precede reads."""
        slots = np.repeat(self.slots, self.counts)
        positions = np.repeat(self.starts - _starts_of(self.counts), self.counts)
        positions += np.arange(len(slots), dtype=np.int32)
        return Rows(slots, positions, np.ones(len(slots), np.int32))


def needed_shape(prefill: Rows, decode: Rows, block_size: int) -> StepShape:
    def blocks(rows: Rows) -> int:
        return int(np.add.reduce(rows.block_counts(block_size))) if len(rows.slots) else 0

    tokens: int = sum(prefill.counts.tolist())
    return StepShape(tokens, blocks(prefill), len(decode.slots), blocks(decode))


def build_forward_meta(
    tables: Tables, prefill: Rows, decode: Rows, shape: StepShape
) -> ForwardMeta:
    """`shape` is the bucket: `needed_shape` itself, or anything that `Buckets.fit` makes of it."""
    size, tokens, groups = tables.block_size, shape.tokens, len(tables.block_tables)
    cache_slots = np.empty((groups, tokens), np.int32)
    cache_slots.fill(tables.pad_block * size)
    meta = ForwardMeta(
        prefill=_absent(groups),
        decode=_absent(groups),
        token_ids=np.zeros(tokens, np.int32),
        positions=np.zeros(tokens, np.int32),
        cache_slots=cache_slots,
        seq_lens_encoder=np.zeros(len(tables.token_ids), np.int32),
    )
    if shape.prefill_tokens:
        starts, each = _starts_of(prefill.counts), prefill.token_by_token()
        _place_tokens(meta, tables, 0, each)
        opens_block = each.starts % size == 0
        opens_block[starts] = True
        meta.seq_lens_encoder[prefill.slots] = prefill.counts
        meta.prefill = _part(
            tables, prefill, starts, cache_slots[:, opens_block.nonzero()[0]] // size,
            shape.prefill_blocks, num_tokens=shape.prefill_tokens, total_batch=len(prefill.slots),
        )  # fmt: skip
    if shape.decode_rows:
        _place_tokens(meta, tables, shape.prefill_tokens, decode)
        starts = np.arange(len(decode.slots), dtype=np.int32)
        meta.decode = _part(
            tables, decode, starts, cache_slots[:, shape.prefill_tokens :] // size,
            shape.decode_blocks, num_tokens=shape.decode_rows, total_batch=shape.decode_rows,
        )  # fmt: skip
    return meta


@cache
def _absent(groups: int) -> Part:
    views = (BlockView(_NONE, _NONE, _NONE, _NONE),) * groups
    return Part(_NONE, _NONE, _NONE, _NONE, _NONE, views, 0, 0, 0)


def _starts_of(counts: Ints) -> Ints:
    starts: Ints = np.add.accumulate(counts, dtype=np.int32) - counts
    return starts


def _place_tokens(meta: ForwardMeta, tables: Tables, at: int, tokens: Rows) -> None:
    """Fill the per-token arrays from `at` on. Each row of `tokens` is one token."""
    slots, real = tokens.slots, slice(at, at + len(tokens.slots))
    positions = tokens.starts.astype(np.intp)
    columns, offsets = np.divmod(positions, tables.block_size)
    meta.token_ids[real] = tables.token_ids[slots, positions]
    meta.positions[real] = tokens.starts
    for group in range(len(tables.block_tables)):
        blocks = tables.block_tables[group][slots, columns]
        meta.cache_slots[group, real] = blocks * tables.block_size + offsets


def _part(
    tables: Tables,
    rows: Rows,
    token_starts: Ints,
    written: Ints,  # [G, any] each group's `block_indices`
    strip: int,
    *,
    num_tokens: int,
    total_batch: int,
) -> Part:
    counts, views = rows.block_counts(tables.block_size), []
    for group in range(len(written)):
        blocks = _end_to_end(tables.block_tables[group], rows.slots, counts)
        block_list, starts = _in_strips(blocks, counts, strip, tables.pad_block)
        views.append(BlockView(starts, counts, block_list, written[group]))
    return Part(
        slots=rows.slots.astype(np.int32),
        token_starts=token_starts,
        token_counts=rows.counts,
        context_lens=rows.starts,
        source_lens=np.zeros(len(counts), np.int32),
        blocks=tuple(views),
        strip=strip,
        num_tokens=num_tokens,
        total_batch=total_batch,
    )


@lru_cache(maxsize=4)
def _staircase(width: int) -> Bools:
    """[width + 1, width]: row n starts with n trues. Copying rows beats comparing each entry."""
    return sliding_window_view(np.arange(2 * width) < width, width)[::-1]


def _end_to_end(block_tables: Ints, slots: Indices, counts: Ints) -> Ints:
    width = int(np.maximum.reduce(counts, initial=0))
    blocks: Ints = block_tables[slots, :width][_staircase(width)[counts]]
    return blocks


def _in_strips(blocks: Ints, counts: Ints, strip: int, pad_block: int) -> tuple[Ints, Ints]:
    """The rows' blocks in whole strips, each with as many rows as fit, and each row's start."""
    starts = _starts_of(counts)
    if len(blocks) == strip:
        return blocks, starts
    if len(blocks) < strip:
        return np.concatenate([blocks, np.full(strip - len(blocks), pad_block, np.int32)]), starts

    ends = starts + counts
    strips: list[Ints] = []
    first = 0
    while first < len(counts):
        begin = int(ends[first] - counts[first])
        stop = int(np.searchsorted(ends, begin + strip, side="right"))
        assert stop > first, "a bucket's strip must hold the longest request"
        padded = np.full(strip, pad_block, np.int32)
        padded[: ends[stop - 1] - begin] = blocks[begin : ends[stop - 1]]
        starts[first:stop] += len(strips) * strip - begin
        strips.append(padded)
        first = stop
    return np.concatenate(strips), starts
