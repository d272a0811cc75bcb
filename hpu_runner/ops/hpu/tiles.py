"""A part's tiles, as attention under a mask takes them.

n: tokens in the part. A tile has B segments of S queries, each against W blocks of Z slots.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import BlockView, Ints, Part
from hpu_runner.forward_meta.shapes import MOST_PAIRS, Tile
from hpu_runner.ops.hpu.cache import Cache
from hpu_runner.ops.hpu.device import Field, Packet
from hpu_runner.ops.hpu.masks import Opening, first_keys
from hpu_runner.ops.specs import Span


class Tiles:
    """The `real` tiles give the part's result. The `idle` ones are there to be compiled."""

    def __init__(
        self,
        part: Part,
        view: BlockView,
        positions: Ints,
        packet: Packet,
        cache: Cache,
        *,
        has_source: bool,
        rehearse: bool,
    ) -> None:
        self.packet, self.cache, self.size = packet, cache, part.num_tokens
        # For each real token: its position, where its run's column 0 is, and its source's length.
        self.positions, self.block_list = positions, view.block_list
        self.first_blocks = np.repeat(view.run_starts, view.run_tokens)
        if view.first_columns is not None:
            self.first_blocks -= np.repeat(view.first_columns, part.token_counts)
        self.source_lens = np.repeat(part.source_lens, part.token_counts) if has_source else None
        first, *rest = (TileInputs(self, *each) for each in _placed(view.tiles, cache.block_size))
        self.real = [first, *(tile for tile in rest if tile.count)]
        self.idle = [tile for tile in rest if not tile.count] + [first] * rehearse
        self.joined = len(self.real) > 1 or first.shape.tokens < self.size

    @property
    def spare_row(self) -> int:
        """Results meet in a buffer of twice this many rows, whatever the part's size."""
        return max(self.size, self.cache.limits.max_num_batched_tokens)

    @functools.cached_property
    def pick(self) -> Field:
        """[n] rows of that buffer. Padding takes one that the first tile wrote, so it is finite."""
        rows = np.arange(self.size, dtype=np.int32)
        real = len(self.first_blocks)
        rows[real:] = 0 if real else self.spare_row
        return self.packet.ints(rows)

    def request_join(self, tiles: Sequence[TileInputs]) -> list[Field]:
        return [self.pick, *(tile.targets for tile in tiles)]

    def join(self, tiles: Sequence[TileInputs], attend: Callable[[TileInputs], Tensor]) -> Tensor:
        """Each tile's [B * S, width] -> [n, width]. No recipe depends on two of the sizes."""
        device, buffer = self.packet.device, None
        for tile in tiles:
            result = attend(tile)
            if buffer is None:
                shape = [2 * self.spare_row, result.shape[1]]
                buffer = paddle.empty(shape, "bfloat16", device=device.place)
            device.vendor.index_copy_(buffer, tile.targets.tensor, result, 0)
        assert buffer is not None
        return paddle.index_select(buffer, self.pick.tensor)


class TileInputs:
    """One tile, whose strips start at `offset` in the block list.

    Its queries are a view of the part's, so some may be padding or another tile's. Those see the
    first key alone, since a query with nothing open has no defined result.
    """

    def __init__(self, tiles: Tiles, tile: Tile, offset: int) -> None:
        # Not `tiles` itself: a cycle would keep the masks on the card until a collection.
        self._packet, self._cache, self._spare_row = tiles.packet, tiles.cache, tiles.spare_row
        self.shape, self.count = tile.shape, tile.end - tile.first
        segments, queries, strip = tile.shape
        start = min(tile.first, tiles.size - tile.shape.tokens)
        self.tokens = slice(start, start + tile.shape.tokens)
        self._own = slice(tile.first - start, tile.end - start)
        self._blocks = tiles.block_list[offset : offset + segments * strip]

        own, segment = slice(tile.first, tile.end), np.arange(self.count) // queries
        self._positions = self._spread(tiles.positions[own])
        self._first_blocks = self._spread(tiles.first_blocks[own] - offset - segment * strip)
        sources = tiles.source_lens
        self._source_lens = None if sources is None else self._spread(sources[own])
        self._openings: dict[tuple[Span, int | None], Opening] = {}

    def _spread(self, values: Ints) -> Ints:
        """One for each of its own tokens -> [B * S], with 0 for the others."""
        spread = np.zeros(self.shape.tokens, np.int32)
        spread[self._own] = values
        return spread

    @functools.cached_property
    def read_index(self) -> Field:
        return self._packet.ints(self._cache.block_index(self._blocks))

    @functools.cached_property
    def targets(self) -> Field:
        """[B * S] where each result goes in `Tiles.join`: its token's row, or a spare one."""
        rows = np.arange(self.shape.tokens, dtype=np.int32) + self._spare_row
        rows[self._own] += self.tokens.start - self._spare_row
        return self._packet.ints(rows)

    @functools.cached_property
    def own_keys(self) -> Field:
        """[B * S, 1] where each query's own position lies among its strip's keys."""
        first = self._first_blocks * self._cache.block_size
        return self._packet.ints((first + self._positions)[:, None])

    def opening(self, span: Span, window: int | None) -> Opening:
        """Of [B * S * W] blocks: each query's view of its segment's strip."""
        if (span, window) not in self._openings:
            self._openings[span, window] = self._opening(span, window)
        return self._openings[span, window]

    def _opening(self, span: Span, window: int | None) -> Opening:
        size, positions, sources = self._cache.block_size, self._positions, self._source_lens
        if span is Span.CAUSAL:
            ends = positions + 1
        else:
            ends = np.ones_like(positions) if sources is None else np.maximum(sources, 1)
        # [B * S, W] the position, in the query's own request, at which each block would start.
        starts = np.arange(self.shape.strip, dtype=np.int32) - self._first_blocks[:, None]
        starts *= size
        end = np.clip(ends[:, None] - starts, 0, size)
        end[starts < 0] = 0
        begins = first_keys(positions, sources, window) if span is Span.CAUSAL else None
        first = None if begins is None else np.clip(begins[:, None] - starts, 0, size)
        return Opening(self._packet, first, end, size)


def _placed(tiles: Sequence[Tile], block_size: int) -> Iterator[tuple[Tile, int]]:
    """Each tile, and where its strips start. One with too many pairs takes its queries in turns."""
    offset = 0
    for first, end, shape in tiles:
        most = max(MOST_PAIRS // (shape.strip * block_size), 1)
        if shape.segments > 1 or shape.queries <= most:
            yield Tile(first, end, shape), offset
        else:
            for at in range(first, max(end, first + 1), most):
                yield Tile(at, min(at + most, end), shape._replace(queries=most)), offset
        offset += shape.segments * shape.strip
