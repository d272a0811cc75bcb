"""Lay a pass's rows out on the token axis, and pad them to a bucket."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hpu_runner.forward_meta.meta import ForwardMeta, Indices, Ints, Part
from hpu_runner.forward_meta.shapes import StepShape

_NONE: Ints = np.empty(0, np.int32)
_ABSENT = Part(_NONE, _NONE, _NONE, _NONE, _NONE, _NONE, _NONE, _NONE, _NONE, 0, 0, 0)


@dataclass(slots=True)
class Tables:
    """What the builder reads of the requests, by slot. S: slots."""

    token_ids: Ints  # [S, max_model_len]
    block_tables: Ints  # [S, max_blocks_per_seq]
    source_lens: Ints  # [S]
    block_size: int
    pad_block: int
    token_types: Ints | None = None  # [S, max_model_len]


class Rows(NamedTuple):
    """Row r runs `counts[r]` tokens of the request in `slots[r]`, from position `starts[r]`."""

    slots: Indices = _NONE.astype(np.intp)
    starts: Ints = _NONE
    counts: Ints = _NONE

    def where(self, chosen: NDArray[np.bool_]) -> Rows:
        return Rows(self.slots[chosen], self.starts[chosen], self.counts[chosen])

    def followed_by(self, other: Rows) -> Rows:
        return Rows(
            np.concatenate([self.slots, other.slots]),
            np.concatenate([self.starts, other.starts]),
            np.concatenate([self.counts, other.counts]),
        )

    def block_counts(self, block_size: int) -> Ints:
        return (self.starts + self.counts + (block_size - 1)) // block_size


def needed_shape(prefill: Rows, decode: Rows, block_size: int) -> StepShape:
    def blocks(rows: Rows) -> int:
        return int(np.add.reduce(rows.block_counts(block_size))) if len(rows.slots) else 0

    tokens: int = sum(prefill.counts.tolist())
    return StepShape(tokens, blocks(prefill), len(decode.slots), blocks(decode))


def build_forward_meta(
    tables: Tables, prefill: Rows, decode: Rows, shape: StepShape
) -> ForwardMeta:
    """`shape` is the bucket: `needed_shape` itself, or anything that `Buckets.fit` makes of it."""
    size, tokens = tables.block_size, shape.tokens
    meta = ForwardMeta(
        prefill=_ABSENT,
        decode=_ABSENT,
        token_ids=np.zeros(tokens, np.int32),
        positions=np.zeros(tokens, np.int32),
        cache_slots=np.array([tables.pad_block * size], np.int32).repeat(tokens),
        seq_lens_encoder=np.zeros(len(tables.source_lens), np.int32),
        token_types=None if tables.token_types is None else np.zeros(tokens, np.int32),
    )
    if shape.prefill_tokens:
        starts = _starts_of(prefill.counts)
        slots = np.repeat(prefill.slots, prefill.counts)
        positions = np.repeat(prefill.starts - starts, prefill.counts)
        positions += np.arange(len(slots), dtype=np.int32)
        blocks = _place_tokens(meta, tables, 0, slots, positions)
        opens_block = positions % size == 0
        opens_block[starts] = True
        meta.seq_lens_encoder[prefill.slots] = prefill.counts
        meta.prefill = _part(
            tables, prefill, starts, blocks[opens_block], shape.prefill_blocks,
            num_tokens=shape.prefill_tokens, total_batch=len(prefill.slots),
        )  # fmt: skip
    if shape.decode_rows:
        _place_tokens(meta, tables, shape.prefill_tokens, decode.slots, decode.starts)
        starts = np.arange(len(decode.slots), dtype=np.int32)
        meta.decode = _part(
            tables, decode, starts, meta.cache_slots[shape.prefill_tokens :] // size,
            shape.decode_blocks, num_tokens=shape.decode_rows, total_batch=shape.decode_rows,
        )  # fmt: skip
    return meta


def _starts_of(counts: Ints) -> Ints:
    starts: Ints = np.add.accumulate(counts, dtype=np.int32) - counts
    return starts


def _place_tokens(
    meta: ForwardMeta, tables: Tables, at: int, slots: Indices, positions: Ints
) -> Ints:
    """Fill the per-token arrays from `at` on. Returns the block that each token writes."""
    real, places = slice(at, at + len(slots)), positions.astype(np.intp)
    columns, offsets = np.divmod(places, tables.block_size)
    blocks: Ints = tables.block_tables[slots, columns]
    meta.token_ids[real] = tables.token_ids[slots, places]
    meta.positions[real] = positions
    meta.cache_slots[real] = blocks * tables.block_size + offsets
    if meta.token_types is not None and tables.token_types is not None:
        meta.token_types[real] = tables.token_types[slots, places]
    return blocks


def _part(
    tables: Tables,
    rows: Rows,
    token_starts: Ints,
    block_indices: Ints,
    strip: int,
    *,
    num_tokens: int,
    total_batch: int,
) -> Part:
    block_counts = rows.block_counts(tables.block_size)
    block_list, block_starts = _block_list(tables, rows.slots, block_counts, strip)
    return Part(
        batch_ids=rows.slots.astype(np.int32),
        token_starts=token_starts,
        token_counts=rows.counts,
        context_lens=rows.starts,
        source_lens=tables.source_lens[rows.slots],
        block_starts=block_starts,
        block_counts=block_counts,
        block_list=block_list,
        block_indices=block_indices,
        strip=strip,
        num_tokens=num_tokens,
        total_batch=total_batch,
    )


@lru_cache(maxsize=4)
def _staircase(width: int) -> NDArray[np.bool_]:
    """[width + 1, width]: row n starts with n trues. Copying rows beats comparing each entry."""
    return sliding_window_view(np.arange(2 * width) < width, width)[::-1]


def _block_list(tables: Tables, slots: Indices, counts: Ints, strip: int) -> tuple[Ints, Ints]:
    """The rows' blocks end to end in whole strips, and where each row's begin."""
    width = int(np.maximum.reduce(counts, initial=0))
    blocks: Ints = tables.block_tables[slots, :width][_staircase(width)[counts]]
    starts = _starts_of(counts)
    if len(blocks) == strip:
        return blocks, starts

    # Each strip takes as many whole rows as fit.
    ends = starts + counts
    strips: list[Ints] = []
    first = 0
    while first < len(slots) or not strips:
        padded = np.full(strip, tables.pad_block, np.int32)
        if len(slots):
            begin = int(ends[first] - counts[first])
            stop = int(np.searchsorted(ends, begin + strip, side="right"))
            assert stop > first, "a bucket's strip must hold the longest request"
            padded[: ends[stop - 1] - begin] = blocks[begin : ends[stop - 1]]
            starts[first:stop] += len(strips) * strip - begin
            first = stop
        strips.append(padded)
    return strips[0] if len(strips) == 1 else np.concatenate(strips), starts
