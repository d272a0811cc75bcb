"""A pass's metadata, in the forms that the vendor's attention ops take.

The host sends one small number for each (query, block): how many of its cache slots are open.
The card expands those into masks by looking them up in a staircase of 0 and -inf.

n: tokens in a part. W: blocks in a strip. Z: block size. K = W * Z.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta, Ints, Part
from hpu_runner.ops.hpu.cache import Cache
from hpu_runner.ops.hpu.device import Array, Field, Packet, bfloat16
from hpu_runner.ops.specs import Span

_T = TypeVar("_T")


class Opening(NamedTuple):
    """A short mask: in each of some blocks, the cache slots from `first` up to `end` are open."""

    first: Field | None  # None is all zeros
    end: Field


class BlockStrip(NamedTuple):
    """One strip of the decode op's flat block list. All are [W]."""

    blocks: Field
    groups: Field  # the row of each entry; n, which is no row, for padding
    opening: Opening


class PassInputs:
    """A pass's inputs on the card. Ops ask once for what they need, before the packet is sent."""

    def __init__(self, meta: ForwardMeta, packet: Packet, cache: Cache, has_source: bool) -> None:
        self.packet = packet
        self._meta = (meta.positions, meta.token_types)
        self.groups = [
            GroupInputs(meta, group, packet, cache, has_source)
            for group in range(len(meta.cache_slots))
        ]

    @functools.cached_property
    def positions(self) -> Field:
        return self.packet.ints(self._meta[0])

    @functools.cached_property
    def token_types(self) -> Field:
        positions, types = self._meta
        return self.packet.ints(np.zeros_like(positions) if types is None else types)


class GroupInputs:
    """The inputs that depend on one cache group's blocks. An absent part is None."""

    def __init__(
        self, meta: ForwardMeta, group: int, packet: Packet, cache: Cache, has_source: bool
    ) -> None:
        self._packet, self._cache, self._slots = packet, cache, meta.cache_slots[group]
        self.prefill, self.decode = (
            PartInputs(part, meta, group, at, packet, cache, has_source)
            if part.num_tokens
            else None
            for part, at in ((meta.prefill, 0), (meta.decode, meta.prefill.num_tokens))
        )

    @functools.cached_property
    def write_index(self) -> Field:
        return self._packet.ints(self._cache.slot_index(self._slots))


class PartInputs:
    """The inputs of the prefill or the decode part, whose first token is `at`, for one group."""

    def __init__(
        self,
        part: Part,
        meta: ForwardMeta,
        group: int,
        at: int,
        packet: Packet,
        cache: Cache,
        has_source: bool,
    ) -> None:
        self.tokens = slice(at, at + part.num_tokens)
        self.size = part.num_tokens
        self._part, self._packet, self._cache = part, packet, cache
        self._has_source = has_source or np.count_nonzero(part.source_lens) > 0
        self._view, self._positions = part.blocks[group], meta.positions[self.tokens]
        self._slots = meta.cache_slots[group, self.tokens]
        self._memo: dict[Hashable, Any] = {}

        count = len(self._view.block_list) // part.strip
        # Warmup's batches never fill a second strip, so each size's first step runs one twice.
        rehearse = packet.device.first_time(("strips", group, self.size)) and count == 1
        self._strips = [slice(w * part.strip, (w + 1) * part.strip) for w in range(count)]
        self._strips *= 1 + rehearse
        self.positions = packet.ints(self._positions)
        self._picks: list[Field] = []  # [n] rows of [the result so far, the next strip's]
        if len(self._strips) > 1:
            later = np.arange(1, len(self._strips))[:, None] == self._first_blocks // part.strip
            picks = (np.arange(self.size) + self.size * later).astype(np.int32)
            self._picks = [packet.ints(pick) for pick in picks]

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """A value that the first layer makes, and the others reuse."""
        if key not in self._memo:
            self._memo[key] = make()
        return cast("_T", self._memo[key])

    def over_strips(self, strips: Sequence[_T], attend: Callable[[_T], Tensor]) -> Tensor:
        """Run every query against each strip, and keep its result from the one with its keys."""
        result = attend(strips[0])
        for strip, pick in zip(strips[1:], self._picks, strict=True):
            result = paddle.index_select(paddle.concat([result, attend(strip)]), pick.tensor)
        return result

    def bias(self, opening: Opening) -> Tensor:
        """The mask, [blocks, Z] bfloat16: 0 for an open cache slot, else -inf."""
        device, size = self._packet.device, self._cache.block_size
        below = device.constant("open below", lambda: _staircase(size, np.less))
        bias = paddle.index_select(below, opening.end.tensor)
        if opening.first is None:
            return bias
        above = device.constant("open from", lambda: _staircase(size, np.greater_equal))
        return paddle.add(bias, paddle.index_select(above, opening.first.tensor))

    # For attention under a mask: the queries of all rows, packed, against a strip of keys.

    @functools.cached_property
    def write_index(self) -> Field:
        return self._packet.ints(self._cache.slot_index(self._slots))

    @functools.cached_property
    def read_indices(self) -> list[Field]:
        blocks = self._view.block_list
        return [self._packet.ints(self._cache.block_index(blocks[w])) for w in self._strips]

    @functools.cached_property
    def own_keys(self) -> Field:
        """[n, 1] where each query's own position lies among its strip's K keys."""
        first = self._first_blocks % self._part.strip * self._cache.block_size
        return self._packet.ints((first + self._positions)[:, None])

    def opening(self, span: Span) -> Opening:
        """[n * W] each query's view of its own strip, so one mask serves all the strips.

        A padding query sees the first key, since a row with nothing open has no defined result.
        """
        return self.once(span, lambda: self._opening(span))

    def _opening(self, span: Span) -> Opening:
        part, size = self._part, self._cache.block_size
        source_lens = self._per_token(part.source_lens)
        ends = self._positions + 1 if span is Span.CAUSAL else np.maximum(source_lens, 1)
        # [n, W] the position, in the query's own request, at which each block would start.
        starts = np.arange(part.strip, dtype=np.int32) - self._first_blocks[:, None] % part.strip
        starts *= size
        end = np.clip(ends[:, None] - starts, 0, size)
        end[starts < 0] = 0
        first = None
        if span is Span.CAUSAL and self._has_source:
            begins = np.minimum(source_lens, self._positions)
            first = self._packet.ints(np.clip(begins[:, None] - starts, 0, size).reshape(-1))
        return Opening(first, self._packet.ints(end.reshape(-1)))

    @functools.cached_property
    def _first_blocks(self) -> Ints:
        """[n] where in the block list each token's request starts."""
        return self._per_token(self._view.block_starts)

    def _per_token(self, per_row: Ints) -> Ints:
        real = np.repeat(per_row, self._part.token_counts)
        return np.concatenate([real, np.zeros(self.size - len(real), np.int32)])

    # For the decode op. A row at position L is rotated by L, written at L, and sees L + 1 keys.

    @functools.cached_property
    def write_at(self) -> tuple[Field, Field]:
        """Where each row is cached, [n] each: the block, and the offset in it."""
        blocks, offsets = np.divmod(self._slots, self._cache.block_size)
        return self._packet.ints(blocks), self._packet.ints(offsets)

    @functools.cached_property
    def block_strips(self) -> list[BlockStrip]:
        part, size, ints = self._part, self._cache.block_size, self._packet.ints
        starts = self._view.block_starts.astype(np.intp)
        stops = starts + self._view.block_counts
        first = None
        if self._has_source:  # a block of nothing but source text counts as padding
            skipped, slots = np.divmod(np.minimum(part.source_lens, part.context_lens), size)
            starts += skipped
            first = np.zeros_like(self._view.block_list)
            first[starts] = slots

        # The list is runs of padding and of a row's blocks, in turn.
        edges = np.empty(2 * len(starts) + 2, np.intp)
        edges[0], edges[1:-1:2], edges[2::2], edges[-1] = (
            0,
            starts,
            stops,
            len(self._view.block_list),
        )
        lengths = edges[1:] - edges[:-1]
        runs = np.empty((2, len(lengths)), np.int32)
        # Padding keeps its first key open: a closed block gives NaN, which reaches every row.
        runs[0, ::2], runs[1, ::2] = self.size, 1
        runs[0, 1::2], runs[1, 1::2] = np.arange(len(starts)), size
        groups, end = runs.repeat(lengths, axis=1)
        end[stops - 1] = part.context_lens % size + 1
        return [
            BlockStrip(
                ints(self._view.block_list[w]),
                ints(groups[w]),
                Opening(None if first is None else ints(first[w]), ints(end[w])),
            )
            for w in self._strips
        ]

    def mapping(self, strip: BlockStrip) -> Tensor:
        """The strip's `groups` as one-hot rows, all zero for padding: [W, n] bfloat16."""
        rows = self._packet.device.constant(
            ("one-hot", self.size), lambda: bfloat16(np.eye(self.size + 1, self.size))
        )
        return paddle.index_select(rows, strip.groups.tensor)


def _staircase(size: int, is_open: np.ufunc) -> Array:
    """A table of masks, [Z + 1, Z]: row r opens each offset s for which `is_open(s, r)`."""
    opened = is_open(np.arange(size), np.arange(size + 1)[:, None])
    return bfloat16(np.where(opened, np.float32(0), np.float32(-np.inf)))
